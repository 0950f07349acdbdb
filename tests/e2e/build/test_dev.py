"""What ./dev installs, asks for and passes to Meson, on hosts made of stand-in commands.

Each host's PATH holds a few real tools and the stand-ins, and its /etc/os-release is replaced in a private mount
namespace. So nothing is installed here.
"""
import re
import shutil
import subprocess

import pytest

from support.jobs import Process

REAL_TOOLS = ["bash", "cat", "dirname", "env", "find", "grep", "rm", "sed", "sort", "stat", "tail"]
DEBIAN_13 = 'ID=debian\nVERSION_ID="13"\n'
UBUNTU = 'ID=ubuntu\nID_LIKE=debian\nVERSION_ID="22.04"\n'
MINT = 'ID=linuxmint\nID_LIKE="ubuntu debian"\n'
FEDORA = "ID=fedora\n"


class Host:
    def __init__(self, folder, dev):
        self.folder, self.bin = folder, folder / "bin"
        self.bin.mkdir()
        shutil.copy(dev, folder)
        for tool in REAL_TOOLS:
            (self.bin / tool).symlink_to(shutil.which(tool))

    def add(self, name, script=""):
        """A command that notes its arguments in `calls`, then runs the script."""
        (self.bin / name).write_text(f'#!/bin/sh\necho "{name} $*" >>{self.folder}/calls\n{script}\n')
        (self.bin / name).chmod(0o755)

    def add_apt(self, installed=(), lacking=()):
        """Its installation fails, so that ./dev stops there. Its lists are empty until they are updated."""
        self.add("dpkg-query", "".join(f"echo installed {package}\n" for package in installed))
        self.add("apt-get", f'[ "$1" = update ] && : >{self.folder}/lists')
        self.add("apt-cache", f'shift; [ -e {self.folder}/lists ] && for name; do case " {" ".join(lacking)} " in '
                              '*" $name "*) ;; *) echo "  $name | 1.0 | mirror" ;; esac; done')

    def add_toolchain(self, lacking=(), dpdk_is_old=False):
        for name in {"cc", "c++", "ninja"} - set(lacking):
            self.add(name)
        if "meson" not in lacking:
            self.add("meson", 'for word; do folder=$source; source=$word; done; /bin/mkdir -p "$folder/meson-info"\n'
                              'echo "\\"source\\": \\"$source\\"" >"$folder/meson-info/meson-info.json"\n'
                              'echo "build stack/tillite/port-dpdk.so: c_LINKER" >"$folder/build.ninja"')
        if "pkg-config" not in lacking:
            self.add("pkg-config", f'case $1 in --modversion) echo 21.11.9 ;; --atleast*) exit {int(dpdk_is_old)} ;; '
                                   f'esac; case " {" ".join(lacking)} " in *" $2 "*) exit 1 ;; esac')

    def dev(self, release, *arguments, as_root=True):
        (self.folder / "os-release").write_text(release)
        (self.folder / "calls").write_text("")
        become = "" if as_root else f"{shutil.which('unshare')} --map-user=1000"
        script = f'mount --bind os-release /etc/os-release && PATH=$PWD/bin exec {become} ./dev "$@"'
        with Process(["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *arguments],
                     cwd=self.folder) as process:
            process.finish()
        return process

    def calls(self, pattern):
        return re.findall(rf"^{pattern}.*", (self.folder / "calls").read_text(), re.MULTILINE)

    def asked_to_install(self):
        call, = self.calls("apt-get .* install")
        return set(call.partition("--no-install-recommends")[2].split())


@pytest.fixture
def host(root, tmp_path):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    return Host(tmp_path, root / "dev")


@pytest.mark.parametrize("release", [DEBIAN_13, UBUNTU, MINT], ids=["debian", "ubuntu", "derivative"])
def test_apt_is_asked_for_just_the_missing_packages(host, release):
    host.add_apt(installed=["gcc", "meson"])
    assert "the installation failed" in host.dev(release, "demo").output
    packages = host.asked_to_install()
    assert {"g++", "libdpdk-dev", "dataset-fashion-mnist"} <= packages and not {"gcc", "meson"} & packages


def test_an_optional_package_that_the_release_lacks_is_left_out(host):
    host.add_apt(lacking=["python3-torch", "libclang-rt-dev", "valgrind"])
    output = host.dev(UBUNTU, "test").output
    packages = host.asked_to_install()
    assert "without the optional python3-torch" in output and not {"python3-torch", "libclang-rt-dev"} & packages
    assert {"libgloo-dev", "valgrind"} <= packages, "an optional one on offer, and a required one, are asked for"
    assert not [name for name in packages if re.search(r"^librte|-\d+-dev$", name)], "these belong to one release"


def test_a_user_without_root_is_stopped_only_by_a_required_package(host):
    host.add_apt()
    host.add_toolchain()
    dev = host.dev(DEBIAN_13, "build", as_root=False)
    required = re.search(r"As root: apt-get install (.*)", dev.output)[1].split()
    assert dev.returncode == 1 and "meson" in required and "libzmq3-dev" not in required

    host.add_apt(installed=required)
    host.add("sudo", "exit 1")
    dev = host.dev(DEBIAN_13, "build", as_root=False)
    assert re.search("going on without the optional .*libzmq3-dev", dev.output) and "packages are" not in dev.output
    assert not host.calls("apt-get")


@pytest.mark.parametrize("lacking", [["meson"], ["libmnl", "libdpdk"], ["pkg-config"], ["c++", "ninja", "inih"]])
def test_another_distribution_is_told_just_what_is_missing_before_any_build(host, lacking):
    host.add_apt()
    host.add_toolchain(lacking)
    dev = host.dev(FEDORA, "demo", "--idx", "data")
    assert dev.returncode == 1 and sorted(re.findall(r"missing: the \w+ (\S+)", dev.output)) == sorted(lacking)
    assert not host.calls("(apt-get|meson|ninja)")


def test_another_distribution_builds_without_the_optional_parts(host):
    host.add_toolchain(lacking=["criterion", "libzmq"])
    dev = host.dev(FEDORA, "build")
    assert dev.returncode == 0 and "without the optional library libzmq" in dev.output, dev.output
    assert "-Dtests=false" in host.calls("meson")[0] and host.calls("ninja .*-C")


def test_an_old_dpdk_is_named_and_does_not_stop_the_build(host):
    host.add_toolchain(dpdk_is_old=True)
    dev = host.dev(FEDORA, "build")
    assert dev.returncode == 0 and "DPDK 21.11.9 is older than 22.11" in dev.output, dev.output


def test_the_demo_builds_the_dpdk_back_end(host):
    host.add_toolchain()
    host.add("tillite")
    host.dev(FEDORA, "demo", "--idx", "data")
    assert "port-dpdk.so" in host.calls("ninja .*-C")[0] and host.calls("tillite run .* --idx data$")


def test_warnings_never_stop_a_user_even_in_a_folder_that_tests_have_used(host):
    host.add_toolchain()
    host.dev(FEDORA, "build")
    assert "-Dwerror=false" in host.calls("meson")[0]

    options = host.folder / "build/dev-options"
    options.write_text(options.read_text().replace("-Dwerror=false", "-Dwerror=true"))
    assert host.dev(FEDORA, "build").returncode == 0 and not host.calls("meson"), "clean code is not built again"

    host.add("ninja", f"! grep -q werror=true {options}")
    assert host.dev(FEDORA, "build").returncode == 0 and "-Dwerror=false" in host.calls("meson")[0]

    host.add("ninja", "exit 1")
    assert host.dev(FEDORA, "build").returncode == 1, "a real error still stops it"
