"""Importing safetensors files, and incremental checkpoints, in whole jobs."""
import pathlib
import subprocess
import sys

from support.jobs import run_job

WORKER = [sys.executable, pathlib.Path(__file__).with_name("import_worker.py")]
VALUES = """
import sys, tillite
for name, table in sorted(tillite.read_checkpoint(sys.argv[1]).items()):
    sys.stdout.buffer.write(name.encode() + b"".join(map(bytes, table if isinstance(table, tuple) else [table])))
"""


def checkpoint(*arguments):
    return subprocess.run(["tillite", "checkpoint", *arguments], text=True, capture_output=True, timeout=60)


def test_training_goes_on_from_an_export_with_the_same_bits_whether_a_worker_or_the_command_imports_it(tmp_path):
    def train(folder, servers, *arguments):
        run_job([*WORKER, "train", *arguments], 1, servers, ["--checkpoint-dir", tmp_path / folder])
        return subprocess.check_output([sys.executable, "-c", VALUES, tmp_path / folder])

    early = train("first", 2, "123")
    assert checkpoint("export", tmp_path / "first", tmp_path / "file", "--optimizer").returncode == 0
    expected = train("first", 1, "45")
    assert expected != early and train("by-worker", 3, "45", tmp_path / "file") == expected
    assert "adam after 3 steps" in checkpoint("import", tmp_path / "file", tmp_path / "by-command").stdout
    assert train("by-command", 2, "45") == expected


def test_plain_tensors_are_converted_and_bad_files_are_explained_and_change_nothing(tmp_path):
    run_job([*WORKER, "plain", tmp_path], 1, 2)


def test_a_job_writes_small_deltas_goes_on_with_them_on_other_shards_and_names_a_damaged_ancestor(tmp_path):
    folder = tmp_path / "saved"
    flags = ["--checkpoint-dir", folder, "--checkpoint-incremental"]
    run_job([*WORKER, "change_a_little", "first"], 1, 2, flags)
    run_job([*WORKER, "change_a_little", "resumed"], 1, 3, flags)
    assert checkpoint("list", folder).stdout.count("(changes since ") == 4
    assert checkpoint("verify", folder).stdout.count("is whole") == 5
    assert checkpoint("export", folder / "checkpoint-000005/.", tmp_path / "file").returncode == 0

    shard = folder / "checkpoint-000004/shard-0001.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert checkpoint("verify", folder).stderr.count(f"{shard} is damaged") == 2
    job = run_job([*WORKER, "change_a_little", "resumed"], 1, 1, flags, check=False)
    assert job.returncode and f"{shard} is damaged" in job.output and "with any that build on it" in job.output
    for name in ("checkpoint-000004", "checkpoint-000005"):
        (folder / name).rename(tmp_path / name)
    run_job([*WORKER, "change_a_little", "resumed"], 1, 0, flags)
