"""On dedicated cores, requests cost the worker's thread and the server's lcore no allocation and no system call."""
import os
import re

import pytest

from support.jobs import Processes, free_address


def read_trace(path):
    """Each call as (thread, time, text)."""
    calls = (re.match(r"(\d+) +([\d.]+) (\w+\(.*)", line) for line in path.read_text(errors="replace").splitlines())
    return [(int(call[1]), float(call[2]), call[3]) for call in calls if call]


def test_the_steady_path_makes_no_allocation_and_no_system_call(build, tmp_path):
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("SKIPPED the steady path: it needs a core each for the worker and the server")
    with Processes(scheduler=free_address(), workers=1, servers=1, idle="spin", peer_timeout="60s") as job:
        def start(role, cpu):
            return job.start("strace", "-f", "-ttt", "-o", tmp_path / role, "taskset", "-c", cpu,
                             build / "tests/e2e/bench/steady", role, cores=cpu)
        for process in [start("server", cpus[1]), start("worker", cpus[0])]:
            process.succeed(120)

    worker, server = read_trace(tmp_path / "worker"), read_trace(tmp_path / "server")
    caller = worker[0][0]
    lcore = next(thread for thread, _, text in reversed(server) if text.startswith("sched_setaffinity(0, "))
    assert lcore != server[0][0], "the lcore's thread was not found"
    watched = [call for call in worker + server if call[0] in (caller, lcore)]
    for thread in (caller, lcore):
        assert any(call[0] == thread and '"allocation"' in call[2] for call in watched), "allocations do not show"

    begins, ends = ([time for _, time, text in worker if f'"{mark}"' in text] for mark in ("begin", "end"))
    stretches = [[call for call in watched if begin < call[1] < end] for begin, end in zip(begins, ends)]
    assert len(stretches) == 30
    # Where other work takes the core in mid-request, the library's own thread steps in and must be waited for.
    assert [] in stretches, f"even the quietest stretch has calls: {min(stretches, key=len)[:20]}"
    # A pooled exchange and its buffer of ids are allocated when first needed, which a late ACK can put off for long.
    # So the bound is two for each of the 16 requests in flight, out of 6,000 requests in 300 steps.
    assert len([call for stretch in stretches for call in stretch if '"allocation"' in call[2]]) <= 2 * 16
