"""Checkpoints, restarts and elastic jobs. The probe checks every value that it pulls, restored ones too."""
import os
import random
import re
import signal
import time

import pytest

from support.jobs import Processes, free_address, node_pid, run_job, start_job, wait_until

FOR_EVER = ["--steps", "1000000000"]


def first_steps(output):
    return [int(step) for step in re.findall(r"worker 0 of .* starts at step (\d+)", output)]


def saved_steps(output):
    return [int(step) for step in re.findall(r"wrote checkpoint \d+, at step (\d+)", output)]


def weights(output):
    return re.search(r"worker 0 ends at step \d+ with weights (\w+)", output)[1]


@pytest.mark.parametrize("servers, flags", [(0, []), (1, ["--lcores", 3])])
def test_a_requested_checkpoint_resumes_on_another_shape_with_the_same_bits(probe, tmp_path, servers, flags):
    command = [probe, "--checkpoint-dir", tmp_path, "--steps", 9]
    whole = run_job([*command, "--save-at", 4], 2, 2)
    assert saved_steps(whole.output) == [4]
    resumed = run_job(command, 2, servers, flags)
    assert first_steps(resumed.output) == [4] and weights(resumed.output) == weights(whole.output)


def test_a_folder_that_the_timer_could_not_save_to_is_refused_at_the_start(probe):
    job = run_job([probe], flags=["--checkpoint-dir", "/proc/none", "--checkpoint-every", "1h"], check=False)
    assert job.returncode == 1 and re.search("probe: cannot use `checkpoint-dir`: .*/proc/none", job.output)


@pytest.mark.parametrize("servers", [0, 2])
def test_sigterm_saves_a_checkpoint_and_stops(probe, tmp_path, servers):
    flags = ["--checkpoint-dir", tmp_path]
    with start_job([probe, *FOR_EVER], 2, servers, flags) as job:
        job.await_output("worker 0 .* starts")
        job.await_output("worker 1 .* starts")
        job.kill(signal.SIGTERM)
        assert job.finish() == 128 + signal.SIGTERM
    assert len(re.findall("probe: .*stopped by SIGTERM", job.output)) == 2
    step, = saved_steps(job.output)
    assert first_steps(run_job([probe, "--steps", step + 2], 2, 1, flags).output) == [step]


def test_every_server_may_get_sigterm_and_twice(probe, tmp_path):
    with Processes(scheduler=free_address(), workers=1, servers=2, checkpoint_dir=tmp_path) as job:
        servers = [job.start("tillite-server", rank=rank) for rank in range(2)]
        job.start(probe, *FOR_EVER).await_output("starts")
        for server in servers * 2:
            server.kill(signal.SIGTERM)
        assert saved_steps(servers[0].succeed())
        servers[1].succeed()


def test_a_checkpoint_that_a_worker_holds_up_is_given_up_and_training_goes_on(probe, tmp_path):
    with start_job([probe, *FOR_EVER], 2, 1, ["--checkpoint-dir", tmp_path, "--checkpoint-every", "10ms",
                                              "--checkpoint-timeout", "500ms"]) as job:
        job.await_output("wrote checkpoint")
        worker = node_pid(job, "worker", 1)
        os.kill(worker, signal.SIGSTOP)
        job.await_output("given up, and any earlier one stands: .*worker")
        before = max(saved_steps(job.output))
        os.kill(worker, signal.SIGCONT)
        wait_until(lambda: max(saved_steps(job.output)) > before + 1, lambda: f"a later checkpoint:\n{job.output}")


def kill_at_random(probe, folder, kills, seed):
    """One job, whose checkpoints follow each other so closely that most kills hit one."""
    chance = random.Random(seed)
    flags = ["--checkpoint-dir", folder, "--checkpoint-every", "5ms", "--restarts", kills]
    with start_job([probe, *FOR_EVER], 2, 2, flags) as job:
        for kill in range(kills):
            if chance.random() < 0.8:
                wait_until(lambda: job.output.count("restarting the job") == kill and
                           "starts at" in job.output.rpartition("restarting the job")[2],
                           lambda: f"attempt {kill}:\n{job.output}")
            time.sleep(chance.uniform(0, 0.15))
            role, rank = chance.choice(["server", "worker"]), chance.randrange(2)
            victim = node_pid(job, role, rank)
            os.kill(victim, signal.SIGKILL)
            job.await_output(rf"{role} {rank} \(pid {victim}\) was killed by SIGKILL; restarting", timeout=10)
        wait_until(lambda: saved_steps(job.output.rpartition("restarting the job")[2]), lambda: job.output)
    assert job.output.count("restarting the job") == kills, "only the kills made it restart"
    assert "WRONG" not in job.output and "also" not in job.output
    newest = 0
    for attempt in job.output.split("restarting the job"):
        assert all(step >= newest for step in first_steps(attempt)), "the last finished checkpoint was restored"
        newest = max([newest, *saved_steps(attempt)])
    command = [probe, "--steps", newest + 300]
    assert weights(run_job(command, 2, 1, ["--checkpoint-dir", folder]).output) == \
        weights(run_job(command, 2, 2, timeout=300).output), "the same bits as a run that was never killed"
    return job.output


def test_a_few_kills_at_random_moments(probe, tmp_path):
    kill_at_random(probe, tmp_path, kills=4, seed=1)


@pytest.mark.slow
def test_100_kills_at_random_moments(probe, tmp_path):
    output = kill_at_random(probe, tmp_path, kills=100, seed=2)
    assert "is still running" not in output, "every survivor ended by itself"


def test_in_an_elastic_job_workers_leave_die_and_join(probe, tmp_path):
    stop = tmp_path / "stop"
    with Processes(scheduler=free_address(), workers=3, servers=1) as job:
        server = job.start("tillite-server", "--elastic")
        stayer, victim = [job.start(probe, "--async", "--until", stop, rank=rank) for rank in range(2)]
        job.start(probe, "--async", rank=2).succeed()
        victim.await_output("starts")
        victim.kill()
        server.await_output("worker 1 .* died.* goes on")
        replacement = job.start(probe, "--async", "--until", stop)
        replacement.await_output("worker 1 of 3.* as a replacement")
        assert "worker 7 ends at step 5" in job.start(probe, "--async", rank=7).succeed()
        stop.touch()
        for process in stayer, replacement, server:
            process.succeed()


def test_an_elastic_run_restarts_only_the_lost_worker(probe, tmp_path):
    with start_job([probe, "--async", "--until", tmp_path / "stop"], 2, 1, ["--elastic", "--restarts", 1]) as job:
        job.await_output("worker 1 .* starts")
        os.kill(node_pid(job, "worker", 1), signal.SIGKILL)
        job.await_output("worker 1 .* as a replacement")
        (tmp_path / "stop").touch()
        assert len(first_steps(job.succeed())) == 1
