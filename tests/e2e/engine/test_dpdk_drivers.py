"""Whole jobs on DPDK's own drivers, through the custom profile, and processes that do without DPDK."""
import pathlib

import pytest

from support.jobs import Processes
from support.netns import Network


def af_packet(index, folder):
    return "net_af_packet0,iface=eth0"


def memif(index, folder):
    return f"net_memif0,role={'client' if index else 'server'},socket={folder}/memif,socket-abstract=no"


def pcap(index, folder):
    return "net_pcap0,rx_iface_in=eth0,tx_iface=eth0"


# A memif link has two ends, so that job has one worker.
@pytest.mark.parametrize("driver, workers, lcores", [(af_packet, 2, 2), (memif, 1, 1), (pcap, 2, 1)])
def test_a_job_gives_exact_sums(build, tmp_path_factory, driver, workers, lcores):
    folder = tmp_path_factory.mktemp("dpdk")
    with Network(hosts=1 + workers) as network, \
            Processes(scheduler=f"{network.hosts[0].address}:7470", workers=workers, servers=1, token="drivers",
                      profile="custom") as job:
        for index, host in enumerate(network.hosts):
            command = [build / "tests/e2e/ps/scenarios", "exact-sums"] if index else ["tillite-server"]
            job.start(*command, host=host, address=f"198.51.100.{index + 1}/24", lcores=1 if index else lcores,
                      rank=max(index - 1, 0), eal_args=f"--no-huge --no-pci --vdev={driver(index, folder)}")
        server, *started_workers = job.started
        assert all("scenario passed" in worker.succeed(120) for worker in started_workers)
        assert f"custom profile on net_{driver.__name__}0" in server.succeed()


@pytest.mark.parametrize("settings, loads", [
    ({}, False),
    ({"profile": "kernel", "eal_args": "--no-huge", "memory": "64MiB"}, False),
    ({"telemetry": "on"}, True),
])
def test_dpdk_is_loaded_only_where_it_is_used(network, peers, settings, loads):
    server = peers.serve(host=network.hosts[0] if "profile" in settings else None, **settings)
    assert server.locator
    assert ("librte_" in pathlib.Path(f"/proc/{server.pid}/maps").read_text()) == loads
    server.report()
