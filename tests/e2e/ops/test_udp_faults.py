"""On the udp profile, each fault between two hosts is named by the doctor, and by the job's own error."""
import json
import re

import pytest
from support.jobs import Processes
from support.netns import Network


class Scene:
    """A client, and a server behind a router."""

    def __init__(self, network, ipv6=False):
        self.network = network
        self.client, self.router, self.server = network.hosts
        network.route_through(self.router, ipv6)
        self.peer = self.server.address

    def firewall_drops(self):
        self.server.filter("input", "udp dport 4791 drop")

    def firewall_drops_the_answers(self):
        self.client.filter("input", "udp dport 4791 drop")

    def firewall_rejects(self):
        self.server.filter("input", "udp dport 4791 reject")

    def router_prohibits(self):
        self.router.filter("forward", "udp dport 4791 reject with icmpx type admin-prohibited")

    def own_firewall(self):
        self.client.filter("output", "udp dport 4791 drop")

    def large_packets_vanish(self):
        self.network.switch_offloads_off()
        self.network.drop(match="meta l4proto udp meta length > 1000")

    def masquerade(self):
        self.router.filter("postrouting", "oifname eth1 masquerade", kind="nat")

    def udp_alone_is_masqueraded(self):
        self.router.filter("postrouting", "oifname eth1 meta l4proto udp masquerade", kind="nat")

    def port_forwarding(self):
        """The client knows the server only by an address of the router."""
        self.peer = "192.0.2.254"
        self.client.ip("route", "delete", "default")
        self.router.filter("prerouting", f"ip daddr {self.peer} dnat ip to {self.server.address}", kind="nat")


# The fault, the first check to fail, and what the doctor and the job both say.
FAULTS = [
    ("firewall_drops", "connection", r"UDP port 4791.*blocked by a firewall"),
    ("firewall_drops_the_answers", "connection", r"blocked by a firewall"),
    ("firewall_rejects", "connection", r"reports UDP port 4791 closed.*firewall"),
    ("router_prohibits", "connection", r"UDP port 4791 is blocked by a firewall at \S+254"),
    ("own_firewall", "connection", r"UDP port 4791 is blocked by this host's own firewall"),
    ("large_packets_vanish", "transfer", r"MTU mismatch: the path drops large frames"),
    ("masquerade", "connection", r"address translation \(NAT\): "),
    ("udp_alone_is_masqueraded", "connection", r"address translation \(NAT\): "),
    ("port_forwarding", "connection", r"address translation \(NAT\): "),
]
each_fault = pytest.mark.parametrize("fault, check, words", FAULTS, ids=[fault[0] for fault in FAULTS])


@pytest.fixture
def scene(request):
    with Network(hosts=3) as network:
        yield Scene(network, ipv6=getattr(request, "param", False))


@pytest.fixture
def doctor(nobody):
    def examine(host, *flags, **settings):
        """The exit status, the first check to fail, and each check by name."""
        with Processes(**settings) as processes:
            process = processes.start(*nobody("tillite", "doctor", "--json", *flags), host=host)
            status, report = process.finish(), json.loads(process.output)
        return status, report["first_failure"], {check["check"]: check for check in report["checks"]}
    return examine


@pytest.fixture
def walk(scene, doctor, nobody):
    def run():
        with Processes(interface="eth0") as processes:
            processes.start(*nobody("tillite", "doctor", "--listen"), host=scene.server).await_output("Answering")
            return doctor(scene.client, "--peer", scene.peer)
    return run


@pytest.mark.parametrize("scene", [False, True], ids=["ipv4", "ipv6"], indirect=True)
def test_the_doctor_walks_a_healthy_path_and_demands_no_capability(scene, walk):
    scene.client.ip("address", "add", "203.0.113.1/24", "dev", "eth0")
    status, _, checks = walk()
    assert status == 0 and checks["profile"]["detail"] == "udp" and "capabilities" not in checks, checks
    assert [checks[step]["status"] for step in ["link", "route", "connection", "transfer"]] == ["ok"] * 4


