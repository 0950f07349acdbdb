"""A worker's own state is saved at the same step as the tables, whatever asks for the checkpoint, and comes back."""
import json
import pathlib
import re
import signal
import subprocess
import sys

import pytest
from support.jobs import Processes, free_address, run_job, start_job

HERE = pathlib.Path(__file__).parent
WORKER = [sys.executable, HERE / "attach_worker.py"]
# A checkpoint that stalled for this time-out would outlast the test.
PATIENT = ["--checkpoint-timeout", "10m", "--checkpoint-keep", 1000]
OFTEN = ["--checkpoint-every", "20ms", *PATIENT]
READ = """
import json, pathlib, sys, tillite
def describe(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    return dict(version=manifest["version"], pushes=int(tillite.read_checkpoint(folder).get("a", [-1])[0]),
                positions=[int(bytes.fromhex(each) or 0) for each in manifest["positions"]],
                steps=[each and tillite.read_state(folder, rank)["box"]["steps"]
                       for rank, each in enumerate(manifest.get("states", []))])
print(json.dumps([describe(each) for each in sorted(pathlib.Path(sys.argv[1]).glob("checkpoint-*[0-9]"))]))
"""


def checkpoints(folder, trainers=slice(2)):
    """Those that were taken after training had begun."""
    found = json.loads(subprocess.check_output([sys.executable, "-c", READ, folder]))
    return [each for each in found if all(each["positions"][trainers])]


@pytest.mark.parametrize("consistency, servers", [("sync", 2), ("async", 0), ("none", 1)])
def test_the_timer_and_the_final_save_take_all_workers_state_at_the_step_of_the_tables(tmp_path, consistency, servers):
    job = run_job([*WORKER, "count", consistency, 12], 2, servers, ["--checkpoint-dir", tmp_path, *OFTEN])
    assert "warning" not in job.output and checkpoints(tmp_path)
    for each in checkpoints(tmp_path):
        step = each["positions"][0]
        assert each == dict(version=2, positions=[step] * 2, steps=[step] * 2,
                            pushes=-1 if consistency == "none" else 2 * step)


@pytest.mark.parametrize("servers", [1, 0])
def test_sigterm_saves_the_state_and_more_workers_resume_from_it_unless_it_is_damaged(tmp_path, servers):
    flags = ["--checkpoint-dir", tmp_path, *PATIENT]
    with start_job([*WORKER, "count", "sync", 99], 2, servers, flags) as job:
        job.await_output("training")
        job.kill(signal.SIGTERM)
        assert job.finish() == 143, job.output
    (saved,) = checkpoints(tmp_path)
    assert saved["steps"] == [saved["pushes"] // 2] * 2
    output = run_job([*WORKER, "count", "sync", 1], 3, 1, flags).output
    assert sorted(re.findall(r"resumed from rank (\d)", output)) == ["0", "0", "1"]
    assert "the new ones get that of the lowest rank" in output

    state = tmp_path / "checkpoint-000001/worker-0001.state"
    state.write_bytes(state.read_bytes().replace(b"rank", b"Rank"))
    verified = subprocess.run(["tillite", "checkpoint", "verify", tmp_path], capture_output=True, text=True)
    resumed = run_job([*WORKER, "count", "sync", 1], 2, 1, flags, check=False)
    assert verified.returncode == 1 and "worker-0001.state is damaged" in verified.stderr
    assert resumed.returncode and "worker-0001.state is damaged" in resumed.output


def test_workers_that_run_free_or_only_pull_each_give_the_state_of_their_own_position(tmp_path):
    job = run_job([*WORKER, "run_free", 12], 3, 1, ["--checkpoint-dir", tmp_path, *OFTEN])
    assert "given up" not in job.output and checkpoints(tmp_path)
    for each in checkpoints(tmp_path):
        assert [steps or 0 for steps in each["steps"]] == each["positions"]


@pytest.mark.parametrize("ending", ["catches up", "stays behind"])
def test_a_checkpoint_waits_a_while_for_the_last_step_of_a_worker_that_has_left(tmp_path, ending):
    run_job([*WORKER, "outlive", ending], 2, 1, ["--checkpoint-dir", tmp_path, *PATIENT])


def test_a_worker_that_had_not_yet_attached_is_warned_that_it_gets_the_state_of_another(tmp_path):
    outputs = [run_job([*WORKER, "attach_late"], 2, 1, ["--checkpoint-dir", tmp_path]).output for _ in range(2)]
    assert [output.count("gets the state of worker 0. That was at step 0") for output in outputs] == [0, 1]


def test_the_replacement_of_an_elastic_worker_gets_its_state_and_gives_its_own(tmp_path):
    with Processes(scheduler=free_address(), workers=2, servers=1, elastic="on", checkpoint_dir=tmp_path) as job:
        server = job.start("tillite-server")
        puller = job.start(*WORKER, "replace", rank=0)
        assert job.start(*WORKER, "replace", rank=1).finish() == 1
        server.await_output("the job is elastic and goes on")
        job.start(*WORKER, "replace", rank=1).succeed()
        puller.succeed(), server.succeed()
    assert checkpoints(tmp_path, trainers=slice(1, 2))[-1]["steps"][1] == 6


def test_workers_that_wait_give_their_state_and_equal_states_share_a_file(tmp_path):
    run_job([*WORKER, "idle"], 2, 1, ["--checkpoint-dir", tmp_path, *PATIENT])
    assert {each.name for each in tmp_path.glob("*/*.state")} == {"worker-0000.state"}


def test_a_misnamed_or_missing_keyword_is_an_error_and_values_keep_their_types(tmp_path):
    for run in ("nothing attached", "first", "resumed"):
        run_job([*WORKER, "names", run], 1, 0, ["--checkpoint-dir", tmp_path, "--checkpoint-every", "10m"])
    assert len(list(tmp_path.glob("checkpoint-*"))) == 2


def check_same_bits(folder, python):
    def train(*arguments, flags=(), servers=1, **options):
        return run_job([python, HERE / "resume_worker.py", 60, *arguments], 2, servers, flags, timeout=180,
                       env={"GLOO_SOCKET_IFNAME": "lo"}, **options).output

    flags = ["--checkpoint-dir", folder, *OFTEN]
    expected = sorted(re.findall(r"digest \d \w+", train()))
    assert "digest" not in train(10, flags=flags, check=False)
    output = train(flags=flags, servers=2)
    assert 10 <= int(re.search(r"starting at (\d+)", output)[1]) < 60
    assert len(expected) == 2 and sorted(re.findall(r"digest \d \w+", output)) == expected


def test_a_killed_and_resumed_pytorch_run_ends_with_the_same_bits(tmp_path):
    check_same_bits(tmp_path, sys.executable)


@pytest.mark.slow
def test_so_it_does_on_pytorch_2(tmp_path, pytorch_2):
    check_same_bits(tmp_path, pytorch_2)
