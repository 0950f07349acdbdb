"""Nothing that one worker of an elastic job does or suffers fails the others. See ledger.c for the worker."""
import random
import re
import signal
import struct
import time

import pytest

from support.jobs import Processes, free_address, run_job, wait_until
from support.netns import Network

IDS = 512
TRAINERS = 2
ENTRY = struct.Struct("QQ")
# It passes every check before the process joins, and fails when the process opens its port.
BAD_START = {"profile": "kernel", "interface": "missing0"}


class Job(Processes):
    def __init__(self, build, folder, clocked=False, **settings):
        super().__init__(**{"scheduler": free_address(), "servers": 1, "elastic": "on", "failure_dir": "none"} |
                         settings)
        self.program = build / "tests/e2e/job/job-ledger"
        self.ledger = folder / "ledger"
        self.ledger.write_bytes(bytes(IDS * ENTRY.size))
        self.workers = []
        self.clocked = clocked

    def worker(self, mode="push", **settings):
        worker = self.start(self.program, self.ledger, len(self.workers), mode, *["clocked"] * self.clocked,
                            **settings)
        self.workers.append(worker)
        return worker

    def counts(self, worker):
        """How many pushes it has begun, and how many of them were acknowledged."""
        return ENTRY.unpack_from(self.ledger.read_bytes(), self.workers.index(worker) * ENTRY.size)

    def await_progress(self, worker):
        target = self.counts(worker)[1] + 2

        def has_pushed():
            assert worker.returncode is None, worker.output
            return self.counts(worker)[1] >= target
        wait_until(has_pushed, lambda: f"pid {worker.pid} to push:\n{self.started[0].output}", timeout=60)

    def audit(self, **settings):
        """Check that every acknowledged push was applied once. Only a worker's last push may be in doubt."""
        output = self.worker("audit", **settings).succeed(60)
        ranges = re.findall(r"^audit (\w+) (\d+) (\d+) (\d+)$", output, re.MULTILINE)
        assert len(ranges) == (5 if self.clocked else 2) * IDS
        for table, index, least, most in ranges:
            pushers = TRAINERS if table.startswith("sync") else len(self.workers)
            begun, acknowledged = self.counts(self.workers[int(index)]) if int(index) < pushers else (0, 0)
            assert acknowledged <= int(least) <= int(most) <= begun <= acknowledged + 1, (table, index)
        assert not any("WRONG" in worker.output for worker in self.workers)

    def finish(self, *workers):
        """The workers must still be making progress. End them and the job, with an audit before the last leaves."""
        keeper = self.worker("pull")
        keeper.await_output("ready")
        for worker in workers:
            self.await_progress(worker)
            worker.kill(signal.SIGTERM)
            worker.succeed()
        self.audit()
        keeper.kill(signal.SIGTERM)
        keeper.succeed()
        return self.started[0].succeed(60)


def pause(worker):
    worker.kill(signal.SIGSTOP)


def test_a_paused_worker_is_dropped_told_why_and_replaced(build, tmp_path):
    with Job(build, tmp_path, workers=2, heartbeat_timeout="3s") as job:
        server = job.start("tillite-server")
        steady, victim = job.worker(rank=0), job.worker(rank=1)
        job.await_progress(victim)
        pause(victim)
        server.await_output("worker 1 .* goes on")
        replacement = job.worker(rank=1)
        job.await_progress(replacement)
        victim.kill(signal.SIGCONT)
        assert victim.finish() == 1 and re.search("worker 1 .* was dropped from the job", victim.output), victim.output
        job.finish(steady, replacement)


@pytest.mark.parametrize("direction", ["saddr", "daddr"])
def test_a_worker_whose_udp_is_dropped_is_dropped_alone(build, tmp_path, direction):
    with Network(hosts=2, mtu=4200) as network:
        a, b = network.hosts
        with Job(build, tmp_path, workers=2, scheduler=f"{a.address}:7470", interface=a.interface) as job:
            server = job.start("tillite-server", host=a)
            steady = job.worker(rank=0, host=a, udp_port=4792)
            victim = job.worker(rank=1, host=b, peer_timeout="1s")
            job.await_progress(victim)
            network.drop(match=f"ip {direction} {b.address} meta l4proto udp")
            assert victim.finish(60) == 1 and "was dropped from the job" in victim.output, victim.output
            assert "MTU mismatch" not in victim.output + server.output
            network.drop(percent=0)
            again = job.worker(rank=1, host=b)
            for worker in again, steady:
                job.await_progress(worker)
            for worker in again, steady:
                worker.kill(signal.SIGTERM)
                worker.succeed()
            server.succeed()


def test_a_failed_start_drops_an_initial_member_or_a_newcomer_alone(build, tmp_path):
    with Job(build, tmp_path, workers=2) as job:
        server = job.start("tillite-server")
        steady = job.worker(rank=0)
        for _ in "initial member", "newcomer":
            failing = job.worker(rank=1, **BAD_START)
            assert failing.finish() == 1 and "missing0" in failing.output
            server.await_output(f"worker 1 .pid {failing.pid} .* failed: .*missing0.* goes on")
            job.await_progress(steady)
        replacement = job.worker(rank=1)
        replacement.await_output("ready")  # Or the next worker, which names no rank, could take this one.
        job.finish(steady, replacement)


