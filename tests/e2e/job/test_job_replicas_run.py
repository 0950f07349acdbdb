"""`tillite run --replicas 2`: servers and the scheduler are killed, and no update is lost or repeated."""
import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
from replicated import FLAGS, WORKERS, Ledger, await_backups, metrics, shards

from support.jobs import Process, node_pid, run_job, start_job, wait_until
from support.training import FASHION, accuracy

FOR_EVER = ["--steps", "1000000000"]


def server_pids(job, ranks):
    return [node_pid(job, "server", rank) for rank in ranks]


def kill_and_await_restart(job, role, rank=0):
    victim = node_pid(job, role, rank)
    os.kill(victim, signal.SIGKILL)
    job.await_output(rf"\(pid {victim}\) was killed by SIGKILL; starting it again")


def finish(job, ledger):
    ledger.await_progress(job)
    for rank in range(WORKERS):
        os.kill(node_pid(job, "worker", rank), signal.SIGTERM)
    assert "restarting the job" not in job.succeed(60)
    assert not job.session()
    ledger.audit()


def kill_a_server_at_random(build, folder, seed):
    chance = random.Random(seed)
    servers, lcores, restarts = chance.choice([2, 3]), chance.choice([1, 1, 2]), chance.choice([0, 1])
    ledger = Ledger(build, folder)
    flags = [*ledger.flags, "--lcores", lcores, "--restarts", restarts]
    with start_job(ledger.command, WORKERS, servers, flags) as job:
        victim = node_pid(job, "server", chance.randrange(servers))
        job.await_output("is ready", timeout=60)
        time.sleep(chance.uniform(0, 0.2))
        os.kill(victim, signal.SIGKILL)
        job.await_output(rf"\(pid {victim}\) was killed by SIGKILL{'; starting it again' * restarts}$")
        # The job may thus end while backups are being made.
        time.sleep(chance.uniform(0, 0.1))
        finish(job, ledger)


@pytest.mark.parametrize("seed", range(5))
def test_a_server_killed_at_a_random_moment_leaves_exact_values(build, tmp_path, seed):
    kill_a_server_at_random(build, tmp_path, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 200))
def test_100_jobs_with_a_random_kill(build, tmp_path, seed):
    kill_a_server_at_random(build, tmp_path, seed)


def train_and_lose_each_server(epochs):
    """The job's output, or None if it was over before the third loss."""
    with start_job(["tillite-train", "--idx", FASHION, "--epochs", epochs], 2, 3, [*FLAGS, "--restarts", 3]) as job:
        try:
            pids = server_pids(job, range(3))
            wait_until(lambda: any(name.startswith("ps_table_steps") and steps for name, steps in
                                   metrics(pids[0]).items()), lambda: f"training to start:\n{job.output}", timeout=120)
            for rank in range(3):
                await_backups(server_pids(job, range(3)), 6, job)
                kill_and_await_restart(job, "server", rank)
        except (AssertionError, OSError):
            if "\naccuracy" not in job.output:
                raise
        output = job.succeed(timeout=600)
    return output if re.search("(starting it again.*){3}^epoch", output, re.DOTALL | re.MULTILINE) else None


def test_a_job_that_loses_each_of_its_three_servers_trains_fashion_mnist():
    output = train_and_lose_each_server(epochs=2) or train_and_lose_each_server(epochs=10)
    assert output and "restarting the job" not in output and accuracy(output) >= 0.85


def test_the_scheduler_is_started_again_even_without_restarts(ledger):
    with start_job(ledger.command, WORKERS, 2, ledger.flags) as job:
        ledger.await_progress(job)
        kill_and_await_restart(job, "scheduler")
        finish(job, ledger)


def test_sigterm_just_after_the_schedulers_death_still_saves_the_job(ledger):
    with start_job(ledger.command, WORKERS, 2, ledger.flags) as job:
        ledger.await_progress(job)
        kill_and_await_restart(job, "scheduler")
        job.kill(signal.SIGTERM)
        assert job.finish(60) == 128 + signal.SIGTERM and "wrote checkpoint 1" in job.output, job.output


def test_a_job_ends_although_a_lost_server_hangs(ledger):
    with start_job(ledger.command, WORKERS, 2, [*ledger.flags, "--failover-timeout", "5s"]) as job:
        ledger.await_progress(job)
        os.kill(node_pid(job, "server", 1), signal.SIGSTOP)
        finish(job, ledger)


def test_an_operator_adds_a_server_and_drains_another(ledger, tmp_path):
    here = ["--runtime-dir", tmp_path]

    def drain(*arguments):
        with Process(["tillite", "drain", *here, *arguments]) as command:
            return command.finish(60), command.output

    with start_job(ledger.command, WORKERS, 2, [*ledger.flags, *here, "--restarts", 1]) as job:
        command = job.await_output("to add a server to this job: (.*)")[1]
        ledger.await_progress(job)
        status, refusal = drain(0)
        assert status == 1 and "fewer than 2" in refusal, refusal
        with Process(command.split()) as added:
            await_backups([*server_pids(job, range(2)), added.pid], 4, job)
            assert drain(7)[0] == 1 and drain(0, "--token", "wrong", "--config", command.split()[-1])[0] == 1
            assert drain(0) == (0, "server 0 has left the job\n")
            pids = [node_pid(job, "server", 1), added.pid]
            await_backups(pids, 4, job)
            assert {(shard["primary"], shard["backup"]) for pid in pids for shard in shards(pid)} == {(1, 2), (2, 1)}
            finish(job, ledger)
            added.succeed()
    assert "starting it again" not in job.output


