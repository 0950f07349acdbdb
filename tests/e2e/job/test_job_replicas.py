"""Jobs with replicas whose processes are started one by one: pauses, restarts, signals, hosts and what `top` shows."""
import random
import re
import signal
import subprocess
import time

import pytest
from replicated import Cluster, metrics, shards

from support.jobs import Process, free_address, wait_until
from support.netns import Network


def test_a_paused_server_that_comes_back_is_turned_away_and_may_join_anew(ledger):
    with Cluster(ledger, failover_timeout="5s") as job:
        job.start_all()
        paused = job.servers.pop(1)
        paused.kill(signal.SIGSTOP)
        job.await_progress()
        paused.kill(signal.SIGCONT)
        assert paused.finish() == 1 and "silent" in paused.output, job.output
        job.start_server(1)
        job.await_backups()
        job.finish()


def test_pushes_go_on_without_the_scheduler_and_a_new_one_handles_failovers(ledger):
    with Cluster(ledger) as job:
        job.start_all()
        for victim in 0, 2:
            job.scheduler.kill()
            job.scheduler.finish()
            job.await_progress()
            job.start_scheduler()
            job.scheduler.await_output("has taken over", timeout=60)
            job.servers[victim].kill()
            job.await_progress()
            job.start_server(victim)
            job.await_backups()
        job.finish()


def test_a_server_that_dies_while_there_is_no_scheduler_is_replaced_once_there_is_one(ledger):
    with Cluster(ledger) as job:
        job.start_all()
        job.scheduler.kill()
        job.scheduler.finish()
        job.servers[1].kill()
        job.start_server(1)
        job.start_scheduler()
        job.await_progress()
        job.await_backups()
        job.finish()


def test_sigterm_drains_a_spare_server_and_otherwise_saves_and_stops_the_job(ledger):
    with Cluster(ledger) as job:
        job.start_all()
        job.servers[0].kill(signal.SIGTERM)
        job.servers.pop(0).succeed(60)
        job.await_backups()
        job.await_progress()
        job.servers[1].kill(signal.SIGTERM)
        assert "stopping the whole job" in job.servers[1].succeed(60)
        assert all(worker.finish() == 1 and "stopped by SIGTERM" in worker.output for worker in job.workers)
        assert "wrote checkpoint 1" in job.scheduler.output


def test_a_drain_by_sigterm_outlasts_the_scheduler_and_needs_no_replicas_setting(ledger):
    with Cluster(ledger, servers=2) as job:
        job.start_all()
        job.servers[2] = job.start("env", "-u", "TILLITE_REPLICAS", "tillite-server")
        job.await_backups()
        job.servers[0].kill(signal.SIGSTOP)  # It holds the drain up.
        job.servers[2].kill(signal.SIGTERM)
        job.scheduler.await_output("draining server 2", timeout=60)
        job.scheduler.kill()
        job.scheduler.finish()
        job.servers[0].kill(signal.SIGCONT)
        time.sleep(0.3)  # Server 2 asks again meanwhile, and finds no scheduler.
        job.start_scheduler()
        job.servers.pop(2).succeed(60)
        job.finish()


def test_a_server_whose_drain_is_called_off_saves_and_stops_the_job(ledger):
    with Cluster(ledger) as job:
        job.start_all()
        job.servers[0].kill(signal.SIGSTOP)
        job.servers[2].kill(signal.SIGTERM)
        job.scheduler.await_output("draining server 2", timeout=60)
        job.servers[0].kill()
        assert "stopping the whole job" in job.servers[2].succeed(60)
        assert "wrote checkpoint" in job.scheduler.output


def test_ctrl_c_loses_only_that_server_and_sigterm_to_the_scheduler_saves_the_job(ledger):
    with Cluster(ledger, servers=2) as job:
        job.start_all()
        job.servers[0].kill(signal.SIGINT)
        assert job.servers[0].finish() == 128 + signal.SIGINT
        job.await_progress()
        job.scheduler.kill(signal.SIGTERM)
        assert "wrote checkpoint 1" in job.scheduler.succeed(60)
        assert all(worker.finish() == 1 and "stopped by SIGTERM" in worker.output for worker in job.workers)


