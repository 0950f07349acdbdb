"""Software ConnectX cards (tests/mlx5_device) for the hosts of support.netns. DPDK's own mlx5 driver runs on them.

    def test_a_job(mlx5):
        network = mlx5.network(hosts=2)
        card = mlx5.card(network.hosts[0])
        with Processes(...) as job:
            server = job.start("tillite-server", host=card)
            ...
            assert card.counters()["rx_frames"] > 0

A card stands in for its host: what it starts finds the card in /sys, has the device preloaded, and uses mlx5.
tests/mlx5_device/registers.h lists what counters() returns and what set() takes.
"""
import collections
import contextlib
import json
import mmap
import os
import pathlib
import shlex
import struct
import tempfile

import pytest

from support.jobs import wait_until
from support.netns import Host, Network

REGISTER = struct.Struct("24sQ")
# What a process on a card gets unless its environment has another value.
DEFAULTS = {"TILLITE_PROFILE": "mlx5", "TILLITE_EAL_ARGS": "--no-huge"}


def device_library(build):
    path = pathlib.Path(build) / "tests/mlx5_device/mlx5-device.so"
    if not path.exists():
        pytest.skip("SKIPPED: the software mlx5 device needs DPDK 22.11, whose private glue table it replaces")
    return path


class Sysfs:
    """What the kernel's mlx5 modules would put in /sys/bus and /sys/class, and folders for the device's own files."""

    def __init__(self, root):
        self.root = pathlib.Path(root).resolve()
        for name in ["registers", "log", "bus/pci/drivers/mlx5_core"]:
            (self.root / name).mkdir(parents=True)
        for name, mode in [(".", 0o755), ("registers", 0o1777), ("log", 0o1777)]:
            (self.root / name).chmod(mode)

    def write(self, folder, **files):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (self.root / folder / name).write_text(f"{text}\n")

    def link(self, name, target):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(self.root / target, path.parent.resolve()))

    def add_function(self, address, link):
        """A ConnectX-6 Dx function. `link` is its interface, as `ip -json link` shows it."""
        function, interface = f"bus/pci/devices/{address}", link["ifname"]
        self.write(function, vendor="0x15b3", device="0x101d", subsystem_vendor="0x15b3", subsystem_device="0x0016",
                   numa_node=0, uevent=f"PCI_SLOT_NAME={address}", resource="\n".join(["0x0 0x0 0x0"] * 7),
                   **{"class": "0x020000"})
        self.link(f"{function}/driver", "bus/pci/drivers/mlx5_core")
        self.write(f"{function}/net/{interface}", dev_port=0, ifindex=link["ifindex"], address=link["address"],
                   speed=100000, phys_port_name=f"p{address[-1]}", phys_switch_id=address[5:7] * 8)
        self.link(f"{function}/net/{interface}/device", function)
        self.link(f"class/net/{interface}", f"{function}/net/{interface}")

    def add_rdma_device(self, address, name, roce):
        folder = f"bus/pci/devices/{address}/infiniband/{name}"
        self.write(folder, fw_ver="software", board_id="none")
        self.write(f"{folder}/ports/1/gid_attrs/types", **{"0": "RoCE v2"} if roce else {})
        self.link(f"{folder}/device", f"bus/pci/devices/{address}")
        self.write(f"bus/pci/devices/{address}/infiniband_verbs/uverbs{name[-1]}", ibdev=name)
        self.link(f"class/infiniband/{name}", folder)

    def add_bond(self, link, members):
        name = link["ifname"]
        self.write(f"class/net/{name}", ifindex=link["ifindex"], address=link["address"])
        self.write(f"class/net/{name}/bonding", slaves=" ".join(members), mode="802.3ad 4")
        for member in members:
            self.link(f"class/net/{name}/lower_{member}", f"class/net/{member}")
            self.link(f"class/net/{member}/master", f"class/net/{name}")

    def script(self, library, defaults, root=None):
        """Shell commands that install the device. After an error completion the driver dumps its queue in /var/log."""
        root = shlex.quote(str(root or self.root))
        return (f"mount -nB {root}/bus /sys/bus; mount -nB {root}/class /sys/class; mount -nB {root}/log /var/log; "
                f"export MLX5_DEVICE_REGISTERS={root}/registers LD_PRELOAD={shlex.quote(str(library))}; "
                + "".join(f'export {name}="${{{name}-{value}}}"; ' for name, value in defaults.items()))


