"""Each common fault between two hosts is named by the doctor, and by the job's own error."""
import json
import re

import pytest
from support.jobs import Processes, wait_until
from support.netns import Network

WITHOUT_NET_RAW = ["setpriv", "--bounding-set", "-net_raw", "--inh-caps", "-net_raw", "--"]


class Scene:
    """A client and a server on one switch. A second link carries the scheduler's TCP, whatever befalls the first."""

    def __init__(self, network):
        self.network = network
        self.client, self.server, self.bystander = network.hosts
        self.peer = self.server.address
        self.prefix = []
        self.settings = {}
        self.client.ip("link", "add", "mgmt", "type", "veth", "peer", "mgmt", "netns", self.server.name)
        for number, host in enumerate([self.client, self.server], 1):
            host.ip("address", "add", f"203.0.113.{number}/24", "dev", "mgmt")
            host.ip("link", "set", "mgmt", "up")

    def wrong_interface(self):
        self.settings["interface"] = "mgmt"

    def missing_interface(self):
        self.settings["interface"] = "eth7"

    def peer_down(self):
        self.network.unplug(self.server)

    def no_route(self):
        self.peer = "198.51.100.2"
        self.server.ip("address", "flush", "dev", "eth0")
        self.server.ip("address", "add", f"{self.peer}/24", "dev", "eth0")

    def mtu_mismatch(self):
        self.network.switch.ip("link", "set", "port1", "mtu", "1500")

    def blocked_port(self):
        self.network.drop(match="udp dport 4791")

    def duplicate_address(self):
        self.bystander.ip("address", "add", f"{self.client.address}/24", "dev", "eth0")

    def missing_capability(self):
        self.prefix = WITHOUT_NET_RAW


# The fault, the first check to fail, and what the doctor and the job both say.
FAULTS = [
    ("wrong_interface", "interface", r"wrong interface.*(eth0.*mgmt|mgmt.*eth0)"),
    ("missing_interface", "interface", r"wrong interface.*eth7.*eth0"),
    ("peer_down", "neighbour", r"192\.0\.2\.2.*\bdown\b"),
    ("no_route", "route", r"no route.*198\.51\.100\."),
    ("mtu_mismatch", "largest frame", r"MTU"),
    ("blocked_port", "connection", r"UDP port 4791.*block|block.*UDP port 4791"),
    ("duplicate_address", "address", r"duplicate address.*192\.0\.2\.1"),
    ("missing_capability", "capabilities", r"CAP_NET_RAW"),
]
each_fault = pytest.mark.parametrize("fault, check, words", FAULTS, ids=[fault[0] for fault in FAULTS])


@pytest.fixture
def scene():
    with Network(hosts=3, mtu=4200) as network:
        yield Scene(network)


def examine(scene, *flags):
    with Processes(profile="kernel", interface="eth0") as processes:
        processes.start("tillite", "doctor", "--listen", host=scene.server).await_output("Answering")
        doctor = processes.start(*scene.prefix, "tillite", "doctor", "--json", "--peer", scene.peer, *flags,
                                 host=scene.client, **scene.settings)
        return doctor.finish(), json.loads(doctor.output)


def test_the_doctor_walks_a_healthy_path_and_finds_the_interface_itself(scene):
    scene.settings["interface"] = ""
    status, report = examine(scene)
    assert status == 0 and report["first_failure"] is None, report
    assert [(check["check"], check["status"]) for check in report["checks"][-7:]] == [
        (step, "ok") for step in ["link", "route", "neighbour", "echo", "largest frame", "connection", "transfer"]]


@each_fault
def test_the_doctor_names_the_fault(scene, fault, check, words):
    getattr(scene, fault)()
    status, report = examine(scene)
    assert status == 1 and report["first_failure"] == check, report
    finding = next(finding for finding in report["checks"] if finding["status"] == "failed")
    assert finding["cure"] and re.search(words, f"{finding['detail']}; {finding['cure']}", re.IGNORECASE), finding


@each_fault
def test_the_job_names_the_fault(scene, build, tmp_path, fault, check, words):
    getattr(scene, fault)()
    with Processes(profile="kernel", interface="eth0", scheduler="203.0.113.2:7470", workers=1, servers=1,
                   peer_timeout="1s", heartbeat_timeout="3s", failure_dir=tmp_path) as job:
        job.start("tillite-server", host=scene.server)
        worker = job.start(*scene.prefix, build / "tests/e2e/ops/steady-worker", host=scene.client, **scene.settings)
        assert worker.finish() == 1
        assert re.search(f"^steady-worker: .*({words})", worker.output, re.IGNORECASE | re.MULTILINE), worker.output


def test_a_connection_that_fails_leaves_its_last_headers(scene, build, tmp_path):
    with Processes(interface="eth0", scheduler="203.0.113.2:7470", workers=1, servers=1, peer_timeout="2s",
                   failure_dir=tmp_path) as job:
        server = job.start("tillite-server", host=scene.server)
        worker = job.start(build / "tests/e2e/ops/steady-worker", host=scene.client)
        worker.await_output("is steady")
        scene.peer_down()
        assert worker.finish() == 1
        path = wait_until(lambda: re.search(r"packet headers are in (\S+)", worker.output + server.output), "a pcap")[1]
    decoded = scene.client.run("tshark", "-r", path, "-Y", "infiniband.bth")
    assert len(decoded.splitlines()) > 8 and scene.server.address in decoded
