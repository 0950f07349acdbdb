"""A worker of tillite-bench for the cases in Python. node_main.c describes the protocol."""
import contextlib
import itertools
import mmap
import os
import socket
import statistics
import sys
import time
from typing import Callable, Iterator

import numpy as np

# In a build folder, the package is not installed.
sys.path.insert(0, os.path.join(os.path.dirname(os.path.abspath(__file__)), "..", "..", "ps", "python"))
sys.dont_write_bytecode = True

import tillite  # noqa: E402

CASE = os.environ["BENCH_CASE"]
FOLDER = os.environ["BENCH_FOLDER"]
RANK = int(os.environ["BENCH_RANK"])
SYSTEM = os.environ["BENCH_SYSTEM"]
TCP_CONGESTION = getattr(socket, "TCP_CONGESTION")  # The type checker's stubs lack it.

# Given nanoseconds to work for, it returns a metric's name, unit and value, and the number of wrong results.
Round = Callable[[int], tuple[str, str, float, int]]


def round_trip() -> Round:
    table = tillite.DenseTable(tillite.Job(), "small", 16, consistency="async")
    step = np.arange(1, 17, dtype=np.float32)
    pushes = [(step, step.tobytes()), (step, (2 * step).tobytes()), (-2 * step, (0 * step).tobytes())]
    result = np.empty_like(step)

    def measure(duration_ns: int) -> tuple[str, str, float, int]:
        end = time.perf_counter_ns() + duration_ns
        times, wrong = [], 0
        while time.perf_counter_ns() < end:
            for values, expected in pushes:
                began = time.perf_counter_ns()
                table.push_pull(values, result)
                times.append(time.perf_counter_ns() - began)
                wrong += result.tobytes() != expected
        return "p50", "us", statistics.median(times) / 1e3, wrong

    return measure


def connect_gloo() -> None:
    """Form PyTorch's process group. Its connections get Reno, as harness/unpaced.c gives the other peers'."""
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["BENCH_INTERFACE"]
    dist.init_process_group("gloo", init_method=f"file://{FOLDER}/store", rank=RANK, world_size=2)
    dist.barrier()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
            copy.setsockopt(socket.IPPROTO_TCP, TCP_CONGESTION, b"reno")


def in_lockstep(fill: Callable[[int], object], call: Callable[[], object], is_right: Callable[[int], bool]) -> Round:
    """The method of workloads/allreduce.c: both workers make each call at once, and fill and check it untimed."""
    with open(f"{FOLDER}/barrier", "a+b") as file:
        file.truncate(mmap.PAGESIZE)
        # How often each worker has come to the barrier, and then the step at which the round ends.
        shared = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
    steps = itertools.count(1)

    def barrier_wait(yields: bool) -> None:
        shared[RANK] += 1
        while shared[1 - RANK] < shared[RANK]:
            if yields:
                os.sched_yield()

    def measure(duration_ns: int) -> tuple[str, str, float, int]:
        end = time.perf_counter_ns() + duration_ns
        times: list[int] = []
        wrong = 0
        for step in steps:
            scale = 1 + step % 64  # A result left from the step before is wrong, and every sum is exact.
            fill(scale)
            if RANK == 0 and len(times) >= 2 and time.perf_counter_ns() >= end:
                shared[2] = step
            barrier_wait(False)
            began = time.perf_counter_ns()
            call()
            times.append(time.perf_counter_ns() - began)
            barrier_wait(True)
            wrong += not is_right(scale)
            if shared[2] == step:
                break
        # The harness adds the workers' figures, which gives their mean.
        return "p50", "us", statistics.median(times) / 2e3, wrong

    return measure


