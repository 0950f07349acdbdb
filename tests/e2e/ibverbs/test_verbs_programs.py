"""Debian's programs that connect without rdma_cm, within one host and between two."""
import gzip
import pathlib
import re
import shutil

import pytest

from support.rdma_programs import PATIENCE, PERFTESTS, need, perftest_rows

PORT = 18515
UCX_ON_TILLITE = ["env", "UCX_TLS=rc_verbs,ud_verbs", "UCX_NET_DEVICES=tillite0:1", "UCX_WARN_UNUSED_ENV_VARS=n"]
RDMA_CORE_TESTS = pathlib.Path("/usr/share/doc/rdma-core/tests")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def run_pair(programs, hosts, where, *command, client_only=()):
    """Returns what both ends printed. Neither may have had cause for a warning."""
    near, far = hosts[0], hosts[where == "two-hosts"]
    server = programs.serve(near, PORT, *command, kind="tcp")
    client = programs.run(far, *command, near.address, *client_only)
    outputs = client.succeed(PATIENCE), server.succeed(PATIENCE)
    assert not re.search(r"warning: queue pair|UCX +(WARN|ERROR)|invalid data", "".join(outputs)), outputs
    return outputs


@pytest.mark.parametrize("where, command", [
    ("one-host", "ibv_rc_pingpong -c"),
    ("one-host", "ibv_rc_pingpong -c -g 0 -e -N -s 100000"),
    ("one-host", "ibv_srq_pingpong -c -e"),
    ("one-host", "ibv_ud_pingpong -c"),
    ("two-hosts", "ibv_rc_pingpong -c -g 0"),
    ("two-hosts", "ibv_srq_pingpong -c -g 0"),
    ("two-hosts", "ibv_ud_pingpong -c -g 0 -e -s 1000"),
])
def test_a_pingpong(programs, hosts, where, command):
    for output in run_pair(programs, hosts, where, *command.split(), "-n", 100):
        assert "100 iters in" in output


@pytest.mark.parametrize("where, command", [
    *(("one-host", test) for test in PERFTESTS),
    ("two-hosts", "ib_write_bw"),
    ("two-hosts", "ib_read_lat"),
    *(slow("two-hosts", test) for test in PERFTESTS),
    *(slow(where, command) for where in ("one-host", "two-hosts") for command in (
        "ib_write_bw -b -q 4", "ib_write_bw -l 8 -s 64", "ib_write_bw -s 8388608", "ib_write_lat -s 65536",
        "ib_read_bw -b -o 4", "ib_read_lat -e", "ib_send_bw -e", "ib_send_bw --use-srq -q 4", "ib_send_bw -b -m 512",
        "ib_send_lat -e", "ib_send_lat -c UD", "ib_atomic_bw -A CMP_AND_SWAP", "ib_atomic_lat -A CMP_AND_SWAP")),
])
def test_perftest(programs, hosts, where, command):
    output, _ = run_pair(programs, hosts, where, *command.split(), "-F", "-n", 200)
    (_, iterations), = perftest_rows(output)
    assert iterations >= 200


@pytest.mark.parametrize("where, test, size", [
    ("one-host", "tag_lat", 8),
    ("two-hosts", "tag_bw", 1 << 20),
    *(slow(where, test, size) for where in ("one-host", "two-hosts") for test, size in (
        ("tag_bw", 5000), ("tag_lat", 1 << 20), ("ucp_put_lat", 8), ("ucp_get", 65536),
        ("ucp_fadd", 8), ("ucp_am_bw", 20000))),
])
def test_ucx_on_rc_verbs(programs, hosts, where, test, size):
    need("ucx_perftest")
    output, _ = run_pair(programs, hosts, where, *UCX_ON_TILLITE, "ucx_perftest", "-p", PORT,
                         client_only=["-t", test, "-s", size, "-n", 50, "-w", 5, "-f", "-v"])
    assert re.search(r"^ *50,\d", output, re.M), output


@pytest.mark.parametrize("ranks", [3, slow(8)])
def test_an_open_mpi_allreduce_over_ucx(programs, hosts, build, ranks):
    program = build / "tests/e2e/ibverbs/mpi-allreduce"
    need("mpirun")
    need(program)
    output = programs.run(hosts[0], *UCX_ON_TILLITE, "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", ranks,
                          "--mca", "pml", "ucx", "--mca", "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any",
                          "--mca", "btl", "self", program).succeed(PATIENCE)
    assert output.count(f"of {ranks} has 0 wrong sums") == ranks, output


def test_rdma_cores_own_suite(programs, hosts, tmp_path):
    if not RDMA_CORE_TESTS.exists() or programs.start("/usr/bin/python3", "-c", "import pyverbs").finish(PATIENCE):
        pytest.skip("SKIPPED: rdma-core's tests need its documentation folder and python3-pyverbs")
    folder = shutil.copytree(RDMA_CORE_TESTS, tmp_path / "tests")
    for packed in folder.glob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    output = programs.run(hosts[0], "env", "-C", tmp_path, "/usr/bin/python3", "tests/run_tests.py",
                          "--dev", "tillite0").succeed(300)
    ran, skipped = map(int, re.search(r"^Ran (\d+) tests.*\n\nOK \(skipped=(\d+)\)", output, re.M).groups())
    assert ran - skipped >= 80, output
