"""Jobs with replicas, for tests: their settings, a ledger of their pushes, and their shards in `tillite top`."""
import json
import os
import re
import signal
import struct
import subprocess

import numpy as np

from support.jobs import Processes, free_address, wait_until
from support.training import exported

# On a loaded machine the default failover-timeout would give up on healthy servers.
SETTINGS = {"replicas": 2, "failover_timeout": "30s", "failure_dir": "none"}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
WORKERS = 2


def metrics(pid):
    """A process's figures by name and labels, or none if it does not show yet."""
    page = subprocess.run(["tillite", "top", "--prometheus", str(pid)], text=True, capture_output=True, timeout=60)
    return {name: float(value) for name, value in re.findall(r"^tillite_(\S+) (\S+)$", page.stdout, re.MULTILINE)}


def shards(pid):
    report = subprocess.check_output(["tillite", "top", "--json", "-i", "1ms", str(pid)], timeout=60)
    return json.loads(report)["shards"]


def await_backups(pids, shard_count, job):
    """Wait until these servers hold all the shards, each of them some, and agree that each has a current backup."""
    def is_safe():
        assert job.returncode is None, job.output
        pages = [metrics(pid) for pid in pids]
        states = [[value for name, value in page.items() if name.startswith("ps_shard_backup_state")] for page in pages]
        return len({page.get("ps_map_epoch") for page in pages}) == 1 and all(states) and \
            sum(states, []) == [3] * shard_count
    wait_until(is_safe, lambda: f"every shard to have a backup:\n{job.output}", timeout=60)


class Ledger:
    """Two workers that push to async, stale and sync tables, and check each answer. See ledger.c."""
    IDS = 512
    ENTRY = struct.Struct("QQ")

    def __init__(self, build, folder):
        self.program = build / "tests/e2e/job/job-ledger"
        self.file = folder / "ledger"
        self.file.write_bytes(bytes(self.IDS * self.ENTRY.size))
        self.checkpoints = folder / "checkpoints"
        self.command = ["sh", "-c", 'exec "$0" "$1" "$TILLITE_RANK" train clocked', self.program, self.file]
        self.flags = [*FLAGS, "--checkpoint-dir", self.checkpoints, "--checkpoint-every", "1h"]

    def pushes(self):
        return [self.ENTRY.unpack_from(self.file.read_bytes(), rank * self.ENTRY.size)[1] for rank in range(WORKERS)]

    def await_progress(self, job):
        """`job` has `returncode` and `output`."""
        target = max(self.pushes()) + 3

        def has_pushed():
            assert job.returncode is None, job.output
            return min(self.pushes()) >= target
        wait_until(has_pushed, lambda: f"the workers to push:\n{job.output}", timeout=60)

    def audit(self):
        """The job's final checkpoint holds each push exactly once."""
        tables = exported(self.checkpoints)
        expected = np.array(self.pushes() + [0] * (self.IDS - WORKERS))
        for name in "dense", "stale", "sync_dense":
            assert (tables[name].reshape(-1, self.IDS) == expected).all(), name
        for name in "sparse", "sync_sparse":
            ids, values = tables[f"{name}/ids"], tables[f"{name}/values"].ravel()
            assert len(ids) == 100 * WORKERS and (values == expected[ids >> 32]).all(), name


class Cluster(Processes):
    """A job with replicas whose processes the test starts one by one, as systemd or Kubernetes would."""

    def __init__(self, ledger, servers=3, **settings):
        super().__init__(**SETTINGS | {"scheduler": free_address(), "workers": WORKERS, "servers": servers,
                                       "checkpoint_dir": ledger.checkpoints, "checkpoint_every": "1h"} | settings)
        self.ledger = ledger
        self.shard_count = 2 * servers
        self.scheduler = None
        self.servers = {}
        self.workers = []

    def start_scheduler(self, **settings):
        self.scheduler = self.start("tillite-server", "--scheduler-only", **settings)

    def start_server(self, rank, **settings):
        self.servers[rank] = self.start("tillite-server", rank=rank, **settings)

    def start_workers(self, **settings):
        self.workers = [self.start(*self.ledger.command, rank=rank, **settings) for rank in range(WORKERS)]
        self.await_progress()

    def start_all(self):
        self.start_scheduler()
        for rank in range(self.settings["servers"]):
            self.start_server(rank)
        self.start_workers()

    @property
    def output(self):
        return "".join(process.output for process in self.started)

    @property
    def returncode(self):
        return next((worker.returncode for worker in self.workers if worker.returncode is not None), None)

    def await_progress(self):
        self.ledger.await_progress(self)

    def await_backups(self):
        await_backups([server.pid for server in self.servers.values()], self.shard_count, self)

    def finish(self):
        self.await_progress()
        for worker in self.workers:
            os.kill(worker.pid, signal.SIGTERM)
        for process in *self.workers, *self.servers.values(), self.scheduler:
            assert process.finish(60) == 0, self.output
        self.ledger.audit()
