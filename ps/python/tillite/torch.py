"""PyTorch on tillite: a torch.distributed backend, a DDP hook, embeddings that live on the servers, and checkpoints.

There is no `from __future__ import annotations` here, as DDP compares the hook's annotations with real classes.
"""
import os
import warnings
from typing import Any, Collection, Optional, Union

import numpy as np
import torch
import torch.distributed as dist

from . import _torch_staging, checkpoint
from ._lasting import LastingBuffers
from ._torch_backend import ProcessGroup, register
from ._torch_backward import BackwardStepper, after_backward, collectors_of, follow_no_sync
from ._torch_collection import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType
from ._torch_jagged import KeyedJaggedTensor, KeyedTensor
from ._torch_jobs import job_of
from ._torch_modules import Embedding, EmbeddingBag, ServerRows, server_modules
from ._torch_optimizer import ServerOptimizer
from ._torch_staging import Stager
from .group import Group
from .job import Job
from .request import Request

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection", "EmbeddingBagConfig", "HookState",
           "KeyedJaggedTensor", "KeyedTensor", "PoolingType", "ServerOptimizer", "allreduce_hook", "load_state_dict",
           "register_hook"]

register()


class HookState:
    """What allreduce_hook() keeps during one model's backward pass."""

    def __init__(self, job: Job, process_group: Any = None, *, compress: bool = False) -> None:
        self.job = job
        self.compress = compress
        self.process_group = process_group
        self.running: list[tuple[Request, torch.futures.Future]] = []
        self.buckets = LastingBuffers(job)
        self.may_skip_buckets = True
        self.last_index: Optional[int] = None
        self.embeddings: list[ServerRows] = []
        self._staging: Optional[tuple[Group, Stager]] = None
        if isinstance(process_group, ProcessGroup) and process_group.job is job:
            self._staging = process_group.group, process_group.stager
        self._has_chosen = self._staging is not None

    def _choose_staging(self, gradients: torch.Tensor) -> None:
        """All ranks must make the same collectives, so buckets go in pieces only if every rank has them on a device."""
        self._has_chosen = True
        is_staged = _torch_staging.is_staged(gradients)
        are_all_staged = self.job.start_allreduce(np.array([is_staged], np.int32), "min")
        if is_staged and are_all_staged.wait()[0]:
            # Staged pieces start late, so they cannot keep their place among the job's own collectives.
            self._staging = Group(self.job, name="DDP hook"), Stager()

    def start_mean(self, gradients: torch.Tensor) -> Request:
        if not self._has_chosen:
            self._choose_staging(gradients)
        if self._staging is None:
            return self.job.start_allreduce(gradients, "mean", compress=self.compress)
        group, stager = self._staging
        return stager.start(lambda values, _: group.start_allreduce(values, "mean", compress=self.compress), gradients,
                            gradients, gradients.numel())

    def finish(self) -> None:
        running, self.running = self.running, []
        for request, future in running:
            future.set_result(request.wait())