def test_drain_does_not_choose_between_two_jobs(tmp_path):
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            job = stack.enter_context(start_job(["sleep", 100], 1, 2, [*FLAGS, "--runtime-dir", tmp_path]))
            job.await_output("to add a server")
        drain = stack.enter_context(Process(["tillite", "drain", "--runtime-dir", tmp_path, 0]))
        assert drain.finish() == 2 and f"--config {tmp_path}/tillite-run-" in drain.output


@pytest.mark.parametrize("arguments, message", [("", "give the rank"), ("one", 'not "one"'), ("-1", 'not "-1"'),
                                                ("1 --tokn x", "--token")])
def test_drain_explains_mistakes(arguments, message):
    with Process(["tillite", "drain", *arguments.split()]) as drain:
        assert drain.finish() == 2 and message in drain.output


def ends_like_an_undisturbed_job(probe, checkpoints, step):
    command = [probe, "--steps", step + 3]
    resumed, whole = run_job(command, 2, 1, ["--checkpoint-dir", checkpoints]), run_job(command, 2, 1, timeout=300)
    assert f"starts at step {step}" in resumed.output
    assert len(set(re.findall(r"with weights (\w+)", resumed.output + whole.output))) == 1


def saved_steps(output):
    return [int(step) for step in re.findall(r"wrote checkpoint \d+, at step (\d+)", output)]


def test_checkpoints_go_on_across_a_failover_and_restore_the_same_bits(probe, tmp_path):
    flags = [*FLAGS, "--checkpoint-dir", tmp_path, "--checkpoint-every", "5ms", "--checkpoint-incremental"]
    with start_job([probe, *FOR_EVER], 2, 3, flags) as job:
        job.await_output(r"wrote checkpoint \d+, at step [1-9]")
        os.kill(node_pid(job, "server", 0), signal.SIGKILL)
        job.await_output(r"(?s)killed by SIGKILL(.*wrote checkpoint){3}")
        job.kill(signal.SIGTERM)
        assert job.finish(60) == 128 + signal.SIGTERM, job.output
    ends_like_an_undisturbed_job(probe, tmp_path, saved_steps(job.output)[-1])


def test_losing_both_copies_falls_back_to_the_checkpoint_and_says_so(probe, tmp_path):
    with start_job([probe, *FOR_EVER, "--save-at", 5], 2, 2, [*FLAGS, "--checkpoint-dir", tmp_path, "--restarts", 1]) \
            as job:
        job.await_output("wrote checkpoint 1, at step 5")
        pids = server_pids(job, range(2))
        for number in signal.SIGSTOP, signal.SIGKILL:
            for pid in pids:
                os.kill(pid, number)
        job.await_output(r"(?s)restarting the job \(1 of 1\).*starts at step 5")
    assert len(re.findall("probe: .*both its copies are gone.* resumes from checkpoint 1", job.output)) == 2, job.output


def test_a_worker_that_fails_ends_the_job_and_no_server_is_started_again(probe):
    job = run_job([probe, "--quit-at", 2], 1, 2, [*FLAGS, "--restarts", 1], check=False)
    assert job.returncode == 1 and job.output.count("restarting the job") == 1
    assert "starting it again" not in job.output


def test_an_elastic_job_gets_a_worker_back_while_it_is_short_of_a_server(probe, tmp_path):
    flags = [*FLAGS, "--elastic", "--restarts", 1]
    with start_job([probe, "--async", "--until", tmp_path / "stop"], 2, 3, flags) as job:
        job.await_output("worker 1 .* starts")
        kill_and_await_restart(job, "server", 0)
        await_backups(server_pids(job, range(3)), 6, job)
        os.kill(node_pid(job, "server", 0), signal.SIGKILL)
        job.await_output("server 0 .* killed by SIGKILL$")
        kill_and_await_restart(job, "worker", 1)
        job.await_output("worker 1 .* as a replacement")
        (tmp_path / "stop").touch()
        assert "restarting the job" not in job.succeed(60)


def test_a_command_that_never_joins_succeeds():
    run_job(["true"], 1, 2, FLAGS)


def test_python_collectives_and_a_reader_go_on_across_a_failover(build, root, tmp_path):
    env = {"PYTHONPATH": str(build / "ps/python"), "PYTHONDONTWRITEBYTECODE": "1"}
    with start_job([sys.executable, root / "tests/e2e/job/failover_worker.py", tmp_path / "stop"], 2, 3,
                   [*FLAGS, "--no-host-collectives"], env) as job:
        job.await_output("step 3$", timeout=60)
        os.kill(node_pid(job, "server", 0), signal.SIGKILL)
        job.await_output(r"(?s)killed by SIGKILL(.*?step \d+){3}", timeout=60)
        (tmp_path / "stop").touch()
        assert job.succeed(60).count("passed") == 2


@pytest.mark.skipif(not shutil.which("tshark"), reason="SKIPPED: decoding the frames needs tshark")
@pytest.mark.parametrize("replicas", [1, 2])
def test_wireshark_finds_serial_numbers_only_in_a_job_with_replicas(probe, root, tmp_path, replicas):
    run_job([probe, "--steps", 2], 1, 2, [*FLAGS, "--replicas", replicas, "--pcap", tmp_path])
    capture, = tmp_path.glob("worker-*.pcap")
    dissector = f"lua_script:{root}/pmd-config/wireshark/tillite.lua"
    decoded = subprocess.check_output(["tshark", "-r", capture, "-X", dissector, "-Y", "tillite.op == 2", "-T",
                                       "fields", "-e", "tillite.request", "-e", "tillite.serial"], text=True)
    requests, serials = (re.findall(r"\w+", " ".join(column)) for column in
                         zip(*(line.split("\t") for line in decoded.splitlines())))
    assert len(requests) >= 8 and len(set(serials)) == (len(requests) if replicas == 2 else 0), decoded
