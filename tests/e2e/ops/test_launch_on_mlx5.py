"""`tillite-launch` starts a server on the software mlx5 device, in a guest that has real hugepages."""
import re
import shutil

import pytest
from guest import KERNEL_ADDRESS, KERNEL_LINK, Guest
from support.jobs import Processes, wait_until
from support.mlx5 import Sysfs

SCHEDULER = f"{KERNEL_ADDRESS}:7470"

# The registers are mapped files, which the shared folder cannot hold.
SERVE = """
cp -a /share/card /run/card
echo 128 >/proc/sys/vm/nr_hugepages
ethtool -K eth0 gro off
unshare --mount sh -ec '{install} exec tillite-launch --user nobody tillite-server' >/run/server.log 2>&1 &
trap 'cat /run/server.log' EXIT
until ss -Hltn sport 7470 | grep .; do kill -0 $!; sleep 1; done
echo "the server is ready"
until grep "mlx5 profile" /run/server.log; do kill -0 $!; sleep 0.2; done
grep -E '^(Uid|CapEff)' /proc/$!/status
grep HugePages_Free /proc/meminfo
touch /share/seen
wait $!
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-system-x86_64") or not shutil.which("systemctl"),
                    reason="SKIPPED: the guest needs QEMU and systemd")
def test_an_ordinary_user_serves_a_job_from_hugepages(mlx5, root, build, tmp_path):
    network = mlx5.network(hosts=1)
    guest = Guest(root, build, network, tmp_path)
    staged = Sysfs(guest.share / "card")
    staged.add_function("0000:3b:00.0", KERNEL_LINK)
    staged.add_rdma_device("0000:3b:00.0", "mlx5_0", roce=False)
    shutil.copy(mlx5.library, staged.root)
    job = {"scheduler": SCHEDULER, "workers": 1, "servers": 1, "peer_timeout": "60s", "heartbeat_timeout": "100s",
           "join_timeout": "300s"}
    settings = job | {"profile": "mlx5", "interface": "eth0", "lcores": 2}
    install = staged.script(f"/run/card/{mlx5.library.name}", root="/run/card",
                            defaults={f"TILLITE_{name.upper()}": value for name, value in settings.items()})
    card = mlx5.card(network.hosts[0])
    with guest.boot(SERVE.format(install=install)) as qemu, Processes(**job) as hosts:
        wait_until(lambda: "\nthe server is ready" in guest.output or qemu.returncode is not None, "the server",
                   timeout=900)
        assert qemu.returncode is None, guest.output
        worker = hosts.start(build / "tests/e2e/mlx5/bulk-worker", 262144, 0, "registered", tmp_path / "end", host=card)
        worker.await_output("step 5 is exact", timeout=600)
        wait_until((guest.share / "seen").exists, "the guest to look at its server", timeout=300)
        (tmp_path / "end").touch()
        worker.succeed(timeout=300)
        served = guest.finish(qemu, timeout=300)
    assert re.search(r"^Uid:\s+65534", served, re.M) and re.search(r"^CapEff:\s+0*3000$", served, re.M), served
    assert int(re.search(r"HugePages_Free:\s+(\d+)", served)[1]) < 128, "the server holds hugepages"
    assert "software mlx5 device:" not in served
