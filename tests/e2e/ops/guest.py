"""A QEMU guest that boots this machine's own files under systemd, with an IOMMU and a two-queue virtio-net card.

Its root is the host's, read-only under an overlay. /etc and /var/lib/tillite last from one boot to the next.
"""
import os
import pathlib
import shutil
import subprocess

from support.jobs import Process

DPDK_PCI = "0000:00:05.0"
KERNEL_ADDRESS = "192.0.2.10"
KERNEL_LINK = {"ifname": "eth0", "ifindex": 2, "address": "52:54:00:00:00:10"}
MODULES = ["virtio_pci", "virtio_net", "9pnet_virtio", "9p", "overlay"]

INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc; mount -t devtmpfs dev /dev
for module in $(cat /modules/order); do insmod /modules/$module; done
mkdir /host /changes /new
mount -t 9p -o trans=virtio,version=9p2000.L,ro,msize=262144,cache=loose host /host
mount -t tmpfs changes /changes; mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /new
mkdir -p /new/share /new/usr/lib/modules /new/changes
mount -t 9p -o trans=virtio,version=9p2000.L share /new/share
mount --bind /changes/upper /new/changes
mount --bind /new$(cat /new/share/modules) /new/usr/lib/modules
mount -t tmpfs tmp /new/tmp; mount -t tmpfs tmp /new/var/tmp
rm -f /new/.dockerenv /new/etc/fstab
tar -C /new -xf /new/share/kept.tar
ip link set eth0 mtu 4200 up; ip address add {address}/24 dev eth0
umount /proc; mount --move /dev /new/dev
exec switch_root /new /lib/systemd/systemd --unit=scenario.service
""".replace("{address}", KERNEL_ADDRESS)

SCENARIO_UNIT = """[Service]
Type=oneshot
ExecStart=/bin/sh -c 'bash -ex /share/script >/share/output 2>&1; echo "status $$?" >>/share/output'
ExecStart=/bin/sh -c 'cd /changes && tar -cf /share/kept.tar --ignore-failed-read etc/default etc/security \\
    etc/systemd etc/tillite usr/local var/lib/tillite; sync; systemctl -ff poweroff'
"""


def run(*command, **options):
    return subprocess.run([str(part) for part in command], check=True, text=True, stdout=subprocess.PIPE,
                          **options).stdout


def debian_kernel(root):
    """The folder of the kernel that the Soft-RoCE lab downloads."""
    home_cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME", pathlib.Path.home() / ".cache"))
    kernel = pathlib.Path(os.environ.get("LAB_CACHE", home_cache / "rocelab")) / "kernel"
    if not kernel.exists():
        for verb in ["up", "down"]:
            run(root / "tests/interop/lab", verb, env=os.environ | {"LAB_NAME": f"kernel{os.getpid()}"})
    return kernel


class Guest:
    def __init__(self, root, build, network, folder):
        self.kernel = debian_kernel(root)
        self.switch = network.switch
        self.folder = folder
        self.share = folder / "share"
        self.share.mkdir()
        (self.share / "modules").write_text(str(self.kernel / "lib/modules"))
        self._make_initrd()
        self._install(build)
        for tap, queues in [("tap0", []), ("tap1", ["multi_queue"])]:
            self.switch.ip("tuntap", "add", tap, "mode", "tap", *queues)
            self.switch.ip("link", "set", tap, "mtu", "4200", "master", "br0", "up")

    def _make_initrd(self):
        tree = self.folder / "initrd"
        for name in ["bin", "dev", "proc", "modules"]:
            (tree / name).mkdir(parents=True)
        shutil.copy("/bin/busybox", tree / "bin")
        version = next((self.kernel / "lib/modules").iterdir()).name
        listing = run("modprobe", "-a", "-d", self.kernel, "-S", version, "--show-depends", *MODULES)
        modules = dict.fromkeys(line.split()[1] for line in listing.splitlines() if line.startswith("insmod"))
        (tree / "modules/order").write_text("\n".join(os.path.basename(shutil.copy(module, tree / "modules"))
                                                      for module in modules))
        (tree / "init").write_text(INIT)
        (tree / "init").chmod(0o755)
        run("sh", "-c", "find . | cpio -o -H newc --quiet >../initrd.cpio", cwd=tree)

    def _install(self, build):
        """The guest has no boot loader: a stand-in for update-grub hands the command line to the next boot."""
        staged = self.folder / "staged"
        run("meson", "install", "-C", build, "--no-rebuild", "--quiet", "--destdir", staged, "--tags",
            "runtime,host")
        (staged / "etc/systemd/system").mkdir(parents=True, exist_ok=True)
        (staged / "etc/systemd/system/scenario.service").write_text(SCENARIO_UNIT)
        grub = staged / "usr/local/bin/update-grub"
        grub.write_text('#!/bin/sh\nfor part in /etc/default/grub.d/*.cfg; do [ -f "$part" ] && . "$part"; done\n'
                        'echo "$GRUB_CMDLINE_LINUX" >/share/cmdline\n')
        grub.chmod(0o755)
        (self.share / "cmdline").touch()
        run("tar", "-C", staged, "-cf", self.share / "kept.tar", "etc", "usr/local")

    @property
    def output(self):
        return (self.share / "output").read_text(errors="replace")

    def boot(self, script):
        """Run a script as root and power off. The result is QEMU, as a Process."""
        (self.share / "script").write_text(script)
        (self.share / "output").write_text("")
        card = "virtio-net-pci,romfile=,disable-legacy=on,host_mtu=4200"
        return Process(self.switch.command(
            "qemu-system-x86_64", "-machine", "q35,kernel-irqchip=split", "-accel", "tcg,thread=multi", "-cpu", "max",
            "-smp", 3, "-m", 2048, "-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio",
            "-device", "intel-iommu,intremap=on", "-kernel", next(self.kernel.glob("boot/vmlinuz-*")),
            "-initrd", self.folder / "initrd.cpio",
            "-append", "console=ttyS0 quiet panic=-1 mitigations=off intel_iommu=on iommu=pt net.ifnames=0 "
                       + (self.share / "cmdline").read_text(),
            "-netdev", "tap,id=kernel,ifname=tap0,script=no,downscript=no",
            "-device", f"{card},netdev=kernel,addr=4,mac={KERNEL_LINK['address']}",
            "-netdev", "tap,id=dpdk,ifname=tap1,script=no,downscript=no,queues=2",
            "-device", f"{card},netdev=dpdk,addr=5,mac=52:54:00:00:00:11,mq=on,vectors=6,iommu_platform=on,"
                       "rx_queue_size=1024",
            "-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
            "-virtfs", f"local,path={self.share},mount_tag=share,security_model=none"))

    def finish(self, qemu, timeout):
        qemu.finish(timeout)
        assert self.output.endswith("status 0\n"), f"{self.output}\nThe console:\n{qemu.output}"
        return self.output
