"""The cost of one table or waiting request must not grow with their number. callgrind counts instructions."""
import re
import subprocess

import pytest

GROWTH = 8


def instructions(build, out, kind, count):
    # Finding a collective is so small a part of its cost that the whole would hide its growth.
    only = ["--toggle-collect=ps_collective_open"] if kind == "collectives" else []
    run = subprocess.run(["valgrind", "-q", "--tool=callgrind", f"--callgrind-out-file={out}", *only,
                          build / "tests/e2e/bench/backlog", kind, str(count)],
                         capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return int(re.search(r"^totals: (\d+)", out.read_text(), re.M)[1])


@pytest.mark.parametrize("kind, few", [("tables", 500), ("stale-pulls", 500), ("receives", 250),
                                       ("expiring-receives", 250), ("expiring-pulls", 500), ("collectives", 4000),
                                       ("device-buffers", 500)])
def test_cost_is_proportional_to_the_backlog(build, tmp_path, kind, few):
    start_up, small, large = (instructions(build, tmp_path / "out", kind, count) for count in (1, few, GROWTH * few))
    assert 0.7 < (large - start_up) / (small - start_up) / GROWTH < 1.15
