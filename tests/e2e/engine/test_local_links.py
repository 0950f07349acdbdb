"""Processes on one host, which come, stop and die as they please."""
import os
import pathlib
import signal
import time

import pytest

from support.jobs import wait_until

KILLS = int(os.environ.get("TEST_KILLS", 100))


def holdings(process):
    proc = pathlib.Path(f"/proc/{process.pid}")
    return len(list((proc / "fd").iterdir())), (proc / "maps").read_text().count("memfd:tillite")


def test_a_server_outlives_peers_killed_in_mid_stream_and_leaks_nothing(peers):
    server = peers.serve(lcores=2, peer_timeout="1h")
    survivor = peers.stream(server, words=16, peer_timeout="1h").await_flow()
    survivor.kill(signal.SIGSTOP)
    before = holdings(server)
    for first in range(0, KILLS, 5):
        # Starting takes longer than streaming, so several start at once.
        victims = [peers.stream(server, lcore=number % 2) for number in range(first, first + 5)]
        for victim in victims:
            victim.await_flow().kill()
    wait_until(lambda: holdings(server) == before, lambda: f"{holdings(server)} to return to {before}")
    survivor.kill(signal.SIGCONT)
    survivor.await_flow().report()
    seen = server.report()
    assert (seen["wrong"], seen["connections"]) == (0, KILLS + 1)


def test_a_killed_server_is_named_to_its_client(peers):
    server = peers.serve()
    client = peers.stream(server).await_flow()
    server.kill()
    assert f"peer down: serve (pid {server.pid}" in client.failure()


def test_a_stopped_peer_holds_up_neither_the_others_nor_closing(peers):
    server = peers.serve()
    stopped = peers.stream(server).await_flow()
    stopped.kill(signal.SIGSTOP)
    peers.stream(server).await_flow().report()
    assert server.report()["wrong"] == 0
    stopped.kill()


def test_each_stream_goes_straight_to_its_lcore(peers):
    server = peers.serve(lcores=3)
    clients = [peers.stream(server, lcore=lcore) for lcore in range(3)]
    sent = [client.await_flow().report()["words"] for client in clients]
    seen = server.report()
    assert (seen["words"], seen["wrong"], seen["handed_over"]) == (sent, 0, 0)


def test_an_idle_server_sleeps(peers):
    def wakes():
        tasks = pathlib.Path(f"/proc/{server.pid}/task").glob("*/schedstat")
        return [sum(column) for column in zip(*(map(int, task.read_text().split()) for task in tasks))]

    server = peers.serve()
    peers.stream(server).await_flow().report()
    busy_before, _, wakes_before = wakes()
    time.sleep(1)
    busy, _, woken = wakes()
    assert woken - wakes_before < 2000 and busy - busy_before < 0.1e9, "it polls, or spins"


@pytest.mark.parametrize("limit, advice", [("--as=100000000", "ulimit -v"), ("--fsize=1000000", "ulimit -f")])
def test_a_limit_too_small_for_dpdk_gets_one_line_with_the_need_and_the_cure(peers, limit, advice):
    if "--as" in limit and b"__asan_init" in peers.program.read_bytes():
        pytest.skip("SKIPPED: AddressSanitizer cannot start under a limit on address space")
    (line,) = peers.serve(prefix=["prlimit", limit], telemetry="on").failure().splitlines()
    assert advice in line and "MiB" in line and "`memory`" in line
