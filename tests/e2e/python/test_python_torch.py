"""tillite.torch, and the two PyTorch examples."""
import pathlib
import re
import sys

import torch

from support.jobs import Process, run_job


def run_with_gloo(*arguments, servers, **variables):
    variables["GLOO_SOCKET_IFNAME"] = "lo"
    return run_job([sys.executable, *arguments], 2, servers, env=variables, timeout=180).output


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


def test_ranks_that_no_launcher_started_meet_through_their_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with Process([sys.executable, pathlib.Path(__file__).with_name("forked_ranks.py"), tmp_path / "store"]) as ranks:
        output = ranks.succeed(180)
    assert output.count("passed") == 2 and "error" not in output
