"""The `tillite` package on NumPy arrays. The checks themselves are in numpy_worker.py."""
import pathlib
import signal
import sys

import pytest

from support.jobs import Processes, free_address, run_job

WORKER = [sys.executable, pathlib.Path(__file__).with_name("numpy_worker.py")]
CHECKS = ["dense_tables", "sparse_tables", "collectives", "bad_arguments", "dropped_requests_keep_their_arrays",
          "threads_run_while_one_waits", "ctrl_c_ends_a_wait", "a_forked_child_is_refused",
          "transposed_arrays_are_refused", "errors_use_python_names", "registered_arrays_are_kept"]


@pytest.mark.parametrize("workers, servers", [(2, 2), (3, 0)])
def test_tables_collectives_and_misuse(workers, servers):
    assert run_job(WORKER + CHECKS, workers, servers).output.count(" passed") == workers * len(CHECKS)


def test_a_checkpoint_is_read_and_resumed_on_other_servers(tmp_path):
    first, second = (run_job(WORKER + ["checkpoints"], 2, servers, env={"TILLITE_CHECKPOINT_DIR": str(tmp_path)}).output
                     for servers in (2, 1))
    assert "restored False at None" in first and "saved 2" in first
    assert "restored True at b'step one'" in second and "saved 4" in second


def test_a_newcomer_pulls_whole_rounds_from_two_servers_while_training_goes_on():
    with Processes(scheduler=free_address(), workers=1, servers=2, elastic="on") as job:
        for rank in range(2):
            job.start("tillite-server", rank=rank)
        trainer = job.start(*WORKER, "a_newcomer_pulls_whole_rounds")
        trainer.await_output("training")
        newcomer = job.start(*WORKER, "a_newcomer_pulls_whole_rounds")
        assert newcomer.finish() == 0, newcomer.output
        assert trainer.finish() == 0, trainer.output


def pair(job, check):
    return [job.start(*WORKER, check, rank=rank) for rank in (0, 1)]


def test_an_uncaught_exception_reaches_the_other_workers():
    with Processes(scheduler=free_address(), workers=2, servers=0) as job:
        waiting, raising = pair(job, "one_worker_raises")
        assert raising.finish() == 1
        waiting.finish()
        assert "the data is gone" in waiting.output


def test_in_an_elastic_job_an_uncaught_exception_drops_one_worker_alone():
    with Processes(scheduler=free_address(), workers=2, servers=1, elastic="on") as job:
        server = job.start("tillite-server")
        steady, raising = pair(job, "one_worker_raises_alone")
        assert raising.finish() == 1
        assert "one_worker_raises_alone passed" in steady.succeed()
        assert "failed: OSError: the data is gone" in server.succeed()


def test_a_failing_exit_does_not_wait_for_the_others_to_leave_its_shard():
    with Processes(scheduler=free_address(), workers=2, servers=0) as job:
        busy, exiting = pair(job, "one_worker_exits")
        assert exiting.finish() == 3
        busy.await_output("busy")
        busy.kill(signal.SIGINT)
        busy.await_output("one_worker_exits passed")


def test_an_exit_without_closing_is_explained_in_python_terms():
    with Processes(scheduler=free_address(), workers=2, servers=0) as job:
        pair(job, "one_worker_skips_closing")[0].await_output("one_worker_skips_closing passed")


def test_a_deadline_raises_timeout():
    with Processes(scheduler=free_address(), workers=2, servers=0) as job:
        pair(job, "a_deadline_passes")[0].await_output("a_deadline_passes passed")


def test_ctrl_c_in_a_barrier_ends_the_program():
    with Processes(scheduler=free_address(), workers=2, servers=0) as job:
        waiting, _ = pair(job, "stuck_in_a_barrier")
        waiting.await_output("waiting")
        waiting.kill(signal.SIGINT)
        assert waiting.finish() == -signal.SIGINT and "KeyboardInterrupt" in waiting.output


def test_ctrl_c_while_joining_ends_the_program():
    with Processes(scheduler=free_address(), workers=2, servers=0) as job:
        alone = job.start(*WORKER, rank=0)
        alone.await_output("joining")
        alone.kill(signal.SIGINT)
        assert alone.finish() == -signal.SIGINT


def test_a_misspelt_setting_is_named():
    with Processes() as job:
        worker = job.start(sys.executable, "-c", "import tillite; tillite.Job(checkpoint_dri='x')")
        assert worker.finish() == 1 and "InvalidArgument" in worker.output and "checkpoint-dir" in worker.output
