"""A worker's place in a job: joining, collectives and checkpoints."""
from __future__ import annotations

import atexit
import contextlib
import os
import sys
from typing import Any, Callable, Optional, Union

import numpy as np

from . import _core, _memory
from ._attached import Attached, Stateful
from ._memory import Array, Reduction, check, describe, destination, source
from .errors import Error, InvalidArgument
from .request import Receipt, Request, nanoseconds

Setting = Union[str, int, float, bool, "os.PathLike[str]"]

# With the process that opened each, since a forked child cannot use its parent's.
_open_jobs: dict[Job, int] = {}


def open_jobs() -> list[Job]:
    """This process's jobs that have not been closed, oldest first."""
    return [job for job, process in list(_open_jobs.items()) if process == os.getpid()]


def _setting_text(value: Setting) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return np.format_float_positional(value, trim="-")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _open(settings: dict[str, Setting], roles: int = 0, caller: str = "Job") -> _core.Job:
    try:
        return _core.open({name.replace("_", "-"): _setting_text(value) for name, value in settings.items()}, roles)
    except Error as error:
        # The library blames a setting that a program has set on the command-line flag of that name.
        for name in settings:
            error.args = (str(error).replace(f"--{name.replace('_', '-')}:", f"{caller}({name}=...):"),)
        raise


