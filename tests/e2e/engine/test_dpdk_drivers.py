"""Whole jobs on DPDK's own drivers, through the custom profile, and processes that do without DPDK."""
import pytest

from support.jobs import Processes
from support.netns import Network

DEVICES = {"af_packet": "net_af_packet0,iface=eth0", "pcap": "net_pcap0,iface=eth0,phy_mac=1"}


@pytest.mark.parametrize("driver, lcores", [("af_packet", 2), ("pcap", 1)])
def test_a_job_gives_exact_sums(build, driver, lcores):
    with Network(hosts=3) as network, \
            Processes(scheduler=f"{network.hosts[0].address}:7470", workers=2, servers=1, token="drivers",
                      profile="custom", eal_args=f"--no-huge --no-pci --vdev={DEVICES[driver]}") as job:
        server = job.start("tillite-server", host=network.hosts[0], address="198.51.100.1/24", lcores=lcores)
        workers = [job.start(build / "tests/e2e/ps/scenarios", "exact-sums", host=host, rank=rank,
                             address=f"198.51.100.{rank + 2}/24") for rank, host in enumerate(network.hosts[1:])]
        assert all("scenario passed" in worker.succeed(120) for worker in workers)
        assert f"custom profile on net_{driver}0" in server.succeed()


@pytest.mark.parametrize("settings, loads", [
    ({"profile": "local"}, False),
    ({"profile": "kernel", "eal_args": "--no-huge", "memory": "64MiB"}, False),
    ({"profile": "local", "telemetry": "on"}, True),
])
def test_dpdk_is_loaded_only_where_it_is_used(build, network, settings, loads):
    host = network.hosts[0]
    with Processes(scheduler="127.0.0.1:7470", workers=1, servers=0, interface=host.interface, **settings) as job:
        worker = job.start(build / "tests/e2e/ps/scenarios", "exact-sums", host=host, env={"LD_DEBUG": "files"})
        assert ("librte_" in worker.succeed()) == loads
