"""Following a backward pass: the row gradients that it makes, and what is done with them when it ends."""
from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import weakref
import zlib
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, NamedTuple, Optional, Sequence

import numpy as np
import torch

from ._torch_prefetch import resume_prefetches
from .errors import InvalidArgument
from .job import Job
from .request import Request
from .table import SparseTable

if TYPE_CHECKING:
    from ._torch_modules import ServerRows


class RowGradients(NamedTuple):
    """`values[i]` is a gradient of the row of `ids[i]`. An id may be repeated."""

    ids: torch.Tensor
    values: torch.Tensor


def concatenate(parts: Sequence[RowGradients]) -> RowGradients:
    return parts[0] if len(parts) == 1 else RowGradients(*map(torch.cat, zip(*parts)))


def sum_repeats(gradients: RowGradients) -> RowGradients:
    ids, places = torch.unique(gradients.ids, return_inverse=True)
    sums = gradients.values.new_zeros(len(ids), gradients.values.shape[1])
    return RowGradients(ids, sums.index_add_(0, places, gradients.values))


def no_gradients(table: SparseTable) -> RowGradients:
    return RowGradients(torch.empty(0, dtype=torch.int64),
                        torch.empty(0, table.row_length, dtype=getattr(torch, table.dtype)))


def is_finite(values: torch.Tensor) -> bool:
    # The sum is quicker, but may overflow.
    return math.isfinite(values.sum()) or bool(values.isfinite().all())


def not_finite(names: Iterable[str]) -> InvalidArgument:
    tables = ", ".join(f'"{name}"' for name in names)
    return InvalidArgument(f"the gradients of {tables} hold a NaN or an infinity, and were not pushed; "
                           "with a GradScaler, let it step a tillite.torch.ServerOptimizer")


def after_backward(callback: Callable[[], object]) -> bool:
    """Call it when the innermost running backward pass succeeds. Returns False if none is running."""
    try:
        torch.autograd.Variable._execution_engine.queue_callback(callback)
    except RuntimeError:
        return False
    return True


def may_be_recomputing() -> bool:
    """A cheap test to make before after_backward(), whose failure takes over 0.5 ms in PyTorch 1.13."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "backward":
        frame = frame.f_back
    return frame is not None


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


class BackwardPass:
    """One call of backward(), with those that reentrant checkpointing nests in it.

    Only the autograd engine keeps it alive, so the gradients of a pass that fails are dropped with it.
    """

    def __init__(self, gradients: dict[str, list[RowGradients]]) -> None:
        self.gradients = gradients
        """By table name."""
        self.computed: dict[ServerRows, list[RowGradients]] = {}
        """Gradients that do not count yet, because torch.autograd.grad() computes them too."""
        self.reached: dict[str, ServerRows] = {}
        """For each table that has gained a gradient in this pass, the module that it came through."""
        self.is_through_ddp = False
        self.is_under_ddp_no_sync = False
        self.is_on_every_worker = False
        """The DDP hook has run, so every worker is in this pass or stands in for it."""


class Collector:
    """Collects the gradients of some modules, and calls _finish() once for each backward pass."""

    def __init__(self, job: Job, modules: Sequence[ServerRows]) -> None:
        self.job = job
        self.modules = list(modules)
        self._modules_by_table = {module.table.name: module for module in modules}
        self._tables = {module.table.name: module.table for module in modules}
        self._tag = zlib.crc32("\0".join(self._tables).encode())
        self._held: dict[str, list[RowGradients]] = {}
        self._running: Optional[weakref.ref[BackwardPass]] = None
        self._stand_in_pushes: dict[str, Request] = {}
        for module in modules:
            module._collector = self

    def running_pass(self) -> Optional[BackwardPass]:
        """The pass, which ends with the backward() that first asked for it. None outside backward()."""
        running = self._running() if self._running else None
        if running is None:
            running = BackwardPass(self._held)
            if not after_backward(functools.partial(self._end, running)):
                return None
            self._running, self._held = weakref.ref(running), {}
        return running

    def _end(self, running: BackwardPass) -> None:
        self._running = None
        with torch.no_grad():
            self._finish(running)

    def _finish(self, running: BackwardPass) -> None:
        raise NotImplementedError

    def stand_in(self) -> None:
        """On a worker that has run out of data under DDP's join(): take part in one step of the others."""
        raise NotImplementedError

    def _start_empty_pushes(self, tables: Iterable[SparseTable]) -> None:
        """They are not awaited now, as the others may need this worker for a collective of DDP's before they push."""
        for table in tables:
            if table.consistency != "async":
                if earlier := self._stand_in_pushes.pop(table.name, None):
                    earlier.wait()
                self._stand_in_pushes[table.name] = table.start_push(*no_gradients(table))

    def _gather(self, numbers: Sequence[int]) -> np.ndarray:
        """A row of numbers from each worker."""
        rows = self.job.allgather(np.array([self._tag, *numbers], np.int64))
        if (rows[:, 0] != self._tag).any():
            raise RuntimeError("the workers' backward passes reach different server embeddings first; "
                               "give all of a model's embeddings to one ServerOptimizer")
        return rows[:, 1:]


