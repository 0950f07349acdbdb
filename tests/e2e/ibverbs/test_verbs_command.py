"""`tillite verbs` itself, and the behaviour of tillite0 that no packaged program checks."""
import json
import os
import re
import subprocess

import pytest

from support.jobs import Process, environment, wait_until
from support.rdma_programs import PATIENCE, need


def verbs(*arguments, status=0, command="tillite", **variables):
    variables = environment(profile="local", interface="lo") | variables
    with Process([command, "verbs", *arguments], env=variables) as process:
        assert process.finish(PATIENCE) == status, process.output
        return process.output


@pytest.fixture
def scenarios(build):
    return build / "tests/e2e/ibverbs/verbs-scenarios"


@pytest.mark.parametrize("arguments, status, message", [
    (["--", "sh", "-c", "exit 7"], 7, ""),
    (["--", "no-such-program"], 127, "cannot run no-such-program: No such file"),
    (["--", "/"], 126, "cannot run /"),
    ([], 2, "give the program after --"),
    (["ibv_devinfo"], 2, "give the program after --"),
    (["--profil", "udp", "--", "true"], 2, "--profile"),
    (["--interface", "absent0", "--", "true"], 1, "absent0"),
    (["--dscp", "26", "--", "sh", "-c", "echo $TILLITE_DSCP $0", "--help"], 0, "26 --help"),
])
def test_the_exit_status_and_the_message(arguments, status, message):
    assert message in verbs(*arguments, status=status)


def test_the_users_own_libraries_stay():
    output = verbs("--", "sh", "-c", "echo $LD_LIBRARY_PATH $LD_PRELOAD",
                   LD_LIBRARY_PATH="/mine", LD_PRELOAD="libm.so.6")
    assert re.fullmatch(r"/\S+/ibverbs:/mine libm.so.6:/\S+\.so\n", output), output


def test_an_installation_works_wherever_it_is_moved(build, tmp_path):
    need("ibv_devinfo")
    stage = tmp_path / "a folder"
    subprocess.run(["meson", "install", "-C", build, "--no-rebuild", "--quiet", "--destdir", stage], check=True)
    command = next(stage.rglob("bin/tillite"))
    assert "hca_id:\ttillite0" in verbs("--", "ibv_devinfo", command=command)
    libraries = verbs("--", "cat", "/proc/self/maps", command=command)
    assert str(stage) in libraries and str(build) not in libraries
    next(stage.rglob("libtillite-verbs-paths.so")).unlink()
    assert "install tillite again" in verbs("--", "true", status=1, command=command)


def test_the_device_is_rocev2_on_the_hosts_interface(hosts, programs):
    output = programs.run(hosts[0], "ibv_devinfo", "-v").succeed(PATIENCE)
    for line in (r"hca_id:\s+tillite0", r"state:\s+PORT_ACTIVE", r"active_mtu:\s+1024", r"link_layer:\s+Ethernet",
                 r"GID\[  0\]:\s+::ffff:192.0.2.1, RoCE v2", r"max_mcast_grp:\s+0", r"max_mw:\s+0"):
        assert re.search(line, output), output
    files = "ls $0/device/net/; cat $0/ports/1/gid_attrs/types/0 $0/ports/1/gid_attrs/ndevs/0"
    output = programs.run(hosts[0], "sh", "-c", files, "/sys/class/infiniband/tillite0").succeed(PATIENCE)
    assert output == "eth0\nRoCE v2\neth0\n"


@pytest.mark.parametrize("name", ["channels", "async-events", "refusals", "cancellation",
                                  "busy-targets", "traded-writes", "bad-batch", "last-datagram"])
def test_a_scenario(scenarios, name):
    verbs("--failure-dir", "none", "--", scenarios, name)


def test_a_dead_peer_fails_the_next_request_and_the_log_says_why(scenarios):
    output = verbs("--failure-dir", "none", "--", scenarios, "dead-peer")
    assert re.search(r"warning: queue pair 0x\w+: connection to \S+ \(queue pair 0x\w+\) failed: \w", output), output


def test_an_ordinary_user_needs_nothing_more(hosts, scenarios):
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"]
    if subprocess.run([*as_user, "true"]).returncode:
        pytest.skip("SKIPPED the ordinary user: this machine allows no user namespaces")
    with Process(hosts[0].command(*as_user, "tillite", "verbs", "--", scenarios, "busy-targets")) as process:
        process.succeed(PATIENCE)


def test_top_and_capture_see_the_program(scenarios, tmp_path):
    with Process(["tillite", "verbs", "--profile=local", "--interface=lo", "--", scenarios, "for-ever"]) as program:
        program.await_output("writing", PATIENCE)

        def writes_seen():
            report = subprocess.check_output(["tillite", "top", "--json", "-n", "1", "-i", "50ms", str(program.pid)])
            return json.loads(report)["counters"].get("stack_rx_write_requests_total")
        wait_until(writes_seen, "top to count WRITEs", PATIENCE)
        subprocess.run(["tillite", "capture", "-c", "4", "-f", "udp and greater 150",
                        "-w", tmp_path / "writes.pcap", str(program.pid)], check=True, timeout=PATIENCE)
    write_only = 14 + 20 + 8 + 12 + 16 + 100 + 4
    assert os.path.getsize(tmp_path / "writes.pcap") == 24 + 4 * (16 + write_only)
