"""tillite-bench as a program: every system gives right results in the promised form. No figure is judged here."""
import importlib.util
import json
import os
import pathlib
import shutil
import signal
import subprocess

import pytest

from support.jobs import Process, wait_until

pytestmark = pytest.mark.usefixtures("bench_is_built")

ORDINARY_USER = ["unshare", "--map-user=1000", "--map-group=1000"]


@pytest.fixture
def bench_is_built(build):
    if not (build / "apps/tillite-bench").exists() or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("SKIPPED tillite-bench: it needs ZeroMQ, Gloo, Open MPI and two CPUs")


def need_namespaces(*as_user):
    as_root = ["unshare"] if os.geteuid() == 0 and not as_user else [*as_user, "unshare", "--map-root-user"]
    if subprocess.run([*as_root, "--net", "ip", "link", "add", "type", "veth"], capture_output=True).returncode:
        pytest.skip("SKIPPED the network suite: this user cannot make a veth pair in a namespace")


def bench(*arguments, status=0, **variables):
    run = subprocess.run(["tillite-bench", *arguments], capture_output=True, text=True, timeout=300,
                         env=os.environ | variables)
    assert run.returncode == status, run.stderr
    return run


@pytest.mark.parametrize("suite, case, systems, metric", [
    ("latency", "64B", "tillite zeromq tcp link jitter", "p99.9"),
    ("rate", "64B", "tillite zeromq tcp link link-packed", "requests/s"),
    ("load", "8-workers", "tillite zeromq tcp", "p99@90%"),
    ("dense", "4MiB", "tillite zeromq tcp link", "Gbit/s"),
    ("sparse", "1024x16", "tillite zeromq tcp", "keys/s"),
    ("sparse", "10M-rows", "tillite", "eviction-p99.9"),
    ("sparse", "10M-resumed", "tillite", "restore-p99.9"),
    ("mixed", "64B", "tillite zeromq tcp", "pooled-p99"),
    ("allreduce", "256KiB", "tillite gloo mpi mpi-shm", "p50"),
    ("interfaces", "64B", "tillite python ps-lite", "p50"),
    ("network", "64B", "tillite zeromq tcp", "p50"),
    ("network", "4MiB@1500", "tillite tcp link", "Gbit/s"),
    ("network", "allreduce-64KiB", "tillite gloo", "p50"),
    *(pytest.param("collectives", case, "tillite gloo", "p50", marks=pytest.mark.slow)
      for case in ("reduce-scatter", "allgather", "alltoall", "broadcast")),
    pytest.param("recommender", "26-tables", "tillite gloo fused", "samples/s", marks=pytest.mark.slow),
    ("recommender", "lookup", "tillite redis", "keys/s"),
    ("recommender", "lookup-reloading", "tillite", "p99"),
    ("verbs", "ib_write_bw", "tillite native", "Gbit/s"),
    pytest.param("verbs", "ib_send_lat", "tillite native tcp", "p50", marks=pytest.mark.slow),
    pytest.param("verbs", "ucx-tag_bw", "tillite tcp", "Gbit/s", marks=pytest.mark.slow),
    ("scaling", "256-queue-pairs", "tillite", "cycles/request"),
    ("failover", "crash", "tillite", "pause"),
    pytest.param("failover", "silent-host", "tillite", "pause", marks=pytest.mark.slow),
    ("failover", "sync-dense", "tillite single", "cycles/round"),
    ("failover", "64B", "tillite single", "pull-p50"),
    ("failover", "new-backup", "tillite steady", "p99"),
    ("footprint", "start", "tillite", "seconds"),
])
def test_every_system_reports_checked_figures(suite, case, systems, metric):
    if suite in ("network", "recommender"):
        need_namespaces()
    if "gloo" in systems and suite != "allreduce" and not importlib.util.find_spec("torch"):
        pytest.skip(f"SKIPPED {suite} {case}: it needs python3-torch")
    run = bench(suite, "--case", case, "--short", "--json")
    if "SKIPPED redis" in run.stderr:
        pytest.skip(run.stderr.removeprefix("tillite-bench: "))
    rows = [json.loads(line) for line in run.stdout.splitlines()]

    assert {row["system"] for row in rows if row["metric"] == metric} == set(systems.split())
    for row in rows:
        assert (row["suite"], row["case"].removesuffix("/far"), row["wrong"]) == (suite, case, 0)
        assert row["unit"] and 0 < row["low"] <= row["value"] <= row["high"]


