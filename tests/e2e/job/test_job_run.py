"""`tillite run`: what it starts, how it ends, and that nothing is left."""
import os
import pathlib
import pty
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import termios

import pytest

from support.jobs import Process, node_pid, run_job, start_job, wait_until

FOR_EVER = ["--steps", "1000000000"]


@pytest.fixture
def runtime():
    """An empty parent for the job's folder."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield pathlib.Path(folder)


def await_workers(job, count):
    for rank in range(count):
        job.await_output(f"worker {rank} of {count}, .* starts")


@pytest.mark.parametrize("workers, servers", [(1, 1), (3, 2), (2, 0)])
def test_a_job_runs_and_leaves_nothing(probe, runtime, workers, servers):
    job = run_job([probe], workers, servers, ["--runtime-dir", runtime])
    assert len(re.findall(f"of {workers}, with {servers} servers", job.output)) == workers
    assert len(re.findall("ends at step 5", job.output)) == workers
    assert "error" not in job.output and "warning" not in job.output
    assert not list(runtime.iterdir())


@pytest.mark.parametrize("servers, role, rank", [(2, "server", 0), (2, "server", 1), (2, "worker", 1),
                                                 (0, "worker", 0)])
def test_sigkill_ends_the_others_with_an_error_that_names_the_victim(probe, runtime, servers, role, rank):
    with start_job([probe, "--fork", *FOR_EVER], 2, servers, ["--runtime-dir", runtime]) as job:
        await_workers(job, 2)
        victim = node_pid(job, role, rank)
        os.kill(victim, signal.SIGKILL)
        assert job.finish(timeout=5) == 128 + signal.SIGKILL
        assert not job.session()
    assert f"{role} {rank} (pid {victim}) was killed by SIGKILL" in job.output
    errors = [line for line in job.output.splitlines() if re.match(r"probe:|tillite server \d: error", line)]
    assert len(errors) == servers + 1 and all(f"{role} {rank}" in line for line in errors), job.output
    assert not list(runtime.iterdir())


def test_ctrl_c_on_a_terminal_leaves_nothing(probe, runtime):
    keyboard, terminal = pty.openpty()
    command = ["tillite", "run", "-w2", "-s2", "--runtime-dir", runtime, "--", probe, "--fork", *FOR_EVER]
    take_terminal = f"import fcntl, os, sys; fcntl.ioctl(0, {termios.TIOCSCTTY}); os.execvp('tillite', sys.argv[1:])"
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin, \
            Process([sys.executable, "-c", take_terminal, *command], stdin=stdin) as job:
        await_workers(job, 2)
        keys.write(b"\x03")
        assert job.finish(timeout=5) == 128 + signal.SIGINT
        assert not job.session()
    assert not list(runtime.iterdir())


def test_workers_that_ignore_signals_and_detach_children_still_end(tmp_path):
    script = f"trap '' INT TERM; setsid sleep 100 & echo $! > {tmp_path}/pid; echo ready; sleep 100"
    with start_job(["sh", "-c", script], servers=0) as job:
        job.await_output("ready")
        job.kill(signal.SIGINT)
        assert job.finish(timeout=5) == 128 + signal.SIGINT
        assert not job.session()
    assert not os.path.exists(f"/proc/{int((tmp_path / 'pid').read_text())}")


def test_the_job_dies_with_its_launcher(probe, runtime):
    with start_job([probe, *FOR_EVER], flags=["--runtime-dir", runtime]) as job:
        await_workers(job, 1)
        job.kill()
        wait_until(lambda: not job.session(), "the job's processes to end", timeout=5)
    assert len(list(runtime.iterdir())) == 1
    with start_job(["sh", "-c", "echo ready; exec sleep 100"], servers=0, flags=["--runtime-dir", runtime]) as other:
        other.await_output("ready")
        run_job(["true"], flags=["--runtime-dir", runtime])
        assert len(list(runtime.iterdir())) == 1, "a later job removes the abandoned folder, and no other"
    assert not list(runtime.iterdir())


def test_a_command_that_never_joins_is_not_waited_for():
    assert run_job(["true"], 2, 2, timeout=10).output == ""
    job = run_job(["sh", "-c", "exit 7"], timeout=10, check=False)
    assert job.returncode == 7 and re.search(r"worker 0 \(pid \d+\) exited with status 7", job.output)


def test_a_worker_that_ends_without_joining_is_named(probe):
    job = run_job(["sh", "-c", f'[ "$RANK" = 1 ] || exec {probe}'], 2, 1, timeout=10, check=False)
    assert job.returncode == 1
    assert re.search(r"worker 1 \(pid \d+\) exited with status 0 without joining the job", job.output)


def test_ps_lite_roles_get_their_variables_and_only_worker_0_the_input(tmp_path):
    (tmp_path / "input").write_text("typed")
    script = 'echo "$DMLC_ROLE $DMLC_RANK $DMLC_NUM_WORKER $DMLC_NUM_SERVER $DMLC_PS_ROOT_URI $1 $(cat)"'
    with open(tmp_path / "input") as stdin:
        job = run_job(["sh", "-c", script, "sh", "--rank=$x"], 2, 1, ["--ps-lite"], stdin=stdin)
    assert sorted(job.output.splitlines()) == [
        f"{node} 2 1 127.0.0.1 --rank=$x {text}"
        for node, text in [("scheduler 0", ""), ("server 0", ""), ("worker 0", "typed"), ("worker 1", "")]]


def test_cores_are_dealt_out_servers_first():
    core = max(os.sched_getaffinity(0))
    job = run_job(["sh", "-c", 'echo "$DMLC_ROLE $DMLC_RANK:$TILLITE_CORES"'], 2, 2,
                  ["--ps-lite", "--lcores", "2", "--cores", f"1002-1005,{core}"])
    assert sorted(job.output.splitlines()) == ["scheduler 0:", "server 0:1002,1003", "server 1:1004,1005",
                                               f"worker 0:{core}", "worker 1:"]


def test_a_worker_is_pinned_to_its_core_and_one_without_a_core_is_not():
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        pytest.skip("SKIPPED: pinning shows only with two cores")
    script = "import os; os.write(1, f'{os.environ[\"RANK\"]} {sorted(os.sched_getaffinity(0))}\\n'.encode())"
    job = run_job([sys.executable, "-c", script], 2, 0, ["--cores", allowed[-1]])
    assert sorted(job.output.splitlines()) == [f"0 {allowed[-1:]}", f"1 {allowed}"]


def test_a_core_that_a_worker_cannot_have_is_named():
    job = run_job(["true"], 1, 0, ["--cores", "1023"], check=False)
    assert job.returncode and "`cores` gives worker 0 core 1023, which is offline" in job.output


@pytest.mark.parametrize("mebibytes", [20, *range(140, 520, 25)])
def test_under_a_small_address_space_it_runs_or_gives_the_need_the_limit_and_the_setting(probe, mebibytes):
    if b"__asan_init" in pathlib.Path(probe).read_bytes():
        pytest.skip("SKIPPED: AddressSanitizer cannot start under a limit on address space")
    with Process(["prlimit", f"--as={mebibytes << 20}", "tillite", "run", "--", probe]) as job:
        explained = rf"needs .*\d+ MiB more address space.* the limit is {mebibytes} MiB.* raise ulimit -v"
        assert re.search(explained if job.finish() else "ends at step 5", job.output), job.output


@pytest.mark.parametrize("arguments, status, message", [
    ("-w 2", 2, "no command"),
    ("-w 2 true", 2, "put -- before the command"),
    ("-w 0 -- true", 2, "-w needs a whole number from 1"),
    ("-s two -- true", 2, 'not "two"'),
    ("--restarts -- true", 2, "--restarts needs"),
    ("--restart 1 -- true", 2, "--restarts"),
    ("-s 0 --elastic -- true", 2, "needs servers"),
    ("-s 1 --replicas 2 -- true", 2, "give -s 2 or more"),
    ("--ps-lite --replicas 2 -- true", 2, "a ps-lite program cannot have replicas"),
    ("-w 65 -- echo started", 2, "65 workers are too many for one host, which takes 64"),
    ("-w 65 -s 0 -- echo started", 2, "65 workers are too many for one host, which takes 64"),
    ("-s 65 --ps-lite -- echo started", 2, "65 servers are too many for one host, which takes 64"),
    ("-w 63 --interface eth0,eth1 -- echo started", 2, "63 workers are too many for one host, which takes 62"),
    ("--restarts 3 -- ./missing", 127, "cannot start ./missing: No such file"),
    ("--runtime-dir /dev/null -- true", 1, "cannot make a folder in /dev/null"),
])
def test_mistakes_are_explained(arguments, status, message):
    with Process(["tillite", "run", *arguments.split()]) as job:
        assert job.finish() == status
    assert message in job.output and len(job.output.splitlines()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("workers, servers", [(64, 1), (1, 64), (64, 0)])
def test_the_largest_job_that_is_accepted_runs(probe, workers, servers):
    run_job([probe, "--steps", "1"], workers, servers, timeout=600)


def test_a_command_that_keeps_failing_is_restarted_only_so_often():
    job = run_job(["sh", "-c", "echo attempt; exit 3"], flags=["--restarts", "2"], check=False)
    assert job.returncode == 3 and job.output.count("attempt\n") == 3


def test_every_captured_frame_is_well_formed_roce(probe, root, tmp_path):
    run_job([probe, "--steps", "2"], 2, 2, ["--pcap", tmp_path / "frames"])
    captures = sorted((tmp_path / "frames").glob("*.pcap"))
    assert len(captures) == 4
    for capture in captures:
        subprocess.run([sys.executable, root / "tests/interop/check-pcap", capture], check=True)
    if not shutil.which("tshark"):
        pytest.skip("SKIPPED: decoding the frames needs tshark")
    subprocess.run(["mergecap", "-w", tmp_path / "all.pcap", *captures], check=True)
    decoded = subprocess.run(["tshark", "-r", tmp_path / "all.pcap", "-T", "fields", "-e", "frame.protocols", "-e",
                              "_ws.malformed"], check=True, text=True, stdout=subprocess.PIPE).stdout.splitlines()
    assert len(decoded) > 100
    assert not [frame for frame in decoded if ":udp:infiniband" not in frame or "alformed" in frame]
