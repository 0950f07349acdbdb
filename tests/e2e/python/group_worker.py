"""Checks of tillite.Group, named on the command line. Every worker runs them."""
import functools
import itertools
import os
import sys
import threading
import time

import numpy as np
from numpy.testing import assert_array_equal

import tillite

REDUCTIONS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum, "band": np.bitwise_and,
              "bor": np.bitwise_or, "bxor": np.bitwise_xor}
MIB = 1 << 20


def values_of(rank, count, dtype="float32"):
    return ((np.arange(count) * 7 // 3 + rank * 2) % 5 - 1).astype(dtype)


def refuses(kind, words, call, *arguments, **keywords):
    try:
        call(*arguments, **keywords).wait()
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no error with {words!r}")


def check_reductions(group):
    for dtype, op in itertools.product("bool int8 uint8 int16 int32 int64 float16 float32 float64".split(), REDUCTIONS):
        if op.startswith("b") and dtype.startswith("float"):
            refuses(tillite.InvalidArgument, f"no {op} of {dtype}", group.start_allreduce, np.ones(1, dtype), op)
            continue
        expected = functools.reduce(REDUCTIONS[op], [values_of(rank, 37, dtype) for rank in range(group.size)])
        assert_array_equal(group.start_allreduce(values_of(group.rank, 37, dtype), op).wait(), expected, (dtype, op))


def check_kinds(group, count):
    rank, size, root = group.rank, group.size, group.size - 1
    everyones = np.stack([values_of(other, count * size) for other in range(size)]).reshape(size, size, count)
    own, total = everyones[rank], everyones.sum(0)
    counts = np.array([[(one * 3 + other) % 4 * count // 3 for other in range(size)] for one in range(size)])
    parts = np.concatenate([own[other, :counts[rank, other]] for other in range(size)])
    arriving = np.concatenate([everyones[other, rank, :counts[other, rank]] for other in range(size)])
    started = [
        (group.start_allreduce(own.copy(), "mean"), total / np.float32(size)),
        (group.start_reduce(own.copy(), root), total if rank == root else None),
        (group.start_reduce_scatter(own, np.empty(count, "f")), total[rank]),
        (group.start_broadcast(own.copy(), root), everyones[root]),
        (group.start_allgather(own[0], np.empty((count, size), "f").T), everyones[:, 0]),
        (group.start_gather(own[0], np.empty((size, count), "f"), root), everyones[:, 0] if rank == root else None),
        (group.start_scatter(own, np.empty(count, "f"), root), everyones[root, rank]),
        (group.start_alltoall(own, np.empty_like(own)), everyones[:, rank]),
        (group.start_alltoall(parts, np.empty_like(arriving), counts[rank], counts[:, rank]), arriving),
        (group.start_barrier(), None),
    ]
    waiter = threading.Thread(target=lambda: [request.wait() for request, _ in started])
    waiter.start()
    for request, expected in reversed(started):
        assert_array_equal(request.wait(), expected)
    waiter.join()


def check_messages(group):
    group.start_send(values_of(group.rank, 5000), 0, tag=3).wait()
    if group.rank == 0:
        requests = [group.start_receive(np.empty(5000, "f"), tag=3) for _ in range(group.size)]
        for request in requests:
            assert_array_equal(request.wait(), values_of(request.sender, 5000))
        assert sorted(request.sender for request in requests) == list(range(group.size))


def collectives(job):
    others = range(job.worker_count - 1, 0, -1)
    for ranks in [None] + [others] * (job.rank in others):
        with tillite.Group(job, ranks) as group:
            check_reductions(group)
            for count in (0, 3, 50001):
                check_kinds(group, count)
            check_messages(group)


def misuse(job):
    group, one = tillite.Group(job), np.ones(1, "f")
    refuses(tillite.InvalidArgument, "give some of 0 to", tillite.Group, job, [job.rank, job.worker_count])
    refuses(tillite.InvalidArgument, "twice", tillite.Group, job, [job.rank] * 2)
    refuses(tillite.InvalidArgument, "only its members", tillite.Group, job, [(job.rank + 1) % job.worker_count])
    refuses(tillite.InvalidArgument, "to be the root", group.start_broadcast, one, group.size)
    refuses(tillite.InvalidArgument, "no member", group.start_send, one, -1)
    refuses(tillite.InvalidArgument, "no mean of bool", group.start_allreduce, np.ones(1, bool), "mean")
    refuses(ValueError, "must have", group.start_allgather, one, one)
    refuses(TypeError, "must be float32", group.start_allreduce, one, "sum", np.ones(1))
    refuses(ValueError, "equal parts", group.start_alltoall, one, one)
    refuses(tillite.InvalidArgument, "must lie apart", group.start_alltoall, *[np.ones(group.size)] * 2)
    refuses(tillite.Timeout, "no worker has sent", group.start_receive, one, timeout=0.01)
    job.barrier()
    group.close()
    refuses(tillite.InvalidArgument, "closed", group.start_barrier)


def sharers(job):
    job.allreduce(np.ones(1))
    with open("/proc/self/maps") as maps:
        print(f"maps {maps.read().count('tillite-segment')} segments")


def bytes_on_the_wire(job):
    def counted():
        job.barrier()
        with open("/proc/self/net/dev") as file:
            fields = next(line for line in file if "eth0:" in line).partition(":")[2].split()
        job.barrier()
        return int(fields[0]) + int(fields[8])

    def measure(name, call, expected):
        # The least of three, as a busy machine causes retransmissions. Each has another leader on each host.
        moved = []
        for _ in range(3):
            before = counted()
            assert_array_equal(call(), expected)
            moved.append(counted() - before)
        print(f"{name} moved {min(moved) / expected.nbytes:.4f}", flush=True)

    everyones = np.stack([values_of(rank, MIB) for rank in range(job.worker_count)])
    own, eighths = everyones[job.rank], everyones[:, :MIB // 8]
    measure("allreduce", lambda: job.allreduce(own.copy()), everyones.sum(0))
    measure("compressed", lambda: job.allreduce(own.copy(), compress=True), everyones.sum(0))
    measure("broadcast", lambda: job.broadcast(own.copy(), 3), everyones[3])
    measure("allgather", lambda: job.allgather(eighths[job.rank]), eighths)


def compressed_by_setting(job):
    for count, expected in [(1023, 1 + 2**-10), (1024, 1)]:
        assert_array_equal(job.allreduce(np.full(count, 1 + 2**-10, "f"), "mean"), expected)
    assert_array_equal(job.allreduce(np.full(1024, 1 + 2**-10, "f"), "max"), 1 + 2**-10)


def different_calls(job):
    group, values = tillite.Group(job), np.ones(4, "f")
    try:
        (group.start_broadcast(values, 0) if job.rank == 1 else group.start_allreduce(values)).wait()
    except tillite.JobFailed as error:
        print(error, flush=True)
        os._exit(0)


def sums_until_one_is_killed(job):
    """The last worker is killed while it is between the first and the last byte of a sum."""
    values, total = np.empty(4 * MIB, "int32"), job.worker_count * (job.worker_count + 1) // 2
    try:
        for step in itertools.count(1):
            values[:] = (job.rank + 1) * step
            request = job.start_allreduce(values)
            while step >= 3 and job.rank == job.worker_count - 1 and not request.done():
                if values[0] != values[-1] or step > 20:
                    os.kill(os.getpid(), 9)
                time.sleep(0)
            assert (request.wait() == total * step).all(), "a sum is wrong"
    except tillite.Error as error:
        print(f"failed as it should: {error}", flush=True)
        os._exit(0)


with tillite.Job() as the_job:
    for check in sys.argv[1:]:
        globals()[check](the_job)
        print(f"{check} passed")
