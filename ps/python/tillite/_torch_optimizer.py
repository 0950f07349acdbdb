"""Stepping server embeddings from a torch.optim.Optimizer."""
from __future__ import annotations

import dataclasses
from typing import Any, Callable, Optional, Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from ._torch_backward import (BackwardPass, Collector, RowGradients, concatenate, follow_no_sync, is_finite,
                              no_gradients, not_finite, sum_repeats)
from ._torch_modules import ServerRows, server_modules
from ._torch_prefetch import resume_prefetches

# Why a worker takes part in an exchange of gradients: a backward pass has ended; it is in step(), with or without
# gradients that the others lack; or it has run out of data under DDP's join().
_AFTER_BACKWARD, _IN_STEP_UNSHARED, _IN_STEP, _STANDING_IN = range(4)


class _Gradient:
    """A module's gradient since zero_grad(). Its values are the `.grad` of `parameter`, which anyone may change."""

    def __init__(self, module: ServerRows, parameter: torch.nn.Parameter, is_shared: bool) -> None:
        self.module = module
        self.table = module.table
        self.parameter = parameter
        self.is_shared = is_shared
        self._ids = torch.empty(0, dtype=torch.int64)
        self._was_zero = False
        parameter.grad = None

    def get(self) -> Optional[RowGradients]:
        values = self.parameter.grad
        if values is None:
            return None
        if values.shape != (len(self._ids), self.table.row_length):
            raise RuntimeError(f'the gradient of "{self.table.name}" was replaced by one of another shape; '
                               "change it in place, or set it to None")
        # zero_grad(set_to_none=False) keeps the shape. Such rows must not be pushed, as Adam would move them.
        count = len(values) if self._was_zero or values.any() else 0
        return RowGradients(self._ids[:count].to(values.device), values[:count])

    def set(self, gradients: RowGradients) -> None:
        self.module._use_next_rows()
        self._ids = gradients.ids
        self._was_zero = not gradients.values.any()
        # PyTorch checks a gradient's shape only when it is assigned, and the parameter itself must stay empty.
        self.parameter.grad = torch.zeros_like(self.parameter)
        self.parameter.grad.data = gradients.values.to(self.parameter)

    def add(self, parts: Sequence[RowGradients]) -> None:
        earlier = self.get()
        if earlier is not None and len(earlier.ids):
            parts = [RowGradients(*(each.to(parts[0].ids.device) for each in earlier)), *parts]
        self.set(parts[0] if len(parts) == 1 else sum_repeats(concatenate(parts)))


