"""Finding or opening the job that has the ranks of a torch.distributed process group."""
from __future__ import annotations

import json
import os
import secrets
import socket
import warnings
import weakref
from typing import Any, Callable, Optional, Sequence

import numpy as np

from .job import Job, open_jobs

Gather = Callable[[Any], list[Any]]
"""Called by every member of the group with a JSON value. Returns all of them, in rank order."""

# The global ranks of the process group for which a job was first used.
_members_of_jobs: weakref.WeakKeyDictionary[Job, list[int]] = weakref.WeakKeyDictionary()
# For each job, the rank that it gave to each global rank of torch.distributed.
_job_ranks: weakref.WeakKeyDictionary[Job, dict[int, int]] = weakref.WeakKeyDictionary()


def _launcher_knows_of(ranks: int) -> bool:
    sizes = [os.environ.get(name) for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS")]
    if "RANK" in os.environ:
        sizes = [os.environ.get("WORLD_SIZE")]
    return "TILLITE_WORKERS" in os.environ or str(ranks) in sizes


def job_of(members: Sequence[int], rank: int, gather: Gather, first_host: Optional[str] = None) -> Job:
    """The open job of the global ranks `members`, or else a new one. `first_host` is where the first of them is."""
    members = sorted(members)
    for job in open_jobs():
        if job.worker_count == len(members) and _members_of_jobs.get(job, members) == members:
            return job
    if not _launcher_knows_of(len(members)):
        job = _rendezvous(len(members), rank, gather, first_host)
    elif "TILLITE_WORKERS" in os.environ and open_jobs():
        # The launcher's job cannot be joined twice. The caller reports it if its size is wrong.
        return open_jobs()[0]
    else:
        job = Job()
    _members_of_jobs[job] = members
    return job


def _rendezvous(ranks: int, rank: int, gather: Gather, first_host: Optional[str]) -> Job:
    """For ranks that no launcher describes, as under torch.multiprocessing.spawn."""
    if "TILLITE_SCHEDULER" in os.environ and int(os.environ.get("TILLITE_SERVERS") or 0) and not open_jobs():
        return Job(workers=ranks, rank=rank)
    network = os.stat("/proc/self/ns/net").st_ino
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        offers = gather([socket.gethostname(), network, probe.getsockname()[1], secrets.token_hex()])
    host, _, port, token = offers[0]
    host = "127.0.0.1" if all(offer[:2] == offers[0][:2] for offer in offers) else first_host or host
    scheduler = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return Job(scheduler=os.environ.get("TILLITE_SCHEDULER", scheduler), token=token, workers=ranks, servers=0,
               rank=rank)


def _gather_through(store: Any, rank: int, size: int, key: str, value: Any) -> list[Any]:
    store.set(f"tillite/{key}/{rank}", json.dumps(value))
    return [json.loads(store.get(f"tillite/{key}/{each}")) for each in range(size)]


def _host_of(store: Any) -> Optional[str]:
    """The address of rank 0, if the ranks met at a TCP store there."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)


def job_of_group(options: Any) -> tuple[Job, list[int]]:
    """The group's job, and each member's rank in it."""
    store, rank, size = options.store, options.group_rank, options.group_size
    is_world = not options.global_ranks_in_group
    members = list(options.global_ranks_in_group or range(size))
    for job in open_jobs():
        if is_world:
            _job_ranks.pop(job, None)
        elif set(members) <= _job_ranks.get(job, {}).keys():
            return job, [_job_ranks[job][member] for member in members]
    older = open_jobs()
    job = job_of(members, rank, lambda offer: _gather_through(store, rank, size, "offer", offer),
                 _host_of(store) if members[0] == 0 else None)
    if is_world and job.worker_count != size:
        raise ValueError(f"the process group has {size} ranks, but the job has {job.worker_count} workers; "
                         "give both the same number, or unset TILLITE_WORKERS")
    if job.worker_count == size:
        ranks = np.argsort(job.allgather(np.array([rank], np.int64))[:, 0]).tolist()
    else:
        ranks = _gather_through(store, rank, size, "rank", job.rank)
    _job_ranks.setdefault(job, {}).update(zip(members, ranks))
    if is_world and job not in older:
        job._is_shared = True
        if any(other.worker_count == 1 for other in older):
            warnings.warn("the tillite.Job() made before init_process_group() is a job of this process alone, so its "
                          "tables are not shared with the other ranks; call Job() after init_process_group(), and give "
                          "settings as TILLITE_* variables")
    return job, ranks
