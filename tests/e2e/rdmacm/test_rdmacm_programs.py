"""Debian's programs that use librdmacm, on one host."""
import re

import pytest

from support.rdma_programs import PATIENCE, PERFTESTS, perftest_rows


@pytest.mark.parametrize("scenario", ["ports", "descriptors", "parameters", "refusals", "datagrams"])
def test_the_library_behaves_as_the_kernels_does(programs, host, build, scenario):
    program = build / "tests/e2e/rdmacm/rdmacm-scenarios"
    assert f"ok {scenario}" in programs.run(host, program, scenario, host.address).succeed(PATIENCE)


@pytest.mark.parametrize("address, options", [("127.0.0.1", []), ("192.0.2.1", ["-S", 9001]), ("::1", ["-q"])])
def test_rping(programs, host, address, options):
    server = programs.serve(host, 7174, "rping", "-s", "-a", address, "-C", 10, "-V", *options)
    output = programs.run(host, "rping", "-c", "-a", address, "-C", 10, "-V", "-v", *options).succeed(PATIENCE)
    assert output.count("ping data: rdma-ping-") == 10 and "mismatch" not in output
    server.succeed(PATIENCE)


@pytest.mark.parametrize("options", [["-c", 50], ["-m", "-t", 104, "-a", 16]])
def test_ucmatose(programs, host, options):
    server = programs.serve(host, 7471, "ucmatose", *options)
    for end in programs.run(host, "ucmatose", "-s", host.address, *options), server:
        assert "return status 0" in end.succeed(PATIENCE)


def test_udaddy(programs, host):
    server = programs.serve(host, 7174, "udaddy", "-c", 3, kind="cm-udp")
    for end in programs.run(host, "udaddy", "-s", host.address, "-c", 3), server:
        assert "data transfers complete" in end.succeed(PATIENCE)


def test_rdma_server_and_rdma_client(programs, host):
    server = programs.serve(host, 7471, "rdma_server")
    for end in programs.run(host, "rdma_client", "-s", host.address), server:
        assert "end 0" in end.succeed(PATIENCE)


def run_perftest(programs, host, program, *options):
    server = programs.serve(host, 18515, program, "-R", "-F", "-n", 100, *options)
    rows = perftest_rows(programs.run(host, program, "-R", "-F", "-n", 100, *options, "127.0.0.1").succeed(PATIENCE))
    assert rows and all(iterations >= 100 for _, iterations in rows)
    server.succeed(PATIENCE)
    return rows


@pytest.mark.parametrize("program", [name if name in ("ib_read_bw", "ib_send_lat") else
                                     pytest.param(name, marks=pytest.mark.slow) for name in PERFTESTS])
def test_perftest(programs, host, program):
    run_perftest(programs, host, program)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["ib_write_bw -a", "ib_write_bw -q 8 -b", "ib_send_bw --use-srq", "ib_send_lat -e",
                                     "ib_send_lat -c UD", "ib_atomic_bw -A CMP_AND_SWAP", "ib_read_bw -T 104"])
def test_perftest_with_options(programs, host, command):
    run_perftest(programs, host, *command.split())


def test_an_ordinary_user_runs_ib_write_bw_with_no_settings(programs, host, nobody):
    programs.launcher = nobody("tillite")
    assert run_perftest(programs, host, "ib_write_bw") == [(65536, 100)]


@pytest.mark.parametrize("tests", [["rc_lat", "rc_rdma_write_bw"], pytest.param(
    ["rc_bw", "rc_bi_bw", "rc_rdma_read_bw", "rc_rdma_read_lat", "rc_rdma_write_lat", "rc_rdma_write_poll_lat",
     "rc_compare_swap_mr", "rc_fetch_add_mr", "ver_rc_compare_swap", "ver_rc_fetch_add"], marks=pytest.mark.slow)])
def test_qperf(programs, host, tests):
    programs.serve(host, 19765, "qperf", kind="tcp")
    output = programs.run(host, "qperf", host.address, "-cm1", "-t", 1, "-to", 60, *tests).succeed(PATIENCE)
    assert re.findall(r"^(\w+):\n +\w+ += +[\d.]*[1-9]", output, re.M) == tests


@pytest.mark.parametrize("verb", ["write", pytest.param("read", marks=pytest.mark.slow),
                                  pytest.param("send", marks=pytest.mark.slow)])
def test_fio(programs, host, verb):
    """fio allows no retry when a SEND finds no receive, so the server has room for them all."""
    job = ["fio", "--name=job", "--ioengine=rdma", "--port=8998", "--bs=64k", "--size=4m", "--iodepth=64"]
    server = programs.serve(host, 8998, *job, "--rw=read")
    output = programs.run(host, *job, "--rw=write", f"--hostname={host.address}", f"--verb={verb}").succeed(PATIENCE)
    assert "err= 0" in output and "io=4096KiB" in output
    server.succeed(PATIENCE)


@pytest.mark.parametrize("provider, endpoint", [("verbs", "msg"),
                                                pytest.param("verbs;ofi_rxm", "rdm", marks=pytest.mark.slow)])
def test_libfabric(programs, host, provider, endpoint):
    command = ["fi_pingpong", "-p", provider, "-e", endpoint, "-c", "-I", 10, "-S", 65536]
    server = programs.serve(host, 47592, *command, kind="tcp")
    assert re.search(r"^64k +10 +=10 ", programs.run(host, *command, host.address).succeed(PATIENCE), re.M)
    server.succeed(PATIENCE)
