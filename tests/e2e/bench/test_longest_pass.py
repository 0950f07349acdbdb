"""No pass of a server's loop takes on work that grows with a table. callgrind counts each pass's instructions."""
import os
import pathlib
import re
import sys

from support.jobs import Processes, free_address

WORKER = pathlib.Path(__file__).with_name("loaded_worker.py")
# A request has 256 rows, and the table 512 times as many: one instruction for each of those would exceed any bound.
# Each leaves room for a request and a connection's set-up to meet in one pass.
BOUNDS = {"steady": 100000, "growth": 200000, "eviction": 250000, "checkpoint": 120000, "new-table": 100000,
          "scrape": 100000, "join": 150000, "restore": 100000, "delete": 160000, "expiry": 450000,
          "admission": 330000}


def longest_passes(build, folder, dumps, *loads):
    dumps.mkdir()
    with Processes(scheduler=free_address(), workers=1, servers=1, elastic="on", checkpoint_dir=folder, idle="shared",
                   peer_timeout="60s", heartbeat_timeout="60s") as job:
        server = job.start("taskset", "-c", min(os.sched_getaffinity(0)), "valgrind", "-q", "--tool=callgrind",
                           f"--callgrind-out-file={dumps}/pass", "--toggle-collect=poll_once", "--dump-after=poll_once",
                           "--dump-line=no", "tillite-server", env={"LD_BIND_NOW": "1"})
        worker = job.start(sys.executable, "-B", WORKER, dumps, server.pid, *loads,
                           env={"PYTHONPATH": str(build / "ps/python")})
        ends = re.findall(r"^load (\S+) (\d+)", worker.succeed(240), re.M)
    longest, first = {}, 1
    for load, end in ends:
        texts = ((dumps / f"pass.{number}").read_text() for number in range(first, int(end)))
        longest[load] = max(int(total) for text in texts for total in re.findall(r"^totals: (\d+)", text, re.M))
        first = int(end)
    return longest


def test_the_longest_pass_is_bounded_under_every_load(build, tmp_path):
    saved = tmp_path / "checkpoints"
    longest = longest_passes(build, saved, tmp_path / "first", "start", "growth", "steady", "checkpoint", "eviction",
                             "new-table", "scrape", "join")
    longest |= longest_passes(build, saved, tmp_path / "second", "restore", "delete", "expiry", "admission")
    assert longest["steady"] > 256 * 10, f"callgrind saw too little: {longest}"
    assert not {load: longest[load] for load, bound in BOUNDS.items() if longest[load] > bound}, longest
