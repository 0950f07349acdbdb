"""The torch.distributed backend "tillite": each call becomes requests on a tillite.Group."""
from __future__ import annotations

import collections
import contextlib
import datetime
import inspect
import itertools
import math
import weakref
from typing import Any, Callable, Optional, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ._torch_jobs import job_of_group
from ._torch_staging import Stager
from ._torch_work import Work
from .errors import Error
from .group import Group
from .job import Job

NAME = "tillite"
_REDUCTIONS = {"SUM": "sum", "AVG": "mean", "PRODUCT": "product", "MIN": "min", "MAX": "max", "BAND": "band",
               "BOR": "bor", "BXOR": "bxor"}
# PyTorch 2 warns unless it is told whether to check a sparse tensor's indices.
_UNCHECKED = {} if torch.__version__.startswith("1.") else {"check_invariants": False}
# PyTorch's C++ may still come for a work that has ended. It does so within this many later calls.
_KEPT_WORKS = 64


def _reduction(options: Any) -> Any:
    op = getattr(options, "reduceOp", options)
    for theirs, ours in _REDUCTIONS.items():
        if op is None or op == getattr(dist.ReduceOp, theirs):
            return ours
    raise ValueError(f"the tillite backend lacks this reduction; it has {', '.join(_REDUCTIONS)}")


def _only(tensors: Any) -> Any:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"the call has {len(tensors)} tensors, but the tillite backend takes one from each process")
    return tensors[0]


def _real(tensor: Tensor, op: str) -> Tensor:
    if not tensor.is_complex():
        return tensor
    if op not in ("sum", "mean"):
        raise ValueError(f"complex tensors have no {op}; they can be summed or averaged")
    return torch.view_as_real(tensor)


def _adjoining(tensors: Sequence[Tensor]) -> Optional[Tensor]:
    """A flat view of all of them, if they are consecutive parts of one tensor."""
    first, count = tensors[0], 0
    for tensor in tensors:
        if (tensor._base is None or tensor._base is not first._base or not tensor.is_contiguous()
                or tensor.storage_offset() != first.storage_offset() + count):
            return None
        count += tensor.numel()
    return first.detach().as_strided((count,), (1,))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    view = _adjoining(tensors)
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]) if view is None else view


def _room_for(tensors: Sequence[Tensor]) -> tuple[Tensor, Optional[Callable[[], None]]]:
    """A flat tensor to receive into, and what then copies its parts to `tensors`."""
    if (view := _adjoining(tensors)) is not None:
        return view, None
    counts = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_empty(sum(counts))

    def distribute() -> None:
        for tensor, part in zip(tensors, flat.split(counts)):
            tensor.copy_(part.view(tensor.shape))

    return flat, distribute


def _close_quietly(group: Group) -> None:
    # The job may have failed, or this may be a forked child.
    with contextlib.suppress(Error):
        group.close()