def test_over_udp_a_server_dies_and_another_host_is_cut_off(ledger):
    with Network(hosts=4) as network, \
            Cluster(ledger, scheduler=f"{network.hosts[3].address}:7470", profile="udp", failover_timeout="5s") as job:
        job.start_scheduler(host=network.hosts[3])
        for rank in range(3):
            job.start_server(rank, host=network.hosts[rank])
        job.start_workers(host=network.hosts[3])
        job.servers.pop(0).kill()
        job.await_progress()
        job.await_backups()
        network.unplug(network.hosts[job.servers.popitem()[0]])
        job.finish()


def test_top_and_the_metrics_show_each_shards_primary_backup_and_lag(ledger):
    with Cluster(ledger, servers=2) as job:
        job.start_all()
        survivor = job.servers[0].pid
        screen = subprocess.check_output(["tillite", "top", "-i", "10ms", str(survivor), str(job.servers[1].pid)],
                                         text=True)
        rows = re.findall(r"^ +(\d) server-(\d) +server-(\d) +current +[\d.]+\w*B +[\d.]+\w?s$", screen, re.MULTILINE)
        assert sorted(row[0] for row in rows) == list("0123") and all(row[1] != row[2] for row in rows), screen
        assert metrics(job.scheduler.pid)["ps_checkpoints_total"] == 0

        job.servers[1].kill(signal.SIGSTOP)
        wait_until(lambda: any(shard["lag_bytes"] and shard["lag_seconds"] > 0.01 for shard in shards(survivor)) or
                   release_a_push(job), "a stopped backup to lag")
        job.servers.pop(1).kill()
        job.await_progress()
        assert [(shard["primary"], shard["backup"], shard["backup_state"], shard["lag_bytes"])
                for shard in shards(survivor)] == [(0, None, "none", 0)] * 4
        assert metrics(survivor)["ps_failovers_total"] == 2
        job.finish()


def release_a_push(job):
    """The workers may have been waiting for the stopped server alone, so stop it at another moment."""
    job.servers[1].kill(signal.SIGCONT)
    job.await_progress()
    job.servers[1].kill(signal.SIGSTOP)


def test_handlers_and_calls_are_refused(ledger, build):
    program = build / "apps/examples/handlers"
    with Cluster(ledger, servers=2, workers=1) as job:
        job.start_scheduler()
        job.start_server(0)
        for node in job.start(program, "server", rank=1), job.start(program):
            assert node.finish() == 1 and "replicas" in node.output, job.output


@pytest.mark.parametrize("flags, message", [
    ("--scheduler-only", "needs --servers"),
    ("--scheduler-only --servers 1 --replicas 2", "servers"),
    ("--serve --checkpoint-dir none --replicas 2", "replicas"),
])
def test_what_cannot_work_is_refused_at_the_start(flags, message):
    with Process(["tillite-server", "--scheduler", free_address(), *flags.split()]) as server:
        assert server.finish() != 0 and message in server.output


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_long_run_of_kills_drains_and_joins_among_checkpoints(ledger, seed):
    chance = random.Random(seed)
    with Cluster(ledger, checkpoint_every="50ms") as job:
        job.start_all()
        for _ in range(40):
            job.await_backups()
            time.sleep(chance.uniform(0, 0.05))
            rank, number = chance.randrange(3), chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
            job.servers[rank].kill(number)
            assert job.servers[rank].finish(60) == (-number if number == signal.SIGKILL else 0), job.output
            job.start_server(rank)
            if chance.random() < 0.4:
                time.sleep(chance.uniform(0, 0.1))
                job.scheduler.kill()
                job.scheduler.finish()
                job.start_scheduler()
                job.scheduler.await_output("has taken over", timeout=60)
            job.await_progress()
        job.finish()
