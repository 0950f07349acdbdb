"""`tillite setup` and `tillite doctor` on a fake host."""
import re
import shlex
import shutil
import subprocess

import pytest
from fake_host import INTERFACE, PCI, FakeBondedHost, FakeHost, needs_root
from support.jobs import Processes
from support.netns import Network


@pytest.fixture
def host(tmp_path):
    return FakeHost(tmp_path / "a host's root")


@pytest.fixture
def prepared(host):
    host.setup("--apply")
    host.reboot()
    return host


def test_without_apply_it_only_shows_the_plan(host):
    before = host.files()
    plan = host.setup("--lcores", "2")
    assert host.files() == before
    assert f"devlink dev param set pci/{PCI} name enable_roce value false cmode driverinit" in plan
    assert "isolcpus=managed_irq,domain,6-7,14-15" in plan and "Nothing was changed" in plan


def test_apply_prepares_the_node_of_the_nic(host):
    host.setup("--apply", "--lcores", "2", "--hugepages", "4G", "--user", "ada")
    assert host.read(f"sys/class/net/{INTERFACE}/device/roce_enable") == "0"
    assert [host.read(f"{host.pages(node)}/nr_hugepages") for node in (0, 1)] == ["32", "2048"]
    assert "rcu_nocbs=6-7,14-15 irqaffinity=0-5,8-13" in host.read("etc/default/grub.d/tillite.cfg")
    assert [host.read(f"proc/irq/{irq}/smp_affinity_list") for irq in (90, 91)] == ["4-5,12-13", "4"]
    governors = [host.read(f"sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_governor") for cpu in range(16)]
    assert [cpu for cpu in range(16) if governors[cpu] == "performance"] == [6, 7, 14, 15]
    assert "ada - memlock unlimited" in host.read("etc/security/limits.d/tillite.conf")
    assert host.read("dscp").split() == ["26:3", "48:6"]
    assert host.read(f"sys/class/net/{INTERFACE}/ecn/roce_np/enable/3") == "1"
    assert "update-grub" in host.read("calls")


def test_repeating_it_or_its_boot_command_changes_nothing(prepared):
    before = prepared.files()
    assert "There is nothing to change" in prepared.setup("--apply")
    unit = prepared.read("etc/systemd/system/multi-user.target.wants/tillite-setup.service")
    _, *at_boot = shlex.split(unit.split("ExecStart=")[1].splitlines()[0])
    assert "There is nothing to change" in prepared.tillite(*at_boot).stdout
    assert prepared.files() == before


@pytest.mark.parametrize("reboots", [False, True])
@pytest.mark.parametrize("theirs, first, second", [
    ("2,10", "2,7,10,15", "2,5,10,13"),
    ("7", "7,15", "5,7,13"),
    ("", "7,15", "5,13"),
])
def test_new_cores_replace_ours_and_keep_what_others_isolated(host, theirs, first, second, reboots):
    host.write({"sys/devices/system/cpu/isolated": theirs})
    for cores, isolated in [("7", first), ("5", second)]:
        host.setup("--apply", "--cores", cores)
        if reboots:
            host.reboot()
        assert "There is nothing to change" in host.setup("--apply", "--cores", cores)
        grub = host.read("etc/default/grub.d/tillite.cfg")
        assert f"nohz_full={isolated} " in grub and ("Already isolated" in grub) == bool(theirs)


def test_undo_restores_the_host_as_it_was_before_the_first_run(host):
    before = host.files()
    host.setup("--apply")
    host.setup("--apply", "--lcores", "3", "--hugepages", "8G", "--dscp", "40")
    changed = host.files()
    assert "Nothing was changed" in host.setup("--undo")
    assert host.files() == changed != before
    host.setup("--undo", "--apply")
    assert host.files() == before
    assert "nothing to undo" in host.setup("--undo", "--apply")


def test_a_tool_that_fails_is_quoted_and_the_next_run_finishes_the_work(host):
    host.install("update-grub", "echo 'no space left in /boot' >&2; exit 1")
    result = host.tillite("setup", "--interface", INTERFACE, "--apply")
    assert result.returncode == 1 and "`update-grub` failed: no space left in /boot" in result.stderr
    host.install("update-grub", ":")
    assert "update-grub" in host.setup("--apply")


