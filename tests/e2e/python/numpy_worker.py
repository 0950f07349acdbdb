"""Workers for test_python_package.py: numpy_worker.py FUNCTION... runs each function in one job."""
import ctypes
import gc
import os
import signal
import sys
import threading
import time
import weakref

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import tillite


def refuses(kind, words, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"{call} raised no {kind}")


def dense_tables(job):
    ranks_sum = sum(range(1, job.worker_count + 1))
    for dtype in ("float32", np.float64, np.dtype("float16"), "int32", "int64"):
        table = tillite.DenseTable(job, f"sum {np.dtype(dtype)}", (300, 200), dtype=dtype, initializer=2)
        values = np.full((300, 200), job.rank + 1, dtype)
        assert_array_equal(table.pull(), np.full((300, 200), 2, dtype), strict=True)
        assert table.push_pull(values, out=values) is values
        assert_array_equal(values, 2 + ranks_sum)

    table = tillite.DenseTable(job, "strided", (3, 2), optimizer=tillite.Mean())
    values, wide = np.arange(6, dtype="f").reshape(2, 3).T, np.zeros((3, 4), "f")
    table.push_pull(values, out=wide[:, ::2])
    assert_array_equal(wide[:, ::2], values)
    assert not wide[:, 1::2].any()

    table = tillite.DenseTable(job, "descent", 5, optimizer=tillite.SGD(0.5), average=True)
    if job.rank == 0:
        table.set(np.full(5, 10, "f"))
    job.barrier()
    table.push(np.ones(5, "f"))
    table.set_learning_rate(2)
    assert_array_equal(table.push_pull(np.ones(5, "f"), priority=1), 7.5)
    assert 0 < job.latency(0.5) < 60


def sparse_tables(job):
    table = tillite.SparseTable(job, "rows", 3, initializer=tillite.Uniform(4, 5), seed=7)
    before = table.pull([[5, 2**64 - 1], [-1, 5]])
    assert before.shape == (2, 2, 3) and ((4 <= before) & (before <= 5)).all()
    assert_array_equal(before[0], before[1, ::-1])
    job.barrier()
    table.push(np.array([5, 9, 5], np.int32), np.ones((3, 3), "f"))
    assert_allclose(table.pull([5])[0], before[0, 0] + 2 * job.worker_count, rtol=1e-6)
    table.push([], np.empty((0, 3), "f"))
    assert table.pull([]).shape == (0, 3)


def collectives(job):
    ranks = np.arange(job.worker_count)
    for op in ("sum", "mean", "min", "max"):
        values = np.full(70000, job.rank, np.float64)
        assert job.allreduce(values, op) is values
        assert_array_equal(values, getattr(np, op)(ranks))
    assert_array_equal(job.allgather(np.array([job.rank, 7], np.uint8)), [[rank, 7] for rank in ranks])
    assert_array_equal(job.broadcast(np.array([job.rank] * 3), root=job.worker_count - 1), ranks[-1])

    sender = (job.rank - 1) % job.worker_count
    for length in (0, 100000):
        arrival = job.start_receive(sender, "ring", "int64")
        job.send((job.rank + 1) % job.worker_count, "ring", np.full(length + job.rank, job.rank))
        assert_array_equal(arrival.wait(), np.full(length + sender, sender))


def bad_arguments(job):
    table = tillite.DenseTable(job, "strict", 4, check_finite=True)
    read_only = np.frombuffer(bytes(16), "f")
    refuses(TypeError, 'table "strict" takes float32, but the array is float64', table.push, np.zeros(4))
    refuses(TypeError, ">f4", table.push, np.zeros(4, ">f4"))
    refuses(TypeError, "not list", table.push, [1, 2, 3, 4])
    refuses(ValueError, "takes 4 elements, but the array has shape (5,)", table.pull, np.zeros(5, "f"))
    refuses(ValueError, "read-only", table.pull, read_only)
    refuses(ValueError, "positive", table.pull, timeout=0)
    refuses(tillite.InvalidArgument, "strict", table.push, np.array([1, np.nan, 3, 4], "f"))
    refuses(tillite.InvalidArgument, "has size 5", tillite.DenseTable, job, "strict", 5, check_finite=True)
    refuses(ValueError, "a dimension is -1", tillite.DenseTable, job, "negative", (-1, -1))
    refuses(TypeError, "one of float32", tillite.DenseTable, job, "bytes", 1, dtype="uint8")
    refuses(TypeError, "integers", tillite.SparseTable(job, "ids", 1).pull, [1.5])
    refuses(TypeError, "objects", job.broadcast, np.array([None]))
    assert_array_equal(table.push_pull(read_only), 0)


