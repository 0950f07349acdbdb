"""Debian's programs under `tillite verbs`, against the same programs on Linux Soft-RoCE."""
import contextlib
import itertools

import pytest

from support.jobs import wait_until
from support.netns import Host
from support.rdma_programs import NOT_AN_ACK, PATIENCE, PERFTESTS, Programs, await_listener, perftest_rows

ROLES = pytest.mark.parametrize("role", ["client", "server"])
# It spares queue pair 1, whose messages Linux repeats only after seconds.
ONE_PERCENT = "udp dport 4791 @th,104,24 != 1 numgen inc mod 100 == 5"
ports = itertools.count(21000)


def on_tillite(lab, *command):
    return lab.host("tillite", "verbs", "--interface", "br0", "--", *command)


def await_guest_listener(lab, server, port, kind):
    look = f"ss -Hltn sport = {port} | grep -q ." if kind == "tcp" else f"rdma resource show cm_id | grep -q :{port}"
    wait_until(lambda: server.returncode is not None or lab.guest("sh", "-c", look).finish() == 0, look, PATIENCE)


def play(lab, role, port, kind, server, client):
    """Run both ends, with tillite in `role`. The client's command ends with the server's address. Gives its output."""
    if role == "server":
        listening = await_listener(Host(lab.env["LAB_NAME"]), on_tillite(lab, *server), port, kind)
        connecting = lab.guest(*client, lab.kernel_address)
    else:
        listening = lab.guest(*server)
        await_guest_listener(lab, listening, port, kind)
        connecting = on_tillite(lab, *client, lab.guest_address)
    output = connecting.succeed(PATIENCE)
    listening.succeed(PATIENCE)
    return output


@ROLES
def test_rping(lab, role):
    port = next(ports)
    options = ["-p", port, "-C", 10, "-S", 9001, "-V", "-v"]
    output = play(lab, role, port, "cm", ["rping", "-s", *options], ["rping", "-c", *options, "-a"])
    assert output.count("ping data: rdma-ping-") == 10 and "mismatch" not in output


@ROLES
def test_datagram_ports(lab, role):
    assert "data transfers complete" in play(lab, role, 7174, "cm-udp", ["udaddy"], ["udaddy", "-s"])


@ROLES
@pytest.mark.parametrize("program, with_cm, lossy", [
    pytest.param(*case, marks=[] if case == ("ib_write_bw", False, True) else pytest.mark.slow)
    for case in itertools.product(PERFTESTS, [False, True], [False, True])])
def test_perftest(lab, role, program, with_cm, lossy):
    port = next(ports)
    command = [program, "-F", "-p", port, "-n", 200, *(["-R"] if with_cm else [])]
    if program.endswith("_bw") and "atomic" not in program:
        command += ["-s", 16384, "-t", 16]
    loss = lab.dropping(f"meta l4proto udp {NOT_AN_ACK * with_cm} {ONE_PERCENT}",
                        hook="input" if role == "server" else "output")
    with loss if lossy else contextlib.nullcontext() as dropped:
        assert perftest_rows(play(lab, role, port, "cm" if with_cm else "tcp", command, command))
        assert not lossy or dropped() > 0


@pytest.mark.slow
def test_a_program_on_the_mlx5_driver_is_reached(lab, mlx5):
    network = mlx5.network(hosts=1, mtu=lab.mtu)
    host, = network.hosts
    host.address = "192.0.2.31"
    host.ip("address", "flush", "dev", host.interface)
    host.ip("address", "add", f"{host.address}/24", "dev", host.interface)
    network.switch.ip("link", "add", "lab", "mtu", lab.mtu, "up", "master", "br0", "type", "veth", "peer", "card",
                      "mtu", lab.mtu, "netns", lab.env["LAB_NAME"])
    lab.host("ip", "link", "set", "card", "up", "master", "br0").succeed()
    card = mlx5.card(host)
    with Programs() as programs:
        programs.serve(card, 7174, "rping", "-s", "-S", 9001)
        output = lab.guest("rping", "-c", "-a", host.address, "-C", 10, "-S", 9001, "-V", "-v").succeed()
        assert output.count("ping data: rdma-ping-") == 10 and card.counters()["rx_frames"] > 0
