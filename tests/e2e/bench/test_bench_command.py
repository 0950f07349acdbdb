"""tillite-bench as a program: every system gives right results in the promised form. No figure is judged here."""
import json
import os
import signal
import subprocess

import pytest

from support.jobs import Process, wait_until

pytestmark = pytest.mark.usefixtures("bench_is_built")


@pytest.fixture
def bench_is_built(build):
    if not (build / "apps/tillite-bench").exists() or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("SKIPPED tillite-bench: it needs ZeroMQ, Gloo, Open MPI and two CPUs")


def bench(*arguments, status=0, **variables):
    run = subprocess.run(["tillite-bench", *arguments], capture_output=True, text=True, timeout=300,
                         env=os.environ | variables)
    assert run.returncode == status, run.stderr
    return run


@pytest.mark.parametrize("suite, case, systems, metric", [
    ("latency", "64B", "tillite zeromq tcp link jitter", "p99.9"),
    ("rate", "64B", "tillite zeromq tcp link link-packed", "requests/s"),
    ("dense", "4MiB", "tillite zeromq tcp link", "Gbit/s"),
    ("sparse", "1024x16", "tillite zeromq tcp", "keys/s"),
    ("mixed", "64B", "tillite zeromq tcp", "pooled-p99"),
    ("allreduce", "256KiB", "tillite gloo mpi mpi-shm", "p50"),
    ("interfaces", "64B", "tillite python ps-lite", "p50"),
    ("scaling", "256-queue-pairs", "tillite", "cycles/request"),
    ("footprint", "start", "tillite", "seconds"),
])
def test_every_system_reports_checked_figures(suite, case, systems, metric):
    rows = [json.loads(line) for line in bench(suite, "--case", case, "--short", "--json").stdout.splitlines()]

    assert {row["system"] for row in rows if row["metric"] == metric} == set(systems.split())
    for row in rows:
        assert (row["suite"], row["case"].removesuffix("/far"), row["wrong"]) == (suite, case, 0)
        assert row["unit"] and 0 < row["low"] <= row["value"] <= row["high"]


@pytest.mark.parametrize("suite, case", [("latency", "64B"), ("sizes", "64KiB"), ("sparse", "1024x16"),
                                         ("allreduce", "4KiB")])
def test_a_wrong_result_is_counted_and_fails_the_run(build, suite, case):
    run = bench(suite, "--case", case, "--system", "tillite", "--short", "--json", status=1,
                LD_PRELOAD=str(build / "tests/e2e/bench/libspoiler.so"))
    assert json.loads(run.stdout.splitlines()[0])["wrong"] > 0
    assert "wrong results" in run.stderr


@pytest.mark.parametrize("arguments, status, cause", [
    (["latncy"], 2, 'no suite "latncy"'),
    (["dense", "--case", "5MiB"], 2, "dense has case 4MiB"),
    (["rate", "--system", "gloo"], 2, "on tillite zeromq tcp link"),
    (["rate", "--save", "/nonexistent/figures"], 1, "cannot write /nonexistent/figures"),
])
def test_a_wrong_argument_is_named(arguments, status, cause):
    assert cause in bench(*arguments, status=status).stderr


def children_of(process):
    with open(f"/proc/{process.pid}/task/{process.pid}/children") as file:
        return [int(pid) for pid in file.read().split()]


def test_ctrl_c_leaves_no_process():
    with Process(["tillite-bench", "latency", "--system", "tcp,zeromq"]) as run:
        nodes = wait_until(lambda: len(found := children_of(run)) == 4 and found, "both systems to start")
        run.kill(signal.SIGINT)
        assert run.finish() == 128 + signal.SIGINT
    assert not [pid for pid in nodes if os.path.exists(f"/proc/{pid}")]


def test_a_system_that_dies_is_named_and_fails_the_run():
    with Process(["tillite-bench", "latency", "--system", "zeromq"]) as run:
        server = wait_until(lambda: len(found := children_of(run)) == 2 and found, "the system to start")[0]
        os.kill(server, signal.SIGKILL)
        assert run.finish() == 1
        assert "zeromq failed: its server ended" in run.output
