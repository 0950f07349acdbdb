"""DDP's rarer modes, in ranks that torch.multiprocessing starts: each must give the same gradients as Gloo."""
import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tillite.torch


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.used = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.BatchNorm1d(600), nn.Linear(600, 1))
        self.wide = nn.Linear(4, 1).double()
        self.unused = nn.Linear(1, 1)

    def forward(self, batch):
        return self.used(batch).square().mean() + self.wide(batch.double()).mean()


def gradients(model, rank):
    """Rank 1 has a step more than rank 0, and each step accumulates two batches."""
    generator = torch.Generator().manual_seed(rank)
    with model.join():
        for _ in range(2 + rank):
            with model.no_sync():
                model(torch.randn(8, 4, generator=generator)).backward()
            model(torch.randn(8, 4, generator=generator)).backward()
    return [parameter.grad for parameter in model.parameters()]


def run(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    network = Network()
    for as_view in (False, True):
        hooked, plain = (DistributedDataParallel(copy.deepcopy(network), find_unused_parameters=True, bucket_cap_mb=0.1,
                                                 gradient_as_bucket_view=as_view) for _ in range(2))
        tillite.torch.register_hook(hooked)
        torch.testing.assert_close(gradients(hooked, rank), gradients(plain, rank))
    print("passed", flush=True)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (sys.argv[1],), nprocs=2, start_method="fork")
