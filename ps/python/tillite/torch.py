"""PyTorch on tillite: a DistributedDataParallel hook, embeddings that live on the servers, and checkpoints.

There is no `from __future__ import annotations` here, as DDP compares the hook's annotations with real classes.
"""
import contextlib
import functools
import os
import secrets
import socket
from typing import Any, Iterator, Optional, Union

import torch
import torch.distributed as dist
from torch.nn import functional

from . import checkpoint
from ._lasting import LastingBuffers
from .job import Job
from .options import Normal, Optimizer
from .request import Request
from .table import SparseTable

__all__ = ["Embedding", "EmbeddingBag", "HookState", "allreduce_hook", "load_state_dict", "register_hook"]


class HookState:
    """What allreduce_hook() keeps during one model's backward pass."""

    def __init__(self, job: Job, process_group: Any = None) -> None:
        self.job = job
        self.process_group = process_group
        self.running: list[tuple[Request, torch.futures.Future]] = []
        self.buckets = LastingBuffers(job)


def allreduce_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket of gradients in place, while the backward pass goes on.

    Nothing is left to compute after the last bucket, so its call waits for them all. That needs no thread of its
    own, and an error leaves backward() as the exception that it is.
    """
    gradients = bucket.buffer()
    if bucket.index() == 0:
        state.running = []
        state.buckets.begin_step()
    if gradients.is_sparse:
        # Not in place: its values may be the very tensor that other layers' gradients are still to be made from.
        summing = dist.all_reduce(gradients / state.job.worker_count, group=state.process_group, async_op=True)
        future = summing.get_future().then(lambda summed: summed.value()[0])
    else:
        future = torch.futures.Future(devices=[gradients.device] if gradients.is_cuda else None)
        state.buckets.use(gradients)
        state.running.append((state.job.start_allreduce(gradients, "mean"), future))
    if bucket.is_last():
        running, state.running = state.running, []
        for request, its_future in running:
            its_future.set_result(request.wait())
    return future


def _launcher_knows_of(ranks: int) -> bool:
    sizes = [os.environ.get(name) for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS")]
    if "RANK" in os.environ:
        sizes = [os.environ.get("WORLD_SIZE")]
    return "TILLITE_WORKERS" in os.environ or str(ranks) in sizes


@functools.cache
def _job_of(group: Any) -> Job:
    """Where no launcher describes the ranks, as under torch.multiprocessing.spawn, they meet through their group."""
    ranks = dist.get_world_size(group)
    if _launcher_knows_of(ranks):
        return Job()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        offers: list[Any] = [None] * ranks
        dist.all_gather_object(offers, (socket.gethostname(), probe.getsockname()[1], secrets.token_hex()), group)
    host, port, token = offers[0]
    scheduler = f"{'127.0.0.1' if all(offer[0] == host for offer in offers) else host}:{port}"
    return Job(scheduler=os.environ.get("TILLITE_SCHEDULER", scheduler), token=token, workers=ranks, servers=0,
               rank=dist.get_rank(group))


def register_hook(model: torch.nn.parallel.DistributedDataParallel, job: Optional[Job] = None) -> Job:
    """Make `model` average its gradients through `job`, or through one of its process group. Returns the job."""
    job = job or _job_of(model.process_group)
    ranks = dist.get_world_size(model.process_group)
    if ranks != job.worker_count:
        raise ValueError(f"the model's process group has {ranks} ranks, but the job has {job.worker_count} workers")
    model.register_comm_hook(HookState(job, model.process_group), allreduce_hook)
    return job


def _after_backward(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class _ServerRows(torch.nn.Module):
    """Pulls the rows that a batch uses, and pushes their gradients once, when the backward pass ends."""

    def __init__(self, job: Job, name: str, embedding_dim: int, optimizer: Optimizer, *,
                 padding_idx: Optional[int] = None, **table_options: Any) -> None:
        super().__init__()
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        self.table = SparseTable(job, name, embedding_dim, optimizer=optimizer,
                                 **{"initializer": Normal(), "average": True, **table_options})
        self._job = job
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._pushes = True

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def load(self, weight: torch.Tensor) -> None:
        """Called by every worker: make worker 0's `weight` the rows of the ids from 0."""
        if self._job.rank == 0:
            self.table.set(torch.arange(len(weight)), weight)
        self._job.barrier()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keep the gradients of backward passes made here for the first one made afterwards, as DDP's does."""
        before, self._pushes = self._pushes, False
        try:
            yield
        finally:
            self._pushes = before

    def _fetch(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Optional[int]]:
        """The distinct rows, each id's place among them, and the padding's place."""
        distinct, places = torch.unique(ids, return_inverse=True)
        rows = self.table.pull(distinct)
        padding = None
        if self.padding_idx is not None and (found := (distinct == self.padding_idx).nonzero()).numel():
            padding = int(found)
            rows[padding] = 0
        if torch.is_grad_enabled():
            rows.requires_grad_().register_hook(lambda gradient: self._collect(distinct, gradient))
        return rows, places, padding

    def _collect(self, ids: torch.Tensor, gradient: torch.Tensor) -> None:
        if self.padding_idx is not None:
            real = ids != self.padding_idx
            ids, gradient = ids[real], gradient[real]
        self._gradients.append((ids, gradient.detach().clone()))
        if self._pushes:
            _after_backward(self._push)

    def _push(self) -> None:
        if not self._gradients:
            return
        ids, gradients = (parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*self._gradients))
        self._gradients = []
        # Queued behind the other embeddings' pushes, so that they overlap and their order cannot deadlock.
        _after_backward(self.table.start_push(ids, gradients).wait)


