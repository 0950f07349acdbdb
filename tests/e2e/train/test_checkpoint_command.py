"""`tillite checkpoint` and whole jobs, on a checkpoint of format version 1."""
import shutil
import subprocess

import numpy as np
import pytest

from support.jobs import run_job
from support.training import exported, read_safetensors


def checkpoint(*arguments):
    return subprocess.run(["tillite", "checkpoint", *arguments], text=True, capture_output=True, timeout=60)


@pytest.fixture
def saved(root, tmp_path):
    fixture = root / "tests/unit/checkpoint/fixtures/version-1"
    subprocess.run(["cp", "-r", "--no-preserve=mode", fixture, tmp_path / "saved"], check=True)
    return tmp_path / "saved"


def test_list_and_show_describe_a_checkpoint_dir_or_one_checkpoint(saved):
    for path in [saved, saved / "checkpoint-000001"]:
        row = checkpoint("list", path).stdout.splitlines()[1].split()
        assert row[:2] == ["1", "10"] and row[4:6] == ["4", "2"] and row[-1] == str(saved / "checkpoint-000001")
        shown = checkpoint("show", path).stdout
        assert "weights: dense float32, adamw after 3 steps, learning rate 0.0333333" in shown
        assert "embedding: sparse bfloat16, rowwise_adagrad" in shown and " 3 x 4 " in shown


def test_an_export_joins_the_shards_files(saved, tmp_path):
    shards = [read_safetensors(path) for path in sorted(saved.glob("*/shard-*"))]
    assert checkpoint("export", saved, tmp_path / "all", "--optimizer").returncode == 0
    tensors = read_safetensors(tmp_path / "all")
    assert len(tensors) == len(shards[0]) == 11
    for name in ["embedding/ids", "embedding/values", "embedding/sum", "linear/z"]:
        np.testing.assert_array_equal(tensors[name], np.concatenate([shard[name] for shard in shards]))
    # This table's first rows lie on the second shard.
    weights = np.concatenate([shard["weights/values"] for shard in reversed(shards)]).reshape(3, 4)
    np.testing.assert_array_equal(tensors["weights"], weights)

    checkpoint("export", "--table", "weights", saved, tmp_path / "some", "--table=linear")
    assert read_safetensors(tmp_path / "some").keys() == {"weights", "linear/ids", "linear/values"}


def test_damage_is_named_and_spoils_neither_other_checkpoints_nor_an_earlier_export(saved, tmp_path):
    shard = shutil.copytree(saved / "checkpoint-000001", saved / "checkpoint-000002") / "shard-0001.safetensors"
    assert checkpoint("verify", saved).returncode == 0
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    result = checkpoint("verify", saved)
    assert result.returncode == 1 and result.stdout == f"{saved}/checkpoint-000001 is whole\n"
    assert f'{shard} is damaged: tensor "weights/exp_avg_sq"' in result.stderr

    (tmp_path / "model").write_text("earlier")
    assert checkpoint("export", saved, tmp_path / "model", "--optimizer").returncode == 1
    assert (tmp_path / "model").read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2


def test_mistakes_are_explained(saved, tmp_path):
    for arguments, status, words in [
        (["list", tmp_path], 1, "holds no finished checkpoint"),
        (["verify", tmp_path / "absent"], 1, "No such file"),
        (["export", saved, tmp_path], 1, "not a plain file"),
        (["export", saved, tmp_path / "x", "--table", "wieghts"], 1, 'no table "wieghts"'),
        (["export", saved], 2, "a PATH and a FILE"),
        (["remove", saved], 2, 'no action "remove"'),
        (["list", saved, "--all"], 2, "no option --all"),
    ]:
        result = checkpoint(*arguments)
        assert result.returncode == status and words in result.stderr, result.stderr


def test_tables_that_a_resumed_job_never_opens_reach_its_next_checkpoint(build, saved):
    before = exported(saved, "--optimizer")
    run_job([build / "tests/e2e/train/replay"], workers=1, servers=3, flags=["--checkpoint-dir", saved])
    shown = checkpoint("show", saved).stdout
    assert "checkpoint-000002" in shown and "adamw after 3 steps, learning rate 0.0333333" in shown
    np.testing.assert_equal(exported(saved, "--optimizer"), before)


@pytest.mark.parametrize("file", ["manifest.json", "shard-0001.safetensors"])
def test_a_job_refuses_to_go_on_from_a_damaged_checkpoint(build, saved, file):
    damaged = saved / "checkpoint-000001" / file
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    job = run_job([build / "tests/e2e/train/replay"], flags=["--checkpoint-dir", saved], check=False)
    assert job.returncode != 0 and f"{damaged} is damaged" in job.output and "move its folder away" in job.output
    assert not (saved / "checkpoint-000002").exists()
