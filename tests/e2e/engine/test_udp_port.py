"""The udp profile between network namespaces, as a user with no privilege. Every stream is checked word by word."""
import collections
import functools
import pathlib
import re
import sys
import time

import pytest
from streams import finish, metric

from support.jobs import Process, wait_until
from support.netns import Network
from support.users import NOBODY

EACH_VERSION = pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
EACH_OFFLOAD = pytest.mark.parametrize("offloads", [True, False], ids=["offloads", "no-offloads"])


@pytest.fixture
def peers(peers, nobody):
    peers.wrap = nobody
    return peers


def prepare(network, ipv6=False, offloads=True):
    for number, host in enumerate(network.hosts if ipv6 else [], 1):
        host.address = f"2001:db8::{number}"
        host.ip("-4", "address", "flush", "dev", "eth0")
        host.ip("address", "add", f"{host.address}/64", "dev", "eth0", "nodad")
    if not offloads:
        network.switch_offloads_off()
    return network.hosts


def path_mtu_of_a_stream(peers, server_host, client_host, **settings):
    server = peers.serve(host=server_host, **settings)
    client = peers.stream(server, host=client_host, **settings).await_flow().await_flow()
    assert "udp profile" in server.output and "udp profile" in client.output
    assert metric(server_host, server, "stack_rx_icrc_encapsulated_total") == 0
    assert finish(server, client)["local_packets"] == 0
    return client.report()["path_mtu"]


@EACH_VERSION
@EACH_OFFLOAD
def test_auto_chooses_it_and_a_stream_arrives_whole(network, peers, ipv6, offloads):
    assert path_mtu_of_a_stream(peers, *prepare(network, ipv6, offloads)) == 4096


def test_without_checksum_offload(network, peers):
    for host in network.hosts:
        host.run("ethtool", "-K", "eth0", "tx", "off", "rx", "off")
    assert path_mtu_of_a_stream(peers, *network.hosts) == 4096


def test_packets_that_the_receiver_merges_again_arrive_whole(network, peers):
    a, b = prepare(network, offloads=False)
    network.switch.run("ethtool", "-K", "port0", "tso", "off")
    a.run("ethtool", "-K", "eth0", "gro", "on")
    assert path_mtu_of_a_stream(peers, a, b) == 4096


@pytest.mark.parametrize("link, mtu, path_mtu", [("link eth0 type macvlan mode bridge", 1500, 1024),
                                                 ("type vxlan id 7 remote {other} dstport 4789", 700, 512)],
                         ids=["macvlan", "vxlan"])
@EACH_OFFLOAD
def test_on_a_virtual_interface(network, peers, link, mtu, path_mtu, offloads):
    a, b = prepare(network, offloads=offloads)
    for number, (host, other) in enumerate([(a, b), (b, a)], 1):
        host.ip("link", "add", "upper", "mtu", mtu, "up", *link.format(other=other.address).split())
        host.ip("address", "add", f"198.51.100.{number}/24", "dev", "upper")
    assert path_mtu_of_a_stream(peers, a, b, interface="upper") == path_mtu


@EACH_VERSION
def test_a_routers_smaller_mtu_is_found_before_connecting(peers, ipv6):
    with Network(hosts=3, mtu=4200) as network:
        a, router, b = network.hosts
        network.route_through(router, ipv6)
        for host in a, b:
            router.ip("route", "add", host.address, "dev", "eth0" if host is a else "eth1", "mtu", "lock", 1400)
        assert path_mtu_of_a_stream(peers, b, a) == 1024


def packets_on_the_wire(network, path, count):
    """Capture what the second host sends and receives."""
    network.switch.run("dumpcap", "-q", "-i", "port1", "-f", "udp", "-P", "-B", 16, "-c", count, "-w", path, timeout=60)
    return path


def fields(host, path, condition, *names):
    lines = host.run("tshark", "-r", path, "-o", "udp.check_checksum:TRUE", "-Y", condition, "-T", "fields",
                     *[word for name in names for word in ("-e", name)])
    return [[int(word, 0) for word in line.split()] for line in lines.splitlines()]