class Embedding(_ServerRows):
    """nn.Embedding for any 64-bit ids, whose rows and optimizer live on the servers. It has no parameters here.

    Each backward pass is one step of `optimizer`, on the mean of the workers' gradients. Further keywords are
    `padding_idx` and those of tillite.SparseTable.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows, places, _ = self._fetch(input)
        return functional.embedding(places, rows)


class EmbeddingBag(_ServerRows):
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


def load_state_dict(path: Union[str, "os.PathLike[str]"],
                    like: Optional[torch.nn.Module] = None) -> dict[str, torch.Tensor]:
    """A checkpoint's tables as tensors. `path` is one checkpoint, or a folder of them, whose newest is read.

    Without `like`, a dense table is flat, and a sparse table NAME gives NAME.ids and NAME.rows. With it, the result
    is `like.state_dict()` with each entry KEY replaced by the table named KEY, or KEY less its ".weight".
    """
    tables = checkpoint.read_checkpoint(path)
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
    names = {key: key if key in tables else key.removesuffix(".weight") for key in state}
    if not tables.keys() & names.values():
        raise ValueError(f"no table of {path} ({', '.join(tables)}) is named after an entry of the model")
    state.update({key: _fit(name, tables[name], state[key]) for key, name in names.items() if name in tables})
    return state


def _fit(name: str, table: Any, entry: torch.Tensor) -> torch.Tensor:
    """The table in the shape and type of `entry`, which also gives the rows that a sparse table lacks."""
    if not isinstance(table, checkpoint.Rows):
        if table.size != entry.numel():
            raise ValueError(f'table "{name}" has {table.size} elements, but the model has {tuple(entry.shape)}')
        return torch.from_numpy(table).reshape(entry.shape).to(entry)
    highest = int(table.ids.max(initial=0))
    if entry.shape[1:] != table.values.shape[1:] or highest >= len(entry):
        raise ValueError(f'table "{name}" has rows of {table.values.shape[1]} and ids up to {highest}, '
                         f"but the model has {tuple(entry.shape)}")
    fitted = entry.clone()
    fitted[torch.from_numpy(table.ids.view("int64"))] = torch.from_numpy(table.values).to(entry)
    return fitted
