"""DistributedDataParallel on Fashion-MNIST, with the gradients averaged by tillite. Two lines are tillite's.

    torchrun --nproc_per_node 2 ddp.py
    tillite run -w 2 -s 0 -- python3 ddp.py
"""
import argparse
import gzip
import itertools
import os
import pathlib

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import tillite.torch


def read_idx(path: pathlib.Path, header_bytes: int, count: int) -> torch.Tensor:
    with gzip.open(path) as file:
        return torch.tensor(np.frombuffer(file.read(header_bytes + count)[header_bytes:], np.uint8))


def fashion_mnist(folder: pathlib.Path, part: str, count: int) -> TensorDataset:
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz", 16, count * 784).view(-1, 784)
    return TensorDataset(images / 255, read_idx(folder / f"{part}-labels-idx1-ubyte.gz", 8, count).long())


def from_launcher(*names: str) -> int:
    return next(int(os.environ[name]) for name in names if name in os.environ)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=pathlib.Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--steps", type=int, default=400, help="at most one epoch")
    parser.add_argument("--loaders", type=int, default=1, help="DataLoader processes")
    parser.add_argument("--gloo", action="store_true", help="leave the gradients to Gloo, to compare")
    parser.add_argument("--compress", action="store_true", help="send the gradients between hosts as bfloat16")
    parser.add_argument("--save", help="where rank 0 writes the weights")
    options = parser.parse_args()

    # DDP needs a process group for its start-up. Gloo meets at MASTER_ADDR and MASTER_PORT.
    rank = from_launcher("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
    ranks = from_launcher("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS")
    dist.init_process_group("gloo", rank=rank, world_size=ranks)

    torch.manual_seed(0)
    torch.set_num_threads(1)
    network = nn.Sequential(nn.Linear(784, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 10))
    model = nn.parallel.DistributedDataParallel(network, bucket_cap_mb=1)
    if not options.gloo:
        tillite.torch.register_hook(model, compress=options.compress)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    training = fashion_mnist(options.data, "train", min(60000, options.steps * 64 * ranks))
    batches = DataLoader(training, 64, sampler=DistributedSampler(training), num_workers=options.loaders)
    for images, labels in itertools.islice(batches, options.steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    if rank == 0:
        images, labels = fashion_mnist(options.data, "t10k", 2000).tensors
        print(f"accuracy {(network(images).argmax(1) == labels).float().mean():.4f}")
        if options.save:
            torch.save(network.state_dict(), options.save)
    dist.barrier()


if __name__ == "__main__":
    main()
