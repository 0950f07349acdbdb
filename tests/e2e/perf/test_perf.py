"""`tillite perf` on one machine, and across real Linux bridges and routers."""
import pytest

from support.jobs import Processes
from support.netns import Network

LATENCY_COLUMNS = ("#bytes #iterations t_min[usec] t_max[usec] t_typical[usec] t_avg[usec] t_stdev[usec] "
                   "99% percentile[usec] 99.9% percentile[usec]")
BANDWIDTH_COLUMNS = "#bytes #iterations BW peak[MB/sec] BW average[MB/sec] MsgRate[Mpps]"


@pytest.fixture
def processes(tmp_path):
    with Processes(runtime_dir=tmp_path) as started:
        yield started


def listen(processes, *arguments, **settings):
    listener = processes.start("tillite", "perf", "--listen", *arguments, **settings)
    return listener, listener.await_output(r"^listening on (\S+),")[1]


def table(output):
    lines = [" ".join(line.split()) for line in output.splitlines()]
    heading = next(index for index, line in enumerate(lines) if line.startswith("#bytes"))
    return lines[heading], [[float(word) for word in line.split()] for line in lines[heading + 1:]]


def measure(processes, *arguments):
    listener, address = listen(processes)
    output = processes.start("tillite", "perf", *arguments, "--connect", address).succeed()
    listener.succeed()
    return table(output)


@pytest.mark.parametrize("operation, size", [("send", 5000), ("write", 5000), ("read", 5000), ("atomic", 8)])
def test_each_operation_is_reported_in_perftests_columns(processes, operation, size):
    heading, [row] = measure(processes, f"{operation}_lat", "--size", size, "--count", 300)
    least, most, typical, mean, _, p99, p999 = row[2:]
    assert heading == LATENCY_COLUMNS and row[:2] == [size, 300]
    assert 0 < least <= typical <= p99 <= p999 <= most and least <= mean <= most

    heading, [row] = measure(processes, f"{operation}_bw", "--size", size, "--count", 2000)
    peak, average, millions = row[2:]
    assert heading == BANDWIDTH_COLUMNS and row[:2] == [size, 2000]
    assert peak >= average == pytest.approx(millions * 1e6 * size / 2**20, abs=0.02) and millions > 0


def test_all_sizes(processes):
    _, rows = measure(processes, "write_bw", "--all", "--count", 1)
    assert [row[0] for row in rows] == [2**power for power in range(1, 24)]


def test_rping_between_two_tillite_ends(processes):
    listener, address = listen(processes, "rping")
    client = processes.start("tillite", "perf", "rping", "--connect", address, "--count", 3, "--size", 26, "-v")
    assert "ping data: rdma-ping-2: CDEFGHIJKLMN\n3 rounds" in client.succeed()
    assert "3 rounds" in listener.succeed()


def test_a_listener_that_is_killed_is_named(processes):
    listener, address = listen(processes, "rping", "--verbose")
    client = processes.start("tillite", "perf", "rping", "--connect", address)
    listener.await_output("server ping data")
    listener.kill()
    assert client.finish() == 1 and address in client.output


@pytest.mark.parametrize("arguments, words", [
    ("", "either --listen or --connect"),
    ("--connect 127.0.0.1", "name a test"),
    ("write --listen", "no test 'write'"),
    ("write_bw --connect nowhere", "'nowhere' is not an IP address"),
    ("write_bw --listen --size 3G", "--size needs a whole number from 1 to 2147483648"),
    ("write_bw --listen --count", "--count needs a value"),
    ("write_bw --listen --path-mtu 1500", "256, 512"),
    ("atomic_bw --listen --size 4", "always 8 bytes"),
    ("rping --listen --size 64K", "from 26 to 65535"),
    ("--lisen", "--listen"),
    ("--listen=yes", "--listen takes no value"),
    ("--size=8 -xl", "no option -x"),
])
def test_a_wrong_command_line_is_explained(processes, arguments, words):
    command = processes.start("tillite", "perf", *arguments.split())
    assert command.finish() == 2 and words in command.output


