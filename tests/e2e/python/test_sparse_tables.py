"""What docs/sparse-tables.md promises. The checks themselves are in rows_worker.py."""
import pathlib
import sys

import pytest

from support.jobs import run_job

WORKER = [sys.executable, pathlib.Path(__file__).with_name("rows_worker.py")]
CHECKS = ["read_only_pulls_give_what_a_pull_would", "one_worker_reads_while_the_others_wait_at_a_barrier"]


@pytest.mark.parametrize("workers, servers", [(2, 1), (3, 0)])
def test_the_life_of_a_row(workers, servers):
    assert run_job(WORKER + CHECKS, workers, servers).output.count(" passed") == workers * len(CHECKS)
