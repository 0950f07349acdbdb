"""A dense table, a sparse table and an allreduce, on NumPy arrays.

    tillite run -w 2 -s 1 -- python3 tables.py
"""
import numpy as np

import tillite

with tillite.Job() as job:
    # Each worker pulls the weights toward its own rank, so together they find the ranks' mean.
    table = tillite.DenseTable(job, "weights", 4, optimizer=tillite.SGD(0.5), average=True)
    weights = table.pull()
    for _ in range(30):
        table.push_pull(weights - job.rank, out=weights)

    counts = tillite.SparseTable(job, "counts", 1, dtype="int64")
    counts.push([7, 2**40, 7], np.ones((3, 1), np.int64))
    sevens = counts.pull([7]).item()

    highest_rank = job.allreduce(np.array(job.rank), "max")
    if job.rank == 0:
        print(f"weight {weights[0]:.3f}, sevens {sevens}, highest rank {highest_rank}")
