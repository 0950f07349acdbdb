"""tillite.torch, and the two PyTorch examples."""
import pathlib
import re
import sys

import pytest
import torch

from support.jobs import Process, run_job

HERE = pathlib.Path(__file__).parent


def run_with_gloo(*arguments, servers, workers=2, python=sys.executable, **variables):
    variables["GLOO_SOCKET_IFNAME"] = "lo"
    return run_job([python, *arguments], workers, servers, env=variables, timeout=180).output


def test_ddp_reaches_the_same_weights_with_the_hook_as_with_gloo(root, tmp_path):
    command = [root / "apps/examples/ddp.py", "--steps", 30, "--loaders", 2, "--save"]
    output = run_with_gloo(*command, tmp_path / "hook", servers=0)
    run_with_gloo(*command, tmp_path / "gloo", "--gloo", servers=0)
    torch.testing.assert_close(torch.load(tmp_path / "hook"), torch.load(tmp_path / "gloo"))
    assert float(re.search(r"accuracy (\S+)", output)[1]) > 0.6


def test_a_served_embedding_matches_a_local_one_step_for_step(root):
    output = run_job([sys.executable, root / "apps/examples/embedding.py"], 2, 2, timeout=180).output
    assert "50 steps match nn.Embedding" in output


def test_tensors_optimizers_bags_and_state_dicts(tmp_path):
    worker = pathlib.Path(__file__).with_name("torch_worker.py")
    assert run_with_gloo(worker, servers=1, TILLITE_CHECKPOINT_DIR=str(tmp_path)).count("all passed") == 2


def check_guards_and_restart(folder, **options):
    for run in ("first", "resumed"):
        output = run_with_gloo(HERE / "embedding_worker.py", run, servers=1, TILLITE_CHECKPOINT_DIR=str(folder),
                               **options)
        assert output.count("all passed") == 2


def test_one_loop_trains_both_kinds_of_embedding_alike_under_each_feature():
    assert run_with_gloo(HERE / "parity_worker.py", servers=2).count("all passed") == 2


def test_an_embedding_refuses_what_would_go_wrong_and_survives_a_restart(tmp_path):
    check_guards_and_restart(tmp_path)


def check_collection(folder, **options):
    output = run_with_gloo(HERE / "collection_worker.py", servers=1, TILLITE_CHECKPOINT_DIR=str(folder), **options)
    assert output.count("all passed") == 2


def test_a_collection_trains_as_plain_bags_do_with_and_without_prefetching(tmp_path):
    check_collection(tmp_path)


@pytest.mark.slow
def test_pytorch_2(pytorch_2, tmp_path):
    for workers in (1, 3):
        output = run_with_gloo(HERE / "parity_worker.py", servers=2, workers=workers, python=pytorch_2)
        assert output.count("all passed") == workers and "SKIPPED" not in output
    check_guards_and_restart(tmp_path / "guards", python=pytorch_2)
    output = run_with_gloo(HERE / "torch_worker.py", servers=1, python=pytorch_2,
                           TILLITE_CHECKPOINT_DIR=str(tmp_path / "tensors"))
    assert output.count("all passed") == 2


@pytest.mark.slow
def test_a_collection_on_pytorch_2(pytorch_2, tmp_path):
    check_collection(tmp_path, python=pytorch_2)


def test_ranks_that_no_launcher_started_meet_through_their_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with Process([sys.executable, pathlib.Path(__file__).with_name("forked_ranks.py"), tmp_path / "store"]) as ranks:
        output = ranks.succeed(180)
    assert output.count("passed") == 2 and "error" not in output
