"""Whole jobs on the udp profile, as a user with no privilege. The workers check every sum."""
import json

import pytest

from support.jobs import Processes, wait_until
from support.netns import Network


@pytest.fixture
def exact_sums(build):
    return build / "tests/e2e/ps/scenarios", "exact-sums"


@pytest.mark.parametrize("servers, lcores", [(0, 1), (2, 2)])
def test_exact_sums_with_several_nodes_on_each_host(nobody, exact_sums, servers, lcores):
    with Network(hosts=2) as network, \
            Processes(scheduler=f"{network.hosts[0].address}:7470", workers=3, servers=servers) as job:
        for rank in range(servers):
            job.start(*nobody("tillite-server"), host=network.hosts[rank % 2], rank=rank, lcores=lcores)
        workers = [job.start(*nobody(*exact_sums), host=network.hosts[rank % 2], rank=rank) for rank in range(3)]
        assert all("udp profile" in node.succeed(120) for node in job.started)
        assert all("scenario passed" in worker.output for worker in workers)


@pytest.mark.parametrize("offloads", [True, False], ids=["offloads", "no-offloads"])
def test_four_workers_seldom_overflow_the_socket_buffer_of_stock_linux(nobody, exact_sums, offloads):
    with Network(hosts=2) as network, \
            Processes(scheduler=f"{network.hosts[0].address}:7470", workers=4, servers=1, socket_buffer="208K") as job:
        server_host, worker_host = network.hosts
        if not offloads:
            network.switch_offloads_off()
        job.start(*nobody("tillite-server"), host=server_host)
        workers = [job.start(*nobody(*exact_sums), host=worker_host) for _ in range(4)]
        assert all("scenario passed" in worker.succeed(120) for worker in workers)
        for host in network.hosts:
            lost, received = host.counter("UdpRcvbufErrors"), host.counter("UdpInDatagrams")
            assert received > 100 and lost < received / 50


def test_top_shows_a_job_to_its_own_user(nobody, build):
    with Network(hosts=2) as network, \
            Processes(scheduler=f"{network.hosts[0].address}:7470", workers=1, servers=1) as job:
        server_host, worker_host = network.hosts
        job.start(*nobody("tillite-server"), host=server_host)
        job.start(*nobody(build / "tests/e2e/ops/steady-worker"), host=worker_host).await_output("is steady")

        def busy_report():
            report = json.loads(server_host.run(*nobody("tillite", "top", "--json", "-i", "200ms")))
            return report["rx_bytes_per_second"] > 80000 and report["tx_bytes_per_second"] > 80000 and report

        assert wait_until(busy_report, "traffic to show")["address"] == f"{server_host.address}:4791"