class ProcessGroup(dist.ProcessGroup):
    """PyTorch calls these methods by name, and some names differ between its releases."""

    def __init__(self, job: Job, group: Group, timeout: datetime.timedelta) -> None:
        super().__init__(group.rank, group.size)
        self.job, self.group = job, group
        self.stager = Stager()
        self._timeout = timeout.total_seconds()
        self._name = self._description = ""
        # Works that nobody has waited for, each with whether it is a collective. PyTorch 1.13's C++ does not keep the
        # Python half of a work alive, and would wait for ever without it.
        self._unused: dict[Work, bool] = {}
        self._counts_in_use: collections.deque[Work] = collections.deque(maxlen=_KEPT_WORKS)
        self._prune_at = 2 * _KEPT_WORKS
        self._before_coalescing: set[Work] = set()
        # PyTorch 1.13 never calls shutdown().
        weakref.finalize(self, _close_quietly, group).atexit = False

    def _seconds(self, options: Any) -> float:
        timeout = getattr(options, "timeout", None)
        return timeout.total_seconds() if timeout and timeout.days >= 0 else self._timeout

    def _work(self, requests: Sequence[Any], outputs: Sequence[Tensor], finish: Optional[Callable[[], None]] = None,
              is_collective: bool = True) -> Work:
        if len(self._unused) >= self._prune_at:
            for old in list(self._unused)[:-_KEPT_WORKS]:
                if old.is_completed():
                    self._forget(old)
            self._prune_at = 2 * max(_KEPT_WORKS, len(self._unused))
        work = Work(requests, list(outputs), finish, self._forget)
        self._unused[work] = is_collective
        return work

    def _forget(self, work: Work) -> None:
        self._unused.pop(work, None)
        # Under join(), DDP's C++ waits for a count of the ranks, and only then asks for its future.
        if len(work.outputs) == 1 and work.outputs[0].numel() == 1:
            self._counts_in_use.append(work)

    def _all(self, works: Sequence[Work], outputs: Sequence[Tensor],
             finish: Optional[Callable[[], None]] = None) -> Work:
        for work in works:
            self._forget(work)
        return self._work(works, outputs, finish)

    def _check_list(self, call: str, tensors: Sequence[Tensor], like: Tensor, is_even: bool = True) -> None:
        if len(tensors) != self.group.size:
            raise ValueError(f"{call} has a list of {len(tensors)} tensors, but the group has {self.group.size} ranks")
        for tensor in tensors:
            if tensor.dtype != like.dtype or (is_even and tensor.numel() != like.numel()):
                raise ValueError(f"{call} has a tensor of {like.dtype} and shape {tuple(like.shape)}, but one in its "
                                 f"list is of {tensor.dtype} and shape {tuple(tensor.shape)}")

    def _start_blocks(self, start: Callable[..., Any], values: Optional[Tensor], out: Optional[Tensor], length: int,
                      options: Any, *arguments: Any) -> Any:
        """Start a collective in which each rank has a block of `length` elements."""
        timeout = self._seconds(options)
        return self.stager.start(lambda values, out: start(values, out, *arguments, timeout=timeout), values, out,
                                 length, self.group.size)

    # Reductions

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor, op, timeout = _only(tensors), _reduction(opts), self._seconds(opts)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, op, opts)
        real = _real(tensor, op)
        request = self.stager.start(lambda values, _: self.group.start_allreduce(values, op, timeout=timeout), real,
                                    real, real.numel())
        return self._work([request], [tensor])

    def _allreduce_sparse(self, tensor: Tensor, op: str, opts: Any) -> Work:
        """Every rank gets all ranks' entries, and adds them up. The call waits until it knows how many there are."""
        if op != "sum":
            raise ValueError(f"sparse tensors can only be summed, and the reduction is {op}")
        own, size = tensor.detach().coalesce(), self.group.size
        layouts = torch.empty(size, 2 + own.dim(), dtype=torch.int64, device="cpu")
        self.all_gather_single(layouts, layouts.new_tensor([len(own.values()), own.sparse_dim(), *own.shape]),
                               opts).wait()
        if (layouts[:, 1:] != layouts[0, 1:]).any():
            raise ValueError(f"the ranks sum sparse tensors of different shapes: {layouts[:, 2:].tolist()}")
        longest, gathered, works = int(layouts[:, 0].max()), [], []
        for part in (own.indices().T, own.values()):
            gathered.append(part.new_zeros(size, longest, *part.shape[1:]))
            gathered[-1][self.group.rank, :len(part)] = part
            works.append(self.all_gather_single(gathered[-1], gathered[-1][self.group.rank], opts))

        def add_up() -> None:
            is_real = (torch.arange(longest, device="cpu") < layouts[:, :1]).to(own.device)
            indices, values = (part[is_real] for part in gathered)
            tensor.copy_(torch.sparse_coo_tensor(indices.T, values, own.shape, **_UNCHECKED).coalesce())

        return self._all(works, [tensor], add_up)

    def reduce(self, tensors: Any, opts: Any) -> Work:
        tensor, op, root, timeout = _only(tensors), _reduction(opts), opts.rootRank, self._seconds(opts)
        real = _real(tensor, op)
        request = self.stager.start(lambda values, _: self.group.start_reduce(values, root, op, timeout=timeout), real,
                                    real if root == self.group.rank else None, real.numel())
        return self._work([request], [tensor])

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        op = _reduction(opts)
        out = _real(output, op)
        return self._work([self._start_blocks(self.group.start_reduce_scatter, _real(input, op), out, out.numel(), opts,
                                              op)], [output])

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        self._check_list("reduce_scatter", _only(inputs), _only(outputs))
        return self.reduce_scatter_single(outputs[0], _joined(inputs[0]), opts)

    # Copies

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        tensor, root, timeout = _only(tensors), getattr(opts, "rootRank", opts or 0), self._seconds(opts)
        request = self.stager.start(
            lambda values, out: self.group.start_broadcast(out if values is None else values, root, timeout=timeout),
            *((tensor, None) if root == self.group.rank else (None, tensor)), tensor.numel())
        return self._work([request], [tensor])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._work([self._start_blocks(self.group.start_allgather, input, output, input.numel(), opts)],
                          [output])

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        tensors, own = _only(outputs), _only(inputs)
        self._check_list("all_gather", tensors, own)
        flat, finish = _room_for(tensors)
        return self._work([self._start_blocks(self.group.start_allgather, own, flat, own.numel(), opts)], tensors,
                          finish)

    def gather(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        own, tensors, flat, finish = _only(inputs), [], None, None
        if opts.rootRank == self.group.rank:
            self._check_list("gather", tensors := _only(outputs), own)
            flat, finish = _room_for(tensors)
        return self._work([self._start_blocks(self.group.start_gather, own, flat, own.numel(), opts, opts.rootRank)],
                          tensors, finish)

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        own, flat = _only(outputs), None
        if opts.rootRank == self.group.rank:
            self._check_list("scatter", _only(inputs), own)
            flat = _joined(inputs[0])
        return self._work([self._start_blocks(self.group.start_scatter, flat, own, own.numel(), opts, opts.rootRank)],
                          [own])

    def _start_alltoall(self, values: Tensor, out: Tensor, sent: list[int], received: list[int], opts: Any) -> Any:
        timeout = self._seconds(opts)
        if values.numel() and values.data_ptr() == out.data_ptr():
            values = values.detach().clone()
        return self.stager.start(
            lambda values, out: self.group.start_alltoall(values, out, sent, received, timeout=timeout), values, out)

    def _counts(self, tensor: Tensor, rows: Optional[Sequence[int]]) -> list[int]:
        size, length = self.group.size, len(tensor)
        if not rows and length % size:
            raise ValueError(f"all_to_all_single cannot split {length} rows evenly among {size} ranks; give the sizes")
        rows = rows or [length // size] * size
        if len(rows) != size or sum(rows) != length or min(rows) < 0:
            raise ValueError(f"the sizes {list(rows)} do not split a tensor of {length} rows among {size} ranks")
        return [int(count) * math.prod(tensor.shape[1:]) for count in rows]

    def all_to_all_single(self, output: Tensor, input: Tensor, output_split_sizes: Optional[Sequence[int]] = None,
                          input_split_sizes: Optional[Sequence[int]] = None, opts: Any = None) -> Work:
        counts = self._counts(input, input_split_sizes), self._counts(output, output_split_sizes)
        return self._work([self._start_alltoall(input, output, *counts, opts)], [output])

    def alltoall(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None) -> Work:
        for tensors in (inputs, outputs):
            self._check_list("all_to_all", tensors, inputs[0], is_even=False)
        flat, finish = _room_for(outputs)
        sent, received = ([tensor.numel() for tensor in tensors] for tensors in (inputs, outputs))
        return self._work([self._start_alltoall(_joined(inputs), flat, sent, received, opts)], outputs, finish)

    def barrier(self, opts: Any = None) -> Work:
        """As on Gloo, it ends after the collectives that were started before it."""
        earlier = [work for work, is_collective in list(self._unused.items()) if is_collective]
        request = self.stager.start(lambda *_: self.group.start_barrier(timeout=self._seconds(opts)), None, None)

        def complete_earlier() -> None:
            for work in earlier:
                work.complete()

        return self._work([request], [], complete_earlier, is_collective=False)

    # Several tensors in one call

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        return self._all([self.allreduce(tensor, opts) for tensor in tensors], tensors)

    def allgather_coalesced(self, outputs: Sequence[Any], inputs: Sequence[Tensor], opts: Any = None) -> Work:
        if any(len(tensors) != len(inputs) for tensors in outputs):
            raise ValueError(f"all_gather_coalesced has {len(inputs)} inputs, so each rank's list needs as many")
        return self._all([self.allgather([tensors], own, opts) for tensors, own in zip(zip(*outputs), inputs)],
                         list(itertools.chain(*outputs)))

    def all_gather_single_coalesced(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor],
                                    opts: Any = None) -> Work:
        return self._all([self.all_gather_single(*pair, opts) for pair in zip(outputs, inputs)], outputs)

    def reduce_scatter_single_coalesced(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor],
                                        opts: Any = None) -> Work:
        return self._all([self.reduce_scatter_single(*pair, opts) for pair in zip(outputs, inputs)], outputs)

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # Point to point

    def send(self, tensors: Any, to: int, tag: int = 0) -> Work:
        request = self.stager.start(lambda values, _: self.group.start_send(values, to, tag, timeout=self._timeout),
                                    _only(tensors), None)
        return self._work([request], tensors, is_collective=False)

    def recv(self, tensors: Any, sender: Optional[int], tag: int = 0) -> Work:
        request = self.stager.start(lambda _, out: self.group.start_receive(out, sender, tag, timeout=self._timeout),
                                    None, _only(tensors))
        return self._work([request], tensors, is_collective=False)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    # What PyTorch asks of every group. Its own versions would pass the call on to a backend in C++.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name, group_desc = property(getGroupName), property(getGroupDesc)
    _set_group_name, _set_group_desc = setGroupName, setGroupDesc
    supports_coalescing = supports_splitting = False

    def _get_backend(self, device: object) -> ProcessGroup:
        return self

    def _start_coalescing(self, *unused: object) -> None:
        self._before_coalescing = set(self._unused)

    def _end_coalescing(self, *unused: object) -> Work:
        """An earlier work, such as a receive, may end only after the caller has waited for this one."""
        earlier, self._before_coalescing = self._before_coalescing, set()
        return Work([work for work in list(self._unused) if work not in earlier], [])

    def shutdown(self) -> None:
        """The job stays open until the program ends, for its tables and for the next process group."""
        _close_quietly(self.group)


def _create(options: Any, unused_group_options: object) -> ProcessGroup:
    job, ranks = job_of_group(options)
    return ProcessGroup(job, Group(job, ranks, f"torch {options.group_id}"), options.timeout)


def register() -> None:
    """Make init_process_group("tillite") work. Importing tillite.torch does this, as does the wheel's entry point."""
    if NAME.upper() not in vars(dist.Backend):
        has_devices = "devices" in inspect.signature(dist.Backend.register_backend).parameters
        dist.Backend.register_backend(NAME, _create, extended_api=True,
                                      **({"devices": ["cpu", "cuda"]} if has_devices else {}))
