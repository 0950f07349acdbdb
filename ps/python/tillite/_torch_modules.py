"""Embedding modules whose rows live on the servers."""
from __future__ import annotations

import contextlib
import copy
import hashlib
import warnings
import weakref
from typing import Any, Callable, Iterator, Optional, Sequence, TypeVar

import torch
from torch.nn import functional

from ._torch_backward import BackwardStepper, Collector, RowGradients, may_be_recomputing
from .job import Job
from .options import Normal, Optimizer
from .table import SparseTable

_Module = TypeVar("_Module", bound="ServerRows")

_warned_jobs: weakref.WeakSet[Job] = weakref.WeakSet()
# Modules of one table share a stepper, so that they make one step together, as tied weights do.
_steppers: weakref.WeakValueDictionary[tuple[object, int], BackwardStepper] = weakref.WeakValueDictionary()


def seed_of(name: str) -> int:
    """The same on every worker and in every release."""
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:8], "little")


def _open_table(job: Job, name: str, row_length: int, options: dict[str, Any]) -> SparseTable:
    if "seed" in options:
        return SparseTable(job, name, row_length, **options)
    saved = job._native.restored_seed(name)
    return SparseTable(job, name, row_length, seed=seed_of(name) if saved is None else saved, **options)


class _Lookup(torch.autograd.Function):
    """Makes pulled rows depend on the module's leaf tensor, and hands their gradient to the module."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, module: ServerRows, ids: torch.Tensor, create: bool) -> torch.Tensor:
        ctx.module, ctx.ids = module, ids
        return module._pull(ids, create)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Optional[torch.Tensor], None, None, None]:
        return ctx.module._note_gradient(RowGradients(ctx.ids.long(), gradient.detach().clone())), None, None, None


class ServerRows(torch.nn.Module):
    """Pulls the rows that a batch uses, and gives their gradients to its collector.

    A leaf tensor with no elements stands for the table in autograd, and has its `requires_grad` and the output's type.
    A ServerOptimizer makes it the parameter `rows`, so that what is done to a model's parameters reaches it. Until then
    the module must have no parameters: programs rely on that, as in the saved states of their optimizers.
    """

    _collector: Collector

    def __init__(self, job: Job, name: str, embedding_dim: int, optimizer: Optimizer, *,
                 padding_idx: Optional[int] = None, **table_options: Any) -> None:
        super().__init__()
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        self.table = _open_table(job, name, embedding_dim,
                                 {"optimizer": optimizer, "initializer": Normal(), "average": True, **table_options})
        empty = torch.empty(0, dtype=getattr(torch, self.table.dtype))
        # None once the leaf is a parameter.
        self._plain_leaf: Optional[torch.Tensor] = empty.requires_grad_(empty.is_floating_point())
        self._job = job
        self._padding_row = torch.zeros(embedding_dim, dtype=empty.dtype)
        self._is_under_no_sync = False
        self._is_hooked = False
        self._has_trained = False
        # The parameter that a ServerOptimizer wants used from the next lookup on. The list keeps it unregistered.
        self._next_rows: list[torch.nn.Parameter] = []
        key = self.table._identity
        self._collector = _steppers.get(key) or _steppers.setdefault(key, BackwardStepper(job, [self]))

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def load(self, weight: torch.Tensor, *, overwrite: bool = False) -> None:
        """Called by every worker: make worker 0's `weight` the rows of the ids from 0.

        A table that was restored from a checkpoint keeps its rows, unless `overwrite` is set or training has resumed.
        """
        has_padding = self.padding_idx is not None and weight is not None and 0 <= self.padding_idx < len(weight)
        # A slower worker may still be reading the old rows.
        self._job.barrier()
        if self._job.rank == 0 and (overwrite or self._has_trained or not self.table.restored):
            self.table.set(torch.arange(len(weight)), weight)
        elif self._job.rank == 0 and has_padding:
            self.table.set([self.padding_idx], weight[self.padding_idx])
        self._job.barrier()
        self.table._note_change()
        if has_padding:
            self.table.pull([self.padding_idx], self._padding_row)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keep the gradients of backward passes made here for the first one made afterwards, as DDP's does."""
        before, self._is_under_no_sync = self._is_under_no_sync, True
        try:
            yield
        finally:
            self._is_under_no_sync = before

    # Lookups

    @property
    def _leaf(self) -> torch.Tensor:
        return self.rows if self._plain_leaf is None else self._plain_leaf

    def _make_parameter(self) -> None:
        if self._plain_leaf is not None:
            self.rows = torch.nn.Parameter(self._plain_leaf.detach(), self._plain_leaf.requires_grad)
            self._plain_leaf = None

    @property
    def _steps_in_backward(self) -> bool:
        return isinstance(self._collector, BackwardStepper)

    @property
    def _makes_rows(self) -> bool:
        """False in evaluation, where making rows for unseen ids could evict trained ones."""
        return self.training or torch.is_grad_enabled()

    def _check_use(self) -> None:
        if torch.jit.is_tracing():
            raise RuntimeError(f'a trace would hold today\'s rows of "{self.table.name}" as constants; trace an '
                               "ordinary model, filled by tillite.torch.load_state_dict()")
        self._use_next_rows()

    def _expect_nested_backward(self) -> None:
        """Reentrant checkpointing is about to nest a backward pass. The step must end with the outer one."""
        if self._leaf.requires_grad:
            self._collector.running_pass()

    def _follow(self, accumulator: Any) -> None:
        """`accumulator` is the leaf's node in the autograd graph."""
        if "tillite" not in accumulator.metadata:
            accumulator.metadata["tillite"] = accumulator.register_hook(self._accumulate)

    def _fetch(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Optional[int]]:
        """The distinct rows, each id's place among them, and the padding's place."""
        self._check_use()
        if may_be_recomputing():
            self._expect_nested_backward()
        distinct, places = torch.unique(ids, return_inverse=True)
        padding = None
        if self.padding_idx is not None and (found := (distinct == self.padding_idx).nonzero()).numel():
            padding = int(found)
        rows = _Lookup.apply(self._leaf, self, distinct, self._makes_rows)
        if rows.grad_fn is not None:
            self._follow(rows.grad_fn.next_functions[0][0])
        return rows, places, padding

    def _use_next_rows(self) -> None:
        if self._next_rows:
            parameter = self._next_rows.pop()
            parameter.data = self.rows.detach().clone()
            self.rows = parameter.requires_grad_(self.rows.requires_grad)

    def _pull(self, ids: torch.Tensor, create: bool) -> torch.Tensor:
        if self.padding_idx is None:
            return self.table.pull(ids, create=create).to(self._leaf.dtype)
        # Pulling the padding would give it a random row in the table, and so in checkpoints.
        real = ids != self.padding_idx
        rows = self._padding_row.to(ids.device).repeat(len(ids), 1)
        rows[real] = self.table.pull(ids[real], create=create)
        return rows.to(self._leaf.dtype)

    def _note_gradient(self, gradients: RowGradients) -> Optional[torch.Tensor]:
        """Keeps `gradients`, and returns the leaf's own gradient."""
        if self.padding_idx is not None:
            real = gradients.ids != self.padding_idx
            gradients = RowGradients(gradients.ids[real], gradients.values[real])
        if running := self._collector.running_pass():
            running.computed.setdefault(self, []).append(gradients)
        # A ServerOptimizer sets the parameter's gradient itself.
        return torch.zeros_like(self._leaf) if self._steps_in_backward else None

    def _accumulate(self, *unused: object) -> None:
        """Runs when autograd would add to the `.grad` of an nn.Embedding."""
        running = self._collector.running_pass()
        if running and (parts := running.computed.pop(self, None)) and self._leaf.requires_grad:
            self.__dict__["_has_trained"] = True  # Module.__setattr__ takes microseconds.
            running.gradients.setdefault(self.table.name, []).extend(parts)
            running.reached[self.table.name] = self

    # What PyTorch does to modules

    def requires_grad_(self: _Module, requires_grad: bool = True) -> _Module:
        if self._plain_leaf is not None and self._plain_leaf.is_floating_point():
            self._plain_leaf.requires_grad_(requires_grad)
        return super().requires_grad_(requires_grad)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *arguments: Any, **options: Any) -> Any:
        """Casts and moves, of this module or of a parent, come through here."""
        if (old := self._plain_leaf) is not None:
            new = fn(old.detach())
            if (new.dtype, new.device) != (old.dtype, old.device):
                self._plain_leaf = new.requires_grad_(old.requires_grad and new.is_floating_point())
        return super()._apply(fn, *arguments, **options)

    def named_parameters(self, prefix: str = "", recurse: bool = True, *arguments: Any,
                         **options: Any) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """Wrappers such as DDP ask each module for its own parameters, to average them. The servers average `rows`."""
        named = super().named_parameters(prefix, recurse, *arguments, **options)
        return ((name, parameter) for name, parameter in named if recurse or parameter is not self._leaf)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and type(self) in (Embedding, EmbeddingBag):
            warnings.warn("a server embedding does not use `weight`; use load(weight) to give it rows, "
                          "and use one module twice to tie two", stacklevel=2)
        super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._warn_that_rows_stay()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._plain_leaf is None:
            del destination[f"{prefix}rows"]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if self._plain_leaf is None:
            state_dict = {**state_dict, f"{prefix}rows": self.rows}
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> ServerRows:
        self._warn_that_rows_stay()
        clone = memo[id(self)] = type(self).__new__(type(self))
        state: dict[str, Any] = {**self.__dict__, "_collector": None, "_next_rows": []}
        if self._plain_leaf is None:
            memo.setdefault(id(self.rows), torch.nn.Parameter(self.rows.detach().clone(), self.rows.requires_grad))
        clone.__dict__.update(copy.deepcopy(state, memo))
        # A ServerOptimizer steps only the modules that it was given.
        clone._collector = self._collector if self._steps_in_backward else _Discarder(self._job, [clone])
        return clone

    def _warn_that_rows_stay(self) -> None:
        if self._job not in _warned_jobs and not self._job._attached.is_saving:
            _warned_jobs.add(self._job)
            warnings.warn("the rows of a tillite embedding stay on the servers: a copy of the model shares them, and "
                          "its state_dict() lacks them; save them with job.checkpoint()", stacklevel=3)


