"""Checkpoints of whole jobs: they never stall training, keep their folder to one job, and lose nothing in silence."""
import pathlib
import re
import signal
import subprocess
import sys

import pytest
from support.jobs import Processes, free_address, node_pid, run_job, start_job
from support.training import exported

WORKER = [sys.executable, pathlib.Path(__file__).with_name("checkpoint_worker.py")]
# A checkpoint that stalled for this time-out would outlast the test.
OFTEN = ["--checkpoint-every", "20ms", "--checkpoint-timeout", "10m", "--checkpoint-keep", 1000]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoints"


def pushes_saved(checkpoint, table="a"):
    return exported(checkpoint)[table][0]


@pytest.mark.parametrize("scenario", ["two_threads", "opposite_orders"])
def test_workers_that_push_two_sync_tables_in_different_orders_are_saved_at_whole_rounds(folder, scenario):
    job = run_job([*WORKER, scenario, 15], 2, 2, ["--checkpoint-dir", folder, *OFTEN])
    assert "given up" not in job.output
    for saved in sorted(folder.glob("checkpoint-*"))[-4:]:
        assert pushes_saved(saved, "a") % 2 == 0 and pushes_saved(saved, "b") % 2 == 0


def test_a_newcomer_that_only_pulls_does_not_hold_a_checkpoint_up(folder, tmp_path):
    with Processes(scheduler=free_address(), workers=1, servers=1, elastic="on", checkpoint_dir=folder,
                   checkpoint_every="20ms", checkpoint_timeout="10m", checkpoint_keep=1000) as job:
        server = job.start("tillite-server")
        trainer = job.start(*WORKER, "train_until", tmp_path / "stop", rank=0)
        server.await_output(r"wrote checkpoint \d+, at step [1-9]\d")
        newcomer = job.start(*WORKER, "only_pull", tmp_path / "stop")
        joined = server.await_output("has joined").end()
        server.await_output(rf"\A(?s:.{{{joined}}}(.*?wrote checkpoint){{5}})")
        (tmp_path / "stop").touch()
        newcomer.succeed(), trainer.succeed()
        assert "given up" not in server.succeed()


@pytest.mark.parametrize("servers", [1, 0])
def test_a_job_with_a_timer_saves_its_final_state_and_resumes_with_more_workers(folder, servers):
    flags = ["--checkpoint-dir", folder, "--checkpoint-every", "10m"]
    run_job([*WORKER, "train_to", 5], 1, servers, flags)
    assert pushes_saved(folder) == 5
    job = run_job([*WORKER, "train_to", 8], 3, servers, flags)
    assert "the others resume at worker 0's position" in job.output
    assert pushes_saved(folder) == 5 + 3 * 3


@pytest.mark.parametrize("servers", [1, 0])
def test_a_job_whose_final_checkpoint_fails_says_so_and_fails(folder, servers):
    job = run_job([*WORKER, "train_to", 5, "spoil-folder"], 1, servers,
                  ["--checkpoint-dir", folder, "--checkpoint-every", "10m"], check=False)
    assert job.returncode != 0 and "its final checkpoint failed" in job.output


def test_a_job_with_only_a_folder_warns_if_it_ends_with_unsaved_changes(folder):
    warning = "warning: the job ends with changes that no checkpoint"
    assert warning not in run_job([*WORKER, "train_to", 5, "save"], 2, 1, ["--checkpoint-dir", folder]).output
    assert warning in run_job([*WORKER, "train_to", 6], 2, 1, ["--checkpoint-dir", folder]).output
    assert pushes_saved(folder) == 10


def test_an_unusable_folder_fails_the_job_before_it_trains(tmp_path):
    (tmp_path / "file").touch()
    job = run_job([*WORKER, "train_to", 5], flags=["--checkpoint-dir", tmp_path / "file/below"], check=False)
    assert job.returncode != 0 and "cannot use `checkpoint-dir`: cannot make the folder" in job.output


def test_a_server_that_sees_another_folder_fails_the_job_before_it_trains(folder, tmp_path):
    with Processes(scheduler=free_address(), workers=1, servers=2) as job:
        job.start("tillite-server", rank=0, checkpoint_dir=folder)
        job.start("tillite-server", rank=1, checkpoint_dir=tmp_path)
        worker = job.start(*WORKER, "train_to", 5)
        assert worker.finish() != 0 and "is not the folder that the scheduler sees" in worker.output


def test_a_table_that_one_server_refuses_fails_only_its_open_and_is_not_saved(folder):
    with Processes(scheduler=free_address(), workers=1, servers=2, elastic="on", checkpoint_dir=folder) as job:
        first = job.start("tillite-server", rank=0)
        second = job.start("tillite-server", rank=1)
        output = job.start(*WORKER, "open_too_much", second.pid).succeed()
        assert re.search(r'refused: .*server 1 .* cannot make table "a"', output), output
        first.succeed(), second.succeed()
    assert pushes_saved(folder) == 5


def test_a_second_job_in_a_folder_is_refused_and_the_first_shows_its_checkpoints_in_metrics(folder, tmp_path):
    command, flags = [*WORKER, "train_until", tmp_path / "stop"], ["--checkpoint-dir", folder, *OFTEN]
    with start_job(command, flags=flags) as first:
        first.await_output("wrote checkpoint 2")
        server = node_pid(first, "server", 0)
        second = run_job(command, flags=flags, check=False)
        assert second.returncode != 0 and f"is in use by another job (pid {server} on " in second.output
        page = subprocess.check_output(["tillite", "top", "--prometheus", str(server)], text=True)
        found = re.findall(r"^tillite_ps_(checkpoint\w+)\S* (\S+)$", page, re.MULTILINE)
        metrics = {name: float(value) for name, value in found}
        assert metrics["checkpoints_total"] >= 2 and metrics["checkpoint_failures_total"] == 0
        assert metrics["checkpoint_age_seconds"] > 0 and metrics["checkpoint_duration_seconds"] > 0
        (tmp_path / "stop").touch()
        first.succeed()
    subprocess.run(["tillite", "checkpoint", "verify", folder], check=True, capture_output=True)


@pytest.mark.parametrize("servers", [1, 0])
@pytest.mark.parametrize("spoiled", [False, True], ids=["saved", "not saved"])
def test_tillite_run_says_whether_the_save_after_sigterm_failed(folder, tmp_path, servers, spoiled):
    with start_job([*WORKER, "train_until", tmp_path / "stop"], 2, servers, ["--checkpoint-dir", folder]) as job:
        job.await_output("training")
        if spoiled:
            folder.rename(tmp_path / "moved")
            folder.touch()
        job.kill(signal.SIGTERM)
        assert job.finish() == (1 if spoiled else 143), job.output
        assert ("THE JOB WAS NOT SAVED" in job.output) == spoiled


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_sparse_table_of_one_row_takes_under_16_kib(dtype):
    output = run_job([*WORKER, "small_tables", dtype], 1, 0).output
    assert 0 < float(re.search(r"KiB for each table: (\S+)", output)[1]) < 16, output
