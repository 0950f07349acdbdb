import json
import subprocess

import pytest

from support.jobs import Process, environment, wait_until
from support.netns import Network


class Peer(Process):
    """One end of engine-peer's checked stream."""

    @property
    def locator(self):
        return self.await_output(r"^\S+ host=\w+( user=\d+ key=\w+)?$")[0]

    def await_flow(self):
        """Return once the server has confirmed messages sent from now on."""
        before = self.output.count("flowing")
        self.popen.stdin.write(b"\n")
        wait_until(lambda: self.output.count("flowing") > before or self.returncode is not None, lambda: self.output)
        assert self.returncode is None, self.output
        return self

    def report(self):
        """End the stream, if it has not ended."""
        self.popen.stdin.close()
        return json.loads(next(line for line in self.succeed().splitlines() if line.startswith("{")))

    def failure(self):
        assert self.finish() == 1, self.output
        return self.output


class Peers:
    def __init__(self, program):
        self.program = program
        self.settings = {"failure_dir": "none"}
        self.started = []
        self.wrap = lambda *command: command

    def start(self, *arguments, host=None, prefix=(), wrap=None, **settings):
        command = [*prefix, *(wrap or self.wrap)(self.program, *arguments)]
        if host:
            command = host.command(*command)
            settings.setdefault("interface", host.interface)
        peer = Peer(command, env=environment(**self.settings | settings), stdin=subprocess.PIPE, bufsize=0)
        self.started.append(peer)
        return peer

    def serve(self, **options):
        return self.start("serve", **options)

    def stream(self, server, lcore=0, words=16384, **options):
        return self.start("stream", server.locator, lcore, words, **options)


@pytest.fixture
def peers(build):
    group = Peers(build / "tests/e2e/engine/engine-peer")
    yield group
    for peer in group.started:
        peer.close()
        peer.popen.stdin.close()


@pytest.fixture
def network():
    with Network(hosts=2, mtu=4200) as made:
        yield made


@pytest.fixture
def cable(network):
    """Join the two hosts directly by another interface."""
    def lay(name, subnet=None):
        a, b = network.hosts
        a.ip("link", "add", name, "mtu", 4200, "type", "veth", "peer", name, "mtu", 4200, "netns", b.name)
        for number, host in enumerate(network.hosts, 1):
            if subnet:
                host.ip("address", "add", f"{subnet}.{number}/24", "dev", name)
            host.ip("link", "set", name, "up")
    return lay