@EACH_VERSION
def test_the_wire_is_rocev2_and_each_lcore_gets_its_own_frames(network, peers, root, tmp_path, ipv6):
    a, b = prepare(network, ipv6, offloads=False)
    # Without this the capture would hold checksums that are still to be filled in.
    for host in a, b:
        host.run("ethtool", "-K", "eth0", "tx", "off")
    server = peers.serve(host=a, lcores=3)
    clients = [peers.stream(server, lcore=lcore, host=b).await_flow() for lcore in range(3)]
    capture = packets_on_the_wire(network, tmp_path / "wire.pcap", 6000)
    assert metric(a, server, "stack_strays_total") == 0
    seen = finish(server, *clients)
    assert seen["words"] == [client.report()["words"] for client in clients] and seen["handed_over"] == 0

    assert ", 0 wrong" in a.run(sys.executable, root / "tests/interop/check-pcap", capture)
    rows = fields(a, capture, "udp.dstport == 4791", "udp.srcport", "infiniband.bth.destqp", "udp.checksum.status",
                  "ipv6.version" if ipv6 else "ip.id")
    assert all(port >= 49152 and port % 64 == qp % 64 and checksum == 1 for port, qp, checksum, _ in rows)
    assert {port % 64 for port, *_ in rows} - {0}, "only lcore 0 was seen"
    assert ipv6 or max(row[3] for row in rows) > 2, "no batch was seen"


def test_endpoints_of_two_users_share_an_address_and_reach_each_other(network, peers, nobody):
    a, b = network.hosts
    other_user = functools.partial(nobody, user=NOBODY - 1)
    server = peers.serve(host=a, lcores=2)
    clients = [peers.stream(server, lcore=number % 2, host=host, wrap=wrap, lcores=2) for number, (host, wrap) in
               enumerate([(b, nobody), (b, nobody), (b, other_user), (b, other_user), (a, other_user)])]
    ports = [client.await_flow().await_output(r"udp profile on eth0: .* UDP port (\d+)")[1] for client in clients]
    assert sorted(ports[:4]) == ["4791", "4792", "4793", "4794"] and ports[4] == "4792"
    assert finish(server, *clients)["local_packets"] == 0


@EACH_OFFLOAD
def test_senders_keep_within_the_socket_buffer_of_stock_linux(peers, offloads):
    with Network() as network:
        a, b = prepare(network, offloads=offloads)
        server = peers.serve(host=a, socket_buffer="208K")
        client = peers.stream(server, host=b).await_flow()
        wait_until(lambda: client.await_flow() and metric(a, server, "port_rx_packets_total") > 20000, "traffic")
        assert metric(a, server, "port_rx_missed_total") == a.counter("UdpRcvbufErrors") == 0
        finish(server, client)


@pytest.mark.parametrize("other", [
    {"profile": "kernel"},
    {"profile": "custom", "address": "192.0.2.20/24", "mtu": 1500,
     "eal_args": "--no-huge --no-pci --vdev=net_af_packet0,iface=eth0"},
], ids=["kernel", "custom"])
@pytest.mark.parametrize("udp_serves", [True, False], ids=["udp-serves", "udp-streams"])
def test_with_a_peer_on_another_profile(peers, other, udp_serves):
    with Network() as network:
        a, b = network.hosts
        ours, theirs = {"host": a}, {"host": b, "wrap": lambda *command: command, **other}
        server = peers.serve(**ours if udp_serves else theirs)
        client = peers.stream(server, **theirs if udp_serves else ours).await_flow().await_flow()
        for host, end in zip([a, b], [server, client] if udp_serves else [client, server]):
            for name in "rx_icrc_encapsulated", "drop_truncated", "drop_bad_length":
                assert metric(host, end, f"stack_{name}_total") == 0
        finish(server, client)


@EACH_VERSION
def test_ecn_marks_cut_the_window(network, peers, ipv6):
    a, b = prepare(network, ipv6)
    server = peers.serve(host=a)
    client = peers.stream(server, host=b).await_flow()
    wait_until(lambda: metric(b, client, "qp_window_packets") >= 16, "the window to open")
    assert metric(b, client, "stack_rp_cnp_handled_total") == 0
    # Debian 12's nft takes "ip6 ecn set ce" and marks nothing.
    a.filter("prerouting", "ip6 dscp 26 ip6 ecn ect0 @nh,0,16 set 0x66b0" if ipv6
             else "ip dscp 26 ip ecn ect0 ip ecn set ce")
    wait_until(lambda: metric(b, client, "qp_window_packets") <= 4, "the window to close")
    assert metric(b, client, "stack_rp_cnp_handled_total") > 0
    finish(server, client.await_flow())


@EACH_VERSION
def test_packets_damaged_on_the_way_are_refused_and_sent_again(network, peers, ipv6):
    """The veth leaves the UDP checksum unchecked, so only the ICRC stands in the way."""
    a, b = prepare(network, ipv6)
    a.filter("prerouting", "udp length > 1000 numgen inc mod 10 0 @th,800,32 set @th,800,32 ^ 0xff")
    server = peers.serve(host=a)
    client = peers.stream(server, host=b)
    wait_until(lambda: client.await_flow() and metric(a, server, "stack_rx_icrc_encapsulated_total") > 10, "damage")
    finish(server, client)


