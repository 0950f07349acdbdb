"""The manual, the completion and the files of pmd-config agree with the programs."""
import re
import shutil
import subprocess

import pytest
from fake_host import needs_root
from support.jobs import Process
from support.netns import Network


def output_of(*command, **options):
    return subprocess.run([str(part) for part in command], check=True, text=True, stdout=subprocess.PIPE,
                          timeout=60, **options).stdout


def test_the_settings_page_is_current(root, build, tmp_path):
    page = shutil.copy(root / "docs/settings.md", tmp_path)
    output_of(root / "docs/man/from_help.py", "settings", page, build / "apps/tillite-server")
    with open(page) as fresh:
        assert fresh.read() == (root / "docs/settings.md").read_text(), \
            "run: docs/man/from_help.py settings docs/settings.md build/apps/tillite-server"


def test_every_command_has_a_manual_page_with_every_flag(build):
    if not (build / "docs/tillite.1").exists():
        pytest.skip("SKIPPED: this build makes no manual pages")
    installed = output_of("meson", "introspect", "--installed", build)
    settings = (build / "docs/tillite.ini.5").read_text().replace("\\-", "-")
    for command in re.findall(r"^  (\w+)  ", output_of("tillite", "--help"), re.MULTILINE):
        assert f"man1/tillite-{command}.1" in installed
        page = (build / f"docs/tillite-{command}.1").read_text().replace("\\-", "-")
        for flag in re.findall(r"^  (?:-\w, )?--(?:\[no-\])?([\w-]+)", output_of("tillite", command, "--help"), re.M):
            assert f"--{flag}" in page or f"\\fB{flag}\\fR = " in settings, f"tillite {command} --{flag}"


@pytest.mark.parametrize("line, offers", [
    ("tillite ca", ["capture"]),
    ("tillite capture --rot", ["--rotate-size", "--rotate-time"]),
    ("tillite doctor --profile m", ["mlx5"]),
    ("tillite run --tune = ", ["latency", "throughput"]),
    ("tillite-server --no-e", ["--no-ecn", "--no-elastic"]),
    ("tillite dr", ["drain"]),
    ("tillite-server --scheduler-o", ["--scheduler-only"]),
    ("tillite-train --ep", ["--epochs"]),
])
def test_completion(root, line, offers):
    script = 'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _tillite "$1"; echo "${COMPREPLY[@]}"'
    assert output_of("bash", "-c", script, root / "pmd-config/completion/tillite", *line.split(" ")).split() == offers


def test_every_profile_loads_also_with_its_examples_switched_on(root, tmp_path):
    profiles = list((root / "pmd-config/profiles").glob("*.ini"))
    assert profiles
    for profile in profiles:
        (tmp_path / profile.name).write_text(re.sub(r"^#(?=\w)", "", profile.read_text(), flags=re.MULTILINE))
        for path in [profile, tmp_path / profile.name]:
            assert output_of("tillite", "doctor", "--config", path, "--help").startswith("usage:")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="SKIPPED: checking the units needs systemd-analyze")
@pytest.mark.parametrize("name", ["tillite-server.service", "tillite-scheduler.service"])
def test_systemd_accepts_the_unit(root, build, tmp_path, name):
    unit = (root / f"pmd-config/systemd/{name}.in").read_text()
    (tmp_path / name).write_text(unit.replace("@bindir@", str(build / "apps")))
    assert name not in output_of("systemd-analyze", "verify", "--man=no", tmp_path / name, stderr=subprocess.STDOUT)


@needs_root
def test_launch_leaves_an_ordinary_user_with_two_capabilities(root):
    status = output_of(root / "pmd-config/tillite-launch", "--user=nobody", "--no-check", "--",
                       "cat", "/proc/self/status")
    assert re.search(r"Uid:\s+65534\s+65534", status)
    assert re.findall(r"Cap(?:Eff|Bnd):\s+0*(\w+)", status) == ["3000", "3000"]


def accept(root, network, tmp_path):
    here, there = network.hosts
    return Process(here.command(root / "pmd-config/tillite-acceptance", "--interface", "eth0", "--remote",
                                " ".join(there.command()), "--steps", 20, "--count", 200, "--logs", tmp_path))


def test_acceptance_passes_between_two_healthy_hosts(root, tmp_path):
    with Network(hosts=2, mtu=4200) as network, accept(root, network, tmp_path) as run:
        report = run.succeed(timeout=120)
        assert not run.session(), "no helper is left"
    assert len(re.findall("^passed", report, re.MULTILINE)) == 9
    assert re.search(r"write bandwidth +\d", report) and re.search(r"training +accuracy 0\.\d+", report)


def test_acceptance_fails_on_a_blocked_port(root, tmp_path):
    with Network(hosts=2, mtu=4200) as network:
        network.drop(match="udp dport 4791")
        with accept(root, network, tmp_path) as run:
            assert run.finish(timeout=120) == 1
    assert "FAILED  path out" in run.output and "UDP port 4791" in run.output
