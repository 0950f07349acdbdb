"""What a new user does, in a minimal Debian made by debootstrap. These need root and a Debian mirror."""
import os
import re
import shutil
import sys

import pytest

from support.jobs import Process

pytestmark = pytest.mark.slow

RELEASES = {12: "bookworm", 13: "trixie"}
# Whatever is mounted or left running in these namespaces goes away with them.
UNSHARE = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def run(*command, timeout=1800):
    with Process(command, env={"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", "LANG": "C.UTF-8"}) as process:
        return process.succeed(timeout)


class Debian:
    def __init__(self, folder):
        self.folder = folder

    def bootstrap(self, suite):
        run(*UNSHARE, "debootstrap", "--variant=minbase", suite, self.folder)

    def shell(self, script):
        enter = ('mount -t proc proc "$0/proc"; mount --rbind /sys "$0/sys"; mount --rbind /dev "$0/dev"; '
                 'exec chroot "$0" sh -ec "$1"')
        return run(*UNSHARE, "sh", "-ec", enter, self.folder, f"cd; {script}")


@pytest.fixture
def debian(tmp_path):
    if os.geteuid() or not shutil.which("debootstrap"):
        pytest.skip("SKIPPED: making a Debian root needs root and debootstrap")
    yield Debian(tmp_path / "debian")
    shutil.rmtree(tmp_path / "debian", ignore_errors=True)


@pytest.mark.parametrize("release", RELEASES, ids=RELEASES.values())
def test_the_demo_installs_builds_and_trains(debian, root, release):
    debian.bootstrap(RELEASES[release])
    shutil.copytree(root, debian.folder / "root/tillite",
                    ignore=lambda folder, names: [name for name in names
                                                  if folder == str(root) and name.startswith((".", "build"))])
    assert (debian.folder / "etc/debian_version").read_text().startswith(f"{release}.")

    output = debian.shell("cd tillite; ./dev demo")
    assert float(re.search(r"accuracy (0\.\d+)\s*$", output)[1]) > 0.8, output
    assert "warning:" not in output, "the compiler is silent"
    assert (debian.folder / "root/tillite/build/stack/tillite/port-dpdk.so").exists()


def test_the_wheel_needs_only_the_packages_that_the_manual_lists(debian, root, build):
    with open("/etc/os-release") as file:
        suite = re.search(r"^VERSION_CODENAME=(\w+)", file.read(), re.MULTILINE)
    if not suite or suite[1] not in RELEASES.values():
        pytest.skip("SKIPPED: a wheel fits only the system that built it, and this is not Debian 12 or 13")
    debian.bootstrap(suite[1])
    home = debian.folder / "root"
    run(sys.executable, "-B", "-m", "pip", "wheel", "--no-index", "--no-deps", "--no-cache-dir", "--wheel-dir", home,
        "--config-settings", f"build-dir={build}", root)
    shutil.copy(root / "apps/examples/tables.py", home)
    packages = re.search(r"^sudo apt install (libdeflate0 .*)", (root / "docs/building.md").read_text(), re.M)[1]

    output = debian.shell(f"""
        apt-get update
        apt-get install -y --no-install-recommends {packages} python3-venv python3-numpy
        python3 -m venv --system-site-packages venv
        . venv/bin/activate
        pip install --no-index tillite-*.whl
        tillite run -w 2 -s 1 -- python3 tables.py
    """)
    assert "weight 0.500, sevens 4, highest rank 1" in output
    assert not list((debian.folder / "usr").rglob("librte_*")), "none of those packages brings DPDK with it"
