"""A worker on Linux's own RoCE, through libibverbs, beside one on tillite's stack."""
import contextlib
import os
import signal

import pytest

from support.jobs import Processes

PARTS = "".join(f"{part} exact\n"
                for part in ("dense", "many", "sparse", "keys", "allreduce", "registered", "device"))


def job_settings(lab, workers):
    """The guest is emulated, and slow."""
    return dict(TILLITE_SCHEDULER=f"{lab.kernel_address}:7000", TILLITE_WORKERS=str(workers), TILLITE_SERVERS="1",
                TILLITE_TOKEN="interop", TILLITE_PEER_TIMEOUT="4s", TILLITE_HEARTBEAT_TIMEOUT="100s",
                TILLITE_IDLE="shared")


def start_verbs_worker(lab, build, settings, mode="--device", launcher=()):
    variables = [f"{name}={value}" for name, value in settings.items()]
    return lab.guest("env", *variables, "TILLITE_TRANSPORT=verbs", "TILLITE_RANK=0", *launcher,
                     build / "tests/e2e/verbs/mixed-worker", mode)


@pytest.mark.parametrize("lcores, lossy", [(1, False), (2, True)])
def test_both_kinds_of_worker_get_exact_results_and_device_memory_is_never_touched(lab, build, lcores, lossy):
    settings = job_settings(lab, workers=2)
    loss = lab.dropping("udp dport 4791 meta length gt 1000 numgen inc mod 200 == 0")
    with loss if lossy else contextlib.nullcontext() as dropped:
        server = lab.tillite("tillite-server", f"--lcores={lcores}", "--udp-port=4791", **settings)
        on_verbs = start_verbs_worker(lab, build, settings)
        on_dpdk = lab.tillite(build / "tests/e2e/verbs/mixed-worker", TILLITE_RANK="1", TILLITE_UDP_PORT="4800",
                              **settings)
        assert PARTS in on_verbs.succeed()
        assert PARTS in on_dpdk.succeed()
        server.succeed()
        assert not lossy or dropped() > 0


@pytest.mark.parametrize("tune", ["latency", "throughput"])
def test_a_server_on_the_mlx5_driver_steers_a_worker_whose_source_ports_are_its_own(lab, mlx5, build, tune):
    network = mlx5.network(hosts=2, mtu=lab.mtu)
    for number, host in enumerate(network.hosts, 21):
        host.address = f"192.0.2.{number}"
        host.ip("address", "flush", "dev", host.interface)
        host.ip("address", "add", f"{host.address}/24", "dev", host.interface)
    network.switch.ip("link", "add", "lab", "mtu", lab.mtu, "up", "master", "br0", "type", "veth", "peer", tune,
                      "mtu", lab.mtu, "netns", lab.env["LAB_NAME"])
    lab.host("ip", "link", "set", tune, "up", "master", "br0").succeed()
    lab.guest("ip", "neighbour", "flush", "all").succeed()
    near, far = map(mlx5.card, network.hosts)
    settings = job_settings(lab, workers=2) | {"TILLITE_SCHEDULER": f"{near.address}:7000"}
    with Processes(tune=tune) as job:
        server = job.start("tillite-server", host=near, env=settings, lcores=2)
        on_card = job.start(build / "tests/e2e/verbs/mixed-worker", host=far, env=settings, rank=1)
        assert PARTS in start_verbs_worker(lab, build, settings).succeed()
        assert PARTS in on_card.succeed()
        server.succeed()
    # Both lcores own half of every table. Without a rule for its source port, the guest's frames go to queue 0.
    counters = near.counters()
    assert counters["rx_queue1"] > 0.4 * counters["rx_frames"], counters


def test_a_server_that_a_nic_cannot_address_is_named_with_the_cure(lab, build):
    settings = job_settings(lab, workers=1)
    lab.tillite("tillite-server", "--udp-port=4800", **settings)
    worker = start_verbs_worker(lab, build, settings)
    assert worker.finish() == 1
    assert "server 0" in worker.output and "TILLITE_UDP_PORT=4791" in worker.output


