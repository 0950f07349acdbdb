"""The `lab` fixture: one Linux Soft-RoCE guest for the whole run, and a port for tillite beside it."""
import contextlib
import os
import pathlib
import select
import signal
import subprocess
import time

import pytest

HERE = pathlib.Path(__file__).resolve().parent
LIMIT = 120


class Process:
    """A program in the lab. Its output and errors come merged."""

    def __init__(self, command, env):
        self.command = [str(word) for word in command]
        self.child = subprocess.Popen(self.command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                                      stderr=subprocess.STDOUT, start_new_session=True)
        self.output = ""

    def read(self, deadline):
        """Take in more output. False at its end or at the deadline."""
        if not select.select([self.child.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
            return False
        more = os.read(self.child.stdout.fileno(), 65536)
        self.output += more.decode(errors="replace")
        return bool(more)

    def wait_for(self, text, timeout=LIMIT):
        deadline = time.monotonic() + timeout
        while text not in self.output:
            assert self.read(deadline), f"{self.command} never said {text!r}:\n{self.output}"
        return self

    def finish(self, status=0, timeout=LIMIT):
        """Wait for it to exit with `status`, and return all that it wrote."""
        deadline = time.monotonic() + timeout
        while self.read(deadline):
            pass
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(max(0, deadline - time.monotonic()))
        assert self.child.returncode == status, f"{self.command} gave {self.child.returncode}:\n{self.output}"
        return self.output

    def stop(self):
        if self.child.poll() is None:
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()
        while self.read(time.monotonic()):
            pass
        self.child.stdout.close()
        print(f"$ {' '.join(self.command[1:])}\n{self.output}")


class Lab:
    kernel_address = "192.0.2.1"
    tillite_address = "192.0.2.2"
    guest_address = "192.0.2.11"
    mtu = 4200

    def __init__(self, state):
        self.env = dict(os.environ, LAB_NAME=f"tillite-interop-{os.getpid()}", LAB_MTU=str(self.mtu),
                        LAB_TIMEOUT=str(LIMIT), LAB_STATE=str(state))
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
    def dropping(self, condition):
        """Drop the frames that cross the bridge and meet an nftables condition. Yields a function that counts them."""
        self.host("nft", "table bridge faults { chain forward { type filter hook forward priority 0; "
                  f"{condition} counter drop; }}; }}").finish()
        try:
            yield lambda: int(self.host("nft", "list table bridge faults").finish().split("packets ")[1].split()[0])
        finally:
            self.host("nft", "delete table bridge faults").finish()

    def stop_processes(self):
        while self.processes:
            self.processes.pop(0).stop()


@pytest.fixture(scope="session")
def booted_lab(programs_on_path, tmp_path_factory):
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("SKIPPED the tests against Linux Soft-RoCE: the lab needs root and network namespaces")
    if not os.path.exists("/dev/net/tun"):
        pytest.skip("SKIPPED the tests against Linux Soft-RoCE: the lab needs /dev/net/tun")
    lab = Lab(tmp_path_factory.mktemp("lab") / "state")
    try:
        lab.start("up").finish(timeout=900)
        yield lab
    finally:
        lab.start("down").finish()
        lab.stop_processes()


@pytest.fixture
def lab(booted_lab):
    """What a test starts is stopped after it, and its output is shown if it failed."""
    yield booted_lab
    booted_lab.stop_processes()
