"""What the DPDK back end asks of the real mlx5 driver, and what it makes of the answers."""
import contextlib
import ipaddress
import re
import struct
import sys
import zlib

import pytest

from support.jobs import Processes, wait_until

SEND = """
import socket, sys
wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
wire.bind(("eth0", 0))
for frame in sys.argv[1:]:
    wire.send(bytes.fromhex(frame))
"""


def roce_frame(source, destination, source_port=0xc000, qp=0x1000, opcode=4, vlan=0, damaged=False):
    """An empty packet, by default an RC SEND, as an RDMA NIC would build it. A queue pair's low bits name its lcore."""
    source, destination = ipaddress.ip_address(source), ipaddress.ip_address(destination)
    addresses = source.packed + destination.packed

    def headers(mask, checksum):
        if source.version == 4:
            ip = struct.pack("!BBHHHBBH", 0x45, mask, 44, 0, 0x4000, 64 | mask, 17, checksum)
        else:
            ip = struct.pack("!IHBB", 0x6fffffff if mask else 0x60000000, 24, 17, 64 | mask)
        return (ip + addresses + struct.pack("!HHHH", source_port, 4791, 24, mask * 0x101)
                + struct.pack("!BBHII", opcode, 0, 0xffff, mask << 24 | qp, 0))

    checksum = 0xffff - sum(struct.unpack("!10H", headers(0, 0)[:20])) % 0xffff
    icrc = zlib.crc32(b"\xff" * 8 + headers(0xff, 0xffff)) ^ damaged
    tag = struct.pack("!HH", 0x8100, vlan) if vlan else b""
    ethernet = b"\xff" * 6 + bytes.fromhex("020000000002") + tag + (b"\x08\x00" if source.version == 4 else b"\x86\xdd")
    return ethernet + headers(0, checksum) + struct.pack("<I", icrc)


def send(host, *frames):
    host.run(sys.executable, "-IS", "-c", SEND, *[frame.hex() for frame in frames])


@contextlib.contextmanager
def probe(build, card, scenario, *prefix, **settings):
    with Processes(**settings) as processes:
        process = processes.start(*prefix, build / "tests/e2e/mlx5/port-probe", scenario, host=card)
        process.await_output("^ready")
        yield process


@contextlib.contextmanager
def running_job(build, near, far, stop, **settings):
    with Processes(scheduler=f"{near.address}:7470", workers=1, servers=1, **settings) as job:
        job.start("tillite-server", host=near)
        worker = job.start(build / "tests/e2e/job/job-probe", "--until", stop, host=far, rank=0)
        worker.await_output("starts at step")
        yield worker


@pytest.fixture
def hosts(mlx5):
    """A card, and a plain host beside it."""
    network = mlx5.network()
    return mlx5.card(network.hosts[0]), network.hosts[1]


@pytest.mark.parametrize("settings", [{}, {"lcores": 2, "rx_ring": 3000}, {"lcores": 8}])
def test_the_port_opens_in_the_memory_that_tillite_works_out(build, hosts, settings):
    with probe(build, hosts[0], "serve", **settings) as process:
        assert "warning" not in process.output


@pytest.mark.parametrize("tune", ["latency", "throughput"])
def test_bursts_of_fewer_than_four_get_every_frame_in_order(build, hosts, tune):
    card, peer = hosts
    with probe(build, card, "receive-few", tune=tune) as process:
        card.set(hold_receives=1)
        send(peer, *[roce_frame(peer.address, card.address, opcode=number) for number in range(21)])
        card.set(hold_receives=0)
        process.await_output("^frame 20")
        assert process.output.split("ready\n")[1].splitlines() == [f"frame {number}" for number in range(21)]


