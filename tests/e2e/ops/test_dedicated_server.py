"""The demo against a server set up as in production: hugepages, isolated cores, a PCI device and the systemd unit."""
import re
import shutil

import pytest
from guest import DPDK_PCI, KERNEL_ADDRESS, Guest
from support.jobs import Processes, run_job, wait_until
from support.netns import Network

TRAINING = ["tillite-train", "--idx", "/usr/share/datasets/fashion-mnist", "--deterministic"]
SCHEDULER = f"{KERNEL_ADDRESS}:7470"

PREPARE = f"""
mkdir -p /etc/tillite /etc/systemd/system/tillite-server.service.d
cat >/etc/tillite/tillite.ini <<END
profile = custom
eal-args = -a {DPDK_PCI}
address = 192.0.2.11/24
mtu = 4200
lcores = 2
scheduler = {SCHEDULER}
workers = 2
servers = 1
END
cat >/etc/systemd/system/tillite-server.service.d/vfio.conf <<END
[Service]
DeviceAllow=char-vfio
DeviceAllow=/dev/vfio/vfio
END
if tillite doctor; then exit 1; fi
tillite setup --bind {DPDK_PCI} --hugepages 512M --apply
tillite setup --bind {DPDK_PCI} --hugepages 512M --apply | grep "There is nothing to change"
"""

SERVE = f"""
trap 'journalctl --no-pager -o cat -u tillite-setup -u tillite-server' EXIT
systemd-sysusers
systemctl start tillite-setup.service
tillite doctor --peer 192.0.2.1
chown tillite /dev/vfio/[0-9]*
systemctl start tillite-server.service
echo "the server is ready"
pid=$(systemctl show --value -p MainPID tillite-server.service)
until tillite top | grep -A9 SIZE; do sleep 1; done
tillite top --all
grep -h Cpus_allowed_list /proc/$pid/task/*/status
grep HugePages_ /proc/meminfo
echo "isolated $(cat /sys/devices/system/cpu/isolated)"
while [ -d /proc/$pid ]; do sleep 1; done
systemctl stop tillite-server.service
tillite setup --undo --apply
[ "$(cat /proc/sys/vm/nr_hugepages)" = 0 ]
readlink /sys/bus/pci/devices/{DPDK_PCI}/driver | grep virtio-pci
"""


def accuracy(output):
    return re.findall(r"accuracy (0\.\d{4})$", output, re.MULTILINE)[-1]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-system-x86_64") or not shutil.which("systemctl"),
                    reason="SKIPPED: the guest needs QEMU and systemd")
def test_the_demo_trains_on_a_prepared_guest(root, build, tmp_path):
    with Network(hosts=2, mtu=4200) as network, Processes(profile="kernel", interface="eth0") as hosts:
        guest = Guest(root, build, network, tmp_path)
        with guest.boot(PREPARE) as qemu:
            print(guest.finish(qemu, timeout=900))
        listener = hosts.start("tillite", "doctor", "--listen", host=network.hosts[0])
        listener.await_output("Answering")
        with guest.boot(SERVE) as qemu:
            wait_until(lambda: "\nthe server is ready" in guest.output or qemu.returncode is not None,
                       "the server", timeout=900)
            assert qemu.returncode is None, guest.output
            listener.kill()
            listener.finish()
            workers = [hosts.start(*TRAINING, host=host, rank=rank, scheduler=SCHEDULER, workers=2, servers=1)
                       for rank, host in enumerate(network.hosts)]
            trained = [worker.succeed(timeout=3000) for worker in workers][0]
            served = guest.finish(qemu, timeout=300)
    print(served, trained)
    assert "isolated 1-2" in served and {"1", "2"} <= set(re.findall(r"Cpus_allowed_list:\s+(\S+)", served))
    assert int(re.search(r"HugePages_Free:\s+(\d+)", served)[1]) < 256, "the server holds hugepages"
    assert "Watchdog timeout" not in served
    assert float(accuracy(trained)) >= 0.85
    assert accuracy(trained) == accuracy(run_job(TRAINING, workers=2, timeout=300).output)
