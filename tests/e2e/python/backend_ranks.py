"""Ranks on the tillite backend alone: `backend_ranks.py LAUNCHER STORE [FAULT]`."""
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tillite
import tillite.torch


def run(rank, store, fault=None):
    if fault == "early job":
        tillite.Job()
    for attempt in range(2):
        if attempt:
            dist.destroy_process_group()
        if store == "env":
            dist.init_process_group("tillite")
        else:
            dist.init_process_group("tillite", f"file://{store}{attempt}", rank=rank, world_size=2)
        rank = dist.get_rank()
        model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
        model(torch.tensor([1.0 + rank])).backward()
        assert model.module.weight.grad == 1.5
        if store == "env":
            break
    table = tillite.DenseTable(tillite.Job(), "sum", 1)
    assert table.push_pull(torch.ones(1)) == 2
    try:
        dist.barrier()
        if fault == "killed" and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "mismatched":
            dist.broadcast(torch.ones(5), 0) if rank else dist.all_reduce(torch.ones(4))
            dist.barrier()
        elif fault == "killed" or (fault == "gone" and rank == 0):
            model(torch.ones(1)).backward()
    except RuntimeError as error:
        print(f"raised: {error}\n", end="", flush=True)
    else:
        print("passed\n", end="", flush=True)


if __name__ == "__main__":
    launcher, *arguments = sys.argv[1:]
    if launcher == "spawn":
        torch.multiprocessing.spawn(run, (*arguments, "early job"), nprocs=2)
    elif launcher == "fork":
        ranks = [torch.multiprocessing.get_context("fork").Process(target=run, args=(each, *arguments))
                 for each in range(2)]
        for step in ("start", "join"):
            for process in ranks:
                getattr(process, step)()
    else:
        run(int(os.environ.get("SLURM_PROCID", -1)), *arguments)