def follow_no_sync(model: torch.nn.parallel.DistributedDataParallel, modules: Sequence[ServerRows]) -> None:
    """Tell each backward pass whether its forward pass ran under the model's no_sync()."""
    model.register_forward_hook(_NoSyncFollower(modules))


class _NoSyncFollower:
    def __init__(self, modules: Sequence[ServerRows]) -> None:
        self.modules = modules

    def __call__(self, model: Any, inputs: object, outputs: object) -> None:
        for output in _tensors_in(outputs):
            if output.grad_fn is not None:
                output.register_hook(functools.partial(self._begin, not model.require_backward_grad_sync))

    def _begin(self, is_under_no_sync: bool, gradient: object) -> None:
        for collector in collectors_of(self.modules):
            if running := collector.running_pass():
                running.is_through_ddp, running.is_under_ddp_no_sync = True, is_under_no_sync


def collectors_of(modules: Iterable[ServerRows]) -> Iterable[Collector]:
    return dict.fromkeys(module._collector for module in modules)


# In rising order, so that the greatest over the workers decides.
_NO_GRADIENT, _FINITE, _NOT_FINITE = range(3)


class BackwardStepper(Collector):
    """Makes each backward pass one step of its modules' tables."""

    def _finish(self, running: BackwardPass) -> None:
        ready = {}
        for name, parts in running.gradients.items():
            module = running.reached.get(name) or self._modules_by_table[name]
            is_due = name in running.reached or running.is_on_every_worker
            if not is_due or running.is_under_ddp_no_sync or module._is_under_no_sync:
                self._held[name] = parts
            else:
                ids, values = concatenate(parts)
                dtype = getattr(torch, self._tables[name].dtype)
                ready[name] = RowGradients(ids, values if values.dtype == dtype else values.to(dtype))
        # A collection's gradients are parts of one tensor, which is quicker to test at once.
        wholes = {values if values._base is None else values._base for _, values in ready.values()}
        are_finite = all(map(is_finite, wholes))
        states = {name: _FINITE if are_finite or is_finite(values) else _NOT_FINITE
                  for name, (_, values) in ready.items()}
        is_agreed = running.is_on_every_worker and self._has_waiting_workers()
        if is_agreed:
            states = self._agree(states)
        refused = [name for name, state in states.items() if state == _NOT_FINITE]
        if refused and (is_agreed or not self._has_waiting_workers()):
            states = {}
        for name in states:
            table = self._tables[name]
            if name in ready and not refused:
                gradients = ready[name]
            elif table.consistency != "async":
                gradients = no_gradients(table)
            else:
                continue
            # Queued behind the other embeddings' pushes, so that they overlap and their order cannot deadlock.
            after_backward(table.start_push(*gradients).wait)
        resume_prefetches()
        if refused:
            after_backward(functools.partial(after_backward, functools.partial(_raise, not_finite(refused))))

    def _has_waiting_workers(self) -> bool:
        return self.job.worker_count > 1 and any(table.consistency != "async" for table in self._tables.values())

    def _agree(self, states: dict[str, int]) -> dict[str, int]:
        """The state of each table for which any worker has a gradient."""
        agreed = self._gather([states.get(name, _NO_GRADIENT) for name in self._tables]).max(0)
        return {name: state for name, state in zip(self._tables, agreed) if state != _NO_GRADIENT}

    def stand_in(self) -> None:
        if self._has_waiting_workers():
            states = self._agree({})
            if _NOT_FINITE not in states.values():
                self._start_empty_pushes(self._tables[name] for name in states)


def _raise(error: Exception) -> None:
    raise error