class Job:
    """Join the job that the launcher describes, and wait for its other nodes.

    Keywords are settings, such as `checkpoint_dir="saved"`, and win over TILLITE_* variables. Any thread may use
    the job. Leaving its `with` block, or the program, closes it. Leaving by an error fails the whole job or, if
    that is elastic, this worker alone.

    If init_process_group("tillite") has already joined the job, Job() returns that one.

    `server_count` is how many servers the job started with. With replicas, they may come and go.
    """

    _is_shared = False

    def __new__(cls, **settings: Setting) -> Job:
        shared = [job for job in open_jobs() if job._is_shared and isinstance(job, cls)]
        if not shared or "scheduler" in settings:
            return super().__new__(cls)
        for name, value in settings.items():
            if os.environ.get(variable := f"TILLITE_{name.upper()}") != _setting_text(value):
                raise InvalidArgument(f'Job({name}=...) comes too late, as init_process_group("tillite") has joined '
                                      f"the job; set {variable} or, under a launcher, make the Job before that call")
        return shared[-1]

    def __init__(self, **settings: Setting) -> None:
        if self._is_shared:
            return
        self._native = _open(settings)
        self._registered: dict[tuple[int, int], Array] = {}
        _open_jobs[self] = os.getpid()
        atexit.register(self._close_at_exit)
        self._close_with_its_process()
        self.rank, self.worker_count, self.server_count, self.restored_position = self._native.place()
        self._attached = Attached(self._native, self.rank)

    def close(self) -> None:
        """Finish this process's requests and leave. Raises the job's failure, if it has one."""
        atexit.unregister(self._close_at_exit)
        _open_jobs.pop(self, None)
        self._native.close()
        self._registered.clear()

    def abort(self, reason: str) -> None:
        """Fail the whole job, with `reason` in every node's error, and close it."""
        self._close_after(self._native.abort, reason)

    def _close_after(self, report: Callable[[str], None], reason: str) -> None:
        report(reason.replace("\0", " ").encode(errors="replace").decode())
        with contextlib.suppress(Error):
            self.close()

    def __deepcopy__(self, memo: object) -> Job:
        return self

    def __enter__(self) -> Job:
        return self

    def __exit__(self, kind: object, error: Optional[BaseException], traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._close_after(self._native.fail, f"{type(error).__name__}: {error}")

    def _close_at_exit(self) -> None:
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if uncaught is None:
            self._native.close_at_exit()
        else:
            self.__exit__(None, uncaught, None)

    def _close_with_its_process(self) -> None:
        """A process that multiprocessing has forked runs no exit handlers but that module's."""
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing and multiprocessing.parent_process():
            from multiprocessing.util import Finalize
            Finalize(None, lambda: self.__exit__(*sys.exc_info()), exitpriority=0)

    def barrier(self) -> None:
        """Wait until every worker has called it."""
        self._native.barrier()

    def latency(self, quantile: float) -> float:
        """The time in seconds that this share of the finished requests did not exceed."""
        return self._native.latency(quantile) / 1e9

    # Registered memory

    def register(self, array: Array) -> None:
        """Let the NIC move a contiguous CPU array, or any part of it, without a copy.

        The job keeps the array alive until unregister() or close(). It must not be resized meanwhile.
        """
        place = _memory.extent(array)
        if place is None:
            raise ValueError("only a contiguous array in the CPU's memory, and not an empty one, can be registered")
        address, size = place
        if any(address < other + length and other < address + size for other, length in list(self._registered)):
            raise InvalidArgument("the array overlaps one that is registered; unregister that first")
        self._native.register(address, size)
        # A detached tensor keeps the memory even if the original is pointed elsewhere.
        self._registered[place] = array.detach() if _memory.is_tensor(array) else array

    def unregister(self, array: Array) -> None:
        """Undo register(). No running request may be using the array."""
        place = _memory.extent(array)
        if place is None or place not in self._registered:
            raise ValueError("the array is not registered; pass the one that register() was given")
        self._native.unregister(place[0])
        del self._registered[place]

    # Checkpoints

    def attach(self, /, *, strict: bool = True, **objects: Stateful) -> bool:
        """Save these objects' state_dict() with every checkpoint, at the same step as the tables.

        If the job resumed, their load_state_dict() is called at once, and it returns True. The keywords must then be
        those that were saved, unless `strict` is False. Checkpoints by timer or SIGTERM take the state in step().
        """
        return self._attached.add(objects, strict)

    def step(self, position: bytes = b"") -> None:
        """End a training step. After a restart, `restored_position` is what the checkpoint's step was given."""
        self._attached.check_complete()
        self._native.step(position)

    def checkpoint(self) -> None:
        """Called by every worker between two steps: save the tables and what is attached, and wait for the disk."""
        self._native.checkpoint()

    def begin_checkpoint(self) -> None:
        """Ask, from any one worker, for a checkpoint at the next step that all can stop at."""
        self._native.checkpoint_begin()

    def wait_for_checkpoint(self) -> None:
        self._native.checkpoint_wait()

    # Collectives: every worker starts the same ones in the same order.

    def start_allreduce(self, values: Array, op: Reduction = "sum", out: Optional[Array] = None, *,
                        compress: bool = False, priority: int = 0, timeout: Optional[float] = None) -> Request:
        dtype, count = describe(values)
        codes = _memory.reduction_codes(dtype, op, compress)
        if out is None:
            out = values
        else:
            check(out, dtype, values.shape, "this allreduce")
        lent_out, staging = destination(out)
        return Request(self._native.start_allreduce(source(values), lent_out, count, *codes, priority,
                                                    nanoseconds(timeout)), out, staging)

    def allreduce(self, values: Array, op: Reduction = "sum", out: Optional[Array] = None, *, compress: bool = False,
                  priority: int = 0, timeout: Optional[float] = None) -> Array:
        """Reduce over all workers, in place unless `out` is given. `compress` sends float32 as bfloat16."""
        return self.start_allreduce(values, op, out, compress=compress, priority=priority, timeout=timeout).wait()

    def start_broadcast(self, array: Array, root: int = 0, *, priority: int = 0,
                        timeout: Optional[float] = None) -> Request:
        describe(array)
        lent_values = source(array) if root == self.rank else None
        lent_out, staging = (None, None) if root == self.rank else destination(array)
        return Request(self._native.start_broadcast(lent_values, lent_out, root, priority, nanoseconds(timeout)),
                       array, staging)

    def broadcast(self, array: Array, root: int = 0, *, priority: int = 0, timeout: Optional[float] = None) -> Array:
        """Copy worker `root`'s array into every other worker's."""
        return self.start_broadcast(array, root, priority=priority, timeout=timeout).wait()

    def start_allgather(self, values: Array, out: Optional[Array] = None, *, priority: int = 0,
                        timeout: Optional[float] = None) -> Request:
        dtype, _ = describe(values)
        shape = (self.worker_count, *values.shape)
        if out is None:
            out = _memory.empty(shape, dtype, values)
        check(out, dtype, shape, "this allgather")
        lent_out, staging = destination(out)
        return Request(self._native.start_allgather(source(values), lent_out, priority, nanoseconds(timeout)),
                       out, staging)

    def allgather(self, values: Array, out: Optional[Array] = None, *, priority: int = 0,
                  timeout: Optional[float] = None) -> Array:
        """Every worker's values, stacked in rank order."""
        return self.start_allgather(values, out, priority=priority, timeout=timeout).wait()

    # Named tensors

    def start_send(self, to: int, name: str, values: Array, *, priority: int = 0,
                   timeout: Optional[float] = None) -> Request:
        describe(values)
        return Request(self._native.start_send(to, name, source(values), priority, nanoseconds(timeout)))

    def send(self, to: int, name: str, values: Array, *, priority: int = 0, timeout: Optional[float] = None) -> None:
        """Leave an array's bytes for worker `to`."""
        self.start_send(to, name, values, priority=priority, timeout=timeout).wait()

    def start_receive(self, sender: int, name: str, dtype: Any = "uint8", *, priority: int = 0,
                      timeout: Optional[float] = None) -> Request:
        element = np.dtype(_memory.dtype_name(dtype))
        return Receipt(self._native.start_receive(sender, name, priority, nanoseconds(timeout)), element)

    def receive(self, sender: int, name: str, dtype: Any = "uint8", *, priority: int = 0,
                timeout: Optional[float] = None) -> Array:
        """The next array of that name from `sender`, as a flat NumPy array of whatever length it has."""
        return self.start_receive(sender, name, dtype, priority=priority, timeout=timeout).wait()