class _Accumulator(Collector):
    """Keeps gradients until push().

    After a backward pass the workers exchange them, as DDP does, so that all hold the same mean. They then all clip
    by the same norm and skip the same steps. Each pushes a different part of that mean.
    """

    def __init__(self, gradients: Sequence[_Gradient]) -> None:
        super().__init__(gradients[0].module._job, [gradient.module for gradient in gradients])
        self._gradients = {gradient.table.name: gradient for gradient in gradients}
        self._shared = [gradient for gradient in gradients if gradient.is_shared]
        self._has_unshared = False
        """It has gradients that the others lack."""
        self._has_stepped = False
        """It has taken a step since the last exchange."""
        self._pushed_ahead: set[str] = set()
        """While it stands in: the tables that already have its push for the others' next step."""
        self._has_stand_ins = False
        self._pushing_ranks = list(range(self.job.worker_count))

    def _finish(self, running: BackwardPass) -> None:
        for name, parts in running.gradients.items():
            self._gradients[name].add(parts)
            self._has_unshared = True
        is_held = running.is_under_ddp_no_sync or any(module._is_under_no_sync for module in running.reached.values())
        # Only the hook can tell a pass that DDP averages from one of torch.autograd.grad().
        may_be_averaged = running.is_through_ddp and not self.modules[0]._is_hooked
        if self._shared and (running.is_on_every_worker or ((running.gradients or may_be_averaged) and not is_held)):
            self._exchange(_AFTER_BACKWARD)

    def _exchange(self, reason: int) -> tuple[bool, list[_Gradient]]:
        """Returns whether every worker has reached its step, and the gradients that any worker had."""
        own = [None if reason == _STANDING_IN else gradient.get() for gradient in self._shared]
        header = self._gather([reason, self._has_stepped, *(-1 if each is None else len(each.ids) for each in own)])
        reasons, counts = header[:, 0], header[:, 2:].T
        if header[:, 1].any():
            self._pushed_ahead.clear()
        self._has_unshared = self._has_stepped = False
        self._has_stand_ins = _STANDING_IN in reasons
        present = [index for index, its_counts in enumerate(counts) if its_counts.max() >= 0]
        if (reasons != _IN_STEP).any():
            # A worker that is already in its step, or stands in, will not clip or unscale what it gets now.
            self._pushing_ranks = (reasons == _AFTER_BACKWARD).nonzero()[0].tolist() or list(range(len(reasons)))
            started = [self._start_gathering(self._shared[index], own[index], int(counts[index].max()))
                       for index in present]
            for index, requests in zip(present, started):
                ids, values = (request.wait() for request in requests)
                is_real = torch.arange(ids.shape[1]) < torch.from_numpy(counts[index].copy())[:, None]
                self._shared[index].set(sum_repeats(RowGradients(ids[is_real], values[is_real] / len(reasons))))
        return _AFTER_BACKWARD not in reasons, [self._shared[index] for index in present]

    def _start_gathering(self, gradient: _Gradient, own: Optional[RowGradients], longest: int) -> list[Any]:
        # Every worker must send as many rows, and at least one.
        ids = torch.zeros(max(longest, 1), dtype=torch.int64)
        values = torch.zeros(len(ids), gradient.table.row_length, dtype=gradient.parameter.dtype)
        if own is not None:
            ids[:len(own.ids)], values[:len(own.ids)] = own
        return [self.job.start_allgather(ids), self.job.start_allgather(values)]

    def stand_in(self) -> None:
        present = self._exchange(_STANDING_IN)[1] if self._shared else []
        # Otherwise a GradScaler skips the others' step, or their step() refuses it.
        if all(is_finite(gradient.parameter.grad) for gradient in present):
            due = [gradient.table for name, gradient in self._gradients.items() if name not in self._pushed_ahead
                   and (gradient in present if gradient.is_shared else gradient.module.rows.requires_grad)]
            if self._shared:
                self._pushed_ahead.update(table.name for table in due)
            self._start_empty_pushes(due)
        self._has_stand_ins = False
        for gradient in present:
            gradient.parameter.grad = None

    def prepare_step(self) -> dict[str, RowGradients]:
        """What this worker must push to each table."""
        if self._shared and not self._has_stand_ins:
            # Another worker may have had more backward passes than this one, or all of them under no_sync().
            while not self._exchange(_IN_STEP_UNSHARED if self._has_unshared else _IN_STEP)[0]:
                pass
        self._has_stand_ins = False
        ranks = self._pushing_ranks
        own_part = slice(ranks.index(self.job.rank), None, len(ranks)) if self.job.rank in ranks else slice(0)

        pushes, refused = {}, []
        for name, gradient in self._gradients.items():
            own = gradient.get()
            if own is None:
                is_awaited = self.job.worker_count > 1 and gradient.table.consistency != "async"
                if is_awaited and not gradient.is_shared and gradient.module.rows.requires_grad:
                    pushes[name] = no_gradients(gradient.table)
                continue
            ids, values = own
            if gradient.is_shared:
                values = values * self.job.worker_count
            values = values.to(getattr(torch, gradient.table.dtype))
            if not is_finite(values):
                refused.append(name)
            part = own_part if gradient.is_shared else slice(None)
            pushes[name] = RowGradients(ids[part], values[part])
        if refused:
            raise not_finite(refused)
        self._has_stepped = True
        return pushes


