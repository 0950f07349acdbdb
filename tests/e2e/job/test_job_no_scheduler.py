"""The ends of jobs with replicas whose scheduler has died and is not started again, or only afterwards."""
import random
import signal
import time

import pytest
from replicated import Cluster

from support.jobs import wait_until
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
