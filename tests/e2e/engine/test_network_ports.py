"""The kernel and custom profiles between network namespaces."""
import json
import re

import pytest
from streams import finish

WITHOUT_IPC_LOCK = ["setpriv", "--bounding-set=-ipc_lock"]


@pytest.fixture
def peers(peers):
    peers.settings["profile"] = "kernel"
    return peers


def packets(host, interface):
    return json.loads(host.ip("-json", "-s", "link", "show", interface))[0]["stats64"]["tx"]["packets"]


def test_endpoints_share_the_interfaces_address_with_each_other_and_the_kernel(network, peers):
    a, b = network.hosts
    server = peers.serve(host=a, lcores=2)
    clients = [peers.stream(server, lcore=number % 2, host=b) for number in range(4)]
    for client in clients:
        client.await_flow()
    ports = {re.search(r"kernel profile on eth0: address 192.0.2.2/24, UDP port (\d+)", client.output)[1]
             for client in clients}
    assert ports == {"4791", "4792", "4793", "4794"}
    seen = finish(server, *clients)
    assert all(seen["words"]) and seen["local_packets"] == 0
    assert re.search(r"IcmpOutDestUnreachs +0 ", a.run("nstat", "-asz", "IcmpOutDestUnreachs"))


def test_processes_with_one_pid_as_in_containers_each_get_their_own_frames(network, peers):
    a, b = network.hosts
    server = peers.serve(host=a)
    as_pid_1 = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    finish(server, *[peers.stream(server, host=b, prefix=as_pid_1).await_flow() for _ in range(4)])


def test_peers_in_one_namespace_use_a_local_link_whatever_the_profile(network, peers):
    server = peers.serve(host=network.hosts[0])
    assert finish(server, peers.stream(server, host=network.hosts[0]).await_flow())["local_packets"] > 0


@pytest.mark.parametrize("addresses", [("198.51.100.1/24", "198.51.100.2/24"), ("2001:db8::1/64", "2001:db8::2/64")])
def test_addresses_that_the_kernel_does_not_have(network, peers, addresses):
    a, b = network.hosts
    server = peers.serve(host=a, address=addresses[0])
    finish(server, peers.stream(server, host=b, address=addresses[1]).await_flow())


def test_the_kernels_gateway_leads_to_another_subnet(network, peers):
    a, b = network.hosts
    b.ip("address", "flush", "dev", "eth0")
    b.ip("address", "add", "198.51.100.2/24", "dev", "eth0")
    network.switch.run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
    for host, gateway in (a, "192.0.2.254"), (b, "198.51.100.254"):
        network.switch.ip("address", "add", f"{gateway}/24", "dev", "br0")
        host.ip("route", "add", "default", "via", gateway)
    server = peers.serve(host=a)
    finish(server, peers.stream(server, host=b).await_flow())


def test_frames_that_the_sending_device_refuses_do_not_jam_its_ring(network, peers):
    a, b = network.hosts
    b.run("nft", "-f", "-", input="""table netdev loss {
        chain out {
            type filter hook egress device eth0 priority 0
            udp length > 4000 numgen inc mod 50 0 counter drop
        }
    }""")
    server = peers.serve(host=a)
    finish(server, peers.stream(server, host=b).await_flow().await_flow())
    assert int(re.search(r"packets (\d+)", b.run("nft", "list", "ruleset"))[1]) > 0


def fail_each_link_in_turn(host, links, clients):
    for down, other in links, links[::-1]:
        host.ip("link", "set", down, "down")
        before = packets(host, other)
        for client in clients:
            client.await_output(f"link {down} is down")
            client.await_flow()
        assert packets(host, other) > before
        host.ip("link", "set", down, "up")
        for client in clients:
            client.await_output(f"link {down} is up")


def test_streams_carry_on_over_whichever_link_is_left(network, cable, peers):
    a, b = network.hosts
    cable("left")
    cable("right")
    server = peers.serve(host=a, interface="left,right", address="198.51.100.1/24")
    clients = [peers.stream(server, host=b, interface="left,right", address="198.51.100.2/24") for _ in range(2)]
    for client in clients:
        client.await_flow()
    fail_each_link_in_turn(b, ("left", "right"), clients)
    finish(server, *clients)


def test_a_bond_takes_its_neighbours_from_the_kernel(network, peers, tmp_path):
    """Not every kernel has bonding, so a staged sysfs calls the interface a bond of itself."""
    a, b = network.hosts
    (tmp_path / "class/net/eth0/bonding").mkdir(parents=True)
    (tmp_path / "class/net/eth0/bonding/slaves").write_text("eth0\n")
    server = peers.serve(host=a, sysfs_root=tmp_path, lcores=2)
    finish(server, peers.stream(server, lcore=1, host=b, sysfs_root=tmp_path).await_flow())
    assert "lladdr" in b.ip("neighbour", "show", a.address)


def test_a_custom_port_with_one_queue_serves_two_lcores_by_hand_off(network, peers):
    a, b = network.hosts
    server = peers.serve(host=a, profile="custom", address="198.51.100.1/24", lcores=2,
                         eal_args="--no-huge --no-pci --vdev=net_af_packet0,iface=eth0")
    clients = [peers.stream(server, lcore=lcore, host=b, address="198.51.100.2/24") for lcore in range(2)]
    seen = finish(server, *[client.await_flow() for client in clients])
    assert all(seen["words"]) and seen["handed_over"] > 0 and "software hand-off" in server.output


def test_a_custom_profile_without_a_device_says_how_to_name_one(peers):
    failure = peers.serve(profile="custom", address="198.51.100.1/24", eal_args="--no-huge --no-pci").failure()
    assert "no free port" in failure and "eal-args" in failure


def test_the_kernel_profile_locks_no_memory(network, peers):
    a, b = network.hosts
    server = peers.serve(host=a, prefix=[*WITHOUT_IPC_LOCK, "prlimit", "--memlock=0"])
    finish(server, peers.stream(server, host=b).await_flow())


def test_cap_net_raw_is_enough_and_the_interface_is_left_as_it_was(network, peers):
    a, b = network.hosts
    b.ip("link", "set", "eth0", "promisc", "on", "allmulticast", "on")
    before = b.ip("link", "show", "eth0")
    server = peers.serve(host=a, prefix=["setpriv", "--bounding-set=-all,+net_raw"])
    finish(server, peers.stream(server, host=b).await_flow())
    assert b.ip("link", "show", "eth0") == before


def test_a_vlan_tag_is_sent_and_expected(network, peers):
    a, b = network.hosts
    network.drop(match="ether type != 8021q")
    server = peers.serve(host=a, vlan=70, address="198.51.100.1/24")
    finish(server, peers.stream(server, host=b, vlan=70, address="198.51.100.2/24").await_flow())


def test_an_interface_that_is_down_is_named(network, peers):
    host = network.hosts[0]
    host.ip("link", "set", "eth0", "down")
    assert "link down: eth0 has no carrier" in peers.serve(host=host).failure()
