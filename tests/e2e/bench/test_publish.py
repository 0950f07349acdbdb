"""apps/bench/publish.py, which puts a run's figures into the pages."""
import json
import re
import subprocess
import sys

import pytest

PAGE = "Before.\n<!-- dense 4MiB -->\nstale\n<!-- end -->\n<!-- headline -->\n<!-- end -->\nAfter.\n"


def row(suite, case, system, metric, value, wrong=0):
    return dict(suite=suite, case=case, system=system, metric=metric, unit=metric, value=value, low=value - 1,
                high=value + 1, rounds=5, wrong=wrong)


def publish(root, folder, rows, page=PAGE, **kind):
    (folder / "page.md").write_text(page)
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


def test_latency_against_load_is_plotted_and_a_table_may_choose_its_metrics(root, tmp_path):
    figures = {"capacity": 1e6, "p50@10%": 2, "p99@10%": 4, "p50@90%": 8, "p99@90%": 16}
    rows = [row("load", "8-workers", system, *figure) for system in ("tillite", "tcp") for figure in figures.items()]
    run, page = publish(root, tmp_path, rows, "<!-- load p99@90% -->\n<!-- end -->")

    assert run.returncode == 0, run.stderr
    assert "| 16 (15–17) | 16 (15–17) |" in page and "p50" not in page
    assert all(text in (tmp_path / "plots/load.svg").read_text() for text in ("tillite p99", "tcp p50", "500 k"))
    run, _ = publish(root, tmp_path, rows, "<!-- load p99@90% p99@95% -->\n<!-- end -->")
    assert run.returncode == 1 and "no figures for load" in run.stderr


def test_the_page_shows_the_steady_tail_beside_the_others(root, tmp_path):
    marker = re.search(r"<!-- sparse 10M-rows .*-->", (root / "docs/performance.md").read_text())[0]
    tails = [f"{phase}-{point}" for phase in ("steady", "growth", "checkpoint") for point in ("p99", "p99.9")]
    rows = [row("sparse", "10M-rows", "tillite", metric, 10 + place)
            for place, metric in enumerate([*tails, "checkpoint-time", "time/row-at-10M", "memory/row-at-10M"])]
    run, page = publish(root, tmp_path, rows, marker + "\n<!-- end -->")

    assert run.returncode == 0, run.stderr
    assert "| steady-p99 | 10 " in page and "| steady-p99.9 | 11 " in page


def test_far_rounds_are_shown_where_near_ones_are_lacking_or_a_target_is_missed(root, tmp_path):
    rows = [row("dense", "4MiB", "tillite", "Gbit/s", 120), row("dense", "4MiB/far", "tcp", "Gbit/s", 33),
            dict(target="a 1/far: x", wanted="at least 1", measured=5, met=True),
            dict(target="b 1/far: x", wanted="at least 1", measured=0.5, met=False)]
    run, page = publish(root, tmp_path, rows, PAGE + "<!-- targets -->\n<!-- end -->")

    assert run.returncode == 0, run.stderr
    assert "| 4MiB/far | Gbit/s |  | 33 (32–34) |" in page
    assert "| b 1/far: x | at least 1 | 0.5 | **missed** |" in page and "a 1/far" not in page


def test_the_missed_targets_are_counted_and_listed_alone(root, tmp_path):
    rows = [dict(target="quick", wanted="at least 2", measured=5, met=True),
            dict(target="slow", wanted="at least 2", measured=0.5, met=False),
            dict(target="absent", wanted="at most 3", measured=None, met=False)]
    run, page = publish(root, tmp_path, rows, "<!-- missed -->\n<!-- end -->")

    assert run.returncode == 0, run.stderr
    assert "Targets met: 1 of 3." in page and "quick" not in page
    assert "| slow | at least 2 | 0.5 |\n| absent | at most 3 | — |" in page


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
