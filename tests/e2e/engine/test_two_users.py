"""A service's user and a worker's on one host. They share memory within a job that has a token, and never otherwise."""
import functools
import pathlib
import re

import pytest

from support.jobs import Processes, free_address
from support.users import NOBODY


@pytest.fixture
def other(nobody):
    return functools.partial(nobody, user=NOBODY - 1)


def links(process):
    return pathlib.Path(f"/proc/{process.pid}/maps").read_text().count("memfd:tillite-link")


def test_the_key_on_the_card_admits_another_user_and_nothing_else_does(peers, nobody, other):
    server = peers.serve(wrap=nobody, token="secret")
    for locator, words in [(server.locator.split(" user=")[0], "another user"),
                           (server.locator.replace(f"user={NOBODY}", "user=12"), "another user"),
                           (re.sub(r"key=\w+", "key=" + "0" * 32, server.locator), "peer down"),
                           (re.sub(r"key=\w+", "key=", server.locator), "peer down")]:
        assert words in peers.start("stream", locator, 0, 16, wrap=other, token="secret").failure(), locator
        assert links(server) == 0
    client = peers.stream(server, wrap=other, token="secret").await_flow()
    assert links(server) == 1
    assert client.report()["words"] > 0 and server.report()["wrong"] == 0


def test_without_a_token_there_is_no_key_and_the_error_names_the_cure(peers, nobody, other):
    server = peers.serve(wrap=nobody)
    assert "key=" not in server.locator
    assert "give the whole job a `token`" in peers.stream(server, wrap=other).failure()
    assert "peer down" in peers.start("stream", f"{server.locator} user={NOBODY} key=", 0, 16, wrap=other).failure()
    assert links(server) == 0


def test_a_job_whose_port_cannot_reach_its_own_host_spans_two_users(network, nobody, build):
    here, there = network.hosts
    service = [{"--inh-caps=-all": "--inh-caps=+net_raw", "--bounding-set=-all": "--ambient-caps=+net_raw"}
               .get(word, word) for word in nobody("tillite-server")]
    with Processes(scheduler=f"{here.address}:7470", workers=2, servers=1, token="secret", profile="kernel",
                   interface=here.interface, failure_dir="none") as job:
        job.start(*service, host=here)
        workers = [job.start(build / "tests/e2e/verbs/mixed-worker", host=host, rank=rank)
                   for rank, host in enumerate([here, there])]
        for process in job.started:
            process.succeed()
        assert all("device exact" in worker.output for worker in workers)


@pytest.mark.parametrize("servers", [0, 1])
def test_several_users_make_a_job_with_no_interface(nobody, other, build, servers):
    with Processes(scheduler=free_address(), workers=2, servers=servers, token="secret", failure_dir="none") as job:
        if servers:
            job.start("tillite-server")
        for rank, user in enumerate([nobody, other]):
            job.start(*user(build / "tests/e2e/verbs/mixed-worker"), rank=rank)
        for process in job.started:
            process.succeed()