class Card(Host):
    """A host whose `interfaces` are ConnectX ports: each a card of its own, or with `bond` the two ports of one."""

    def __init__(self, host, library, folder, interfaces=None, bond=None, roce=False):
        super().__init__(host.name, host.address)
        self.library = library
        self.sysfs = Sysfs(folder)
        interfaces = interfaces or [host.interface]
        self.interface = bond or ",".join(interfaces)
        links = {link["ifname"]: link for link in json.loads(self.ip("-j", "link"))}
        for number, interface in enumerate(interfaces):
            address = f"0000:3b:00.{number}" if bond else f"0000:{0x3b + number:x}:00.0"
            self.sysfs.add_function(address, links[interface])
            if not bond or number == 0:
                self.sysfs.add_rdma_device(address, "mlx5_bond_0" if bond else f"mlx5_{number}", roce)
        if bond:
            self.sysfs.add_bond(links[bond], interfaces)

    def command(self, *command):
        """As for a host. `ip netns exec` gives each command a mount namespace of its own."""
        defaults = DEFAULTS | {"TILLITE_INTERFACE": self.interface}
        return super().command("sh", "-ec", self.sysfs.script(self.library, defaults) + 'exec "$@"', "sh", *command)

    def hide_speed(self):
        """At 100 Gbit/s, congestion control takes the device's own delay for a queue, and keeps its window tiny."""
        self.sysfs.write(f"class/net/{self.interface}", speed=-1)

    def _files(self, process, device):
        return sorted((self.sysfs.root / "registers").glob(f"{process.pid if process else '*'}-{device}"))

    def counters(self, process=None, device="*"):
        """The registers, summed over the processes that have opened the card, or of one. They outlast the process."""
        total = collections.Counter()
        for path in self._files(process, device):
            for name, value in REGISTER.iter_unpack(path.read_bytes()):
                total[name.rstrip(b"\0").decode()] += value
        return total

    def set(self, process=None, device="*", **values):
        files = self._files(process, device)
        assert files, "no such process has opened the card"
        for path in files:
            with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as registers:
                names = [name.rstrip(b"\0").decode() for name, _ in REGISTER.iter_unpack(registers[:])]
                with memoryview(registers).cast("Q") as words:
                    for name, value in values.items():
                        words[(names.index(name) + 1) * REGISTER.size // 8 - 1] = value

    def await_more(self, name, count=1, process=None, device="*"):
        """Return once a counter has risen by `count`."""
        goal = self.counters(process, device)[name] + count
        wait_until(lambda: self.counters(process, device)[name] >= goal,
                   lambda: f"{name} to reach {goal} in {self.counters(process, device)}")


class Lab(contextlib.ExitStack):
    """Makes networks and cards, and removes them."""

    def __init__(self, build):
        super().__init__()
        self.library = device_library(build)
        self.cards = []

    def network(self, hosts=2, mtu=4200):
        network = self.enter_context(Network(hosts, mtu))
        network.switch_offloads_off()
        return network

    def card(self, host, **options):
        """Make the host's interface a card's. With roce=True the card seems to have its own RoCE engine on."""
        folder = self.enter_context(tempfile.TemporaryDirectory(prefix="tillite-mlx5-"))
        self.cards.append(Card(host, self.library, folder, **options))
        return self.cards[-1]

    def bonded_card(self, network, host, **options):
        """Replace the host's interface by bond0, a hardware bond of eth0 and eth1.

        Their cables end at member0 and member1 in network.switch. So that no bonding module is needed, each end of
        the bond is a bridge that never forwards from one member to the other.
        """
        uplink, mac, mtu = f"port{network.hosts.index(host)}", "02:00:00:00:0b:0d", f"mtu {network.mtu}"
        switch = [f"link delete {uplink}", "link add lag up type bridge",
                  f"link add {uplink} {mtu} up master br0 type veth peer uplink {mtu}", "link set uplink up master lag"]
        near = [f"link add bond0 address {mac} up type bridge", f"address add {host.address}/24 dev bond0"]
        for number in range(2):
            switch += [f"link add member{number} {mtu} up master lag type veth peer eth{number} {mtu} "
                       f"address {mac} netns {host.name}", f"link set member{number} type bridge_slave isolated on"]
            near += [f"link set eth{number} master bond0", f"link set eth{number} type bridge_slave isolated on",
                     f"link set eth{number} up"]
        network.switch.run("ip", "-batch", "-", input="\n".join(switch))
        host.run("ip", "-batch", "-", input="\n".join(near))
        return self.card(host, interfaces=["eth0", "eth1"], bond="bond0", **options)


@pytest.fixture
def mlx5(build):
    """A Lab. The test fails if a card was asked for anything that a real one would refuse."""
    with Lab(build) as lab:
        yield lab
        assert not any(card.counters()["violations"] for card in lab.cards), "see the processes' output"
