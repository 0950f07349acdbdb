"""A worker for test_python_torch.py, which checks tillite.torch against PyTorch's own modules."""
import copy
import gc
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import tillite
import tillite.torch


def tensors_are_used_in_place(job):
    table = tillite.DenseTable(job, "bfloat", (4, 2), dtype=torch.bfloat16)
    values = torch.ones(4, 2, dtype=torch.bfloat16)
    address = values.data_ptr()
    assert table.push_pull(values, out=values).data_ptr() == address and (values == job.worker_count).all()
    assert table.push_pull(values).dtype == torch.bfloat16

    # A strided tensor takes the path of a CUDA one, but for the pinning.
    weight = nn.Parameter(torch.arange(6.0).view(2, 3).t())
    job.allreduce(weight)
    assert_close(weight.detach(), job.worker_count * torch.arange(6.0).view(2, 3).t())


def bags_match(job, mode, served_optimizer, local_optimizer):
    local = nn.EmbeddingBag(30, 4, mode=mode, padding_idx=3, sparse=mode != "max")
    served = tillite.torch.EmbeddingBag(job, mode, 4, served_optimizer, mode=mode, padding_idx=3)
    optimizer = local_optimizer(local.parameters())
    served.load(local.weight)
    offsets = torch.tensor([0, 4, 4, 7])
    for _ in range(5):
        halves = torch.randint(30, (2, job.worker_count, 12))
        with served.no_sync():
            served(halves[0, job.rank], offsets).square().sum().backward()
        served(halves[1, job.rank], offsets).square().sum().backward()
        optimizer.zero_grad()
        (sum(local(ids, offsets).square().sum() for ids in halves.flatten(0, 1)) / job.worker_count).backward()
        optimizer.step()
        with torch.no_grad():
            every_id = torch.arange(30).view(10, 3)
            assert_close(served(every_id), local(every_id), rtol=1e-4, atol=1e-4)


class Ranker(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words = words
        self.places = nn.Embedding(5, 4, sparse=True)
        self.head = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 1))

    def forward(self, ids):
        return self.head(self.words(ids) + self.places(ids % 5)).square().mean()


def hook_and_embedding_train_one_model(job):
    local = Ranker(nn.Embedding(20, 4))
    served = copy.deepcopy(local)
    served.words = tillite.torch.Embedding(job, "words", 4, tillite.SGD(0.01))
    served.words.load(local.words.weight)
    model = nn.parallel.DistributedDataParallel(served, bucket_cap_mb=0.01)
    tillite.torch.register_hook(model, job)
    optimizer = torch.optim.SGD([*local.parameters(), *served.parameters()], 0.01)
    for _ in range(4):
        ids = torch.randint(20, (job.worker_count, 8))
        optimizer.zero_grad()
        model(ids[job.rank]).backward()
        local(ids).backward()
        optimizer.step()
        job.step()
    job.checkpoint()

    restored = copy.deepcopy(served)
    restored.words = nn.Embedding(20, 4)
    restored.load_state_dict(tillite.torch.load_state_dict(os.environ["TILLITE_CHECKPOINT_DIR"], like=restored))
    assert_close(restored.state_dict(), local.state_dict())
    assert tillite.torch.load_state_dict(os.environ["TILLITE_CHECKPOINT_DIR"])["words.rows"].shape == (20, 4)


def buckets_are_registered_once_and_released(job):
    layers = nn.Sequential(*(nn.Linear(600, 600) for _ in range(3)))
    model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
    tillite.torch.register_hook(model, job)
    gc.collect()
    before = set(job._registered)
    calls = []
    with mock.patch.object(job, "_native", wraps=job._native) as native:
        for _ in range(4):
            model(torch.ones(600)).sum().backward()
            calls.append(native.register.call_count)
    assert 0 < calls[0] < calls[1] == calls[3], f"DDP rebuilds its buckets once, after the first step: {calls}"
    assert sum(size for _, size in set(job._registered) - before) == 3 * 601 * 600 * 4
    del model, layers
    gc.collect()
    assert set(job._registered) == before


def every_optimizer_option_reaches_the_server(job):
    for name, options in [("SGD", dict(lr=0.1, momentum=0.5, dampening=0.2, weight_decay=0.3)),
                          ("SGD", dict(lr=0.1, momentum=0.5, nesterov=True)),
                          ("Adagrad", dict(lr=0.2, lr_decay=0.1, initial_accumulator_value=2, eps=0.3)),
                          ("Adam", dict(lr=0.1, betas=(0.5, 0.7), eps=0.2, weight_decay=0.3)), ("AdamW", {})]:
        table = tillite.DenseTable(job, f"{name} {options}", 8, optimizer=getattr(tillite, name)(**options),
                                   initializer=1, average=True)
        weight = nn.Parameter(torch.ones(8))
        optimizer = getattr(torch.optim, name)([weight], **options)
        for _ in range(3):
            weight.grad = torch.randn(8)
            served = table.push_pull(weight.grad)
            optimizer.step()
        assert_close(served, weight.detach())


if __name__ == "__main__":
    torch.manual_seed(1)
    with tillite.Job() as the_job:
        dist.init_process_group("gloo", rank=the_job.rank, world_size=the_job.worker_count)
        tensors_are_used_in_place(the_job)
        every_optimizer_option_reaches_the_server(the_job)
        bags_match(the_job, "sum", tillite.Adagrad(0.1), lambda weights: torch.optim.Adagrad(weights, 0.1))
        bags_match(the_job, "mean", tillite.Adam(0.1), lambda weights: torch.optim.SparseAdam(list(weights), 0.1))
        bags_match(the_job, "max", tillite.SGD(0.1), lambda weights: torch.optim.SGD(weights, 0.1))
        hook_and_embedding_train_one_model(the_job)
        buckets_are_registered_once_and_released(the_job)
        dist.barrier()
    print("all passed")
