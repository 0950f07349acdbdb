"""Processes started one by one, as a script or a service manager would."""
import itertools
import os
import re
import signal
import socket
import struct
import time

import pytest

from support.jobs import Processes, free_address, wait_until

FOR_EVER = ["--steps", "1000000000"]


def connect(address):
    host, port = address.split(":")

    def attempt():
        try:
            return socket.create_connection((host, int(port)), timeout=30)
        except ConnectionRefusedError:
            return None
    return wait_until(attempt, f"a scheduler at {address}")


@pytest.fixture
def job():
    with Processes(scheduler=free_address(), workers=1, servers=1) as processes:
        yield processes


def test_a_worker_with_no_settings_is_a_whole_job(probe):
    with Processes() as alone:
        assert "worker 0 of 1, with 0 servers" in alone.start(probe).succeed()


@pytest.mark.parametrize("order", itertools.permutations(["scheduler host", "server", "worker"]), ids="-".join)
def test_roles_start_in_any_order(probe, job, order):
    commands = {"scheduler host": ["tillite-server", "--rank", 0], "server": ["tillite-server", "--rank", 1],
                "worker": [probe]}
    for role in order:
        job.start(*commands[role], servers=2)
        time.sleep(0.05)
    for process in job.started:
        process.succeed()


@pytest.mark.parametrize("missing", ["server 0", "server 1", "worker 1"])
def test_a_node_that_never_starts_is_named_by_the_rest(probe, job, missing):
    for node in {"server 0", "server 1", "worker 0", "worker 1"} - {missing}:
        role, rank = node.split()
        job.start("tillite-server" if role == "server" else probe, rank=rank, workers=2, servers=2, join_timeout="1s")
    for process in job.started:
        assert process.finish() == 1 and missing in process.output, process.output


def test_ranks_and_the_worker_count_need_not_be_given_to_everyone(probe):
    with Processes(scheduler=free_address(), servers=2) as job:
        workers = [job.start(probe, workers=2) for _ in range(2)]
        for server in [job.start("tillite-server") for _ in range(2)]:
            server.succeed()
        assert sorted(re.search(r"worker (\d) of 2", worker.succeed())[1] for worker in workers) == ["0", "1"]


@pytest.mark.parametrize("workers, told", [(1, {}), (2, {"servers": 1}), (2, {"servers": 2})])
def test_a_server_that_finds_a_worker_hosting_for_want_of_the_servers_setting_ends_the_job(probe, workers, told):
    with Processes(scheduler=free_address(), workers=workers) as job:
        worker = job.start(probe, *FOR_EVER, slow_warning="10ms")
        worker.await_output("starts|still waiting")
        for process in job.start("tillite-server", **told), worker:
            assert process.finish() == 1 and "it was not told `servers`" in process.output, process.output


@pytest.mark.parametrize("settings", [{"servers": 0}, {"token": "another"}, {"join_timeout": "500ms"}], ids=str)
def test_a_stray_or_late_server_leaves_a_job_without_servers_alone(probe, tmp_path, settings):
    with Processes(scheduler=free_address(), workers=1) as job:
        worker = job.start(probe, "--until", tmp_path / "stop", **settings)
        worker.await_output("starts")
        time.sleep(0.5 * ("join_timeout" in settings))
        server = job.start("tillite-server")
        assert server.finish() == 1 and "`servers`" in server.output, server.output
        (tmp_path / "stop").touch()
        worker.succeed()


def test_a_process_may_run_one_job_after_another(probe, job):
    for worker in [job.start(probe, "--jobs", 4, workers=2, servers=0, rank=rank) for rank in range(2)]:
        assert worker.succeed().count("ends at step 5") == 4


def test_a_wrong_token_or_version_is_refused_by_name_and_the_job_goes_on(probe, job):
    server = job.start("tillite-server", token="right")
    intruder = job.start(probe, token="wrong")
    assert intruder.finish() == 1 and "token is wrong" in intruder.output
    with connect(job.settings["scheduler"]) as future:
        future.sendall(struct.pack("<II4siIIQ", 0, 1, b"TILC", 0, 0, 0, 1000))
        assert b"control protocol version 1000" in future.makefile("rb").read()
    with connect(job.settings["scheduler"]) as browser:
        browser.sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert browser.recv(1) == b""
    job.start(probe, token="right").succeed()
    assert "right" not in server.succeed()


def test_an_address_that_is_taken_or_is_something_else_is_explained(probe):
    with socket.create_server(("127.0.0.1", 0)) as other, Processes(
            scheduler=f"127.0.0.1:{other.getsockname()[1]}", servers=1, join_timeout="10ms") as job:
        server, worker = job.start("tillite-server"), job.start(probe)
        assert server.finish() == 1 and "another job may be using it" in server.output
        assert worker.finish() == 1 and "does not answer" in worker.output


@pytest.mark.parametrize("servers, rank", [(1, 1), (0, 0)])
def test_an_exit_without_closing_is_reported_as_that(probe, job, servers, rank):
    job.settings |= {"workers": 2, "servers": servers}
    others = [job.start("tillite-server") for _ in range(servers)] + [job.start(probe, *FOR_EVER, rank=1 - rank)]
    job.start(probe, "--quit-at", 2, rank=rank).succeed()
    for other in others:
        assert other.finish(timeout=5) == 1
        assert re.search(rf"worker {rank} .* exited with status 0 without calling til_ps_close", other.output)


