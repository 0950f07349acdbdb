"""init_process_group("tillite")."""
import pathlib
import re
import sys

import pytest

from support.jobs import Process, environment, free_address, free_port, run_job

HERE = pathlib.Path(__file__).parent
RANKS = HERE / "backend_ranks.py"


@pytest.fixture(params=["system", pytest.param("pytorch_2", marks=pytest.mark.slow)])
def python(request):
    return sys.executable if request.param == "system" else request.getfixturevalue("pytorch_2")


def run(python, worker, workers, servers, **options):
    return run_job([python, HERE / worker], workers, servers, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=300,
                   **options).output


def test_every_call_gives_what_gloo_gives(python):
    assert run(python, "backend_worker.py", 3, 0).count("all passed") == 3


@pytest.mark.slow
def test_four_ranks_beside_a_server(python):
    assert run(python, "backend_worker.py", 4, 1).count("all passed") == 4


def test_device_tensors_are_staged_in_pieces_and_in_order(python):
    output = run(python, "staging_worker.py", 2, 0, check=False)
    assert output.count("all passed") == 2
    assert re.search(r"raised: .*allreduce.*allreduce", output)


def test_under_spawn(python, tmp_path):
    with Process([python, RANKS, "spawn", tmp_path / "store"]) as ranks:
        output = ranks.succeed(180)
    assert output.count("passed") == 2 and "a job of this process alone" in output


def test_under_torchrun(python, tmp_path):
    """The port that tillite would derive from torchrun's might be in use, so the test names one."""
    # Debian's torchrun 1.13 cannot read its own defaults for -r and -t under Python 3.11.
    with Process([python, "-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1",
                  "--master_port", free_port(), "--monitor_interval", 0.1, "-r", 1, "-t", 1, "--log_dir", tmp_path,
                  RANKS, "torchrun", "env"],
                 env=environment(scheduler=free_address(), servers=0)) as ranks:
        assert ranks.succeed(180).count("passed") == 2


def test_in_slurms_environment(python, tmp_path):
    step = environment(scheduler=free_address(), servers=0) | dict(SLURM_NTASKS="2", SLURM_STEP_ID="0")
    command = [python, RANKS, "srun", tmp_path / "store"]
    with Process(command, env=step | {"SLURM_PROCID": "0"}) as first, \
            Process(command, env=step | {"SLURM_PROCID": "1"}) as second:
        assert "passed" in first.succeed(180) and "passed" in second.succeed(180)


@pytest.mark.parametrize("fault, errors, pattern", [
    ("mismatched", 2, "allreduce.*broadcast|broadcast.*allreduce"), ("killed", 1, "worker 1.*died"),
    ("gone", 1, "worker 1|rank 1")])
def test_a_fault_raises_on_every_rank_that_is_left(python, tmp_path, fault, errors, pattern):
    with Process([python, RANKS, "fork", tmp_path / "store", fault]) as ranks:
        output = ranks.succeed(180)
    assert len(re.findall(f"raised: .*(?:{pattern})", output)) == errors, output