def transposed_arrays_are_refused(job):
    sparse = tillite.SparseTable(job, "shapes", 4, consistency="async")
    dense = tillite.DenseTable(job, "matrix", (6, 4), consistency="async")
    ids = np.arange(6) + 6 * job.rank
    rows = np.arange(24, dtype="f").reshape(6, 4)
    for call, arguments in [(sparse.push, [ids]), (sparse.set, [ids]), (sparse.pull, [ids]), (dense.push, []),
                            (dense.pull, []), (job.allreduce, [rows, "sum"])]:
        refuses(ValueError, "takes shape (6, 4), but the array has shape (4, 6)", call, *arguments, rows.T)
    refuses(ValueError, "transpose", sparse.push, ids.reshape(2, 3), rows.reshape(3, 2, 4))
    refuses(ValueError, "transpose", sparse.push, ids[:4].reshape(2, 2), rows[:4].reshape(2, 8))
    refuses(ValueError, "transpose", job.allgather, rows[:5], np.empty((5, 4, job.worker_count), "f"))
    for id_shape, row_shape in [(6, 24), (6, (6, 2, 2)), (6, (2, 3, 4)), ((2, 3), (6, 4)), ((2, 3), (2, 3, 4))]:
        sparse.push(ids.reshape(id_shape), rows.reshape(row_shape))
    assert_array_equal(sparse.pull(ids), 5 * rows)


def errors_use_python_names(job):
    def differs(words, **options):
        refuses(tillite.InvalidArgument, words, tillite.SparseTable, job, "type", 2, **{**agreed, **options})

    agreed = {"optimizer": tillite.Adam(), "memory_limit": "1G"}
    tillite.SparseTable(job, "type", 2, **agreed)
    tillite.SparseTable(job, "type", 2, optimizer=tillite.Adam(), memory_limit=2**30)
    differs("has average False but", average=True)
    differs("has evict True;", evict=True)
    differs('table "type": worker', dtype="float64")
    differs("has dtype float64", dtype="float64")
    differs("has optimizer adamw", optimizer=tillite.AdamW())
    differs("has lr 0.5", optimizer=tillite.Adam(lr=0.5))
    differs("eps is 0", optimizer=tillite.Adam(eps=0))
    differs("betas[0] and betas[1] must be below 1", optimizer=tillite.Adam(betas=(1, 1)))
    refuses(ValueError, "memory_limit is 'a lot'; it must be", tillite.SparseTable, job, "x", 1, memory_limit="a lot")
    refuses(TypeError, 'such as "64M"', tillite.SparseTable, job, "x", 1, memory_limit=1e9)
    refuses(TypeError, "a dimension is '1G'; it must be an int", tillite.DenseTable, job, "x", "1G")
    refuses(tillite.InvalidArgument, "Job(memory=...): memory must be a size", tillite.Job, memory="1X")
    refuses(ValueError, "longer than 4096 bytes", job.step, bytes(5000))
    refuses(TypeError, "tillite.Normal", tillite.DenseTable, job, "x", 1, initializer="normal")
    refuses(ValueError, "number of seconds", job.allreduce, np.ones(1), timeout="30s")


def a_newcomer_pulls_whole_rounds(job):
    length = 300000
    table = tillite.DenseTable(job, "rounds", length, dtype="int32")
    stop = tillite.DenseTable(job, "stop", 1, dtype="int32", consistency="async")
    if job.rank == 0:
        print("training", flush=True)
        while not stop.pull()[0]:
            table.push(np.ones(length, "int32"))
        return
    rounds = set()
    while len(rounds) < 30:
        values = table.pull()
        assert values.min() == values.max(), np.unique(values)
        rounds.add(values[0])
    stop.push(np.ones(1, "int32"))


def dropped_requests_keep_their_arrays(job):
    table = tillite.DenseTable(job, "dropped", 1 << 20)
    values = np.ones(1 << 20, "f")
    alive = weakref.ref(values)
    if job.rank == 0:
        table.start_push(values)
        del values
        gc.collect()
        assert alive() is not None
    job.barrier()
    if job.rank != 0:
        table.push(values)
    assert_array_equal(table.pull(), job.worker_count)


