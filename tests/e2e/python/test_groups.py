"""Groups and collectives in real processes, on one host and on two. The checks themselves are in group_worker.py."""
import contextlib
import pathlib
import re
import signal
import sys

import pytest

from support.jobs import Processes, free_address, run_job
from support.netns import Network

WORKER = [sys.executable, pathlib.Path(__file__).with_name("group_worker.py")]


@contextlib.contextmanager
def workers_on(placement, *checks, servers=0, **settings):
    """A worker for each digit of `placement`, on the host of that number."""
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(Network(hosts=2)).hosts if "1" in placement else [None]
        scheduler = f"{hosts[0].address}:7470" if hosts[0] else free_address()
        job = stack.enter_context(Processes(scheduler=scheduler, workers=len(placement), servers=servers, **settings))
        for rank in range(servers):
            job.start("tillite-server", host=hosts[0], rank=rank)
        yield [job.start(*WORKER, *checks, host=hosts[int(host)], rank=rank) for rank, host in enumerate(placement)]


def segments(output):
    return [int(count) for count in re.findall(r"maps (\d+) segments", output)]


@pytest.mark.parametrize("servers, sharing", [(0, "on"), (2, "off")])
def test_every_collective_on_one_host(servers, sharing):
    output = run_job(WORKER + ["collectives", "sharers", "misuse"], 3, servers, ["--host-collectives=" + sharing],
                     timeout=120).output
    assert output.count(" passed") == 9
    assert segments(output) == [3 if sharing == "on" else 0] * 3


def test_every_collective_on_two_hosts_with_ranks_interleaved():
    with workers_on("01010", "collectives", "sharers") as workers:
        assert segments("".join(worker.succeed(120) for worker in workers)) == [3, 2, 3, 2, 3]


def test_workers_that_cannot_open_each_others_memory_get_the_same_results():
    # Only a process with CAP_SYS_PTRACE can open the descriptors of one that is not dumpable.
    hide = "import ctypes, runpy, sys; ctypes.CDLL(None).prctl(4, 0); del sys.argv[0]; runpy.run_path(sys.argv[0])"
    without_ptrace = ["setpriv", "--bounding-set=-sys_ptrace"] * (pathlib.Path("/proc/self").stat().st_uid == 0)
    with Processes(scheduler=free_address(), workers=3, servers=0) as job:
        workers = [job.start(*without_ptrace, sys.executable, *["-c", hide] * (rank == 1), WORKER[1], "collectives",
                             "sharers", rank=rank) for rank in range(3)]
        output = "".join(worker.succeed(120) for worker in workers)
    assert segments(output) == [0, 0, 0] and "will use frames, not shared memory" in output


def test_each_byte_crosses_the_network_once():
    with workers_on("00001111", "bytes_on_the_wire") as workers:
        outputs = [worker.succeed(120) for worker in workers]
    moved = {name: float(ratio) for name, ratio in re.findall(r"(\w+) moved ([\d.]+)", outputs[0])}
    # In both directions together, as a multiple of the result's size.
    necessary = {"allreduce": 2, "compressed": 1, "broadcast": 1, "allgather": 1}
    assert all(least <= moved[name] <= 1.15 * least for name, least in necessary.items()), moved


def test_the_compress_setting_rounds_only_large_sums_and_means():
    with workers_on("01", "compressed_by_setting", compress="bfloat16") as workers:
        assert all("passed" in worker.succeed(60) for worker in workers)


@pytest.mark.parametrize("placement", ["000", "010"])
def test_different_calls_are_an_error_on_every_worker(placement):
    with workers_on(placement, "different_calls") as workers:
        for output in (worker.succeed(60) for worker in workers):
            assert "an allreduce (sum) of 4 float32 on" in output, output
            assert "a broadcast of 16 bytes from worker 0 on worker 1" in output, output


@pytest.mark.parametrize("placement, settings", [("000", {}), ("0011", {}), ("0011", {"servers": 1, "elastic": "on"})],
                         ids=["one-host", "two-hosts", "elastic"])
def test_a_worker_killed_in_a_sum_is_an_error_on_the_others(placement, settings):
    with workers_on(placement, "sums_until_one_is_killed", **settings) as (*others, victim):
        assert victim.finish(120) == -signal.SIGKILL, victim.output
        for worker in others:
            assert re.search(f"failed as it should: .*worker {len(others)}", worker.succeed(60)), worker.output
