"""Checks collectives, named tensors, a table and a reader of it at every step, until the file argv[1] exists."""
import os
import sys

import numpy as np
import tillite

LENGTH = 100_000

with tillite.Job() as job, tillite.Reader() as reader:
    counts = tillite.DenseTable(job, "counts", LENGTH, dtype="int32")
    read = reader.table("counts", wait=60)
    pattern = np.arange(LENGTH, dtype=np.int32)
    step = 0
    while not job.allreduce(np.array([os.path.exists(sys.argv[1])], np.int32))[0]:
        step += 1
        assert (job.allreduce(pattern + step + job.rank) == 2 * (pattern + step) + 1).all()
        sending = job.start_send(1 - job.rank, "pattern", pattern + step)
        assert (job.receive(1 - job.rank, "pattern", "int32") == pattern + step).all()
        sending.wait()
        assert (counts.push_pull(np.ones(LENGTH, np.int32)) == 2 * step).all()
        assert (read.pull() == 2 * step).all()
        if job.rank == 0:
            print("step", step, flush=True)
print("passed")