def threads_run_while_one_waits(job):
    first, second = (tillite.DenseTable(job, name, 1) for name in ("first", "second"))
    one = np.ones(1, "f")
    if job.rank == 0:
        # Its wait can end only after the main thread's push.
        waiter = threading.Thread(target=first.push, args=(one,))
        waiter.start()
        time.sleep(0.05)
        second.push(one)
        waiter.join()
    else:
        second.push(one)
        first.push(one)
    assert first.pull() == second.pull() == job.worker_count


def ctrl_c_ends_a_wait(job):
    table = tillite.DenseTable(job, "interrupted", 1)
    if job.rank == 0:
        request = table.start_push_pull(np.ones(1, "f"))
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        refuses(KeyboardInterrupt, "", request.wait)
        assert not request.done()
        job.barrier()
    else:
        job.barrier()
        request = table.start_push_pull(np.ones(1, "f"))
    assert request.wait() == job.worker_count and request.done()


def a_forked_child_is_refused(job):
    table = tillite.DenseTable(job, "forked", 1)
    if not (child := os.fork()):
        refuses(tillite.Error, "fork", table.pull)
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert table.push_pull(np.ones(1, "f")) == job.worker_count


def checkpoints(job):
    dense, sparse = tillite.DenseTable(job, "dense", 100000), tillite.SparseTable(job, "sparse", 2, dtype="float64")
    print(f"restored {dense.restored} at {job.restored_position}")
    dense.push(np.ones(100000, "f"))
    sparse.push([job.rank, 2**63], np.ones((2, 2)))
    job.step(b"step one")
    job.checkpoint()

    saved = tillite.read_checkpoint(os.environ["TILLITE_CHECKPOINT_DIR"])
    assert_array_equal(saved["dense"], dense.pull())
    assert saved["sparse"].ids.tolist() == [*range(job.worker_count), 2**63]
    assert_array_equal(saved["sparse"].values, sparse.pull(saved["sparse"].ids))
    print(f"saved {saved['dense'][0]:g}")
    refuses(tillite.Error, "/no/such/folder", tillite.read_checkpoint, "/no/such/folder")


def one_worker_raises(job):
    if job.rank == 1:
        raise OSError("the data is gone")
    refuses(tillite.JobFailed, "the data is gone", tillite.DenseTable(job, "lonely", 1).push, np.ones(1, "f"))


def one_worker_raises_alone(job):
    job.barrier()
    if job.rank == 1:
        raise OSError("the data is gone")
    job.barrier()
    assert tillite.DenseTable(job, "t", 1, consistency="async").push_pull(np.ones(1, "f"))[0] == 1


def one_worker_exits(job):
    job.barrier()
    if job.rank == 1:
        sys.exit(3)
    try:
        print("busy", flush=True)
        time.sleep(60)
    except KeyboardInterrupt:
        refuses(tillite.JobFailed, "exited with status 3", job.barrier)


def one_worker_skips_closing(job):
    job.barrier()
    if job.rank == 1:
        ctypes.CDLL(None).exit(0)
    refuses(tillite.JobFailed, "without calling Job.close()", job.barrier)


def registered_arrays_are_kept(job):
    array = np.ones(50000, "f")
    alive = weakref.ref(array)
    job.register(array)
    refuses(tillite.InvalidArgument, "overlaps", job.register, array[10:20])
    refuses(ValueError, "contiguous", job.register, np.ones(8)[::2])
    refuses(ValueError, "not registered", job.unregister, array[:10])
    assert_array_equal(job.allreduce(array[100:]), job.worker_count)
    del array
    assert alive() is not None
    job.unregister(alive())
    again = np.ones(8)
    job.register(again)
    job.unregister(again)
    refuses(ValueError, "not registered", job.unregister, again)


def a_deadline_passes(job):
    table = tillite.DenseTable(job, "late", 1)
    if job.rank == 0:
        refuses(tillite.Timeout, "late", table.push, np.ones(1, "f"), timeout=0.1)
        print("timed out", flush=True)
        job.abort("enough")
        refuses(tillite.Error, "closed", table.pull)
    else:
        refuses(tillite.JobFailed, "", job.barrier)


def stuck_in_a_barrier(job):
    print("waiting", flush=True)
    job.barrier() if job.rank == 0 else time.sleep(60)


if __name__ == "__main__":
    # A shell gives SIG_IGN to what it starts in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    print("joining", flush=True)
    the_job = tillite.Job()
    for name in sys.argv[1:]:
        globals()[name](the_job)
        print(f"{name} passed\n", end="", flush=True)