@pytest.mark.parametrize("ipv6, vlan", [(False, 0), (True, 0), (False, 70), (True, 70)])
def test_a_connection_with_its_own_source_port_gets_a_rule(build, hosts, ipv6, vlan):
    card, peer = hosts
    here, there, other = [f"2001:db8::{n}" if ipv6 else f"192.0.2.{n}" for n in (1, 2, 3)]
    if ipv6:
        card.ip("address", "add", f"{here}/64", "dev", "eth0", "nodad")

    def queue_of(source=there, **fields):
        before = card.counters()
        send(peer, roce_frame(source, here, vlan=vlan, **fields))
        [name] = wait_until(lambda: {"rx_queue0", "rx_queue1"} & set(card.counters() - before), "the frame")
        return int(name[-1])

    with probe(build, card, "serve", lcores=2, address=here, **{"vlan": vlan} if vlan else {}):
        rules = card.counters()["rules"]
        assert queue_of(source_port=0xc03f, qp=0x1001) == 1, "ports that name no lcore are spread too"
        assert queue_of(source_port=0xc004, qp=0x1001, damaged=True) == 0
        assert queue_of(source_port=0xc002, qp=0x1001) == 0
        wait_until(lambda: card.counters()["rules"] > rules, "a rule for the stray")
        assert queue_of(source_port=0xc002, qp=0x1001) == 1
        assert queue_of(source=other, source_port=0xc002) == 0, "the rule is for one host"
        assert queue_of(source_port=0xc004) == 0, "a damaged frame steers nothing"
        assert card.counters()["rules"] == rules + 1


def test_each_sleep_of_an_lcore_arms_the_interrupt_again(build, hosts):
    card, peer = hosts

    def interrupts_after_a_frame():
        send(peer, roce_frame(peer.address, card.address))
        return card.counters()["interrupts"]

    with probe(build, card, "serve") as process:
        wait_until(lambda: interrupts_after_a_frame() >= 6, "more interrupts than there are sequence numbers")
        assert "will poll" not in process.output


@pytest.mark.parametrize("tune", ["latency", "throughput"])
def test_memory_at_a_deregistered_address_is_soon_sent_in_place(build, hosts, tune):
    card, _ = hosts
    with probe(build, card, "register-again", tune=tune) as process:
        process.await_output("registered again")
        card.await_more("tx_gathered_frames", 10)


def test_read_only_memory_is_refused_for_that_reason(build, hosts):
    with probe(build, hosts[0], "register-read-only") as process:
        process.await_output("Permission denied: the memory is read-only")


def test_one_lcore_sends_on_both_members_of_a_bond_and_each_connection_on_one(build, mlx5):
    network = mlx5.network()
    card = mlx5.bonded_card(network, network.hosts[0])
    with probe(build, card, "send-on-two-connections"):
        wait_until(lambda: card.counters()["tx_port0"] + card.counters()["tx_port1"] == 400, "every frame")
        assert sorted(card.counters()[f"tx_port{member}"] for member in range(2)) == [100, 300]


def test_a_lowered_mtu_draws_a_warning(build, hosts):
    with probe(build, hosts[0], "serve") as process:
        hosts[0].sysfs.write("class/net/eth0", mtu=1500)
        process.await_output("the MTU of eth0 fell to 1500.*ip link set eth0 mtu 4200")


def test_removal_takes_the_link_down_with_that_cause_although_the_carrier_stays(build, mlx5, tmp_path):
    near, far = map(mlx5.card, mlx5.network().hosts)
    with running_job(build, near, far, tmp_path / "stop") as worker:
        far.set(remove=1)
        worker.await_output("link eth0 is down: the device was removed")


def test_a_frame_that_completes_with_an_error_is_counted(build, hosts):
    card, peer = hosts
    with probe(build, card, "serve") as process:
        card.set(fail_receives=1)
        send(peer, *[roce_frame(peer.address, card.address)] * 2)
        top = ["tillite", "top", "--prometheus", process.pid]
        wait_until(lambda: re.search(r"^tillite_port_rx_errors_total\S* 1$", card.run(*top), re.M), "the metric")


def test_workers_get_credits_for_the_real_ring_and_their_own_mtu(build, mlx5, tmp_path):
    """A lone worker may fill 168 of 256 slots. At MTU 1500 that is 31 credits and one more WRITE, of 32 KiB."""
    network = mlx5.network()
    near, far = map(mlx5.card, network.hosts)
    far.ip("link", "set", "eth0", "mtu", 1500)
    write_first = f"ip daddr {near.address} udp dport 4791 @th,64,8 6"
    network.drop(match=f"{write_first} @th,256,32 > 32768")
    with running_job(build, near, far, tmp_path / "stop", rx_ring=256):
        near.await_more("rx_frames", 500)
        assert network.dropped() == 0
        network.drop(match=f"{write_first} @th,256,32 32768")
        wait_until(network.dropped, "a WRITE of 32 KiB")
