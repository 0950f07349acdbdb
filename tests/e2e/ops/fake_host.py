"""A folder that looks like a two-socket server with a ConnectX card, tools included."""
import fnmatch
import json
import os
import re
import shutil
import subprocess

import pytest

PCI = "0000:3b:00.0"
INTERFACE = "fakemlx0"

# Each tool notes its call and changes the files that the real one would.
TOOLS = {
    "devlink": """pci=$(echo "$*" | sed 's|.*pci/\\([^ ]*\\).*|\\1|')
        [ ! -e "$root/lag" ] || { echo "Error: mlx5_core: reload is unsupported in Lag mode." >&2; exit 1; }
        case "$*" in
        *" value false "*) echo 0 >"$root/pending-$pci";;
        *" value true "*) echo 1 >"$root/pending-$pci";;
        *reload*) mv "$root/pending-$pci" "$root/sys/bus/pci/devices/$pci/roce_enable";;
        esac""",
    "dcb": """case "$*" in
        *show*) echo "dscp-prio$(tr -d '\\n' <"$root/dscp")";;
        *add*) echo " $6" >>"$root/dscp";;
        *del*) sed -i "/ $6/d" "$root/dscp";;
        esac""",
    "systemctl": """mkdir -p "$root/etc/systemd/system/multi-user.target.wants"
        ln -s "../$2" "$root/etc/systemd/system/multi-user.target.wants/$2" """,
    "update-grub": ":",
}


def _has_wire_capabilities():
    net_admin_net_raw_ipc_lock = 0b111 << 12
    with open("/proc/self/status") as status:
        effective = int(re.search(r"CapEff:\s+(\w+)", status.read())[1], 16)
    return effective & net_admin_net_raw_ipc_lock == net_admin_net_raw_ipc_lock


needs_root = pytest.mark.skipif(not _has_wire_capabilities(),
                                reason="SKIPPED: needs CAP_NET_RAW, CAP_NET_ADMIN and CAP_IPC_LOCK, as root has them")


class FakeHost:
    """CPUs 0-3 and 8-11 are on node 0; 4-7 and 12-15 and the NIC on node 1. CPU n+8 is n's sibling."""

    def __init__(self, root):
        self.root = root
        self.launcher = []
        device = f"sys/bus/pci/devices/{PCI}"
        self.write({f"{device}/{name}": text for name, text in {
            "numa_node": 1, "class": "0x020000", "roce_enable": 1, "msi_irqs/90": "msix", "msi_irqs/91": "msix",
            "infiniband_verbs/uverbs0/dev": "231:192", "current_link_width": 16, "max_link_width": 16}.items()})
        self.write({f"sys/class/net/{INTERFACE}/{name}": text for name, text in {
            "address": "02:00:00:00:00:01", "mtu": 4200, "operstate": "up", "ecn/roce_np/enable/3": 0}.items()})
        (root / "sys/bus/pci/drivers/mlx5_core").mkdir(parents=True)
        (root / device / "driver").symlink_to("../../drivers/mlx5_core")
        (root / f"sys/class/net/{INTERFACE}/device").symlink_to(f"../../../bus/pci/devices/{PCI}")
        self.write({"sys/devices/system/cpu/online": "0-15", "sys/devices/system/cpu/isolated": "",
                    "proc/irq/90/smp_affinity_list": "0-15", "proc/irq/91/smp_affinity_list": "4",
                    "dev/infiniband/uverbs0": ""})
        (root / "dscp").touch()
        for node, cpus in enumerate(["0-3,8-11", "4-7,12-15"]):
            self.write({f"sys/devices/system/node/node{node}/cpulist": cpus, f"{self.pages(node)}/nr_hugepages": 0})
        for cpu in range(16):
            self.write({f"sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_governor": "powersave",
                        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}"})
        for name, body in TOOLS.items():
            self.install(name, body)
        self.reboot()

    @staticmethod
    def pages(node):
        return f"sys/devices/system/node/node{node}/hugepages/hugepages-2048kB"

    def write(self, files):
        for path, text in files.items():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path).write_text(f"{text}\n")

    def read(self, path):
        return (self.root / path).read_text().strip()

    def install(self, name, body):
        script = f'#!/bin/sh\nroot=${{0%/usr/sbin/*}}\necho "{name} $*" >>"$root/calls"\n{body}'
        self.write({f"usr/sbin/{name}": script})
        (self.root / "usr/sbin" / name).chmod(0o755)

    def reboot(self):
        """Do what a kernel would with the command line and the reserved pages."""
        grub = self.root / "etc/default/grub.d/tillite.cfg"
        if grub.exists():
            self.write({"sys/devices/system/cpu/isolated": grub.read_text().split("nohz_full=")[1].split()[0]})
        free = [int(self.read(f"{self.pages(node)}/nr_hugepages")) for node in (0, 1)]
        self.write({f"{self.pages(node)}/free_hugepages": free[node] for node in (0, 1)})
        self.write({"sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages": sum(free)})

    def files(self):
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(self.root) for name in names)
        return {path: os.readlink(path) if os.path.islink(path) else open(path).read()
                for path in paths if path != str(self.root / "calls")}

    def tillite(self, command, *flags):
        environment = {name: value for name, value in os.environ.items() if name != "SUDO_USER"}
        return subprocess.run([*self.launcher, "tillite", command, "--sysfs-root", self.root / "sys", *flags],
                              env=environment, capture_output=True, text=True, timeout=60)

    def setup(self, *flags):
        result = self.tillite("setup", "--interface", INTERFACE, *flags)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def doctor(self, *flags):
        """The exit status and each check by name."""
        result = self.tillite("doctor", "--json", "--profile", "mlx5", "--interface", INTERFACE,
                              "--address", "192.0.2.1/24", *flags)
        return result.returncode, {check["check"]: check for check in json.loads(result.stdout)["checks"]}


