"""apps/bench/publish.py, which puts a run's figures into the pages."""
import json
import subprocess
import sys

import pytest

PAGE = "Before.\n<!-- dense 4MiB -->\nstale\n<!-- end -->\n<!-- headline -->\n<!-- end -->\nAfter.\n"


def row(suite, case, system, metric, value, wrong=0):
    return dict(suite=suite, case=case, system=system, metric=metric, unit=metric, value=value, low=value - 1,
                high=value + 1, rounds=5, wrong=wrong)


def publish(root, folder, rows, **kind):
    (folder / "page.md").write_text(PAGE)
    first = dict(machine="M", short=False) | kind
    (folder / "run").write_text("".join(json.dumps(line) + "\n" for line in [first, *rows]))
    run = subprocess.run([sys.executable, root / "apps/bench/publish.py", folder / "run", folder / "page.md"],
                         capture_output=True, text=True, timeout=120)
    return run, (folder / "page.md").read_text()


def test_tables_and_plots_are_redrawn_and_the_prose_stays(root, tmp_path):
    speeds = {"tillite": 120, "zeromq": 30, "tcp": 60}
    rows = [row("dense", "4MiB", system, "Gbit/s", value) for system, value in speeds.items()]
    rows += [row("dense", "4MiB/far", "tillite", "Gbit/s", 77), row("latency", "64B", "tillite", "p99", 2)]
    run, page = publish(root, tmp_path, rows)

    assert run.returncode == 0, run.stderr
    assert page.startswith("Before.\n") and page.endswith("After.\n") and "stale" not in page and "77" not in page
    assert "| 4MiB | Gbit/s | 120 (119–121) | 30 (29–31) | 60 (59–61) |" in page
    assert "ZeroMQ: 30 (4×)" in page
    assert "4 MiB" in (tmp_path / "plots/throughput.svg").read_text()
    assert "99%" in (tmp_path / "plots/latency.svg").read_text()


def test_the_headline_shows_both_sides_with_wins_and_losses(root, tmp_path):
    rows = [row("dense", "4MiB", system, "Gbit/s", value) for system, value in dict(tillite=8, zeromq=2, tcp=4).items()]
    rows += [row("network", "4MiB@1500", "tillite", "Gbit/s", 30), row("network", "4MiB@1500", "tcp", "Gbit/s", 40),
             row("network", "allreduce-4MiB", "tillite", "p50", 5), row("network", "allreduce-4MiB", "gloo", "p50", 15)]
    run, page = publish(root, tmp_path, rows)

    assert run.returncode == 0, run.stderr
    assert ("| **Across a network** |  |  |\n"
            "| 4 MiB push, Gbit/s | 30 | busy-polled TCP: 40 (0.75×) |\n"
            "| 4 MiB allreduce from PyTorch, µs | 5 | Gloo: 15 (3×) |\n"
            "| **Within a host** |  |  |\n"
            "| 4 MiB push, Gbit/s | 8 | ZeroMQ: 2 (4×); busy-polled TCP: 4 (2×) |\n") in page


@pytest.mark.parametrize("kind, case, wrong", [({"short": True}, "4MiB", 0), ({"narrowed": True}, "4MiB", 0),
                                               ({}, "4MiB", 1), ({}, "vgg16", 0)])
def test_a_short_partial_or_wrong_run_is_not_published(root, tmp_path, kind, case, wrong):
    run, page = publish(root, tmp_path, [row("dense", case, "tillite", "Gbit/s", 120, wrong)], **kind)
    assert run.returncode == 1 and "not published" in run.stderr
    assert page == PAGE
