"""The simulator's failover tests at full width. `./dev test unit` runs a sample of the same."""
import os
import subprocess

import pytest


def run_simulator(build, tests, runs):
    command = [build / "tests/sim/ps/failover/test-failover", "--filter", tests]
    done = subprocess.run(command, env=os.environ | {"SIM_RUNS": str(runs)}, capture_output=True, text=True,
                          timeout=7200, check=False)
    assert done.returncode == 0 and "Tested: 0 " not in done.stderr, done.stderr


@pytest.mark.slow
def test_a_death_at_every_frame(build):
    run_simulator(build, "every_frame/*", runs=1_000_000)


@pytest.mark.slow
def test_seeded_campaigns(build):
    run_simulator(build, "campaigns/*", runs=os.environ.get("SIM_RUNS", 2000))