class FakeBondedHost(FakeHost):
    """Both functions of the card are in `fakebond`, and the card bonds them in hardware if their RoCE agrees."""

    FUNCTIONS = [PCI, PCI[:-1] + "1"]

    def reboot(self):
        """Also what the driver, the units ordered before the network, the bond and udev would do, in that order."""
        super().reboot()
        folders = [f"sys/bus/pci/devices/{function}" for function in self.FUNCTIONS]
        if not (self.root / folders[1]).exists():
            self._add_second_function(folders[1])
        (self.root / "lag").unlink(missing_ok=True)
        self.write({f"{folder}/roce_enable": 1 for folder in folders})
        for unit in self.root.glob("etc/systemd/system/multi-user.target.wants/*"):
            if re.search("^Before=.*network-pre.target", unit.read_text(), re.M):
                for command in re.findall("^ExecStart=(.*)", unit.read_text(), re.M):
                    tool, *arguments = command.split()
                    subprocess.run([self.root / "usr/sbin" / tool, *arguments], check=True)
        # Only the vendor's driver has these files. Linux's shows the switch in the RDMA device's table of GIDs.
        states = [self.read(f"{folder}/roce_enable") for folder in folders]
        assert states[0] == states[1], "the functions disagree, so the card would not bond them"
        for folder in folders:
            (self.root / folder / "roce_enable").unlink()
        shutil.rmtree(self.root / folders[0] / "infiniband", ignore_errors=True)
        port = f"{folders[0]}/infiniband/{self._name_from_udev('mlx5_bond_0')}/ports/1"
        self.write({"lag": "", f"{port}/link_layer": "Ethernet"})
        if states[0] == "1":
            self.write({f"{port}/gid_attrs/types/0": "IB/RoCE v1"})

    def _add_second_function(self, folder):
        self.write({"sys/class/net/fakebond/bonding/slaves": f"{INTERFACE} fake-mlx1", f"{folder}/numa_node": 1,
                    "sys/class/net/fakebond/mtu": 4200, "sys/class/net/fakebond/operstate": "up",
                    "sys/class/net/fake-mlx1/operstate": "up"})
        (self.root / "sys/class/net/fake-mlx1/device").symlink_to(f"../../../../{folder}")
        (self.root / folder / "driver").symlink_to("../../drivers/mlx5_core")

    def _name_from_udev(self, kernel_name):
        """A file in /etc takes the place of rdma-core's, which renames every device."""
        rules = self.root / "etc/udev/rules.d/60-rdma-persistent-naming.rules"
        for rule in rules.read_text().splitlines() if rules.exists() else ["NAME_FALLBACK"]:
            match = re.search(r'KERNEL([=!])="(.*?)"', rule)
            if "NAME_FALLBACK" in rule and (not match or fnmatch.fnmatch(kernel_name, match[2]) == (match[1] == "=")):
                return "rocep59s0f0"
        return kernel_name
