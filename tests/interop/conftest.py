"""The `lab` fixture: one Linux Soft-RoCE guest for the whole run, and a port for tillite beside it."""
import contextlib
import os
import pathlib
import subprocess

import pytest

from support import jobs

HERE = pathlib.Path(__file__).resolve().parent
LIMIT = 60


class Process(jobs.Process):
    """With the patience that an emulated guest needs."""

    def await_output(self, pattern, timeout=LIMIT):
        return super().await_output(pattern, timeout)

    def finish(self, timeout=LIMIT):
        return super().finish(timeout)

    def succeed(self, timeout=LIMIT):
        return super().succeed(timeout)

    def listening(self):
        self.await_output("^listening")
        return self


class Lab:
    kernel_address = "192.0.2.1"
    tillite_address = "192.0.2.2"
    guest_address = "192.0.2.11"
    mtu = 4200

    def __init__(self, folder):
        self.env = dict(os.environ, LAB_NAME=f"tillite-interop-{os.getpid()}", LAB_MTU=str(self.mtu),
                        LAB_TIMEOUT=str(LIMIT), LAB_STATE=str(folder / "state"), TILLITE_FAILURE_DIR=str(folder))
        self.processes = []

    def start(self, *command, **variables):
        self.processes.append(Process([HERE / "lab", *command], {**self.env, **variables}))
        return self.processes[-1]

    def guest(self, *command):
        """Start a command in the guest, which sees this machine's files read-only."""
        return self.start("guest", *command)

    def host(self, *command, **variables):
        """Start a command on this machine, in the lab's network namespace."""
        return self.start("host", *command, **variables)

    def tillite(self, *command, **variables):
        """As host(), with the settings of tillite's port in the environment."""
        port = dict(TILLITE_PROFILE="kernel", TILLITE_INTERFACE="dpdk0", TILLITE_ADDRESS=f"{self.tillite_address}/24")
        return self.host(*command, **{**port, **variables})

    @contextlib.contextmanager
    def dropping(self, condition, hook="forward"):
        """Drop the frames that meet an nftables condition at a bridge hook. Yields a function that counts them."""
        self.host("nft", f"table bridge faults {{ chain faults {{ type filter hook {hook} priority 0; "
                  f"{condition} counter drop; }}; }}").succeed()
        try:
            yield lambda: int(self.host("nft", "list table bridge faults").succeed().split("packets ")[1].split()[0])
        finally:
            self.host("nft", "delete table bridge faults").succeed()

    def stop_processes(self):
        while self.processes:
            process = self.processes.pop(0)
            process.close()
            print("$", *process.command[1:], f"\n{process.output}")


@pytest.fixture(scope="session")
def booted_lab(programs_on_path, tmp_path_factory):
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("SKIPPED the tests against Linux Soft-RoCE: the lab needs root and network namespaces")
    if not os.path.exists("/dev/net/tun"):
        pytest.skip("SKIPPED the tests against Linux Soft-RoCE: the lab needs /dev/net/tun")
    lab = Lab(tmp_path_factory.mktemp("lab"))
    try:
        lab.start("up").succeed(timeout=900)
        yield lab
    finally:
        lab.start("down").succeed()
        lab.stop_processes()


@pytest.fixture
def lab(booted_lab):
    """What a test starts is stopped after it, and its output is shown if it failed."""
    yield booted_lab
    booted_lab.stop_processes()
