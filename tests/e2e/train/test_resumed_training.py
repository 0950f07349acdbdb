"""Training that is killed, and goes on from a checkpoint."""
import contextlib
import os
import re
import signal

import numpy as np
import pytest

from support.jobs import node_pid, run_job, start_job
from support.training import accuracy, exported, write_idx, write_libsvm


@pytest.fixture(scope="module", params=["dense", "sparse"])
def command(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    if request.param == "dense":
        data = ["--idx", write_idx(folder, 1000, 100), "--hidden", 16]
    else:
        data = ["--libsvm", *write_libsvm(folder, [5, 7], train_count=1000)]
        data.insert(2, "--test")
    return ["tillite-train", *data, "--batch", 9, "--epochs", 8, "--deterministic"]


def trained(checkpoints):
    """Without the rows that only the test set pulled, which a late checkpoint on the timer may hold."""
    tensors = exported(checkpoints, "--optimizer")
    pushed = tensors["weights/n"][:, 0] > 0 if "weights/n" in tensors else ...
    return {name: tensor[pushed] for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    checkpoints = tmp_path_factory.mktemp("unbroken") / "out"
    job = run_job(command, 3, 1, ["--checkpoint-dir", checkpoints])
    return accuracy(job.output), trained(checkpoints)


def assert_same_bits(job, checkpoints, unbroken):
    tensors = trained(checkpoints)
    assert accuracy(job.output) == unbroken[0] and tensors.keys() == unbroken[1].keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(tensor.view("u4"), unbroken[1][name].view("u4"), name)


@pytest.mark.parametrize("victim", [("worker", 2), ("server", 0)], ids=["worker", "server"])
def test_a_job_that_loses_a_node_restarts_and_ends_with_the_same_bits(command, unbroken, tmp_path, victim):
    # On a slow disk, so short a job can outrun its first checkpoint and the kill.
    for attempt in range(10):
        checkpoints = tmp_path / f"out{attempt}"
        flags = ["--checkpoint-dir", checkpoints, "--checkpoint-every", "10ms", "--restarts", 1]
        with start_job(command, 3, 2, flags) as job:
            pid = node_pid(job, *victim)
            job.await_output(r"wrote checkpoint \d+, at step [1-9]")
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            job.succeed(timeout=120)
        assert_same_bits(job, checkpoints, unbroken)
        if re.search(r"resuming after step .*\nepoch ", job.output, re.DOTALL):
            return
    pytest.fail(f"no kill came in mid-training:\n{job.output}")


def test_a_job_resumes_in_mid_epoch_on_other_servers_with_the_same_bits(command, unbroken, tmp_path):
    flags = ["--checkpoint-dir", tmp_path / "out"]
    run_job([*command, "--steps", 750], 3, 3, flags)
    refused = run_job([*command, "--batch", 10], 3, 1, flags, check=False)
    assert refused.returncode != 0 and "the checkpoint has 1000 in batches of 9" in refused.output
    job = run_job(command, 3, 1, [*flags, "--lcores", 2])
    assert "resuming after step 750\n" in job.output
    assert_same_bits(job, tmp_path / "out", unbroken)
