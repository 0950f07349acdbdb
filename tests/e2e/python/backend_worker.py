"""A rank that makes the same calls on the tillite backend and on Gloo, and compares. Gloo is only the reference."""
import copy
import datetime
import itertools
import os
import re
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import tillite
import tillite.torch
from backend_calls import CALLS, numbers

IS_PYTORCH_2 = torch.__version__ >= "2"


def collectives_match(ours, gloo):
    for call in CALLS:
        for dtype, shape in [(torch.float32, (5, 3)), (torch.int64, (1,)), (torch.float64, (40001,)),
                             (torch.uint8, (2, 7)), (torch.float16, (9,))]:
            assert_close(call(ours, dtype, shape), call(gloo, dtype, shape), rtol=0, atol=0,
                         msg=lambda text: f"{call.__name__} of {dtype} {shape}: {text}")
        # Gloo crashes on some empty tensors.
        call(ours, torch.float32, (0, 2))


def reductions_match(ours, gloo):
    rank, size = dist.get_rank(ours), dist.get_world_size(ours)
    integers = [torch.int8, torch.uint8, torch.int32, torch.int64]
    cases = [*itertools.product(["SUM", "PRODUCT", "MIN", "MAX"], [*integers, torch.float16, torch.float32]),
             *itertools.product(["BAND", "BOR", "BXOR"], integers), ("SUM", torch.complex64)]
    for op, dtype in cases:
        tensors = [numbers(rank, dtype, (33,)) for _ in range(2)]
        for tensor, group in zip(tensors, (ours, gloo)):
            dist.all_reduce(tensor, getattr(dist.ReduceOp, op), group)
        assert_close(*tensors, msg=f"{op} of {dtype}")
    # Gloo lacks these, in one release or both.
    for op, dtype, expected in [("AVG", torch.float32, lambda each: each.mean(0)),
                                ("SUM", torch.bfloat16, lambda each: each.sum(0)),
                                ("MAX", torch.bool, lambda each: each.any(0))]:
        tensor = numbers(rank, dtype, (4, 6)).T
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op), ours)
        assert_close(tensor, expected(torch.stack([numbers(each, dtype, (4, 6)).T for each in range(size)])))


def objects_travel(rank, size):
    gathered, words, own = [None] * size, ["x" * 100_000, rank], [None]
    dist.all_gather_object(gathered, {"rank": [rank] * rank})
    dist.broadcast_object_list(words, size - 1)
    dist.scatter_object_list(own, gathered, 0)
    assert gathered == [{"rank": [each] * each} for each in range(size)]
    assert words == ["x" * 100_000, size - 1] and own == [gathered[rank]]
    at_root = [None] * size if rank == 1 else None
    dist.gather_object(str(rank), at_root, 1)
    assert rank != 1 or at_root == list(map(str, range(size)))


def works_behave(rank, size):
    tensor = torch.ones(3)
    future = dist.all_reduce(tensor, async_op=True).get_future()
    assert future.then(lambda summed: summed.value()[0] + 1).wait()[0] == size + 1
    # Nobody waits for these, and the barrier ends after them.
    lists = [[torch.zeros(1) for _ in range(size)] for _ in range(300)]
    for index, tensors in enumerate(lists):
        dist.all_gather(tensors, torch.tensor([float(index)]), async_op=True)
    dist.barrier()
    assert all(torch.cat(tensors).eq(index).all() for index, tensors in enumerate(lists))

    if rank == 0:
        late = dist.irecv(tensor, 1, tag=5)
        refuses("still running", late.wait, datetime.timedelta(milliseconds=1))
        assert not late.is_completed()
    dist.barrier()
    if rank == 0:
        assert late.wait() and late.is_completed() and tensor.eq(7).all()
        senders = [(dist.recv(tensor, tag=6), int(tensor[0])) for _ in range(1, size)]
        assert sorted(senders) == [(each, each) for each in range(1, size)]
    else:
        if rank == 1:
            dist.send(torch.full((3,), 7.0), 0, tag=5)
        dist.send(torch.full((3,), float(rank)), 0, tag=6)


def futures_fill_inference_tensors(size):
    with torch.inference_mode():
        strided, parts = torch.ones(2, 3).T, [torch.zeros(2) for _ in range(size)]
        dist.all_reduce(strided, async_op=True).get_future().wait()
        dist.all_gather(parts, torch.ones(2), async_op=True).get_future().wait()
    assert strided.eq(size).all() and torch.cat(parts).eq(1).all()


def coalescing_leaves_out_earlier_works(rank, size):
    world, received, summed = dist.group.WORLD, torch.zeros(1), torch.ones(1)
    earlier = dist.irecv(received, (rank - 1) % size, tag=7)
    world._start_coalescing(summed.device)
    dist.all_reduce(summed, async_op=True)
    world._end_coalescing(summed.device).wait(datetime.timedelta(seconds=120))
    assert summed == size
    dist.send(summed, (rank + 1) % size, tag=7)
    assert earlier.wait() and received == size


def a_timeout_names_the_limit_that_applies(rank):
    group, options = dist.new_group(), dist.BarrierOptions()
    options.timeout = datetime.timedelta(milliseconds=50)
    if rank == 0:
        refuses("timed out after 0.05 s.*process group, a longer timeout", group.barrier(options).wait)
    dist.barrier()
    if rank != 0:
        dist.barrier(group)
    dist.barrier()


def refuses(pattern, call, *arguments):
    try:
        call(*arguments)
    except (ValueError, RuntimeError) as error:
        assert re.search(pattern, str(error)), error
    else:
        raise AssertionError(f"no error matches {pattern}")


