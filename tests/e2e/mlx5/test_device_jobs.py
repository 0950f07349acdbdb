"""Whole jobs through DPDK's mlx5 driver, on the software device. Every worker checks every sum."""
import contextlib
import re
import subprocess

import pytest

from support.jobs import Processes, wait_until

MEBIBYTE = 262144  # In floats.
both_tunings = pytest.mark.parametrize("tune", ["latency", "throughput"])


class Job(Processes):
    def __init__(self, build, folder, server_host, worker_hosts, steps=0, length=MEBIBYTE, memory="plain", lcores=2,
                 **settings):
        """With no steps it runs until finish()."""
        address = f"[{server_host.address}]" if ":" in server_host.address else server_host.address
        super().__init__(scheduler=f"{address}:7470", workers=len(worker_hosts), servers=1, failure_dir="none",
                         **settings)
        self.end = folder / "end"
        self.server = self.start("tillite-server", host=server_host, lcores=lcores)
        self.workers = [self.start(build / "tests/e2e/mlx5/bulk-worker", length, steps, memory, self.end, host=host,
                                   rank=rank) for rank, host in enumerate(worker_hosts)]

    def await_steps(self, count=2):
        self.workers[0].await_output(f"^step {self.workers[0].output.count('is exact') + count} is exact")

    def finish(self, timeout=60):
        self.end.touch()
        for node in [*self.workers, self.server]:
            node.succeed(timeout)


@pytest.fixture
def start(mlx5, build, tmp_path):
    with contextlib.ExitStack() as jobs:
        yield lambda *hosts, **options: jobs.enter_context(Job(build, tmp_path, *hosts, **options))


@pytest.fixture
def network(mlx5):
    return mlx5.network()


@pytest.fixture
def cards(mlx5, network):
    return [mlx5.card(host) for host in network.hosts]


@both_tunings
def test_sums_are_exact_under_loss_and_each_lcore_gets_its_own_frames(network, cards, start, tune):
    near, far = cards
    network.drop(percent=1)
    job = start(near, [far] * 2, steps=6, tune=tune)
    job.finish()
    assert network.dropped() > 0
    counters = near.counters()
    assert min(counters["rx_queue0"], counters["rx_queue1"]) >= 6 * 256, "each lcore has half of two pushes"
    assert bool(counters["tx_inline_frames"]) == (tune == "latency")
    assert tune == "throughput" or not counters["rx_compressed"]
    assert counters["regions"] == counters["rules"] == 0, "closing releases everything"


@both_tunings
def test_sums_are_exact_under_incast(cards, start, tune):
    near, far = cards
    far.hide_speed()
    job = start(near, [far] * 6, lcores=1, tune=tune)
    job.await_steps(1)
    # Whatever the workers may send piles up on the wire, and then lands at once.
    near.set(hold_receives=1)
    wait_until(lambda: is_quiet(far), "the workers to run out of credit")
    near.set(hold_receives=0)
    job.await_steps()
    assert bool(near.counters()["rx_compressed"]) == (tune == "throughput")
    assert near.counters()["rx_out_of_buffer"] == 0, "the credits fit the ring"


def is_quiet(card):
    before = card.counters()["tx_frames"]
    card.await_more("passes", 100)
    return card.counters()["tx_frames"] - before < 20


def test_a_full_ring_drops_and_tillite_reports_it_and_recovers(cards, start):
    near, far = cards
    job = start(near, [far], lcores=1)
    job.await_steps()
    near.set(hold_refills=1)
    wait_until(lambda: near.counters()["rx_out_of_buffer"], "the ring to fill")
    near.set(hold_refills=0)
    job.await_steps()
    top = ["tillite", "top", "--prometheus", job.server.pid]
    wait_until(lambda: re.search(r"^tillite_port_rx_missed_total\S* [1-9]", near.run(*top), re.M), "the metric")
    job.finish()


@both_tunings
def test_registered_memory_is_sent_without_a_copy_and_sent_again_after_loss(network, cards, start, tune):
    near, far = cards
    network.drop(percent=1)
    start(near, [far], steps=4, memory="registered", tune=tune).finish()
    assert far.counters()["tx_gathered_frames"] >= 4 * 250 and far.counters()["regions"] == 0


@both_tunings
def test_a_capture_holds_whole_frames_with_right_icrcs(root, cards, start, tmp_path, tune):
    near, far = cards
    job = start(near, [far], memory="registered", tune=tune)
    job.await_steps()
    path = tmp_path / "worker.pcap"
    far.run("tillite", "capture", "-c", 700, "-w", path, job.workers[0].pid, timeout=30)
    job.finish()
    subprocess.run([root / "tests/interop/check-pcap", path], check=True)
    assert path.stat().st_size > 200 * 4096 and far.counters()["tx_gathered_frames"]


