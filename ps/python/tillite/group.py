"""Collectives and messages among some of a job's workers."""
from __future__ import annotations

import operator
import threading
from typing import TYPE_CHECKING, Iterable, Optional, Sequence

import numpy as np

from . import _memory
from ._memory import Array, Reduction, describe, destination, source
from .errors import InvalidArgument
from .request import Message, Request, nanoseconds

if TYPE_CHECKING:
    from .job import Job

# As `enum kind` in native/group.c.
_ALLREDUCE, _REDUCE, _REDUCE_SCATTER, _BROADCAST, _ALLGATHER, _GATHER, _SCATTER, _BARRIER, _SEND, _RECEIVE = range(10)


def _bytes_of(array: Array) -> int:
    return describe(array)[1] * _element_size(array)


def _element_size(array: Array) -> int:
    return int(array.itemsize if isinstance(array, np.ndarray) else array.element_size())


def _check(array: Array, like: Array, count: int, owner: str) -> None:
    dtype, own_count = describe(array)
    if dtype != describe(like)[0]:
        raise TypeError(f"{owner} must be {describe(like)[0]}, but it is {dtype}")
    if own_count != count:
        raise ValueError(f"{owner} must have {count} elements, but it has {own_count}")


class Group:
    """Some of a job's workers, in the order of `ranks`; by default all. Only its members make it, and none waits.

    The members must give the same ranks and name, and start the same collectives in the same order. `root`, `to` and
    `sender` are ranks in the group. Arrays count as flat. Each start_ method returns at once, and the request's wait()
    returns the output.
    """

    def __init__(self, job: Job, ranks: Optional[Iterable[int]] = None, name: str = "") -> None:
        self.job = job
        self.ranks = tuple(range(job.worker_count) if ranks is None else map(operator.index, ranks))
        if not self.ranks or not all(0 <= rank < job.worker_count for rank in self.ranks):
            raise InvalidArgument(f"a group's ranks are {self.ranks}; give some of 0 to {job.worker_count - 1}")
        self._native: object = job._native.open_group(name, np.array(self.ranks, np.intc))
        # Keeps close() from freeing the group while another thread starts a request.
        self._lock = threading.RLock()
        self.rank = self.ranks.index(job.rank)
        self.size = len(self.ranks)

    def close(self) -> None:
        """Free its shared memory, once its requests have ended. Closing the job does that too."""
        with self._lock:
            native, self._native = self._native, None
            if native is not None:
                self.job._native.close_group(native)

    def __deepcopy__(self, memo: object) -> Group:
        return self

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _handle(self) -> object:
        if self._native is None:
            raise InvalidArgument("the group is closed")
        return self._native

    def _start(self, kind: int, values: Optional[Array], out: Optional[Array], count: int, priority: int,
               timeout: Optional[float], rank: int = 0, codes: tuple[int, int] = (0, 0),
               returns: Optional[Array] = None) -> Request:
        lent_values = None if values is None else source(values)
        lent_out, staging = (None, None) if out is None else destination(out)
        with self._lock:
            native = self.job._native.start_in_group(self._handle(), kind, lent_values, lent_out, count, *codes, rank,
                                                     priority, nanoseconds(timeout))
        return (Message if kind == _RECEIVE else Request)(native, returns if out is None else out, staging)

    def start_allreduce(self, values: Array, op: Reduction = "sum", out: Optional[Array] = None, *,
                        compress: bool = False, priority: int = 0, timeout: Optional[float] = None) -> Request:
        """In place unless `out` is given. With `compress`, float32 crosses the network as bfloat16."""
        dtype, count = describe(values)
        if out is not None:
            _check(out, values, count, "the output of this allreduce")
        return self._start(_ALLREDUCE, values, values if out is None else out, count, priority, timeout,
                           codes=_memory.reduction_codes(dtype, op, compress))

    def start_reduce(self, values: Array, root: int, op: Reduction = "sum", out: Optional[Array] = None, *,
                     compress: bool = False, priority: int = 0, timeout: Optional[float] = None) -> Request:
        """As an allreduce, but only `root` gets the result."""
        dtype, count = describe(values)
        out = None if root != self.rank else values if out is None else out
        if out is not None:
            _check(out, values, count, "the output of this reduce")
        return self._start(_REDUCE, values, out, count, priority, timeout, root,
                           _memory.reduction_codes(dtype, op, compress))

    def start_reduce_scatter(self, values: Array, out: Array, op: Reduction = "sum", *, compress: bool = False,
                             priority: int = 0, timeout: Optional[float] = None) -> Request:
        """`values` has a block like `out` for each member. Member i gets the reduction of everyone's block i."""
        dtype, count = describe(out)
        _check(values, out, count * self.size, "the input of this reduce-scatter")
        return self._start(_REDUCE_SCATTER, values, out, count, priority, timeout,
                           codes=_memory.reduction_codes(dtype, op, compress))

    def start_broadcast(self, array: Array, root: int, *, priority: int = 0,
                        timeout: Optional[float] = None) -> Request:
        """Copy `root`'s array into every other member's."""
        values, out = (array, None) if root == self.rank else (None, array)
        return self._start(_BROADCAST, values, out, _bytes_of(array), priority, timeout, root, returns=array)

    def start_allgather(self, values: Array, out: Array, *, priority: int = 0,
                        timeout: Optional[float] = None) -> Request:
        """`out` gets every member's values, in rank order."""
        _check(out, values, describe(values)[1] * self.size, "the output of this allgather")
        return self._start(_ALLGATHER, values, out, _bytes_of(values), priority, timeout)

    def start_gather(self, values: Array, out: Optional[Array], root: int, *, priority: int = 0,
                     timeout: Optional[float] = None) -> Request:
        """As an allgather, but `out` is ignored except on `root`."""
        out = out if root == self.rank else None
        if root == self.rank:
            _check(out, values, describe(values)[1] * self.size, "the output of this gather")
        return self._start(_GATHER, values, out, _bytes_of(values), priority, timeout, root)

    def start_scatter(self, values: Optional[Array], out: Array, root: int, *, priority: int = 0,
                      timeout: Optional[float] = None) -> Request:
        """Member i gets block i of `root`'s values. The other members' `values` are ignored."""
        values = values if root == self.rank else None
        if root == self.rank:
            _check(values, out, describe(out)[1] * self.size, "the input of this scatter")
        return self._start(_SCATTER, values, out, _bytes_of(out), priority, timeout, root)

    def _part_sizes(self, array: Array, counts: Optional[Sequence[int]], side: str) -> list[int]:
        total = describe(array)[1]
        parts = [total // self.size] * self.size if counts is None else list(map(operator.index, counts))
        if len(parts) != self.size or min(parts) < 0 or sum(parts) != total:
            raise ValueError(f"the {side} of this all-to-all has {total} elements, which do not make {self.size} "
                             + ("equal parts" if counts is None else f"parts of {parts}"))
        return [count * _element_size(array) for count in parts]

    def start_alltoall(self, values: Array, out: Array, send_counts: Optional[Sequence[int]] = None,
                       receive_counts: Optional[Sequence[int]] = None, *, priority: int = 0,
                       timeout: Optional[float] = None) -> Request:
        """Send the next send_counts[i] elements to member i, and get receive_counts[i] from it. None: equal parts."""
        _check(out, values, describe(out)[1], "the output of this all-to-all")
        sizes = self._part_sizes(values, send_counts, "input") + self._part_sizes(out, receive_counts, "output")
        lent_out, staging = destination(out)
        with self._lock:
            return Request(self.job._native.start_alltoall(self._handle(), source(values), lent_out,
                                                           np.array(sizes, np.uintp), priority, nanoseconds(timeout)),
                           out, staging)

    def start_barrier(self, *, priority: int = 0, timeout: Optional[float] = None) -> Request:
        """It ends once every member has started it."""
        return self._start(_BARRIER, None, None, 0, priority, timeout)

    def start_send(self, values: Array, to: int, tag: int = 0, *, priority: int = 0,
                   timeout: Optional[float] = None) -> Request:
        """Leave the array's bytes for member `to`. It ends without waiting for them to be received."""
        return self._start(_SEND, values, None, _bytes_of(values), priority, timeout, to, (tag, 0))

    def start_receive(self, out: Array, sender: Optional[int] = None, tag: int = 0, *, priority: int = 0,
                      timeout: Optional[float] = None) -> Message:
        """The next message with that tag from `sender`, or from anyone. It must have the size of `out`."""
        if sender is not None and sender < 0:
            raise InvalidArgument(f"the group has no member {sender}; to receive from anyone, give None")
        request = self._start(_RECEIVE, None, out, _bytes_of(out), priority, timeout, -1 if sender is None else sender,
                              (tag, 0))
        assert isinstance(request, Message)
        return request