def test_ids_that_something_else_chose_are_worked_out_and_counted(network, peers, root):
    """Linux Soft-RoCE's frames, sent on from a socket. Their ICRCs are for the IDs that they were captured with."""
    a, b = network.hosts
    for host, address in (a, "192.0.2.11"), (b, "192.0.2.12"):
        host.ip("address", "add", f"{address}/24", "dev", "eth0")
    server = peers.serve(host=a, address="192.0.2.11")
    assert server.locator
    rows = a.run("tshark", "-r", root / "tests/interop/captures/rc-pingpong.pcap", "-Y", "ip.dst == 192.0.2.11 && udp",
                 "-T", "fields", "-e", "udp.srcport", "-e", "udp.payload")
    b.run(sys.executable, "-c", """if True:
        import socket, sys
        for port, payload in map(str.split, sys.stdin):
            with socket.socket(type=socket.SOCK_DGRAM) as sender:
                sender.bind(("192.0.2.12", int(port)))
                sender.sendto(bytes.fromhex(payload), ("192.0.2.11", 4791))""", input=rows)
    wait_until(lambda: metric(a, server, "stack_drop_unknown_qp_total") == len(rows.splitlines()) > 0, "the frames")
    assert metric(a, server, "port_rx_unexpected_ip_id_total") > 0


JUNK = """
import random, socket, sys, time
generator = random.Random(1)
sender = socket.socket(socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET, socket.SOCK_DGRAM)
for size in [*range(300), *range(4100, 4220), 9000, 65000, 65507]:
    sender.sendto(generator.randbytes(size), (sys.argv[1], 4791))
    time.sleep(0.0001)
UDP_SEGMENT = 103
for size in 1, 15, 16, 17, 280, 1040, 4112, 4150:
    sender.setsockopt(socket.SOL_UDP, UDP_SEGMENT, size)
    sender.sendto(generator.randbytes(min(size * 60 + 3, 65000) - 2), (sys.argv[1], 4791))
"""


@EACH_VERSION
def test_junk_of_any_size_is_counted_and_does_no_harm(network, peers, ipv6):
    a, b = prepare(network, ipv6)
    server = peers.serve(host=a, lcores=2)
    client = peers.stream(server, host=b, words=2000).await_flow()
    b.run(sys.executable, "-c", JUNK, a.address)
    client.await_flow()
    dropped = collections.Counter()
    for name, value in re.findall(r"^tillite_stack_(drop_\w+|rx_icrc\w+){.*} (\d+)$",
                                  a.run("tillite", "top", "--prometheus", server.pid), re.M):
        dropped[name] += int(value)
    assert dropped.total() > 300, dropped
    finish(server, client)


def test_an_idle_loop_sleeps_and_a_packet_wakes_it(network, peers):
    def schedule():
        tasks = pathlib.Path(f"/proc/{server.pid}/task").glob("*/schedstat")
        return [sum(column) for column in zip(*(map(int, task.read_text().split()) for task in tasks))]

    a, b = network.hosts
    server = peers.serve(host=a, lcores=2)
    first = peers.stream(server, host=b).await_flow()
    first.report()
    busy_before, _, wakes_before = schedule()
    time.sleep(1)
    busy, _, woken = schedule()
    assert woken - wakes_before < 200 and busy - busy_before < 0.1e9, "it polls, or spins"
    finish(server, first, peers.stream(server, lcore=1, host=b).await_flow())


def test_captures_by_the_setting_and_by_the_command_are_valid(network, peers, nobody, root):
    a, b = network.hosts
    folder = nobody.make_folder()
    server = peers.serve(host=a)
    client = peers.stream(server, host=b, words=3000).await_flow()
    command = nobody("tillite", "capture", "-c", 200, "-w", folder / "live.pcap", server.pid)
    with Process(a.command(*command)) as capture:
        assert "200 frames captured" in capture.succeed()
    client.report()
    finish(server, client, peers.stream(server, host=b, words=3000, pcap=folder).await_flow())
    assert len(list(folder.iterdir())) == 2
    for path in folder.iterdir():
        assert ", 0 wrong" in a.run(sys.executable, root / "tests/interop/check-pcap", path)
    assert len(fields(a, folder / "live.pcap", "infiniband.bth && ip.id == 0", "ip.id")) == 200