def test_a_change_that_does_not_take_is_an_error(host):
    host.install("devlink", ":")
    result = host.tillite("setup", "--interface", INTERFACE, "--apply")
    assert result.returncode == 1 and "did not turn off the RoCE engine" in result.stderr


@pytest.mark.parametrize("flags, words", [
    (["--cores", "0-15"], "would leave none for the system"),
    (["--cores", "40"], "--cores names CPU 40, but this host has 0-15"),
    (["--hugepages", "1024"], "give a unit"),
    (["--user", "ada\n* - nofile 1"], "not a plain name"),
    (["--bind", PCI], "keeps its driver"),
    (["--bind", "0000:99:00.0"], "no PCI device"),
    (["--aply"], "the nearest is --apply"),
])
def test_a_wrong_request_is_refused_before_any_change(host, flags, words):
    before = host.files()
    result = host.tillite("setup", "--interface", INTERFACE, "--apply", *flags)
    assert result.returncode != 0 and words in result.stderr
    assert host.files() == before


def test_a_damaged_journal_is_kept_and_named(prepared):
    prepared.write({"var/lib/tillite/setup.json": '{"version": 1, "chan'})
    before = prepared.files()
    result = prepared.tillite("setup", "--undo", "--apply")
    assert result.returncode == 1 and "setup.json" in result.stderr
    assert prepared.files() == before


def test_the_doctor_names_what_a_bare_host_lacks_with_a_cure_for_each(host):
    status, checks = host.doctor()
    assert status == 1
    assert checks["roce"]["status"] == "note" and "tillite setup" in checks["roce"]["cure"]
    assert checks["hugepages"]["status"] == "failed" and "no hugepages" in checks["hugepages"]["detail"]
    for name in ["isolation", "interrupts", "governor", "dscp and ecn"]:
        assert checks[name]["status"] == "warning" and "tillite setup" in checks[name]["cure"], checks[name]


AUTO = ["--profile", "auto", "--address", "127.0.0.1/8"]


@needs_root
@pytest.mark.parametrize("flags", [[], AUTO])
def test_the_doctor_passes_a_prepared_host(prepared, flags):
    status, checks = prepared.doctor(*flags)
    assert status == 0 and checks["profile"]["detail"] == "mlx5" and "fallback" not in checks, checks


@needs_root
def test_the_doctor_says_when_auto_will_use_udp_and_why(prepared):
    prepared.write({f"{FakeHost.pages(1)}/nr_hugepages": 0, f"{FakeHost.pages(0)}/nr_hugepages": 0})
    prepared.reboot()
    status, checks = prepared.doctor(*AUTO)
    assert status == 3 and checks["hugepages"]["status"] == "warning" and "socket buffer" in checks, checks
    assert "udp profile will be used" in checks["fallback"]["detail"] and "no hugepages" in checks["fallback"]["detail"]
    status, checks = prepared.doctor(*AUTO, "--vlan", "70")
    assert status == 1 and "fallback" not in checks, "udp cannot add a tag"


@needs_root
@pytest.mark.parametrize("files, flags, check, words, expected_status", [
    ({}, ["--cores", "2"], "numa", "CPUs 2 are on the wrong NUMA node", 3),
    ({"sys/devices/system/cpu/isolated": "3,11"}, [], "numa", "wrong NUMA node", 3),
    ({f"sys/class/net/{INTERFACE}/mtu": 1500}, [], "mtu", "1500", 3),
    ({f"sys/class/net/{INTERFACE}/operstate": "down"}, [], "interface", "is down", 1),
    ({f"sys/bus/pci/devices/{PCI}/current_link_width": 4}, [], "pcie", "4 of its 16 lanes", 3),
    ({f"sys/bus/pci/devices/{PCI}/roce_enable": 1}, [], "roce", "takes UDP ports from 4792", 0),
    ({f"sys/bus/pci/devices/{PCI}/roce_enable": 1}, ["--udp-port", "4791"], "roce", "RoCE is left on", 1),
    ({f"sys/bus/pci/devices/{PCI}/roce_enable": 1}, ["--udp-port", "4792"], "roce", "leaves UDP port 4792 alone", 0),
])
def test_the_doctor_names_one_fault_on_a_prepared_host(prepared, files, flags, check, words, expected_status):
    prepared.write(files)
    status, checks = prepared.doctor(*flags)
    assert status == expected_status and words in checks[check]["detail"], checks