class _Discarder(Collector):
    """For a module that nothing steps."""

    def _finish(self, running: object) -> None:
        pass

    def stand_in(self) -> None:
        pass


def step_together(job: Job, modules: Sequence[ServerRows]) -> None:
    """Give new modules one stepper, except those that share their table's with an older module."""
    stepper = BackwardStepper(job, [module for module in modules if module._collector.modules == [module]])
    for module in stepper.modules:
        _steppers[module.table._identity] = stepper


def server_modules(model: torch.nn.Module) -> list[ServerRows]:
    return [module for module in model.modules() if isinstance(module, ServerRows)]


class Embedding(ServerRows):
    """nn.Embedding for any 64-bit ids, whose rows and optimizer live on the servers.

    Each backward pass or, with a ServerOptimizer, each of its steps is one step of `optimizer`, on the mean of the
    workers' gradients. Further keywords are `padding_idx` and those of tillite.SparseTable.

    Until a ServerOptimizer takes it, it has no parameters, and only its own requires_grad_() freezes it.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows, places, _ = self._fetch(input)
        return functional.embedding(places, rows)


class EmbeddingBag(ServerRows):
    """nn.EmbeddingBag, kept as Embedding is."""

    def __init__(self, job: Job, name: str, embedding_dim: int, optimizer: Optimizer, *, mode: str = "mean",
                 include_last_offset: bool = False, **options: Any) -> None:
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f"the mode is {mode!r}; it must be sum, mean or max")
        super().__init__(job, name, embedding_dim, optimizer, **options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(self, input: torch.Tensor, offsets: Optional[torch.Tensor] = None,
                per_sample_weights: Optional[torch.Tensor] = None) -> torch.Tensor:
        rows, places, padding = self._fetch(input)
        return functional.embedding_bag(places, rows, None if offsets is None else offsets.long(), mode=self.mode,
                                        per_sample_weights=per_sample_weights,
                                        include_last_offset=self.include_last_offset, padding_idx=padding)