def bad_calls_are_refused(size):
    one = torch.ones(2)
    refuses("the group has", dist.all_gather, [one] * (size + 1), one)
    refuses("one in its list", dist.all_gather, [torch.ones(3)] * size, one)
    refuses("evenly", dist.all_to_all_single, torch.ones(size + 1), torch.ones(size + 1))
    refuses("do not split", dist.all_to_all_single, torch.ones(size), torch.ones(size), [2] * size, [1] * size)
    refuses("elements", dist.all_gather_into_tensor, torch.ones(1), one)
    refuses("too late.*TILLITE_TIMEOUT", lambda: tillite.Job(timeout="1s"))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 8, sparse=True)
        self.layers = nn.Sequential(nn.Linear(8, 300), nn.BatchNorm1d(300), nn.Linear(300, 300), nn.Linear(300, 1))

    def forward(self, ids):
        return (self.layers(self.words(ids)) - 1).square().mean()


def train(model, optimizer, steps=3):
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randint(20, (6,), generator=generator)).backward()
        optimizer.step()


def ddp_matches(ours, gloo):
    def weights(group, mode):
        torch.manual_seed(dist.get_rank())
        network, is_uneven = Network(), mode in ("unused", "shrinking")
        network.words.sparse = mode in ("plain", "hook")
        if mode == "unused":
            network.unused = nn.Linear(1, 1)
        model = DistributedDataParallel(network, process_group=group, bucket_cap_mb=0.1, static_graph=mode == "static",
                                        find_unused_parameters=mode == "unused")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        if mode == "zero":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, group, lr=0.01, momentum=0.9)
        if mode == "hook" and group is ours:
            assert tillite.torch.register_hook(model) is tillite.Job()
        if mode == "their hook":
            model.register_comm_hook(group, default_hooks.allreduce_hook)
        with model.join(mode != "shrinking", enable=is_uneven):
            train(model, optimizer, 3 + is_uneven * dist.get_rank())
        if mode == "zero":
            optimizer.consolidate_state_dict()
        return network.state_dict()

    for mode in ("plain", "unused", "shrinking", "static", "zero", "hook", "their hook"):
        assert_close(weights(ours, mode), weights(gloo, mode), rtol=1e-4, atol=1e-4,
                     msg=lambda text: f"DDP, {mode}: {text}")


def server_embeddings_share_the_job(gloo):
    for hook in (False, True):
        plain = Network()
        served = copy.deepcopy(plain)
        served.words = tillite.torch.Embedding(tillite.Job(), f"words {hook}", 8, tillite.SGD(0.01))
        reference, model = DistributedDataParallel(plain, process_group=gloo), DistributedDataParallel(served)
        served.words.load(plain.words.weight)
        if hook:
            tillite.torch.register_hook(model)
        train(reference, torch.optim.SGD(plain.parameters(), 0.01))
        train(model, tillite.torch.ServerOptimizer(model, torch.optim.SGD(served.parameters(), 0.01)))
        assert_close(served.words(torch.arange(20)), plain.words.weight, rtol=1e-4, atol=1e-4)


def fsdp_and_meshes_match(size, gloo):
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def weights(mesh):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 1))
        for module in (model[1], model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for step in range(3):
            optimizer.zero_grad()
            model(torch.arange(4) + step + dist.get_rank()).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return [parameter.full_tensor() for parameter in model.parameters()]

    expected = weights(DeviceMesh.from_group(gloo, "cpu"))
    assert_close(weights(init_device_mesh("cpu", (size,))), expected)
    grid = init_device_mesh("cpu", (size // 2, 2) if size % 2 == 0 else (1, size), mesh_dim_names=("copies", "shards"))
    assert dist.get_backend(grid.get_group("shards")) == "tillite"
    assert_close(weights(grid), expected)
    whole = torch.arange(48.0).view(6, 8)
    spread = distribute_tensor(whole, grid, [Replicate(), Shard(0)])
    assert_close(spread.redistribute(grid, [Shard(0), Shard(1)]).full_tensor(), whole)
    assert_close((spread.T @ spread).redistribute(grid, [Replicate(), Shard(0)]).full_tensor(), whole.T @ whole)


def main():
    warnings.filterwarnings("ignore", ".*deprecated")
    # The reverse of the job's order, so that confusing the two kinds of rank shows.
    size = int(os.environ["WORLD_SIZE"])
    rank = size - 1 - int(os.environ["RANK"])
    dist.init_process_group("tillite", rank=rank, world_size=size)
    assert dist.get_backend() == "tillite" and tillite.Job().rank == size - 1 - rank
    world, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
    for check in (collectives_match, reductions_match, ddp_matches):
        check(world, gloo)
    objects_travel(rank, size)
    works_behave(rank, size)
    futures_fill_inference_tensors(size)
    coalescing_leaves_out_earlier_works(rank, size)
    a_timeout_names_the_limit_that_applies(rank)
    bad_calls_are_refused(size)
    server_embeddings_share_the_job(gloo)
    for ranks in ([0, size - 1], [1]):
        groups = dist.new_group(ranks), dist.new_group(ranks, backend="gloo")
        if rank in ranks:
            collectives_match(*groups)
            ddp_matches(*groups)
            dist.destroy_process_group(groups[0])
    if IS_PYTORCH_2:
        fsdp_and_meshes_match(size, gloo)
    dist.barrier()
    dist.destroy_process_group()
    print("all passed")


if __name__ == "__main__":
    main()
