"""A rank whose tensors take the path of CUDA ones, on a stand-in for CUDA's streams that really is asynchronous."""
import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import tillite.torch
from backend_calls import CALLS
from tillite import _torch_staging as staging


class Event:
    def __init__(self, future):
        self.synchronize = future.result


class Stream:
    def __init__(self, device=None):
        self.submit = ThreadPoolExecutor(1).submit

    def record_event(self):
        return Event(self.submit(lambda: None))

    def wait_stream(self, other):
        self.submit(other.record_event().synchronize)


class Cuda(threading.local):
    Stream = Stream
    current = compute = Stream()

    def current_stream(self, device):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before


def pretend():
    cuda, copies = Cuda(), []

    def queue_copy(to, source):
        assert cuda.current is not Cuda.compute
        # On a real stream, PyTorch checks the mode of the thread that queues the copy.
        copy_in_mode = torch.inference_mode(torch.is_inference_mode_enabled())(lambda: to.copy_(source))
        copies.append(cuda.current.submit(copy_in_mode))

    staging.cuda, staging._queue_copy, staging.is_staged = cuda, queue_copy, lambda tensor: True
    staging._pinned_like = lambda tensor: torch.full(tensor.shape, 99, dtype=tensor.dtype)
    staging.PIECE_BYTES = 96
    return copies


def calls_do_not_wait_for_the_computation_before_them():
    first, second, may_compute = torch.zeros(100), torch.ones(3), threading.Event()
    Cuda.compute.submit(lambda: may_compute.wait(120) and first.fill_(1))
    works = [dist.all_reduce(first, async_op=True), dist.broadcast(second, 0, async_op=True)]
    assert not works[0].is_completed()
    may_compute.set()
    dist.barrier()
    assert first.eq(dist.get_world_size()).all()


def ddp_matches(gloo):
    network = nn.Sequential(nn.Linear(4, 20), nn.Linear(20, 1))
    models = [DistributedDataParallel(copy.deepcopy(network), process_group=group, bucket_cap_mb=1e-4)
              for group in (gloo, gloo, None, None)]
    for model in models[1::2]:
        tillite.torch.register_hook(model)
    for model in models * 2:
        model(torch.full((2, 4), 1.0 + dist.get_rank())).sum().backward()
    for model in models[1:]:
        assert_close(*([parameter.grad for parameter in each.parameters()] for each in (model, models[0])))


def the_hook_lets_ranks_mix_devices(gloo):
    before, staging.is_staged = staging.is_staged, lambda tensor: dist.get_rank() == 0
    model = DistributedDataParallel(nn.Linear(100, 1), process_group=gloo)
    tillite.torch.register_hook(model)
    model(torch.full((1, 100), 1.0 + dist.get_rank())).sum().backward()
    assert model.module.weight.grad.eq(1.5).all()
    staging.is_staged = before


def main():
    dist.init_process_group("tillite")
    gloo, copies = dist.new_group(backend="gloo"), pretend()
    for call in CALLS:
        for shape in [(3,), (24,), (7, 9)]:
            assert_close(call(dist.group.WORLD, torch.float32, shape), call(gloo, torch.float32, shape),
                         msg=f"{call.__name__} of {shape}")
    before = len(copies)
    dist.all_reduce(strided := torch.ones(6, 10).T)
    assert strided.eq(2).all() and len(copies) - before == 3 + 3 + 1
    calls_do_not_wait_for_the_computation_before_them()
    with torch.inference_mode():
        for tensor in (torch.ones(60), torch.ones(6, 10).T):
            dist.all_reduce(tensor)
            assert tensor.eq(2).all()
    ddp_matches(gloo)
    the_hook_lets_ranks_mix_devices(gloo)
    for each in copies:
        each.result()
    dist.barrier()
    print("all passed", flush=True)
    # Each is a whole number of pieces.
    try:
        dist.all_reduce(torch.ones(48 + 24 * dist.get_rank()))
    except tillite.JobFailed as error:
        print(f"raised: {error}\n", end="", flush=True)


if __name__ == "__main__":
    main()