@needs_root
@pytest.mark.parametrize("files, words", [
    ({f"sys/bus/pci/devices/{PCI}/roce_enable": 1}, "RoCE is on in the NIC"),
    ({f"{FakeHost.pages(1)}/nr_hugepages": 0}, "no hugepages"),
])
@pytest.mark.parametrize("profile", ["mlx5", "auto"])
def test_the_server_names_the_same_faults(prepared, build, files, words, profile):
    prepared.write(files)
    prepared.reboot()
    with Network(hosts=1, mtu=4200) as network, Processes(workers=1, servers=1) as job:
        here = network.hosts[0]
        here.ip("link", "set", here.interface, "down", "name", INTERFACE)
        here.ip("link", "set", INTERFACE, "up")
        server = job.start("tillite-server", host=here, interface=INTERFACE, sysfs_root=prepared.root / "sys",
                           profile=profile, scheduler=f"{here.address}:7470", udp_port=4791)
        worker = job.start(build / "tests/e2e/ops/steady-worker", host=here, scheduler=f"{here.address}:7470",
                           interface=INTERFACE, udp_port=5000)
        if profile == "auto":
            worker.await_output("is steady")
            server.await_output(f"using the udp profile.*{words}")
        else:
            assert server.finish() != 0 and words in server.output, server.output


def test_the_doctor_reports_wrong_settings_as_a_finding(host):
    host.write({"site.ini": "profile = mlx5\nlcore = 2"})
    status, checks = host.doctor("--config", host.root / "site.ini")
    assert status == 1 and 'site.ini:2: there is no setting "lcore"' in checks["settings"]["detail"]
    assert "lcores" in checks["settings"]["cure"]


def test_a_card_for_the_custom_profile_is_checked_and_never_taken_while_in_use(host):
    card = "sys/bus/pci/devices/0000:00:05.0"
    host.write({f"{card}/class": "0x020000", f"{card}/numa_node": 0, f"{card}/virtio1/net/eth1/flags": "0x1003"})
    (host.root / card / "driver").symlink_to("../../drivers/virtio-pci")
    result = host.tillite("doctor", "--profile", "custom", "--eal-args", "-a 00:05.0,speed=10000", "--lcores", "2")
    assert result.returncode == 1 and "cure: sudo tillite setup --bind 0000:00:05.0 --lcores 2 --apply" in result.stdout
    result = host.tillite("setup", "--bind", "00:05.0", "--apply")
    assert result.returncode == 1 and "in use as eth1" in result.stderr


@needs_root
def test_each_member_of_a_bond_is_checked(prepared):
    second = PCI[:-1] + "1"
    prepared.write({"sys/class/net/fakebond/bonding/slaves": f"{INTERFACE} fakemlx1",
                    "sys/class/net/fakebond/mtu": 4200, "sys/class/net/fakebond/operstate": "up",
                    "sys/class/net/fakemlx1/operstate": "down", f"sys/bus/pci/devices/{second}/roce_enable": 0})
    (prepared.root / "sys/class/net/fakemlx1/device").symlink_to(f"../../../bus/pci/devices/{second}")
    (prepared.root / f"sys/bus/pci/devices/{second}/driver").symlink_to("../../drivers/mlx5_core")
    status, checks = prepared.doctor("--interface", "fakebond")
    assert "fakemlx1, a member of fakebond, is down" in checks["interface"]["detail"]
    assert status == 1 and "fakemlx1 has no verbs device" in checks["driver"]["detail"]
    prepared.write({f"sys/bus/pci/devices/{PCI}/infiniband/mlx5_bond_0/node_type": "1: CA"})
    assert prepared.doctor("--interface", "fakebond")[1]["driver"]["status"] == "ok"


@pytest.fixture
def bonded(tmp_path):
    return FakeBondedHost(tmp_path / "root")


BOND = ["--interface", "fakebond"]
ROCE_UNIT = "etc/systemd/system/tillite-roce.service"
NAMING_RULES = "etc/udev/rules.d/60-rdma-persistent-naming.rules"