def allreduce_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket of gradients in place, while the backward pass goes on.

    The buckets are awaited when nothing is left to compute. That needs no thread of its own, and an error leaves
    backward() as the exception that it is.
    """
    gradients = bucket.buffer()
    # A step need not begin with bucket 0, which DDP skips if it is unused.
    if state.last_index is None or bucket.index() <= state.last_index:
        state.running = []
        state.buckets.begin_step()
    state.last_index = bucket.index()
    if gradients.is_sparse:
        # Not in place: its values may be the very tensor that other layers' gradients are still to be made from.
        share = gradients / dist.get_world_size(state.process_group)
        summing = dist.all_reduce(share, group=state.process_group, async_op=True)
        future = summing.get_future().then(lambda summed: summed.value()[0])
    else:
        future = torch.futures.Future(devices=[gradients.device] if gradients.is_cuda else None)
        state.buckets.use(gradients)
        state.running.append((state.start_mean(gradients), future))
    if bucket.is_last():
        state.finish()
    elif state.may_skip_buckets:
        # Under skip_all_reduce_unused_params, the last bucket may never come.
        after_backward(state.finish)
    for collector in collectors_of(state.embeddings):
        if running := collector.running_pass():
            running.is_on_every_worker = True
        elif bucket.is_last():
            # Only DDP's join() calls the hook outside a backward pass.
            collector.stand_in()
    return future


def _job_of(group: Any) -> Job:
    if isinstance(group, ProcessGroup):
        return group.job

    def gather(own: Any) -> list[Any]:
        values = [None] * dist.get_world_size(group)
        dist.all_gather_object(values, own, group)
        return values

    return job_of(dist.get_process_group_ranks(group), dist.get_rank(group), gather)


def register_hook(model: torch.nn.parallel.DistributedDataParallel, job: Optional[Job] = None, *,
                  compress: bool = False) -> Job:
    """Make `model` average its gradients through `job`: by default the open one, or else a new one. Returns the job.

    With `compress`, float32 gradients cross the network as bfloat16, and are summed in float32.
    """
    job = job or _job_of(model.process_group)
    ranks = dist.get_world_size(model.process_group)
    embeddings = [module for module in server_modules(model) if module._job is job]
    # A group of the tillite backend can average among its own ranks, but a table's step needs every worker.
    is_group_of_job = isinstance(model.process_group, ProcessGroup) and model.process_group.job is job
    if ranks != job.worker_count and (embeddings or not is_group_of_job):
        raise ValueError(f"the model's process group has {ranks} ranks, but the job has {job.worker_count} workers")
    state = HookState(job, model.process_group, compress=compress)
    state.may_skip_buckets = getattr(model, "skip_all_reduce_unused_params", False)
    model.register_comm_hook(state, allreduce_hook)
    state.embeddings = embeddings
    for module in state.embeddings:
        module._is_hooked = True
    if stepping := [module for module in state.embeddings if module._steps_in_backward]:
        BackwardStepper(job, stepping)
    if state.embeddings:
        follow_no_sync(model, state.embeddings)
    return job


def load_state_dict(path: Union[str, "os.PathLike[str]"],
                    like: Optional[torch.nn.Module] = None, *, ignore: Collection[str] = ()) -> dict[str, torch.Tensor]:
    """A checkpoint's tables as tensors. `path` is one checkpoint, or a folder of them, whose newest is read.

    Without `like`, a dense table is flat, and a sparse table NAME gives NAME.ids and NAME.rows. With it, the result
    is `like.state_dict()` with each entry KEY replaced by the table named KEY, or KEY less its ".weight". As in
    TorchRec, "embedding_bags.NAME.weight" is the table NAME. A table that no entry is named after draws a warning.
    The tables named in `ignore` are left out.
    """
    tables = {name: table for name, table in checkpoint.read_checkpoint(path).items() if name not in ignore}
    if like is None:
        tensors = {}
        for name, table in tables.items():
            if isinstance(table, checkpoint.Rows):
                tensors[f"{name}.ids"] = torch.from_numpy(table.ids.view("int64"))
                tensors[f"{name}.rows"] = torch.from_numpy(table.values)
            else:
                tensors[name] = torch.from_numpy(table)
        return tensors

    state = like.state_dict()
    names = {key: _table_name_of(key, tables) for key in state}
    if not tables.keys() & names.values():
        raise ValueError(f"no table of {path} ({', '.join(tables)}) is named after an entry of the model")
    _warn_of_unused(like, {name: table for name, table in tables.items() if name not in names.values()},
                    [key for key, name in names.items() if name not in tables])
    state.update({key: _fit(name, tables[name], state[key]) for key, name in names.items() if name in tables})
    return state


def _table_name_of(key: str, tables: Collection[str]) -> str:
    module = key.removesuffix(".weight")
    parent, _, last = module.rpartition(".")
    if key in tables:
        return key
    return last if module not in tables and parent.rpartition(".")[2] == "embedding_bags" else module


def _warn_of_unused(model: torch.nn.Module, unused: dict[str, Any], unfilled: list[str]) -> None:
    served = {module.table.name for module in server_modules(model)}
    unused = {name: table for name, table in unused.items() if name not in served}
    for prefix, module in model.named_modules():
        key = f"{prefix}.weight".lstrip(".")
        if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)) and key in unfilled:
            for name, table in unused.items():
                if isinstance(table, checkpoint.Rows) and _rows_fit(table, module.weight):
                    warnings.warn(f'no table is named after "{key}", and no entry after the table "{name}", which fits '
                                  f"it; name the module after the table, or pass ignore=[{name!r}]", stacklevel=3)
    if unused:
        warnings.warn(f"no entry of the model is named after these tables, which were not loaded: {', '.join(unused)}; "
                      "rename the modules, or list the tables in `ignore`", stacklevel=3)


def _rows_fit(table: checkpoint.Rows, entry: torch.Tensor) -> bool:
    return bool(entry.shape[1:] == table.values.shape[1:] and int(table.ids.max(initial=0)) < len(entry))


def _fit(name: str, table: Any, entry: torch.Tensor) -> torch.Tensor:
    """The table in the shape and type of `entry`, which also gives the rows that a sparse table lacks."""
    if not isinstance(table, checkpoint.Rows):
        if table.size != entry.numel():
            raise ValueError(f'table "{name}" has {table.size} elements, but the model has {tuple(entry.shape)}')
        return torch.from_numpy(table).reshape(entry.shape).to(entry)
    if not _rows_fit(table, entry):
        highest = int(table.ids.max(initial=0))
        raise ValueError(f'table "{name}" has rows of {table.values.shape[1]} and ids up to {highest}, '
                         f"but the model has {tuple(entry.shape)}")
    fitted = entry.clone()
    fitted[torch.from_numpy(table.ids.view("int64"))] = torch.from_numpy(table.values).to(entry)
    return fitted