class ServerOptimizer(torch.optim.Optimizer):
    """Steps the server embeddings in `model`, and the `local` optimizer of its other parameters.

    The embeddings then no longer step in backward(). `param_groups` holds `local`'s groups, and then one for each
    embedding, whose `lr` is its table's. With `share_gradients=False` the workers do not send each other their row
    gradients. That saves traffic, but rules out clipping by norm and GradScaler on several workers.
    """

    def __init__(self, model: torch.nn.Module, local: Optional[torch.optim.Optimizer] = None, *,
                 share_gradients: bool = True) -> None:
        modules = _modules_to_step(model)
        if local is not None and not isinstance(local, torch.optim.Optimizer):
            raise TypeError(f"local must be a torch.optim.Optimizer, not {local!r}; each embedding has its own rule")
        for module in modules:
            module._make_parameter()
        is_ddp = isinstance(model, DistributedDataParallel)
        # Without `local`, an optimizer that steps on its own may hold the modules' parameters, and would fail on
        # gradients of rows. So the modules change to new ones when they are next used, after it has been made.
        may_be_held = local is None and len(list(model.parameters())) > len(modules)
        self._gradients = []
        for module in modules:
            parameter = torch.nn.Parameter(module.rows.detach().clone()) if may_be_held else module.rows
            module._next_rows = [parameter] if may_be_held else []
            in_lockstep = module._job.worker_count > 1 and (is_ddp or module.table.consistency == "sync")
            self._gradients.append(_Gradient(module, parameter, share_gradients and in_lockstep))

        # A parameter in two groups would be unscaled twice.
        taken = {id(parameter) for group in (local.param_groups if local else []) for parameter in group["params"]}
        self.local: Optional[torch.optim.Optimizer] = None
        super().__init__([{"params": [] if id(each.parameter) in taken else [each.parameter], "table": each.table.name,
                           **_options_of(each.module), "lr": each.table.learning_rate} for each in self._gradients], {})
        self.local = local
        if local is not None:
            self.defaults, self.state = dict(local.defaults), local.state
        # A restored table has the rate that it was saved with, which is not known here.
        self._rates = [None if module.table.restored else module.table.learning_rate for module in modules]
        self._accumulator = _Accumulator(self._gradients)
        if is_ddp:
            follow_no_sync(model, modules)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._own_groups if self.local is None else self.local.param_groups + self._own_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._own_groups = groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.local is not None:
            self.local.add_param_group(param_group)
        elif "table" in param_group:
            super().add_param_group(param_group)
        else:
            raise ValueError("this ServerOptimizer cannot step local parameters; make it with a `local` optimizer")

    def step(self, closure: Optional[Callable[[], Any]] = None) -> Any:
        """Push the embeddings' gradients, and step `local` while they travel. Every worker calls it."""
        if any(module._collector is not self._accumulator for module in self._accumulator.modules):
            raise RuntimeError("a newer ServerOptimizer has taken over these embeddings; step that one")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._apply_options()
        with torch.no_grad():
            pushes = self._accumulator.prepare_step()
        running = [each.table.start_push(*pushes[each.table.name]) for each in self._gradients
                   if each.table.name in pushes]
        resume_prefetches()
        if self.local is not None:
            self._step_local(self.local)
        for push in running:
            push.wait()
        return loss

    def _apply_options(self) -> None:
        for index, (group, gradient) in enumerate(zip(self._own_groups, self._gradients)):
            for option, value in _options_of(gradient.module).items():
                if option != "lr" and group[option] != value:
                    raise ValueError(f'{option} of "{gradient.table.name}" was changed, but only its lr can be; '
                                     "give a cyclic scheduler cycle_momentum=False")
            if (rate := float(group["lr"])) != self._rates[index]:
                gradient.table.set_learning_rate(rate)
                self._rates[index] = rate

    def _step_local(self, local: torch.optim.Optimizer) -> None:
        """It may hold the modules' parameters, so their gradients are out of its sight meanwhile."""
        hidden = [(each, own) for each in self._gradients if (own := each.get()) is not None]
        for gradient, _ in hidden:
            gradient.parameter.grad = None
        try:
            local.step()
        finally:
            for gradient, own in hidden:
                gradient.set(own)

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        for gradient in self._gradients:
            gradient.parameter.grad = None
        if self.local is not None:
            self.local.zero_grad(*arguments, **options)

    def state_dict(self) -> dict[str, Any]:
        """`local`'s state, and the tables' learning rates. Their other state is in the job's checkpoints."""
        state = self.local.state_dict() if self.local else {"state": {}, "param_groups": []}
        tables = {group["table"]: {key: value for key, value in group.items() if key != "params"}
                  for group in self._own_groups}
        return {**state, "tables": tables}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = dict(state_dict)
        tables = state.pop("tables", {})
        names = [group["table"] for group in self._own_groups]
        if set(tables) != set(names):
            raise ValueError(f"the state is of the tables {list(tables)}, but this ServerOptimizer has {names}")
        if self.local is not None:
            self.local.load_state_dict(state)
            self.state = self.local.state
        elif state["param_groups"]:
            raise ValueError("the state includes a local optimizer's, but this ServerOptimizer has none")
        for group, gradient in zip(self._own_groups, self._gradients):
            fixed = _options_of(gradient.module).keys() - {"lr"}
            group.update({key: value for key, value in tables[group["table"]].items() if key not in fixed})

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a ServerOptimizer cannot be copied or pickled; save its state_dict()")


def _options_of(module: ServerRows) -> dict[str, Any]:
    rule: Any = module.table.optimizer
    return vars(rule) if dataclasses.is_dataclass(rule) else {}


def _modules_to_step(model: torch.nn.Module) -> list[ServerRows]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"ServerOptimizer takes the model itself, not a {type(model).__name__}")
    modules = server_modules(model)
    if not modules:
        raise ValueError("the model has no tillite.torch.Embedding or EmbeddingBag; use its local optimizer alone")
    if len({module._job for module in modules}) > 1:
        raise ValueError("the model's embeddings belong to several jobs; give each job's a ServerOptimizer")
    names = [module.table.name for module in modules]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f'two modules have the table "{repeated[0]}"; to tie them, use one module in both places')
    return modules
