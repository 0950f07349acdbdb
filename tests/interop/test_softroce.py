"""Tillite against Linux's own RoCEv2, in each role."""
import contextlib
import itertools
import re
import subprocess
import sys

import pytest

ROLES = pytest.mark.parametrize("role", ["connect", "listen"])
# It spares queue pair 1. Linux would repeat a DREQ for minutes if the answer of a peer that has exited were lost.
TWO_PERCENT = "udp dport 4791 @th,104,24 != 1 numgen random mod 100 < 2"
RDMA_CM_HEADROOM = 96
ON_UDP = dict(TILLITE_PROFILE="udp", TILLITE_INTERFACE="br0", TILLITE_ADDRESS="")
services = itertools.count(20000, 2)


@pytest.fixture
def play(lab, build):
    """Run scenarios of peer/scenarios.c with tillite in `role`, and return what tillite's end printed."""
    programs = build / "tests" / "interop"

    def run(role, *scenarios, path_mtu=4096, addresses=(lab.tillite_address, lab.guest_address), **variables):
        arguments = [addresses[role == "connect"], next(services), path_mtu, *scenarios]
        if role == "listen":
            ours = lab.tillite(programs / "peer-tillite", "listen", *arguments, **variables).listening()
            theirs = lab.guest(programs / "peer-verbs", "connect", *arguments)
        else:
            theirs = lab.guest(programs / "peer-verbs", "listen", *arguments).listening()
            ours = lab.tillite(programs / "peer-tillite", "connect", *arguments, **variables)
        for end in ours, theirs:
            assert re.findall("^ok (.*)", end.succeed(), re.M) == list(scenarios)
        return ours.output
    return run


@contextlib.contextmanager
def guest_path_mtu(lab, path_mtu):
    lab.guest("ip", "link", "set", "eth0", "mtu", path_mtu + RDMA_CM_HEADROOM).succeed()
    try:
        yield
    finally:
        lab.guest("ip", "link", "set", "eth0", "mtu", lab.mtu).succeed()


def counter(output, name):
    return sum(int(value) for value in re.findall(rf"^counter {name} (\d+)", output, re.M))


def start_stock_rping_server(lab, *options):
    server = lab.guest("stdbuf", "-oL", "rping", "-s", "-a", lab.guest_address, *options)
    lab.guest("sh", "-c", "until rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done").succeed()
    return server


@pytest.mark.parametrize("size", [64, 9001])
def test_the_stock_rping_client_is_answered(lab, size):
    server = lab.tillite("tillite", "perf", "rping", "--listen", "--count", 10).listening()
    client = lab.guest("rping", "-c", "-a", lab.tillite_address, "-C", 10, "-S", size, "-V", "-v").succeed()
    assert client.count("ping data: rdma-ping-") == 10 and "mismatch" not in client
    assert "10 rounds" in server.succeed()


@pytest.mark.parametrize("size", [64, 9001])
def test_the_stock_rping_server_answers(lab, size):
    server = start_stock_rping_server(lab, "-S", size, "-v")
    client = lab.tillite("tillite", "perf", "rping", "--connect", lab.guest_address, "--count", 10, "--size", size)
    assert "10 rounds" in client.succeed()
    assert server.succeed().count("server ping data: rdma-ping-") == 10


@ROLES
@pytest.mark.parametrize("path_mtu", [256, 512, 1024, 2048, 4096])
def test_every_operation_around_each_mtu_boundary(lab, play, role, path_mtu):
    with guest_path_mtu(lab, path_mtu):
        play(role, "transfers", path_mtu=path_mtu)


@ROLES
@pytest.mark.parametrize("path_mtu", [256, 512, 1024, 2048, 4096])
def test_every_operation_with_two_percent_loss(lab, play, role, path_mtu):
    with guest_path_mtu(lab, path_mtu), lab.dropping(TWO_PERCENT) as dropped:
        output = play(role, "transfers", path_mtu=path_mtu)
        assert dropped() > 0
    assert sum(counter(output, name) for name in ["roce_adp_retrans", "out_of_sequence", "duplicate_request"]) > 0


@ROLES
def test_a_receiver_that_is_not_ready(play, role):
    output = play(role, "late-receive", "no-receive")
    assert counter(output, "rnr_nak_retry_err" if role == "connect" else "out_of_buffer") >= 2


@ROLES
def test_remote_access_errors(play, role):
    output = play(role, "write-past-end", "read-wrong-key", "atomic-past-end")
    assert counter(output, "req_remote_access_errors" if role == "connect" else "resp_remote_access_errors") == 3


@ROLES
def test_rejection_and_disconnection(play, role):
    play(role, "rejection", "no-listener", "passive-disconnects")