@pytest.mark.parametrize("suite, case", [("latency", "64B"), ("sizes", "64KiB"), ("sparse", "1024x16"),
                                         ("allreduce", "4KiB"), ("failover", "crash")])
def test_a_wrong_result_is_counted_and_fails_the_run(build, suite, case):
    run = bench(suite, "--case", case, "--system", "tillite", "--short", "--json", status=1,
                LD_PRELOAD=str(build / "tests/e2e/bench/libspoiler.so"))
    assert json.loads(run.stdout.splitlines()[0])["wrong"] > 0
    assert "wrong results" in run.stderr


def test_a_tail_target_is_judged_by_its_measured_ratio_with_the_jitter_beside_it(tmp_path):
    bench("latency", "--short", "--save", tmp_path / "run")
    lines = [json.loads(line) for line in (tmp_path / "run").read_text().splitlines()]
    p99 = {(line["case"], line["system"]): line["value"] for line in lines if line.get("metric") == "p99"}
    target = next(line for line in lines if ": p99," in line.get("target", ""))
    case = target["target"].split()[1].rstrip(":")

    assert "zeromq over tillite" in target["target"] and target["wanted"] == "at least 30"
    if target["measured"] is not None:  # The two may have had no rounds at the same distance.
        assert target["measured"] == pytest.approx(p99[case, "zeromq"] / p99[case, "tillite"], rel=1e-3)
        assert target["met"] == (target["measured"] >= 30)
    assert (", jitter " in target["target"]) == all((case, system) in p99 for system in ("tillite", "link", "jitter"))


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


def identity(pid):
    """A node's user, capabilities and network namespace, once it runs the server's or the worker's program."""
    process = pathlib.Path(f"/proc/{pid}")
    try:
        if not (process / "cmdline").read_bytes().endswith((b"--node\0", b"tillite-server\0")):
            return None
    except OSError:  # It was one of the commands that set up the pair.
        return None
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return set(status["Uid"].split()), int(status["CapPrm"], 16), os.readlink(process / "ns/net")


@pytest.mark.parametrize("as_user", [[], ORDINARY_USER], ids=["as-started", "ordinary-user"])
def test_the_network_suite_has_no_privilege_and_a_namespace_for_each_end(build, tmp_path, as_user):
    need_namespaces(*as_user)
    # The programs are in a folder that only their owner may enter, as a home often is.
    for file in [*build.glob("*/lib*.so*"), build / "apps/tillite-bench", build / "apps/tillite-server"]:
        if file.is_file():
            (copy := tmp_path / "build" / file.relative_to(build)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
    tmp_path.chmod(0o700)

    def both_ends():
        nodes = [identity(pid) for pid in children_of(run)]
        return len(nodes) == 2 and all(nodes) and nodes

    with Process([*as_user, tmp_path / "build/apps/tillite-bench", "network", "--case", "64B", "--system", "tillite",
                  "--json"]) as run:
        users, capabilities, namespaces = zip(*wait_until(both_ends, "both ends to start"))
        run.succeed(timeout=300)
    assert users == ({str(os.geteuid() or (0 if as_user else 65534))},) * 2 and capabilities == (0, 0)
    assert len({*namespaces, os.readlink("/proc/self/ns/net")}) == 3


def test_without_namespaces_the_network_suite_says_that_it_is_skipped():
    need_namespaces(*ORDINARY_USER)
    # A user that has no number in its own user namespace may not make another.
    run = subprocess.run(["unshare", "--user", "tillite-bench", "network", "--json"], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "")
    assert "SKIPPED network 64B: cannot make a network namespace" in run.stderr and "user namespaces" in run.stderr


def test_a_system_that_dies_is_named_and_fails_the_run():
    with Process(["tillite-bench", "latency", "--system", "zeromq"]) as run:
        server = wait_until(lambda: len(found := children_of(run)) == 2 and found, "the system to start")[0]
        os.kill(server, signal.SIGKILL)
        assert run.finish() == 1
        assert "zeromq failed: its server ended" in run.output