def test_a_worker_that_fails_is_dropped_and_one_that_aborts_ends_the_job(build, probe, tmp_path):
    with Job(build, tmp_path, workers=2) as job:
        server = job.start("tillite-server")
        steady, failing = job.worker(), job.worker()
        failing.await_output("ready")
        failing.kill(signal.SIGUSR1)
        server.await_output("failed: it was asked to fail.* goes on")
        job.await_progress(steady)
        # The probe aborts on any error, and a newcomer cannot push to its sync tables.
        assert job.start(probe).finish() == 1
        assert steady.finish() == server.finish() == 1 and "stopped the job" in steady.output


@pytest.mark.parametrize("status", [0, 1])
def test_tillite_run_starts_without_a_worker_that_exits_before_joining(probe, status):
    job = run_job(["sh", "-c", f'[ "$RANK" = 1 ] && exit {status}; exec {probe} --async'], 3, 1, ["--elastic"])
    assert job.output.count("ends at step 5") == 2


def test_tillite_run_fails_if_no_worker_starts():
    assert run_job(["sh", "-c", "exit 3"], 3, 1, ["--elastic"], check=False).returncode == 3


class Campaign:
    """Random misfortunes for all workers but the steady ones, which must keep pushing through each.

    With async tables alone, initial members suffer too. With clocked ones, the initial members are the two trainers.
    """

    def __init__(self, job, seed):
        self.job = job
        self.random = random.Random(seed)
        self.server = job.start("tillite-server", rank=0)
        self.second_server = job.start("tillite-server", rank=1)
        if job.clocked:
            self.steady = [job.worker(self.random.choice(["train", "train-without-steps"])) for _ in range(TRAINERS)]
            self.running = []
        else:
            self.steady = [job.worker()]
            self.running = [job.worker(), job.worker("pull")]
            job.worker(**BAD_START)
        for worker in self.steady + self.running:
            worker.await_output("ready", timeout=60)

    def take(self):
        return self.running.pop(self.random.randrange(len(self.running)))

    def join(self):
        worker = self.job.worker(self.random.choice(["push", "push", "pull"]))
        worker.await_output("ready", timeout=60)
        self.running.append(worker)

    def fail_to_start(self):
        assert self.job.worker(**BAD_START).finish() == 1

    def kill_while_starting(self):
        worker = self.job.worker()
        time.sleep(self.random.uniform(0, 0.05))
        worker.kill()
        worker.finish()

    def end(self):
        worker, (number, status) = self.take(), self.random.choice(
            [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGUSR1, 1), (signal.SIGTERM, 0)])
        worker.kill(number)
        assert worker.finish(60) == status, worker.output

    def pause_briefly(self):
        worker = self.random.choice(self.steady + self.running)
        pause(worker)
        time.sleep(self.random.uniform(0, 0.4))
        worker.kill(signal.SIGCONT)

    def pause_until_dropped(self):
        worker = self.take()
        pause(worker)
        self.server.await_output(f"pid {worker.pid} .* goes on", timeout=60)
        self.join()
        worker.kill(signal.SIGCONT)
        assert worker.finish(60) == 1 and "was dropped from the job" in worker.output, worker.output

    def await_checkpoint(self):
        written = self.server.output.count("wrote checkpoint")
        wait_until(lambda: self.server.output.count("wrote checkpoint") > written, lambda: self.server.output, 60)

    def run(self, events, long_pauses):
        kinds = [self.fail_to_start, self.kill_while_starting, self.end, self.end, self.pause_briefly]
        plan = [kinds[index % len(kinds)] for index in range(events)] + [self.pause_until_dropped] * long_pauses
        self.random.shuffle(plan)
        for event in plan:
            while len(self.running) < 2:
                self.join()
            event()
            for worker in self.steady:
                self.job.await_progress(worker)
            if self.random.random() < 0.2:
                self.await_checkpoint()
        self.await_checkpoint()
        for worker in self.running:
            worker.kill(signal.SIGTERM)
            worker.succeed()
        assert "given up" not in self.job.finish(*self.steady)
        self.second_server.succeed()
        # The final checkpoint must pass the same audit.
        self.job.audit(scheduler=free_address(), workers=1, servers=0, elastic="off")


def run_campaign(build, folder, clocked, seed, events, long_pauses, **timeouts):
    # Every wait of the test is far shorter than the job's timeouts, so waiting one of those out is a failure.
    with Job(build, folder, clocked, workers=TRAINERS if clocked else 4, servers=2, timeout="1h", join_timeout="1h",
             checkpoint_timeout="1h", checkpoint_dir=folder / "saved", checkpoint_every="100ms", **timeouts) as job:
        Campaign(job, seed).run(events, long_pauses)


EACH_KIND = pytest.mark.parametrize("clocked", [False, True], ids=["async", "clocked"])


@EACH_KIND
def test_a_short_campaign(build, tmp_path, clocked):
    run_campaign(build, tmp_path, clocked, seed=1, events=20, long_pauses=1, heartbeat_timeout="5s")


@pytest.mark.slow
@EACH_KIND
@pytest.mark.parametrize("seed", range(2, 10))
def test_a_long_campaign(build, tmp_path, clocked, seed):
    # With these, a server drops a paused worker that it has data for before the scheduler misses its heartbeats.
    run_campaign(build, tmp_path, clocked, seed, events=150, long_pauses=3, peer_timeout="3s", heartbeat_timeout="8s")