def make_pattern() -> np.ndarray:
    return (np.arange(int(os.environ["BENCH_SIZE"]) // 4) % 65521).astype(np.float32)


def allreduce() -> Round:
    """On a PyTorch tensor, so that both systems pay for a call from Python."""
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    if SYSTEM == "gloo":
        connect_gloo()
    sum_in_place: Callable[[torch.Tensor], object] = dist.all_reduce if SYSTEM == "gloo" else tillite.Job().allreduce
    pattern = make_pattern()
    tensor = torch.zeros(len(pattern))
    values = tensor.numpy()
    return in_lockstep(lambda scale: np.multiply(pattern, scale + RANK, out=values), lambda: sum_in_place(tensor),
                       lambda scale: np.array_equal(np.divide(values, 2 * scale + 1, out=values), pattern))


def collective() -> Round:
    """The same torch.distributed call on both backends. The case's size is that of its larger tensor."""
    import torch
    import torch.distributed as dist

    import tillite.torch  # noqa: F401

    torch.set_num_threads(1)
    if SYSTEM == "gloo":
        connect_gloo()
    else:
        dist.init_process_group("tillite", init_method=f"file://{FOLDER}/store", rank=RANK, world_size=2)
    pattern = make_pattern().reshape(2, -1)
    values, out = torch.zeros(pattern.shape), torch.zeros(pattern.shape)
    own_values, own_out, parts = values[RANK], out[RANK], list(out)
    ranks = np.arange(2, dtype=np.float32)[:, None]
    # Each call, where its result is, and what that must be. Gloo has no reduce-scatter, so it sums the whole tensor.
    calls: dict[str, tuple[Callable[[], object], torch.Tensor, Callable[[int], np.ndarray]]] = {
        "reduce-scatter": (lambda: dist.all_reduce(values) if SYSTEM == "gloo"
                           else dist.reduce_scatter_tensor(own_out, values.view(-1)),
                           own_values if SYSTEM == "gloo" else own_out, lambda scale: pattern[RANK] * (2 * scale + 1)),
        "allgather": (lambda: dist.all_gather(parts, own_values), out, lambda scale: pattern * (scale + ranks)),
        "alltoall": (lambda: dist.all_to_all_single(out, values), out, lambda scale: pattern[RANK] * (scale + ranks)),
        "broadcast": (lambda: dist.broadcast(values, 0), values, lambda scale: pattern * scale),
    }
    call, result, expected = calls[CASE.partition("@")[0]]
    return in_lockstep(lambda scale: np.multiply(pattern, scale + RANK, out=values.numpy()), call,
                       lambda scale: np.array_equal(result.numpy(), expected(scale)))


def data_parallel() -> Round:
    """A recommender with eight embeddings and a small head: 32 MiB of dense gradients a step."""
    import torch
    import torch.distributed as dist

    import tillite.torch

    fields, rows, width, batch, steps_per_second = 8, 16384, 64, 64, 30

    class Recommender(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embeddings = torch.nn.ModuleList(torch.nn.Embedding(rows, width) for _ in range(fields))
            self.head = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Tanh(), torch.nn.Linear(width, 1))

        def forward(self, ids: torch.Tensor) -> torch.Tensor:
            return self.head(sum(embedding(ids[..., i]) for i, embedding in enumerate(self.embeddings)))

    def batches() -> Iterator[torch.Tensor]:
        generator = torch.Generator().manual_seed(2)
        while True:
            yield torch.randint(rows, (2, batch, fields), generator=generator)

    torch.set_num_threads(1)
    connect_gloo()
    model = torch.nn.parallel.DistributedDataParallel(Recommender(), gradient_as_bucket_view=True)
    if SYSTEM == "tillite":
        tillite.torch.register_hook(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    alone, data = Recommender(), batches()

    def backward(network: torch.nn.Module, ids: torch.Tensor) -> None:
        (network(ids) - ids[..., :1] % 2).square().mean().backward()

    def count_wrong_gradients() -> int:
        """One more step, against a single process that has both workers' batches."""
        both = next(data)
        alone.load_state_dict(model.module.state_dict())
        alone.zero_grad()
        backward(alone, both)
        optimizer.zero_grad()
        backward(model, both[RANK])
        return sum(not torch.allclose(ours.grad, theirs.grad, rtol=1e-3, atol=1e-6)
                   for ours, theirs in zip(model.parameters(), alone.parameters()))

    def measure(duration_ns: int) -> tuple[str, str, float, int]:
        steps = max(2, duration_ns * steps_per_second // 10**9)
        dist.barrier()
        began = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            backward(model, next(data)[RANK])
            optimizer.step()
        return "samples/s", "samples/s", steps * batch / (time.perf_counter() - began), count_wrong_gradients()

    return measure


def many_tables() -> Round:
    import torch

    import python_recommender

    torch.set_num_threads(1)
    connect_gloo()
    rows = int(os.environ["BENCH_SIZE"])
    return python_recommender.prepare(SYSTEM, rows // 100 if int(os.environ["BENCH_SHORT"]) else rows)


def main() -> None:
    workloads = {"64B": round_trip, "allreduce": allreduce, "ddp": data_parallel, "26": many_tables}
    measure = collective() if os.environ["BENCH_SUITE"] == "collectives" else workloads[CASE.partition("-")[0]]()
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(f"{FOLDER}/control")
        control.sendall(b"ready\n")
        for order in control.makefile():
            name, unit, value, wrong = measure(int(order.split()[1]))
            control.sendall(f"metric {name} {unit} {value}\ndone {wrong}\n".encode())


if __name__ == "__main__":
    main()