@both_tunings
def test_a_job_outlasts_a_link_that_goes_down(network, cards, start, tune):
    near, far = cards
    job = start(near, [far], tune=tune, peer_timeout="30s", heartbeat_timeout="30s")
    job.await_steps()
    network.switch.ip("link", "set", "port0", "down")
    job.server.await_output("link eth0 is down")
    network.switch.ip("link", "set", "port0", "up")
    job.await_steps()
    job.finish()


@both_tunings
def test_a_bond_sends_on_both_ports_and_outlasts_either(mlx5, network, start, tune):
    near, far = mlx5.bonded_card(network, network.hosts[0]), mlx5.card(network.hosts[1])
    job = start(near, [far], tune=tune)
    job.await_steps()
    assert near.counters()["tx_port0"] and near.counters()["tx_port1"]
    for down, other in (0, 1), (1, 0):
        network.switch.ip("link", "set", f"member{down}", "down")
        job.await_steps()
        near.await_more(f"tx_port{other}", 256)
        network.switch.ip("link", "set", f"member{down}", "up")
        near.await_more(f"tx_port{down}")
    job.finish()


@both_tunings
def test_a_device_that_vanishes_ends_the_job_with_its_cause(cards, start, tune):
    near, far = cards
    job = start(near, [far], tune=tune, peer_timeout="1s")
    job.await_steps()
    near.set(remove=1)
    assert job.workers[0].finish() == 1 and job.server.finish() == 1
    assert "server 0" in job.workers[0].output and "WRONG" not in job.workers[0].output
    assert "link eth0 is down: the device was removed" in job.server.output


@both_tunings
def test_error_completions_cost_only_a_retransmission(cards, start, tune):
    near, far = cards
    job = start(near, [far], memory="registered", tune=tune)
    for card in cards:
        for fault in "fail_sends", "fail_receives":
            job.await_steps()
            card.set(**{fault: 1})
            wait_until(lambda: not card.counters()[fault], "the fault to happen")
    job.await_steps()
    job.finish()
    assert near.counters()["error_completions"] >= 2 and far.counters()["error_completions"] >= 2


def test_the_device_refuses_an_address_outside_its_region(mlx5, cards, start):
    near, far = cards
    job = start(near, [far])
    job.await_steps()
    far.set(address_error=1 << 40)
    job.workers[0].await_output("software mlx5 device: .* does not cover them")
    wait_until(lambda: far.counters()["violations"], "the count that would fail any other test")
    mlx5.cards.remove(far)


@both_tunings
def test_a_udp_worker_joins_one_on_a_card(mlx5, start, tune):
    hosts = mlx5.network(hosts=3).hosts
    job = start(mlx5.card(hosts[0]), [mlx5.card(hosts[1]), hosts[2]], steps=3, tune=tune)
    job.finish()
    assert "mlx5 profile" in job.workers[0].output and "udp profile" in job.workers[1].output


def use_ipv6(network):
    for number, host in enumerate(network.hosts, 1):
        host.ip("address", "flush", "dev", "eth0", "scope", "global")
        host.address = f"2001:db8::{number}"
        host.ip("address", "add", f"{host.address}/64", "dev", "eth0", "nodad")


@pytest.mark.parametrize("ipv6, vlan", [(True, 0), (False, 5), (True, 5)])
def test_the_rules_match_ipv6_and_vlan_tags(mlx5, network, start, ipv6, vlan):
    if ipv6:
        use_ipv6(network)
    near, far = map(mlx5.card, network.hosts)
    start(near, [far], steps=2, vlan=vlan).finish()
    counters = near.counters()
    assert counters["rx_queue1"] >= 256 and counters["rx_tagged"] == (counters["rx_frames"] if vlan else 0)


@pytest.mark.slow
@both_tunings
@pytest.mark.parametrize("mtu", [1500, 4200, 9000])
@pytest.mark.parametrize("lcores, workers", [(1, 8), (3, 2), (8, 4)])
@pytest.mark.parametrize("ipv6, vlan, memory, loss", [(False, 0, "plain", 0), (False, 5, "registered", 3),
                                                      (True, 0, "registered", 0), (True, 5, "plain", 3)])
def test_matrix(mlx5, start, tune, mtu, lcores, workers, ipv6, vlan, memory, loss):
    network = mlx5.network(mtu=mtu)
    if ipv6:
        use_ipv6(network)
    near, far = map(mlx5.card, network.hosts)
    network.drop(percent=loss)
    start(near, [far] * workers, steps=3, length=2 * MEBIBYTE + 3, memory=memory, lcores=lcores, vlan=vlan,
          tune=tune).finish(timeout=300)
