"""Where DPDK is absent or too old, tillite builds and runs without that back end, and says so."""
import json
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

from support.jobs import Process


def run(*command, **variables):
    with Process(command, env=os.environ | {name: str(value) for name, value in variables.items()}) as process:
        process.finish(timeout=600)
    return process


def pkg_config(*arguments):
    return subprocess.run(["pkg-config", *arguments], check=True, text=True, capture_output=True).stdout.strip()


def configure(root, folder, dpdk_version, *options):
    """`meson setup`, with this host's libraries but the given version of DPDK, which has no headers, or with none."""
    packages = folder / "pkgconfig"
    packages.mkdir()
    for place in pkg_config("--variable", "pc_path", "pkg-config").split(":"):
        for file in pathlib.Path(place).glob("*.pc"):
            if not file.name.startswith("libdpdk") and not (packages / file.name).exists():
                (packages / file.name).symlink_to(file)
    if dpdk_version:
        (packages / "libdpdk.pc").write_text(f"Name: DPDK\nDescription: DPDK\nVersion: {dpdk_version}\n")
    return run("meson", "setup", folder / "build", root, "-Dbuildtype=plain", *options,
               PKG_CONFIG_LIBDIR=packages, PKG_CONFIG_PATH="")


def test_without_dpdk_meson_says_so_and_no_target_uses_it(root, tmp_path):
    setup = configure(root, tmp_path, None)
    assert setup.returncode == 0 and "the mlx5 and custom profiles and telemetry will not work" in setup.output
    targets = json.loads((tmp_path / "build/meson-info/intro-targets.json").read_text())
    sources = {file for target in targets for group in target["target_sources"] for file in group.get("sources", [])}
    assert str(root / "stack/port/shm/port.c") in sources
    assert not [file for file in sources if file.endswith(".c") and "<rte_" in pathlib.Path(file).read_text()]


def test_an_old_dpdk_is_refused_if_the_back_end_is_asked_for(root, tmp_path):
    setup = configure(root, tmp_path, "21.11.9", "-Ddpdk=enabled")
    assert setup.returncode != 0 and "21.11.9" in setup.output and ">=22.11" in setup.output, setup.output


def test_a_build_with_an_old_dpdk_runs_jobs_and_explains_what_it_lacks(root, tmp_path):
    setup = configure(root, tmp_path, "21.11.9", "-Dtests=false", "-Dbench=disabled", "-Dpython=disabled")
    assert setup.returncode == 0 and "the mlx5 and custom profiles and telemetry will not work" in setup.output
    apps = tmp_path / "build/apps"
    ninja = run("ninja", "-C", apps.parent, "apps/tillite", "apps/tillite-server", "apps/examples/push_pull")
    assert ninja.returncode == 0, ninja.output

    job = run(apps / "tillite", "run", "-w", 2, "--", apps / "examples/push_pull")
    assert job.returncode == 0 and "weight 0.500, loss 0.125" in job.output, job.output
    job = run(apps / "tillite", "run", "--telemetry", "--", apps / "examples/push_pull")
    assert job.returncode != 0 and "install DPDK 22.11 or later" in job.output, job.output


@pytest.fixture
def without_dpdk(tmp_path):
    """A command's prefix. It runs in a mount namespace from whose library folder DPDK has been deleted."""
    script = """
        mount -t tmpfs tmpfs "$1"; mkdir "$1/upper" "$1/work"
        mount -t overlay overlay -o "lowerdir=$0,upperdir=$1/upper,workdir=$1/work" "$0"
        rm -r "$0"/librte_* "$0"/dpdk
        shift; exec "$@"
    """
    (tmp_path / "overlay").mkdir()
    prefix = ["unshare", "--mount", "sh", "-ec", script, pkg_config("--variable", "libdir", "libdpdk"),
              tmp_path / "overlay"]
    if (trial := run(*prefix, "true")).returncode:
        pytest.skip(f"SKIPPED: DPDK cannot be hidden here, which needs root and overlayfs: {trial.output}")
    return prefix


def test_the_wheel_has_the_back_end_and_runs_a_job_without_it(root, build, tmp_path, without_dpdk):
    site = tmp_path / "site"
    pip = run(sys.executable, "-B", "-m", "pip", "install", "--no-index", "--no-deps", "--no-cache-dir",
              "--target", site, "--config-settings", f"build-dir={build}", root)
    assert pip.returncode == 0, pip.output
    tillite, script = site / "bin/tillite", shutil.copy(root / "apps/examples/tables.py", tmp_path)

    def job(prefix, *flags):
        return run(*prefix, tillite, "run", "-w", 2, *flags, "--", sys.executable, script, PYTHONPATH=site)

    for result in job(without_dpdk), job([], "--telemetry"):
        assert result.returncode == 0 and "weight 0.500, sevens 4" in result.output, result.output
    refused = job(without_dpdk, "--telemetry")
    assert refused.returncode != 0 and "install DPDK 22.11 or later" in refused.output, refused.output
    assert "librte_" in refused.output, "it names the library that is missing"