def test_the_doctor_says_that_a_missing_offload_or_a_small_buffer_only_costs_speed(doctor):
    with Network(hosts=1) as network:
        host, names = network.hosts[0], ["segmentation", "merging", "socket buffer"]
        host.run("ethtool", "-K", "eth0", "gro", "on")
        status, _, checks = doctor(host, interface="eth0", socket_buffer="64K")
        assert status == 0 and [checks[name]["status"] for name in names] == ["ok"] * 3, checks
        network.switch_offloads_off()
        status, _, checks = doctor(host, interface="eth0", socket_buffer="512M")
        assert status == 0
        for name in names:
            assert checks[name]["status"] == "note" and "slower but still right" in checks[name]["detail"], checks
        assert checks["socket buffer"]["cure"] == f"sudo sysctl -w net.core.rmem_max={512 << 20}"
        for name in names[:2]:
            host.run(*checks[name]["cure"].partition(",")[0].split()[1:])
            assert doctor(host, interface="eth0")[2][name]["status"] == "ok", "the cure works"


@each_fault
def test_the_doctor_names_the_fault(scene, walk, fault, check, words):
    getattr(scene, fault)()
    status, first_failure, checks = walk()
    assert status == 1 and first_failure == check, checks
    assert re.search(words, f"{checks[check]['detail']}; {checks[check]['cure']}"), checks[check]


def failure_of_a_job(scene, nobody, build):
    scheduler = f"[{scene.peer}]:7470" if ":" in scene.peer else f"{scene.peer}:7470"
    with Processes(scheduler=scheduler, workers=1, servers=1, peer_timeout="1s", heartbeat_timeout="3s",
                   failure_dir="none") as job:
        job.start(*nobody("tillite-server"), host=scene.server, scheduler_listen=scene.server.address)
        worker = job.start(*nobody(build / "tests/e2e/ops/steady-worker"), host=scene.client)
        assert worker.finish() == 1
        return worker.await_output("^steady-worker: (.*)")[1]


@each_fault
def test_the_job_names_the_fault(scene, nobody, build, fault, check, words):
    getattr(scene, fault)()
    failure = failure_of_a_job(scene, nobody, build)
    assert re.search(words, failure) and ("NAT" in failure) == ("NAT" in words), failure


@pytest.mark.parametrize("scene", [True], ids=["ipv6"], indirect=True)
@pytest.mark.parametrize("fault", ["router_prohibits", "own_firewall", "udp_alone_is_masqueraded"])
def test_the_job_names_the_fault_over_ipv6(scene, nobody, build, fault):
    getattr(scene, fault)()
    failure = failure_of_a_job(scene, nobody, build)
    assert re.search(next(words for name, _, words in FAULTS if name == fault), failure), failure


def test_a_server_behind_nat_that_no_packet_reaches_is_named(scene, nobody, build):
    scene.router.filter("postrouting", "oifname eth0 masquerade", kind="nat")
    scene.router.filter("forward", "iifname eth0 ct state new drop")
    with Processes(scheduler=f"{scene.client.address}:7470", workers=2, servers=0, heartbeat_timeout="3s") as job:
        job.start(*nobody(build / "tests/e2e/ops/steady-worker"), host=scene.client, rank=0)
        job.start(*nobody(build / "tests/e2e/ops/steady-worker"), host=scene.server, rank=1)
        for worker in job.started:
            assert worker.finish() == 1
            worker.await_output(r"^steady-worker: .*address translation \(NAT\): 198.51.100.1 becomes 192.0.2.254")


def test_a_scheduler_behind_nat_does_no_harm_where_the_data_has_a_route(scene, nobody, build):
    scene.router.filter("prerouting", f"tcp dport 7470 dnat ip to {scene.server.address}", kind="nat")
    with Processes(scheduler="192.0.2.254:7470", workers=1, servers=1) as job:
        job.start(*nobody("tillite-server"), host=scene.server, scheduler_listen=scene.server.address)
        job.start(*nobody(build / "tests/e2e/ops/steady-worker"), host=scene.client).await_output("is steady")


def test_a_host_that_is_down_is_not_taken_for_a_firewall(nobody):
    with Network(hosts=1) as network, Processes(interface="eth0", timeout="2s") as processes:
        host = network.hosts[0]
        host.run("sysctl", "-qw", "net.ipv4.neigh.eth0.retrans_time_ms=50")
        client = processes.start(*nobody("tillite", "perf", "read_lat", "--connect", "192.0.2.9"), host=host)
        assert client.finish() == 1 and "no neighbour: 192.0.2.9" in client.output, client.output