def test_a_client_that_died_gets_through_to_the_same_linux_listener(lab, build):
    programs, arguments = build / "tests" / "interop", [lab.guest_address, next(services), 4096]
    listener = lab.guest(programs / "peer-verbs", "listen", *arguments, "vanish", "vanish", "transfers")
    listener.listening()
    for scenario in "vanish", "vanish", "transfers":
        assert f"ok {scenario}" in lab.tillite(programs / "peer-tillite", "connect", *arguments, scenario).succeed()
    assert "ok transfers" in listener.succeed()


@ROLES
def test_ipv6_with_neighbour_discovery_and_on_the_udp_profile(lab, play, role):
    ours, theirs = "2001:db8::2", "2001:db8::11"
    lab.guest("sh", "-c", f"ip -6 neighbour flush all; ip address replace {theirs}/64 dev eth0 nodad; "
              "until grep -qs ^2001 /sys/class/infiniband/rxe0/ports/1/gids/*; do sleep 0.1; done").succeed()
    play(role, "transfers", addresses=(ours, theirs), TILLITE_ADDRESS=f"{ours}/64")
    lab.host("ip", "address", "replace", "2001:db8::1/64", "dev", "br0", "nodad").succeed()
    play(role, "transfers", addresses=("2001:db8::1", theirs), **ON_UDP | {"TILLITE_ADDRESS": "2001:db8::1"})


@ROLES
@pytest.mark.parametrize("path_mtu, lossy", [(1024, True), (4096, False)])
def test_every_operation_on_the_udp_profile(lab, play, role, path_mtu, lossy):
    loss = lab.dropping(TWO_PERCENT, hook="input") if lossy else contextlib.nullcontext()
    with guest_path_mtu(lab, path_mtu), loss as dropped:
        output = play(role, "transfers", path_mtu=path_mtu, addresses=(lab.kernel_address, lab.guest_address), **ON_UDP)
        assert not lossy or dropped() > 0
    assert "udp profile" in output and counter(output, "rx_icrc_encapsulated") == 0


BOND_AND_VLAN = """
ip netns add a; ip netns add b
trap 'ip netns delete a; ip netns delete b' EXIT
for i in 0 1; do ip link add name cable$i netns a type veth peer name cable$i netns b; done
for end in a:1 b:2; do
    ip -n ${end%:*} -batch - <<END
link add name team type bond mode active-backup miimon 100
link set cable0 master team
link set cable1 master team
link set team up
link add link team name tagged up type vlan id 7
address add 198.51.100.${end#*:}/24 dev team
address add 203.0.113.${end#*:}/24 dev tagged
END
done
export TILLITE_FAILURE_DIR=none TILLITE_PEER_TIMEOUT=60s TMPDIR=/run
for path in team:198.51.100.1 tagged:203.0.113.1; do
    ip netns exec a $0 perf rping --listen --interface ${path%:*} >/run/listener &
    until grep -qs listening /run/listener; do kill -0 $!; sleep 0.1; done
    ip netns exec b $0 perf rping --interface ${path%:*} --connect ${path#*:} --size 60000 --count 3
    wait $!
    rm /run/listener
done
"""


def test_the_udp_profile_on_a_bond_and_on_a_vlan(lab, build):
    """They run in the guest, whose kernel has both drivers. rping compares the data."""
    output = lab.guest("bash", "-ec", BOND_AND_VLAN, build / "apps/tillite").succeed()
    assert output.count("udp profile on team") == output.count("udp profile on tagged") == 2
    assert output.count("3 rounds") == 2


def test_linux_gets_its_echoes_back(lab):
    lab.tillite("tillite", "perf", "--listen").listening()
    lab.guest("/run/busybox", "ping", "-c", 1, "-W", 30, "-s", 4096, lab.tillite_address).succeed()


def test_a_lookup_of_a_datagram_service_is_refused_rather_than_ignored(lab):
    lab.tillite("tillite", "perf", "--listen").listening()
    client = lab.guest("udaddy", "-s", lab.tillite_address)
    assert client.finish() != 0 and "RDMA_CM_EVENT_UNREACHABLE, error: 1" in client.output


def test_a_path_that_drops_large_frames_is_reported_as_that(lab):
    server = lab.tillite("tillite", "perf", "rping", "--listen").listening()
    with lab.dropping("ip length > 1500"):
        lab.guest("rping", "-c", "-a", lab.tillite_address, "-C", 1, "-S", 9000)
        assert server.finish() == 1 and "the path drops large frames, as packets of 1088 bytes" in server.output


def test_every_frame_passes_an_independent_check_and_decodes(play, root, tmp_path):
    play("connect", "rejection", "transfers", TILLITE_PCAP=str(tmp_path))
    captures = list(tmp_path.glob("*.pcap*"))
    assert captures
    subprocess.run([sys.executable, root / "tests" / "interop" / "check-pcap", *captures], check=True)
    for capture in captures:
        def summaries(condition):
            return subprocess.run(["tshark", "-r", capture, "-Y", condition], check=True, capture_output=True,
                                  text=True).stdout
        assert "ConnectRequest" in summaries("infiniband.mad")
        assert summaries("infiniband.mad && _ws.malformed") == ""