@pytest.mark.parametrize("victim", ["server", "worker"])
def test_a_forked_child_does_not_hide_a_death(probe, job, victim):
    nodes = {"server": job.start("tillite-server"), "worker": job.start(probe, "--fork", *FOR_EVER)}
    nodes["worker"].await_output("starts")
    killed = nodes.pop(victim)
    killed.kill()
    survivor, = nodes.values()
    assert survivor.finish(timeout=5) == 1 and f"{victim} 0 (pid {killed.pid}" in survivor.output


@pytest.mark.parametrize("victim", ["server", "worker"])
def test_a_stopped_process_is_found_by_heartbeats(probe, job, victim):
    nodes = {"server": job.start("tillite-server", heartbeat_timeout="1s"), "worker": job.start(probe, *FOR_EVER)}
    nodes["worker"].await_output("starts")
    stopped = nodes.pop(victim)
    stopped.kill(signal.SIGSTOP)
    survivor, = nodes.values()
    assert survivor.finish() == 1 and re.search(f"{victim} 0 .* has been silent", survivor.output), survivor.output
    stopped.kill(signal.SIGCONT)
    assert stopped.finish() == 1


@pytest.mark.parametrize("wait", ["request", "barrier", "condition"])
def test_time_spent_suspended_does_not_count_against_the_timeout(build, wait):
    with Processes(scheduler=free_address(), workers=2, servers=1, timeout="2s") as job:
        server = job.start("tillite-server")
        waiting, late = [job.start(build / "tests/e2e/ps/scenarios", f"late-for-a-{wait}", rank=rank)
                         for rank in range(2)]
        waiting.await_output("waiting")
        time.sleep(0.05)
        for process in job.started:
            process.kill(signal.SIGSTOP)
        time.sleep(2.2)
        for process in waiting, server, late:
            process.kill(signal.SIGCONT)
            time.sleep(0.05)
        late.kill(signal.SIGUSR1)
        for process in job.started:
            process.succeed()


def test_a_job_that_is_suspended_as_a_whole_carries_on(probe, job, tmp_path):
    job.settings |= {"heartbeat_timeout": "1s", "peer_timeout": "1s"}
    job.start("tillite-server")
    job.start(probe, "--until", tmp_path / "stop").await_output("starts")
    for process in job.started:
        process.kill(signal.SIGSTOP)
    time.sleep(1.5)
    for process in job.started:
        process.kill(signal.SIGCONT)
    (tmp_path / "stop").touch()
    for process in job.started:
        process.succeed()


def test_the_server_tells_systemd_when_it_is_ready_and_feeds_the_watchdog(probe, job):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0tillite-test-{os.getpid()}")
        manager.settimeout(30)
        server = job.start("tillite-server",
                           env={"NOTIFY_SOCKET": f"@tillite-test-{os.getpid()}", "WATCHDOG_USEC": "200000"})

        def hear(word):
            while word not in manager.recv(1000):
                pass
        assert b"READY=1" in manager.recv(1000)
        hear(b"WATCHDOG=1")
        worker = job.start(probe, *FOR_EVER)
        hear(b"STATUS=serving")
        hear(b"WATCHDOG=1")
        server.kill(signal.SIGTERM)
        hear(b"STOPPING=1")
    server.succeed()
    assert worker.finish() == 1 and "stopped by SIGTERM" in worker.output


@pytest.mark.parametrize("closed", ["<&- >&- 2>&-", "2>&-"])
def test_the_log_stays_out_of_sockets_and_files_when_standard_descriptors_are_closed(probe, tmp_path, closed):
    with Processes(checkpoint_dir=tmp_path) as job:
        job.start("sh", "-c", f"exec {probe} --save-at 2 --jobs 2 {closed}").succeed()
        assert "starts at step" in job.start(probe).succeed() and "resuming" in job.started[1].output


@pytest.mark.parametrize("starved, telemetry", [("worker", "off"), ("server", "off"), ("server", "on")])
def test_too_few_descriptors_give_an_error_that_names_the_limit(build, probe, starved, telemetry):
    if telemetry == "on" and not (build / "stack/tillite/port-dpdk.so").exists():
        pytest.skip("SKIPPED: telemetry needs the DPDK back end")
    for limit in itertools.count(4):
        prefix = {"worker": [], "server": [], starved: ["prlimit", f"--nofile={limit}"]}
        with Processes(scheduler=free_address(), workers=1, servers=1, failure_dir="none") as job:
            nodes = {"server": job.start(*prefix["server"], "tillite-server", telemetry=telemetry),
                     "worker": job.start(*prefix["worker"], probe)}
            node = nodes[starved]
            wait_until(lambda: node.returncode is not None or "ulimit -n" in node.output, lambda: node.output)
            if node.returncode == 0:
                break
            assert node.returncode in (None, 1), f"{limit}: {node.output}"
            assert "ulimit -n" in node.output or "Too many open files" in node.output, f"{limit}: {node.output}"
        assert limit < 100
    assert limit > 4