def test_a_hardware_bond_is_switched_and_named_at_the_next_boot(bonded):
    checks = bonded.doctor(*BOND)[1]
    assert checks["driver"]["detail"] == "fake-mlx1 is bonded in the card"
    assert checks["bond name"]["status"] == "warning" and "then reboot" in checks["bond name"]["cure"]
    assert "fake-mlx1 is on" in checks["roce"]["detail"] and "then reboot" in checks["roce"]["cure"]
    before = bonded.files()

    assert "cannot be turned off in a running bond, so reboot" in bonded.setup(*BOND, "--apply")
    assert "devlink" not in bonded.read("calls")
    assert r"After=sys-subsystem-net-devices-fakemlx0.device sys-subsystem-net-devices-fake\x2dmlx1.device" \
        in bonded.read(ROCE_UNIT)
    bonded.setup("--undo", "--apply")
    assert bonded.files() == before

    bonded.setup(*BOND, "--apply")
    bonded.reboot()
    checks = bonded.doctor(*BOND)[1]
    assert "is off" in checks["roce"]["detail"] and checks["driver"]["status"] == "ok" and "bond name" not in checks
    again = bonded.setup(*BOND, "--apply")
    assert "There is nothing to change" in again and "so reboot" not in again

    bonded.setup(*BOND, "--apply", "--keep-roce")
    bonded.reboot()
    checks = bonded.doctor(*BOND)[1]
    assert "is on" in checks["roce"]["detail"] and "bond name" not in checks


def test_systemd_accepts_the_unit_that_switches_roce(bonded):
    if not shutil.which("systemd-analyze") or not shutil.which("devlink"):
        pytest.skip("SKIPPED: this test needs systemd-analyze and devlink")
    bonded.setup(*BOND, "--apply")
    result = subprocess.run(["systemd-analyze", "verify", bonded.root / ROCE_UNIT], capture_output=True, text=True)
    assert result.returncode == 0 and "tillite-roce" not in result.stderr, result.stderr


def test_an_administrators_naming_rules_are_left_alone(bonded):
    bonded.write({NAMING_RULES: 'PROGRAM="rdma_rename %k NAME_FALLBACK"'})
    assert "this host has its own" in bonded.setup(*BOND, "--apply")
    assert bonded.read(NAMING_RULES) == 'PROGRAM="rdma_rename %k NAME_FALLBACK"'


@pytest.mark.parametrize("virtual", [False, True])
def test_only_a_physical_function_is_switched_before_the_network_at_boot(host, virtual):
    if virtual:
        (host.root / f"sys/bus/pci/devices/{PCI}/physfn").mkdir()
    host.setup("--apply")
    assert host.read(f"sys/bus/pci/devices/{PCI}/roce_enable") == "0"
    assert (host.root / ROCE_UNIT).exists() != virtual


@needs_root
def test_ranks_with_one_configuration_leave_port_4791_to_the_nics_roce_engine(host, build):
    with Network(hosts=1, mtu=4200) as network, \
            Processes(workers=2, servers=1, interface=INTERFACE, sysfs_root=host.root / "sys", profile="kernel",
                      scheduler=f"{network.hosts[0].address}:7470") as job:
        here = network.hosts[0]
        here.ip("link", "set", here.interface, "down", "name", INTERFACE)
        here.ip("link", "set", INTERFACE, "up")
        job.start("tillite-server", host=here)
        for rank in range(2):
            job.start(build / "tests/e2e/ops/steady-worker", host=here, rank=rank)
        assert {process.await_output(r"UDP port (\d+)")[1] for process in job.started} == {"4792", "4793", "4794"}
        job.started[1].await_output("is steady")


@needs_root
def test_a_pod_needs_each_capability_that_the_kubernetes_patch_adds_and_no_other(prepared, root):
    def doctor_status(capabilities):
        bounds = ",".join(["-all", *(f"+{name.lower()}" for name in capabilities)])
        prepared.launcher = ["prlimit", "--memlock=65536", "setpriv", "--inh-caps=-all", f"--bounding-set={bounds}"]
        return prepared.doctor()[0]

    server, worker = re.findall(r"add: \[(.*)\]", (root / "pmd-config/jobs/kubernetes-mlx5.yaml").read_text())
    added = set(worker.split(", "))
    assert server == worker and doctor_status(added) == 0
    assert [doctor_status(added - {name}) for name in added] == [1] * len(added)