def test_a_push_that_outruns_its_device_buffer_fails_and_is_not_copied(lab, build):
    settings = job_settings(lab, workers=1)
    lab.tillite("tillite-server", "--udp-port=4791", **settings)
    worker = start_verbs_worker(lab, build, settings, "--overrun")
    assert worker.finish() == 1
    assert "only in part within a registered device buffer" in worker.output


def test_a_blocked_path_ends_the_wait_with_its_cause(lab, build):
    settings = job_settings(lab, workers=1)
    with lab.dropping("udp dport 4791"):
        lab.tillite("tillite-server", "--udp-port=4791", **settings)
        worker = start_verbs_worker(lab, build, settings | {"TILLITE_HEARTBEAT_TIMEOUT": "4s"})
        assert worker.finish() == 1
    assert "server 0" in worker.output and "Is UDP port 4791 open" in worker.output


def test_a_server_that_dies_under_an_open_request_is_named(lab, build):
    settings = job_settings(lab, workers=2)
    server = lab.tillite("tillite-server", "--udp-port=4791", "--slow-warning=200ms", **settings)
    worker = start_verbs_worker(lab, build, settings)
    lab.tillite(build / "tests/e2e/verbs/mixed-worker", "--absent", TILLITE_RANK="1", TILLITE_UDP_PORT="4800",
                **settings)
    worker.await_output("waits for worker 1")
    for pid in server.session():
        os.kill(pid, signal.SIGKILL)
    assert worker.finish() == 1
    assert "server 0" in worker.output.splitlines()[-1]


def test_with_replicas_it_follows_the_shards_of_a_server_that_dies(lab, build):
    settings = job_settings(lab, workers=1) | dict(TILLITE_SERVERS="2", TILLITE_REPLICAS="2",
                                                   TILLITE_FAILOVER_TIMEOUT="60s")
    scheduler = lab.host("tillite-server", "--scheduler-only", **settings)
    doomed, survivor = (lab.tillite("tillite-server", "--udp-port=4791", TILLITE_ADDRESS=f"192.0.2.{host}/24",
                                    **settings) for host in (2, 3))
    variables = [f"{name}={value}" for name, value in settings.items()]
    worker = lab.guest("env", *variables, "TILLITE_TRANSPORT=verbs", build / "tests/e2e/mlx5/bulk-worker", "65536",
                       "200", "plain")
    worker.await_output("^step 2 is exact")
    for pid in doomed.session():
        os.kill(pid, signal.SIGKILL)
    assert "step 200 is exact" in worker.succeed()
    survivor.succeed()
    assert "backups take over" in scheduler.succeed()


# The worker stops itself, and goes on once its whole answer has come or the NIC has refused part of it.
WHILE_STOPPED = """cd /sys/class/infiniband/*/ports/1/hw_counters
    read refused <send_rnr_err; read packets <rcvd_pkts
    "$@" &
    until grep -q "^State:.T" /proc/$!/status &&
        [ $(cat send_rnr_err) -gt $refused -o $(cat rcvd_pkts) -gt $((packets + 1400)) ]; do
        kill -0 $! || exit; sleep 0.1
    done
    kill -CONT $!; wait $! && echo "refused $(($(cat send_rnr_err) - refused)) times" """


@pytest.mark.parametrize("memory_lock, refuses", [("unlimited", False), (8 << 20, True)])
def test_the_nic_has_a_buffer_for_every_outstanding_answer_unless_memory_is_short(lab, build, memory_lock, refuses):
    settings = job_settings(lab, workers=1)
    server = lab.tillite("tillite-server", "--udp-port=4791", **settings)
    launcher = ["sh", "-c", WHILE_STOPPED, "sh", "prlimit", f"--memlock={memory_lock}"]
    output = start_verbs_worker(lab, build, settings, "--backlog", launcher).succeed()
    assert "backlog exact" in output and ("refused 0 times" not in output) == refuses, output
    server.succeed()
