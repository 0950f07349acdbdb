"""Keeping a series of buffers registered while their owner uses them, and may replace them without notice."""
from __future__ import annotations

import contextlib
import warnings
import weakref

from ._memory import Array, extent
from .errors import Error
from .job import Job


def _release(job: Job, buffers: list[Array], first: int) -> None:
    while len(buffers) > first:
        # Its registration may have failed, and the job may have.
        with contextlib.suppress(Error, ValueError):
            job.unregister(buffers.pop())


class LastingBuffers:
    """Buffers that come in the same order in every step, as DDP's buckets do. Dropping this unregisters them."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._buffers: list[Array] = []
        self._next = 0
        weakref.finalize(self, _release, job, self._buffers, 0).atexit = False

    def __reduce__(self) -> tuple[type[LastingBuffers], tuple[Job]]:
        """A copy of the owner has buffers of its own."""
        return LastingBuffers, (self._job,)

    def begin_step(self) -> None:
        self._next = 0

    def use(self, buffer: Array) -> None:
        """Register the step's next buffer. If that is a new one, the rest of the earlier series is released."""
        place = extent(buffer)
        if place is None:
            return
        index, self._next = self._next, self._next + 1
        if index < len(self._buffers) and extent(self._buffers[index]) == place:
            return
        _release(self._job, self._buffers, index)
        self._buffers.append(buffer)
        try:
            self._job.register(buffer)
        except Error as error:
            warnings.warn(f"tillite cannot register a buffer, so requests on it are slower: {error}", RuntimeWarning)
