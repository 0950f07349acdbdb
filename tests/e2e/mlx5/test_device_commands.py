"""The demo and the acceptance run on the software device."""
import re
import shlex

import pytest

from support.jobs import Process


def run_demo(root, build, *arguments):
    private = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with Process([*private, "env", f"PYTHONPATH={root}/tests", "python3", root / "tests/mlx5_device/demo.py", build,
                  "--idx", "/usr/share/datasets/fashion-mnist", *arguments]) as demo:
        return demo.succeed(timeout=120)


@pytest.mark.parametrize("arguments, least", [(["--steps", 50], 0.5), pytest.param([], 0.85, marks=pytest.mark.slow)])
def test_the_demo_trains(mlx5, root, build, arguments, least):
    mlx5.network(hosts=0)  # Skips where there are no namespaces.
    output = run_demo(root, build, *arguments)
    assert float(re.findall(r"accuracy (0\.\d{4})$", output, re.MULTILINE)[-1]) >= least
    assert output.count("mlx5 profile on eth0") == 3 and re.search(r"[1-9][\d,]* for lcore 1", output)


def test_acceptance_passes_every_network_step_and_writes_a_report(mlx5, root, tmp_path):
    here, there = map(mlx5.card, mlx5.network().hosts)
    for card in here, there:
        card.hide_speed()
    remote = tmp_path / "remote"
    remote.write_text(f'#!/bin/sh\nexec {shlex.join(there.command())} "$@"\n')
    remote.chmod(0o755)
    with Process(here.command("env", "TILLITE_TOKEN=not-for-the-report", root / "pmd-config/tillite-acceptance",
                              "--interface", "eth0", "--remote", remote, "--steps", 20, "--count", 200,
                              "--logs", tmp_path / "logs")) as run:
        # Hosts without hugepages are rightly not accepted.
        assert run.finish(timeout=120) == 1
    assert re.findall(r"^FAILED  (.*?)  ", run.output, re.MULTILINE) == ["this host", "the other host"], run.output
    assert len(re.findall("^passed", run.output, re.MULTILINE)) == 7
    assert min(card.counters()["rx_frames"] for card in (here, there)) > 1000

    report = (tmp_path / "logs/report.txt").read_text()
    assert f"{tmp_path}/logs/report.txt" in run.output and "not-for-the-report" not in report
    for fact in ["PCI 0000:3b:00.0, 0x15b3:0x101d, driver mlx5_core", "firmware software", "TILLITE_PROFILE=mlx5"]:
        assert report.count(fact) == 2, f"{fact} for each host in:\n{report}"
    assert "--no-huge" in report and re.search(r"^passed  write bandwidth +\d", report, re.MULTILINE)
