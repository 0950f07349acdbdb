"""What docs/sparse-tables.md promises. The checks themselves are in rows_worker.py."""
import json
import pathlib
import subprocess
import sys

import pytest

from support.jobs import run_job

WORKER = [sys.executable, pathlib.Path(__file__).with_name("rows_worker.py")]
CHECKS = ["read_only_pulls_give_what_a_pull_would", "one_worker_reads_while_the_others_wait_at_a_barrier",
          "deleted_rows_start_again_with_their_state", "every_shard_counts_the_steps_of_an_async_table",
          "an_id_is_admitted_in_its_third_round_and_expires_two_rounds_later", "bad_options_are_refused"]


@pytest.mark.parametrize("workers, servers", [(2, 1), (3, 0)])
def test_the_life_of_a_row(workers, servers):
    assert run_job(WORKER + CHECKS, workers, servers).output.count(" passed") == workers * len(CHECKS)


def test_dropping_a_table_frees_its_memory():
    assert "passed" in run_job(WORKER + ["dropping_frees_the_memory"], 1, 0).output


def test_row_options_and_drops_survive_an_export_and_a_resume_on_other_servers(tmp_path):
    folder, file = tmp_path / "saved", tmp_path / "model.safetensors"
    env = {"TILLITE_CHECKPOINT_DIR": str(folder)}
    assert run_job(WORKER + ["save"], 2, 2, env=env).output.count(" passed") == 2
    assert json.loads((max(folder.glob("checkpoint-*")) / "manifest.json").read_text())["version"] == 2

    subprocess.run(["tillite", "checkpoint", "export", folder, file], check=True, timeout=60)
    data = file.read_bytes()
    header_bytes = int.from_bytes(data[:8], "little")
    header = json.loads(data[8:8 + header_bytes])
    tables = ["replaced", "trained", "trained (admission counters)"]
    assert set(header) == {"__metadata__"} | {f"{table}/{tensor}" for table in tables for tensor in ("ids", "values")}
    begin, end = (8 + header_bytes + offset for offset in header["trained/values"]["data_offsets"])
    assert header["trained/values"]["dtype"] == "BF16"
    assert end == len(data) and end - begin == header["trained/ids"]["shape"][0] * 3 * 2 > 0

    assert run_job(WORKER + ["resume"], 2, 3, env=env).output.count(" passed") == 2
