"""Whole jobs through DPDK's mlx5 driver, on the software device."""
import pytest

from support.jobs import Processes


@pytest.mark.parametrize("tune", ["latency", "throughput"])
def test_a_server_on_a_bond_gets_exact_sums(mlx5, build, tune):
    network = mlx5.network()
    near, far = mlx5.bonded_card(network, network.hosts[0]), mlx5.card(network.hosts[1])
    with Processes(scheduler=f"{near.address}:7470", workers=2, servers=1, tune=tune) as job:
        nodes = [job.start("tillite-server", host=near, lcores=2)]
        nodes += [job.start(build / "tests/e2e/job/job-probe", host=far, rank=rank) for rank in range(2)]
        for node in nodes:
            node.succeed()
    assert all(near.counters()[name] for name in ["rx_queue0", "rx_queue1", "tx_port0", "tx_port1"])
