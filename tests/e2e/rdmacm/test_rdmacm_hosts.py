"""Several processes on each of two hosts, which share each host's address."""
import re
import signal

import pytest

from support.netns import Network
from support.rdma_programs import NOT_AN_ACK, PATIENCE, PERFTESTS, perftest_rows

PARTS = "".join(f"{part} exact\n" for part in ("dense", "many", "sparse", "keys", "allreduce", "registered"))


@pytest.fixture(params=["udp", "mlx5"])
def hosts(request):
    """Two hosts on a profile, and their network."""
    if request.param == "udp":
        network = request.getfixturevalue("network")
        return *network.hosts, network
    lab = request.getfixturevalue("mlx5")
    network = lab.network()
    cards = [lab.card(host) for host in network.hosts]
    for card in cards:
        card.hide_speed()
    return *cards, network


def take_a_slot(programs, host, port):
    return programs.serve(host, port, "rping", "-s", "-P", "-p", port, "-S", 5000, "-V")


def rping(programs, host, server, port):
    return programs.run(host, "rping", "-c", "-a", server.address, "-p", port, "-C", 20, "-S", 5000, "-V", "-v")


def expect_pings(client):
    assert client.succeed(PATIENCE).count("ping data: rdma-ping-") == 20


def test_each_listener_is_reached_from_both_hosts_even_once_the_first_process_has_gone(programs, hosts):
    a, b, _ = hosts
    first, *_ = [take_a_slot(programs, a, port) for port in (7001, 7002)]
    take_a_slot(programs, b, 7001)
    # One client at a time for each listener, since rping's server mixes up requests that come together.
    for client in [rping(programs, *ends) for ends in [(b, a, 7001), (b, a, 7002), (a, b, 7001)]]:
        expect_pings(client)
    expect_pings(rping(programs, a, a, 7002))
    first.kill()
    first.finish()
    expect_pings(rping(programs, b, a, 7002))


@pytest.mark.parametrize("program", ["ibv_rc_pingpong", "ibv_ud_pingpong"])
def test_later_processes_find_each_other_without_the_connection_manager(programs, hosts, program):
    a, b, _ = hosts
    for host in a, b:
        take_a_slot(programs, host, 7001)
    command = [program, "-g", 0, "-n", 50, "-s", 1000, "-c", "-e"]
    server = programs.serve(a, 18515, *command, kind="tcp")
    for end in programs.run(b, *command, a.address), server:
        output = end.succeed(PATIENCE)
        assert "50 iters" in output and "invalid data" not in output and "UDP port 4792" in output


def run_perftest(programs, a, b, program, *options, iterations=200):
    command = [program, "-F", "-n", iterations, *options]
    server = programs.serve(a, 18515, *command, kind="cm" if "-R" in options else "tcp")
    assert perftest_rows(programs.run(b, *command, a.address).succeed(PATIENCE))
    server.succeed(PATIENCE)


@pytest.mark.slow
@pytest.mark.parametrize("connection", [["-R"], ["-x", 0]], ids=["cm", "tcp"])
@pytest.mark.parametrize("program", PERFTESTS)
def test_perftest_between_later_processes_at_one_percent_loss(programs, hosts, program, connection):
    a, b, network = hosts
    for host in a, b:
        take_a_slot(programs, host, 7001)
    network.switch_offloads_off()
    network.drop(percent=1, match="meta l4proto udp " + (NOT_AN_ACK if "-R" in connection else ""))
    is_small = "lat" in program or "atomic" in program
    run_perftest(programs, a, b, program, *connection, iterations=1000 if is_small else 50)
    assert network.dropped() > 0


@pytest.mark.parametrize("connection", [["-R"], ["-x", 0]], ids=["cm", "tcp"])
def test_two_tillite_ends_repair_losses_selectively(programs, network, connection):
    """A selective NAK is an ACK packet with the syndrome of a sequence error and, unlike a plain one, a payload."""
    a, b = network.hosts
    network.switch_offloads_off()
    network.drop(percent=1, match="meta l4proto udp udp length gt 1000")
    b.filter("input", "meta l4proto udp @th,64,8 0x11 @th,160,8 0x60 udp length gt 28 counter")
    run_perftest(programs, a, b, "ib_write_bw", *connection, iterations=50)
    assert int(re.search(r"packets (\d+)", b.run("nft", "list", "ruleset"))[1]) > 0


