"""Threads that finish requests which nobody waits for, such as those behind a future."""
from __future__ import annotations

import atexit
import os
import queue
import threading
from typing import Callable

_IDLE_SECONDS = 10
_EXIT_SECONDS = 2


class _Pool:
    """Each task gets a thread at once, because a task may wait for a later one.

    The standard executor will not do: its threads are joined before the job is closed, and so could wait for ever.
    """

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._idle = self._busy = 0

    def run(self, task: Callable[[], object]) -> None:
        with self._changed:
            if self._idle:
                self._idle -= 1
            else:
                threading.Thread(target=self._serve, name="tillite", daemon=True).start()
            self._busy += 1
            self._tasks.put(task)

    def _serve(self) -> None:
        while True:
            try:
                self._tasks.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                with self._changed:
                    if self._idle:
                        self._idle -= 1
                        return
                continue
            with self._changed:
                self._busy -= 1
                self._idle += 1
                self._changed.notify_all()

    def drain(self) -> None:
        """A thread that is inside PyTorch when the interpreter ends would abort the process."""
        with self._changed:
            self._changed.wait_for(lambda: not self._busy, _EXIT_SECONDS)


def _reset() -> None:
    global _pool
    _pool = _Pool()


_pool = _Pool()
os.register_at_fork(after_in_child=_reset)
atexit.register(lambda: _pool.drain())


def in_background(task: Callable[[], object]) -> None:
    """`task` must not raise."""
    _pool.run(task)
