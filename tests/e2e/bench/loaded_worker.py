"""loaded_worker.py DUMPS SERVER_PID LOAD...: puts each load on a server in turn, while it pushes a few rows at a time.

After each load it prints how many files the folder DUMPS holds.
"""
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tillite

ROWS, BATCH, LENGTH = 1 << 17, 256, 4
dumps, server_pid, *loads = sys.argv[1:]
job = tillite.Job()


def open_rows(name="rows", **options):
    return tillite.SparseTable(job, name, LENGTH, consistency="async", **options)


def push(table, rows, stride=1):
    for first in range(0, rows, stride * BATCH):
        table.push(np.arange(first, first + BATCH), np.ones((BATCH, LENGTH), np.float32))


def push_during(task):
    table = open_rows()
    with ThreadPoolExecutor() as pool:
        done = pool.submit(task)
        for _ in range(6):
            if not done.done():
                push(table, ROWS, 16)
        done.result()
    push(table, BATCH)


def run(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def restore():
    assert (open_rows().pull([ROWS - 1]) == 1).all()


def delete():
    table = open_rows()
    assert len(table.ids()) == table.row_count() == ROWS
    table.delete(np.arange(ROWS // 4))
    table.drop()


def expire():
    """Every row expires at once, and then new ones come."""
    table = open_rows("brief", expire_after=1, storage="bfloat16")
    for first in range(0, ROWS // 4, BATCH):
        table.pull(np.arange(first, first + BATCH) + ROWS)
    push(table, ROWS // 8)


LOADS = {
    "start": lambda: push(open_rows(), BATCH),
    "growth": lambda: push(open_rows(), ROWS),
    "steady": lambda: push(open_rows(), ROWS, 16),
    "eviction": lambda: push(open_rows("few", memory_limit=ROWS, evict=True), ROWS // 8),
    "checkpoint": lambda: push_during(lambda: (job.begin_checkpoint(), job.wait_for_checkpoint())),
    "new-table": lambda: push_during(lambda: tillite.DenseTable(job, "new", 1 << 20, consistency="async")),
    "scrape": lambda: push_during(lambda: run("tillite", "top", "--prometheus", server_pid)),
    "join": lambda: push_during(lambda: run(sys.executable, "-c", "import tillite; tillite.Job().close()")),
    "restore": restore,
    "delete": delete,
    "expiry": expire,
    "admission": lambda: push(open_rows("rare", admit_after=2, admit_memory=ROWS), ROWS // 8),
}
tiny = tillite.DenseTable(job, "tiny", 1, consistency="async")
for load in loads:
    LOADS[load]()
    # A pass answers before its dump is written. An answer from a later pass shows that the load's last dump is there.
    tiny.pull()
    print("load", load, len(os.listdir(dumps)), flush=True)
job.close()