def test_datagram_ports_are_looked_up_in_a_later_process(programs, network):
    a, b = network.hosts
    take_a_slot(programs, a, 7001)
    server = programs.serve(a, 7174, "udaddy", kind="cm-udp")
    for end in programs.run(b, "udaddy", "-s", a.address), server:
        assert "data transfers complete" in end.succeed(PATIENCE)


def test_a_listener_on_loopback_refuses_other_hosts(programs, network):
    a, b = network.hosts
    programs.serve(a, 7174, "rping", "-s", "-a", "127.0.0.1")
    client = rping(programs, b, a, 7174)
    assert client.finish(PATIENCE) != 0 and "RDMA_CM_EVENT_REJECTED" in client.output


@pytest.mark.parametrize("is_local", [True, False], ids=["local", "remote"])
def test_a_killed_peer_gives_a_disconnection_and_then_a_failed_send(programs, network, build, is_local):
    a, b = network.hosts
    scenarios = build / "tests/e2e/rdmacm/rdmacm-scenarios"
    server = programs.serve(a, 7000, scenarios, "hold", a.address)
    client = programs.run(a if is_local else b, scenarios, "outlive", a.address, peer_timeout="2s")
    server.await_output("^established", PATIENCE)
    server.kill()
    assert "peer down" in client.succeed(PATIENCE)


def test_a_peer_that_exits_with_its_connection_open_disconnects_in_order(programs, network, build):
    a, b = network.hosts
    scenarios = build / "tests/e2e/rdmacm/rdmacm-scenarios"
    server = programs.serve(a, 7000, scenarios, "hold", a.address)
    client = programs.run(b, scenarios, "outlive", a.address, peer_timeout="1h")
    server.await_output("^established", PATIENCE)
    server.kill(signal.SIGUSR1)
    server.succeed(PATIENCE)
    client.await_output("^disconnected", PATIENCE)


@pytest.mark.parametrize("is_local", [True, False], ids=["local", "remote"])
def test_a_worker_on_the_verbs_transport_gets_exact_results(programs, network, build, is_local):
    a, b = network.hosts
    programs.settings |= dict(scheduler=f"{a.address}:7000", workers=2, servers=1)
    worker = build / "tests/e2e/verbs/mixed-worker"
    server = programs.start("tillite-server", host=a, interface=a.interface, udp_port=4791, lcores=2)
    for end in [programs.run(a if is_local else b, worker, rank=rank, transport="verbs") for rank in range(2)]:
        assert PARTS in end.succeed(PATIENCE)
    server.succeed(PATIENCE)


def gid_of(programs, host):
    return re.search(r"GID\[ *0\]:\s+(\S+?),", programs.run(host, "ibv_devinfo", "-v").succeed(PATIENCE))[1]


def test_the_interface_is_the_default_routes_or_the_only_one_up_or_loopback(programs):
    with Network(hosts=1) as network:
        host, = network.hosts
        host.ip("link", "add", "eth1", "type", "veth", "peer", "other")
        host.ip("address", "add", "198.51.100.1/24", "dev", "eth1")
        assert gid_of(programs, host) == "::ffff:192.0.2.1"
        for name in "eth1", "other":
            host.ip("link", "set", name, "up")
        undecided = programs.run(host, "ibv_devinfo")
        assert undecided.finish(PATIENCE) == 1 and "set `interface` to one of" in undecided.output
        host.ip("route", "add", "default", "via", "192.0.2.254", "metric", 20)
        host.ip("route", "add", "default", "via", "198.51.100.254", "metric", 10)
        assert gid_of(programs, host) == "::ffff:198.51.100.1"
        for name in "eth0", "eth1":
            host.ip("link", "delete", name)
        assert gid_of(programs, host) == "::ffff:127.0.0.1"
        host.address = "127.0.0.1"
        take_a_slot(programs, host, 7001)
        expect_pings(rping(programs, host, host, 7001))