def on(host):
    return dict(host=host, profile="kernel", interface=host.interface)


def test_ends_with_different_mtus_agree_on_the_smaller(processes):
    with Network(mtu=4200) as network:
        a, b = network.hosts
        b.ip("link", "set", b.interface, "mtu", 1500)
        _, address = listen(processes, **on(b))
        output = processes.start("tillite", "perf", "write_bw", "-n", 10, "--connect", address, **on(a)).succeed()
        assert "path MTU 1024" in output


@pytest.mark.parametrize("test", ["send_lat", "write_bw", "read_bw", "atomic_lat"])
def test_on_the_udp_profile_without_privileges(nobody, test):
    with Network() as network, Processes(interface="eth0") as processes:
        a, b = network.hosts
        listener = processes.start(*nobody("tillite", "perf", "--listen"), host=b)
        listener.await_output("^listening")
        output = processes.start(*nobody("tillite", "perf", test, "-n", 100, "--connect", b.address), host=a).succeed()
        assert "udp profile" in listener.succeed() and table(output)[1][0][1] == 100


def test_a_tagged_vlan_and_a_udp_port_of_its_own(processes):
    with Network() as network:
        a, b = network.hosts
        network.drop(match="ether type != vlan")
        _, address = listen(processes, vlan=100, udp_port=5000, address="198.51.100.2/24", **on(b))
        assert address == "198.51.100.2:5000"
        processes.start("tillite", "perf", "read_bw", "-n", 10, "--connect", address, vlan=100,
                        address="198.51.100.1/24", **on(a)).succeed()


@pytest.mark.parametrize("route_mtu", [4200, 1400])
def test_through_a_linux_router_which_may_refuse_large_packets(processes, route_mtu):
    with Network(hosts=3, mtu=4200) as network:
        a, b, router = network.hosts
        router.run("sysctl", "-qw", "net.ipv4.ip_forward=1")
        router.ip("address", "add", "198.51.100.3/24", "dev", router.interface, "noprefixroute")
        router.ip("route", "add", "198.51.100.0/24", "dev", router.interface, "mtu", "lock", route_mtu)
        _, address = listen(processes, address="198.51.100.2/24", gateway="198.51.100.3", **on(b))
        client = processes.start("tillite", "perf", "write_bw", "-n", 10, "--connect", address, gateway=router.address,
                                 peer_timeout="10s" if route_mtu == 4200 else "1s", **on(a))
        if route_mtu == 4200:
            client.succeed()
        else:
            assert client.finish() == 1 and "the router 192.0.2.3 carries 1400 bytes" in client.output


@pytest.mark.parametrize("network_prefix", ["192.0.2.", "2001:db8::"])
def test_icmp_errors_from_linux_are_quoted(processes, network_prefix):
    with Network() as network:
        a, b = network.hosts
        length = 64 if ":" in network_prefix else 24
        b.ip("address", "add", f"{network_prefix}20/{length}", "dev", b.interface, *["nodad"] * (length == 64))

        def failure():
            client = processes.start("tillite", "perf", "read_lat", "--connect", f"{network_prefix}20", timeout="1s",
                                     address=f"{network_prefix}10/{length}", **on(a))
            assert client.finish() == 1
            return client.output

        b.run("sysctl", "-qw", "net.ipv4.icmp_ratelimit=0", "net.ipv6.icmp.ratelimit=0")
        # Over IPv6, Linux discards a datagram without a UDP checksum before it looks for a socket.
        assert ("reports UDP port 4791 closed" if length == 24 else "nothing comes from its UDP port") in failure()
        b.run("nft", "table inet firewall { chain input { type filter hook input priority 0; "
              "udp dport 4791 reject with icmpx type admin-prohibited; }; }")
        assert f"blocked by a firewall at {network_prefix}20" in failure()
