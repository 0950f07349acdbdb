"""Workers for test_sparse_tables.py: rows_worker.py FUNCTION... runs each function in one job."""
import sys

import numpy as np
from numpy.testing import assert_array_equal

import tillite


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


if __name__ == "__main__":
    with tillite.Job() as the_job:
        for name in sys.argv[1:]:
            globals()[name](the_job)
            print(f"{name} passed\n", end="", flush=True)
