"""Unmodified RDMA programs under `tillite verbs`, on the hosts of support.netns, whose ports are theirs alone.

    with Programs() as programs:
        server = programs.serve(a, 7174, "rping", "-s")
        programs.run(b, "rping", "-c", "-a", a.address, "-C", 10).succeed()
"""
import re
import shutil

import pytest

from support.jobs import Processes, wait_until

PATIENCE = 120
PERFTESTS = [f"ib_{operation}_{metric}" for operation in ("write", "read", "send", "atomic")
             for metric in ("bw", "lat")]
# For nftables. With -R, perftest exits on its peer's last message, so nothing could repeat the ACK of that.
NOT_AN_ACK = "@th,64,8 != 0x11"
PORT_SPACES = {"cm": 0x106, "cm-udp": 0x111}


def need(program):
    if not shutil.which(str(program)):
        pytest.skip(f"SKIPPED: {program} is not installed")


def await_listener(host, process, port, kind="cm"):
    """Return once something on `host` listens on a port of rdma_cm ("cm" or "cm-udp"), or of "tcp"."""
    def listens():
        assert process.returncode is None, f"{process.command} has ended:\n{process.output}"
        if kind == "tcp":
            return host.run("ss", "-Hltn", f"sport = {port}")
        service = PORT_SPACES[kind] << 16 | port
        return re.search(rf"@tillite/service/\S+/{service:x}/[1-9]", host.run("cat", "/proc/net/unix"))
    wait_until(listens, lambda: f"a listener on port {port}:\n{process.output}", PATIENCE)
    return process


def perftest_rows(output):
    """The (bytes, iterations) of each row. On a busy machine perftest may fail to time it, and print inf or nan."""
    rows = re.findall(r"^ *(\d+) +(\d+) +(?:\d+\.\d+|-?inf|-?nan)", output, re.M)
    return [(int(size), int(count)) for size, count in rows]


class Programs(Processes):
    def __init__(self, launcher=("tillite",), **settings):
        super().__init__(**{"failure_dir": "none", **settings})
        self.launcher = launcher

    def run(self, host, *command, **settings):
        need(command[0])
        return self.start(*self.launcher, "verbs", "--", *command, host=host, **settings)

    def serve(self, host, port, *command, kind="cm", **settings):
        """As run(), and wait until it listens."""
        return await_listener(host, self.run(host, *command, **settings), port, kind)
