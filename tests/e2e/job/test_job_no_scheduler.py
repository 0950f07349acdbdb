"""Jobs with replicas whose scheduler is away for long: dead, paused or cut off."""
import os
import random
import signal
import time

import pytest
from replicated import WORKERS, Cluster

from support.jobs import node_pid, start_job, wait_until
from support.netns import Network


def start_and_kill_scheduler(job, hosts=(None,) * 3, **worker_settings):
    job.start_scheduler(host=hosts[2])
    for rank in range(2):
        job.start_server(rank, host=hosts[rank])
    job.start_workers(host=hosts[2], **worker_settings)
    job.scheduler.kill()
    job.scheduler.finish()
    wait_until(lambda: all("Pushes and pulls go on" in node.output for node in [*job.workers, *job.servers.values()]),
               lambda: f"every node to notice:\n{job.output}", timeout=60)
    job.await_progress()


def test_workers_close_without_it_and_the_next_takes_the_final_checkpoint(ledger):
    with Cluster(ledger, servers=2) as job:
        start_and_kill_scheduler(job, timeout="20s")
        for worker in job.workers:
            worker.kill(signal.SIGTERM)
        for worker in job.workers:
            assert "no scheduler to tell" in worker.succeed(60), job.output
        job.start_scheduler()
        for process in *job.servers.values(), job.scheduler:
            assert process.finish(60) == 0, job.output
        ledger.audit()


def test_tillite_run_replaces_one_that_was_paused_until_the_nodes_hung_up(ledger):
    with start_job(ledger.command, WORKERS, 2, [*ledger.flags, "--heartbeat-timeout", "6s"]) as job:
        ledger.await_progress(job)
        paused = node_pid(job, "scheduler", 0)
        os.kill(paused, signal.SIGSTOP)
        job.await_output("Pushes and pulls go on", timeout=60)
        os.kill(paused, signal.SIGCONT)
        job.await_output("(?s)was paused.*starting it again.*has taken over the running job", timeout=60)
        for rank in range(WORKERS):
            os.kill(node_pid(job, "worker", rank), signal.SIGTERM)
        job.succeed(60)
        ledger.audit()


def test_one_that_is_cut_off_leaves_the_job_to_the_next(ledger):
    with Network(hosts=3) as network, Cluster(ledger, servers=2, scheduler=f"{network.hosts[2].address}:7470",
                                              profile="udp", heartbeat_timeout="6s") as job:
        job.start_scheduler(host=network.hosts[2])
        for rank in range(2):
            job.start_server(rank, host=network.hosts[rank])
        job.start_workers(host=network.hosts[0])
        network.unplug(network.hosts[2])
        assert job.scheduler.finish(60) == os.EX_TEMPFAIL and "no other host" in job.scheduler.output, job.output
        job.start_scheduler(host=network.hosts[2])
        job.workers[0].await_output("Pushes and pulls go on", timeout=60)
        job.await_progress()
        network.plug(network.hosts[2])
        job.scheduler.await_output("has taken over", timeout=60)
        job.finish()


@pytest.mark.slow
def test_servers_stay_while_they_are_used_and_no_longer(ledger):
    with Network(hosts=3) as network, Cluster(ledger, servers=2, scheduler=f"{network.hosts[2].address}:7470",
                                              profile="udp", join_timeout="10s") as job:
        start_and_kill_scheduler(job, network.hosts)
        time.sleep(15)
        job.await_progress()
        for worker in job.workers:
            worker.kill()
        for server in job.servers.values():
            assert server.finish(90) == 1 and "with no worker connected" in server.output, job.output


@pytest.mark.slow
def test_schedulers_that_die_at_random_among_checkpoints_and_failovers(ledger):
    chance = random.Random(1)
    with Cluster(ledger, checkpoint_every="100ms") as job:
        job.start_all()
        for turn in range(12):
            job.servers[turn % 3].kill()
            job.await_progress()
            job.start_server(turn % 3)
            for _ in range(4):
                time.sleep(chance.uniform(0, 0.25))
                job.scheduler.kill()
                job.scheduler.finish()
                job.start_scheduler()
            wait_until(lambda: "has taken over" in job.scheduler.output, lambda: job.output, timeout=60)
            job.await_backups()
        job.finish()
