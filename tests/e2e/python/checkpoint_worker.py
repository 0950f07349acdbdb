"""Workers for test_checkpoints.py: checkpoint_worker.py SCENARIO [ARGUMENT...]"""
import glob
import os
import random
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tillite


def has_saved(count):
    """Whether the job has written that many checkpoints."""
    whole = glob.glob(os.environ["TILLITE_CHECKPOINT_DIR"] + "/checkpoint-" + "[0-9]" * 6)
    return len(whole) >= int(count)


def counter(job, name):
    """Element 0 counts pushes, and element 1 the votes to stop."""
    return tillite.DenseTable(job, name, 2, dtype="int64")


def two_threads(job, checkpoints):
    def train(table, seed):
        pauses, step, votes = random.Random(seed), 0, 0
        while not votes:
            step += 1
            count, votes = table.push_pull(np.array([1, has_saved(checkpoints)]))
            assert count == step * job.worker_count
            time.sleep(pauses.uniform(0, 0.004))
    with ThreadPoolExecutor() as threads:
        list(threads.map(train, [counter(job, "a"), counter(job, "b")], [job.rank, job.rank + 100]))


def opposite_orders(job, checkpoints):
    a, b = counter(job, "a"), counter(job, "b")
    votes = 0
    while not votes:
        early = b.start_push(np.array([1, 0])) if job.rank == 0 else None
        time.sleep(0.002)
        votes = a.push_pull(np.array([1, has_saved(checkpoints)]))[1]
        early.wait() if early else b.push(np.array([1, 0]))


def train_until(job, stop_file):
    table = counter(job, "a")
    table.push(np.array([1, 0]))
    print("training", flush=True)
    job.step(b"position")
    while not table.push_pull(np.array([1, os.path.exists(stop_file)]))[1]:
        job.step(b"position")
        time.sleep(0.002)


def only_pull(job, stop_file):
    table = counter(job, "a")
    while not os.path.exists(stop_file):
        table.pull()
        time.sleep(0.002)


def train_to(job, last_step, then=""):
    table = counter(job, "a")
    for step in range(int(job.restored_position or 0), int(last_step)):
        table.push(np.array([1, 0]))
        job.step(b"%d" % (step + 1))
    if then == "save":
        job.checkpoint()
    elif then == "spoil-folder":
        os.rename(os.environ["TILLITE_CHECKPOINT_DIR"], os.environ["TILLITE_CHECKPOINT_DIR"] + ".moved")
        open(os.environ["TILLITE_CHECKPOINT_DIR"], "w").close()


def open_too_much(job, server_pid):
    """That server has no room for its half of the first table."""
    pid = int(server_pid)
    with open(f"/proc/{pid}/statm") as statm:
        mapped = int(statm.read().split()[0]) * resource.getpagesize()
    limits = resource.prlimit(pid, resource.RLIMIT_AS)
    resource.prlimit(pid, resource.RLIMIT_AS, (mapped + (32 << 20), limits[1]))
    try:
        tillite.DenseTable(job, "a", 32 << 20)
    except Exception as error:
        print("refused:", error)
    resource.prlimit(pid, resource.RLIMIT_AS, limits)
    train_to(job, 5, "save")


def small_tables(job, dtype):
    """The shard is in this process, so its memory counts."""
    def resident_kib(first, count):
        for number in range(first, first + count):
            tillite.SparseTable(job, f"t{number}", 8, dtype=dtype).push(np.array([1]), np.ones((1, 8), dtype))
        with open("/proc/self/status") as status:
            return sum(int(line.split()[1]) for line in status if line.startswith(("RssAnon:", "VmPTE:")))
    before = resident_kib(0, 50)
    print("KiB for each table:", (resident_kib(50, 500) - before) / 500)


with tillite.Job() as this_job:
    globals()[sys.argv[1]](this_job, *sys.argv[2:])
