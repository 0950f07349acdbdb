"""Private network namespaces that stand in for hosts on one switch.

    with Network(hosts=2, mtu=4200) as network:
        a, b = network.hosts
        network.drop(percent=1)
        subprocess.run(a.command("tillite-server", "--interface", a.interface))
"""
import os
import secrets
import shutil
import subprocess

import pytest


def _run(*command, **options):
    return subprocess.run([str(part) for part in command], check=True, text=True, stdout=subprocess.PIPE,
                          **options).stdout


class Host:
    """A namespace with `lo` and one veth, `interface`, whose kernel address is `address`/24."""

    interface = "eth0"

    def __init__(self, name, address=None):
        self.name = name
        self.address = address

    def command(self, *command):
        """The argument list that runs a command here, with no process in between."""
        return ["ip", "netns", "exec", self.name, *map(str, command)]

    def run(self, *command, **options):
        return _run(*self.command(*command), **options)

    def ip(self, *arguments):
        return _run("ip", "-n", self.name, *arguments)

    def counter(self, name):
        """One of the kernel's counters, as `nstat` names it."""
        return int(self.run("nstat", "-asz", name).splitlines()[1].split()[1])

    def filter(self, hook, rule, kind="filter"):
        """Add an nftables rule at one of this host's IP hooks."""
        self.run("nft", f"table inet rules {{ chain {hook} {{ type {kind} hook {hook} priority 0; {rule}; }}; }}")


class Network:
    """Hosts 192.0.2.1, .2, ... on a bridge in a namespace of its own. It skips the test where none can be made."""

    def __init__(self, hosts=2, mtu=1500):
        prefix = f"til{os.getpid()}-{secrets.token_hex(3)}"
        self.switch = Host(f"{prefix}-switch")
        self.hosts = [Host(f"{prefix}-{index}", f"192.0.2.{index + 1}") for index in range(hosts)]
        self.mtu = mtu
        self._made = []

    def __enter__(self):
        if os.geteuid() != 0 or not shutil.which("ip"):
            pytest.skip("SKIPPED: network namespaces need root and iproute2")
        attempt = subprocess.run(["ip", "netns", "add", self.switch.name], text=True, capture_output=True)
        if attempt.returncode:
            pytest.skip(f"SKIPPED: cannot make a network namespace: {attempt.stderr.strip()}")
        self._made.append(self.switch)
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _build(self):
        switch = ["link add br0 up type bridge"]
        for index, host in enumerate(self.hosts):
            _run("ip", "netns", "add", host.name)
            self._made.append(host)
            switch += [f"link add port{index} mtu {self.mtu} type veth peer {host.interface} mtu {self.mtu} "
                       f"netns {host.name}", f"link set port{index} master br0 up"]
        _run("ip", "-n", self.switch.name, "-batch", "-", input="\n".join(switch))
        for host in self.hosts:
            _run("ip", "-n", host.name, "-batch", "-",
                 input=f"link set lo up\naddress add {host.address}/24 dev {host.interface}\n"
                       f"link set {host.interface} up")

    def __exit__(self, *exception):
        for host in self._made:
            subprocess.run(["ip", "netns", "delete", host.name], check=False)
        self._made = []

    def switch_offloads_off(self):
        """Make the hosts send each packet by itself, as on a wire. By default a veth passes a batch on uncut."""
        for host in self.hosts:
            host.run("ethtool", "-K", host.interface, "tx-udp-segmentation", "off", "tso", "off", "gro", "off")

    def route_through(self, router, ipv6=False):
        """Move the last host to another subnet, on the router's eth1. The first host gets a route to it."""
        near, far = self.hosts[0], self.hosts[-1]
        here, there, length = ("2001:db8:1::", "2001:db8:2::", 64) if ipv6 else ("192.0.2.", "198.51.100.", 24)
        flags = ["nodad"] * ipv6
        far.ip("link", "delete", far.interface)
        router.ip("link", "add", "eth1", "mtu", self.mtu, "up", "type", "veth", "peer", far.interface, "mtu", self.mtu,
                  "netns", far.name)
        far.ip("link", "set", far.interface, "up")
        router.run("sysctl", "-qw", "net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1")
        for host, prefix, side in (near, here, router.interface), (far, there, "eth1"):
            host.address = f"{prefix}1"
            host.ip("address", "flush", "dev", host.interface)
            router.ip("address", "flush", "dev", side)
            # A router solicits from its link-local address, and one that the kernel makes takes seconds to be usable.
            router.ip("address", "add", "fe80::254/64", "dev", side, "nodad")
            host.ip("address", "add", f"{host.address}/{length}", "dev", host.interface, *flags)
            router.ip("address", "add", f"{prefix}254/{length}", "dev", side, *flags)
            host.ip("route", "add", "default", "via", f"{prefix}254")

    def drop(self, percent=100, match="meta l4proto udp"):
        """Drop that share of the frames that an nftables expression matches, replacing any earlier rule.

        The bridge does it, so it also hits af_packet's frames. By default it spares ARP and the control plane's TCP.
        """
        if not shutil.which("nft"):
            pytest.skip("SKIPPED: dropping frames needs nftables")
        chance = f"numgen random mod 100000 < {round(percent * 1000)}" if percent < 100 else ""
        rule = f"{match} {chance} counter drop" if percent else "counter"
        self.switch.run("nft", "-f", "-", input=f"""
            flush ruleset
            table bridge loss {{
                chain forward {{
                    type filter hook forward priority 0
                    {rule}
                }}
            }}""")

    def dropped(self):
        """How many frames the latest drop() has dropped."""
        words = self.switch.run("nft", "list", "table", "bridge", "loss").split()
        return int(words[words.index("packets") + 1]) if "drop" in words else 0

    def plug(self, host):
        self.switch.ip("link", "set", f"port{self.hosts.index(host)}", "master", "br0")

    def unplug(self, host):
        """Cut a host off silently: its own link stays up."""
        self.switch.ip("link", "set", f"port{self.hosts.index(host)}", "nomaster")
