"""Workers for test_sparse_tables.py: rows_worker.py FUNCTION... runs each function in one job."""
import os
import sys
import unittest

import numpy as np
from numpy.testing import assert_array_equal

import tillite

raises = unittest.TestCase().assertRaisesRegex
LIKE_COUNTERS = "trained (admission counters)"


def ones(ids, length=2):
    return np.ones((len(ids), length), "f")


def read_only_pulls_give_what_a_pull_would(job):
    for dtype in ("float32", "float16", "float64"):
        table = tillite.SparseTable(job, f"read {dtype}", 300, dtype=dtype, initializer=tillite.Normal(), seed=3)
        table.push(np.arange(0, 900, 3), np.ones((300, 300), dtype))
        read = table.start_pull(np.arange(900), create=False).wait()
        assert_array_equal(read, table.pull(np.arange(900)))


def one_worker_reads_while_the_others_wait_at_a_barrier(job):
    for consistency in ("sync", "stale", "async"):
        table = tillite.SparseTable(job, f"alone {consistency}", 2, consistency=consistency, memory_limit="64K",
                                    evict=True)
        ids = np.arange(100) + 100 * job.rank
        pushes = 3 if job.rank == 0 and consistency != "sync" else 1
        for _ in range(pushes):
            table.push(ids, ones(ids))
        if job.rank == 0:
            assert not table.pull(np.arange(10**6, 10**6 + 20000), create=False, timeout=60).any()
        job.barrier()
        assert_array_equal(table.pull(ids, create=False), pushes)


def deleted_rows_start_again_with_their_state(job):
    table = tillite.SparseTable(job, "deleted", 2, optimizer=tillite.Adagrad(1.0), initializer=5)
    ids = np.arange(5000)
    table.push(ids, ones(ids))
    job.barrier()
    if job.rank == 0:
        table.delete(ids[::2])
        table.delete([[0, 0], [-1, 2**64 - 2]])
        table.delete([])
    job.barrier()
    assert table.row_count() == 2500
    assert_array_equal(table.ids(), ids[1::2].astype(np.uint64), strict=True)
    table.push([0, 1], ones([0, 1]))
    assert table.pull([0])[0, 0] == 4 and 3 < table.pull([1])[0, 0] < 4


def an_id_is_admitted_in_its_third_round_and_expires_two_rounds_later(job):
    table = tillite.SparseTable(job, "admitted", 2, admit_after=3, expire_after=2, storage="bfloat16")
    seen = []
    for ids in ([7], [7], [7], [7], [], [], [7]):
        table.push(ids, ones(ids))
        seen.append((table.pull([7])[0, 0] / job.worker_count, table.row_count(), len(table.ids())))
    assert seen == [(0, 0, 0), (0, 0, 0), (1, 1, 1), (2, 1, 1), (2, 1, 1), (0, 0, 0), (0, 0, 0)], seen


def every_shard_counts_the_steps_of_an_async_table(job):
    table = tillite.SparseTable(job, f"async {job.rank}", 2, consistency="async", expire_after=5)
    table.set(np.arange(100), ones(range(100)))
    for _ in range(5):
        assert table.row_count() == 100
        table.push([0], ones([0]))
    assert table.ids().tolist() == [0]


def bad_options_are_refused(job):
    for words, options in [("must be float32, bfloat16 or float16", dict(storage="int8")),
                           ("must be float32, bfloat16 or float16", dict(storage="brain")),
                           ("needs the dtype float32", dict(storage="bfloat16", dtype="int64")),
                           ("admit_after is -1", dict(admit_after=-1)),
                           ("admit_memory needs admit_after", dict(admit_memory="1M")),
                           ("past the limit", dict(expire_after=2**28 + 1))]:
        with raises(ValueError, words):
            tillite.SparseTable(job, "refused", 2, **options)
    with raises(ValueError, "only a sparse table"):
        tillite.DenseTable(job, "refused", 2, expire_after=1)
    with raises(ValueError, "at most 106 bytes"):
        tillite.SparseTable(job, "x" * 107, 2, admit_after=2)
    with raises(ValueError, "printable"):
        tillite.SparseTable(job, "x\t(admission counters)", 2)
    tillite.SparseTable(job, "x" * 106, 2, admit_after=2, storage="float32")
    with raises(ValueError, "admit_after 2 but worker . has admit_after 3"):
        tillite.SparseTable(job, "x" * 106, 2, admit_after=3)


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")


def dropping_frees_the_memory(job):
    """For a job whose workers host the shards."""
    before, ids = resident_bytes(), np.arange(1000)
    for _ in range(8):
        table = tillite.SparseTable(job, "large", 1000, optimizer=tillite.Adam())
        for first in range(0, 5000, 1000):
            table.pull(ids + first)
        assert resident_bytes() > before + 50e6
        table.drop()
    assert resident_bytes() < before + 40e6


def open_trained(job):
    return tillite.SparseTable(job, "trained", 3, optimizer=tillite.Adagrad(0.1), initializer=tillite.Normal(),
                               storage="bfloat16", admit_after=2, expire_after=4)


def train(job, table, steps):
    for step in steps:
        random = np.random.default_rng([step, job.rank])
        table.push(random.integers(0, 999, 99), random.normal(size=(99, 3)).astype("f"))
        job.step()


def save(job):
    train(job, open_trained(job), range(10))
    tillite.SparseTable(job, "replaced", 2).push([1], ones([1]))
    tillite.SparseTable(job, LIKE_COUNTERS, 2).push([1], ones([1]))
    doomed = tillite.SparseTable(job, "doomed", 100)
    doomed.pull(np.arange(50000))
    job.step()
    if job.rank == 0:
        job.begin_checkpoint()
    job.barrier()
    doomed.drop()
    if job.rank == 0:
        job.wait_for_checkpoint()
    job.barrier()
    # A round that the other worker never joins must not hold up the next checkpoint.
    if job.rank == 1:
        with raises(tillite.Error, '"doomed" has been dropped'):
            doomed.push([1], ones([1], 100))
    job.step()
    job.checkpoint()


def resume(job):
    table, replaced = open_trained(job), tillite.SparseTable(job, "replaced", 2)
    assert table.restored and replaced.restored and not tillite.SparseTable(job, "doomed", 1).restored
    saved = tillite.read_checkpoint(os.environ["TILLITE_CHECKPOINT_DIR"])
    assert sorted(saved) == ["replaced", "trained", LIKE_COUNTERS]
    like_counters = tillite.SparseTable(job, LIKE_COUNTERS, 2)
    assert_array_equal(like_counters.pull([1]), job.worker_count)
    assert_array_equal(saved["trained"].ids, table.ids())
    assert_array_equal(saved["trained"].values, table.pull(table.ids(), create=False), strict=True)
    train(job, table, range(10, 13))
    ids, rows = table.ids(), table.pull(np.arange(999), create=False)
    job.barrier()
    for each in (table, replaced, like_counters):
        each.drop()
    table = open_trained(job)
    assert not table.restored and table.row_count() == 0
    train(job, table, range(13))
    assert len(ids) > 100
    assert_array_equal(table.ids(), ids)
    assert_array_equal(table.pull(np.arange(999), create=False), rows)
    job.checkpoint()
    assert sorted(tillite.read_checkpoint(os.environ["TILLITE_CHECKPOINT_DIR"])) == ["doomed", "trained"]


if __name__ == "__main__":
    with tillite.Job() as the_job:
        for name in sys.argv[1:]:
            globals()[name](the_job)
            print(f"{name} passed\n", end="", flush=True)
