"""A job with every kind of thread runs under ThreadSanitizer, with no report and no suppression; see threaded_job.c."""
import os
import pathlib
import re
import subprocess
import urllib.request

import pytest
from support.jobs import Processes, free_address

WORKERS = 2


@pytest.fixture
def tsan_build():
    folder = os.environ.get("TEST_TSAN_BUILD_DIR")
    if not folder:
        pytest.skip("SKIPPED ThreadSanitizer: set TEST_TSAN_BUILD_DIR to a -Db_sanitize=thread build of tsan-programs")
    return pathlib.Path(folder).resolve()


@pytest.fixture
def start_job(tsan_build, tmp_path):
    """Starts the nodes of a job, which runs until the file tmp_path/stop exists."""
    with Processes(scheduler=free_address(), workers=WORKERS, lcores=2, checkpoint_dir=tmp_path / "checkpoints",
                   checkpoint_incremental="on", metrics_listen="127.0.0.1:0", failure_dir="none", timeout="120s",
                   peer_timeout="60s") as job:
        def start(servers, mode):
            # ThreadSanitizer cannot lay out its shadow memory under the widest address randomization.
            program = ["setarch", "--addr-no-randomize", tsan_build / "tests/e2e/threads/threaded-job"]
            # On one core, the server's lcores hand out slices to its background threads.
            one_core = ["taskset", "-c", max(os.sched_getaffinity(0))]
            common = {"servers": servers, "env": {"TSAN_OPTIONS": "exitcode=66"}}
            return ([job.start(*program, mode, tmp_path / "stop", rank=rank, **common) for rank in range(WORKERS)] +
                    [job.start(*one_core, *program, "server", rank=rank, **common) for rank in range(servers)])
        yield start


def inspect(node, tsan_build, capture_file):
    """Read the node's metrics in both ways, and capture its frames."""
    port = node.await_output(r"metrics are at http://127.0.0.1:(\d+)/metrics")[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = direct.open(f"http://127.0.0.1:{port}/metrics", timeout=60).read().decode()
    assert re.search(r"^tillite_qp_rx_packets_total\S* [1-9]", page, re.MULTILINE), page
    for arguments in [["top", "--json", "-i", "50ms"], ["capture", "-c", "50", "-w", capture_file]]:
        run = subprocess.run(["setarch", "--addr-no-randomize", tsan_build / "apps/tillite", *arguments, str(node.pid)],
                             capture_output=True, text=True, timeout=60)
        assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("servers", [1, 0], ids=["with a server", "workers host the shards"])
def test_a_job_that_is_inspected_and_checkpointed_has_no_data_race(start_job, tsan_build, tmp_path, servers):
    nodes = start_job(servers, "worker")
    nodes[0].await_output("checkpoint 1 is right", timeout=120)
    for node in nodes:
        inspect(node, tsan_build, tmp_path / f"{node.pid}.pcap")
    nodes[0].await_output("checkpoint 5 is right", timeout=120)
    (tmp_path / "stop").touch()
    codes = [node.finish(120) for node in nodes]
    output = "".join(node.output for node in nodes)
    assert "ThreadSanitizer" not in output, output
    assert codes == [0] * len(nodes) and output.count("finished") == len(nodes), output
    assert "is right, as a delta" in output


def test_reading_a_result_before_its_request_ends_is_reported(start_job):
    """The other test can fail: the library is instrumented, and its locks do not hide a race by accident."""
    worker = start_job(1, "racy")[0]
    worker.await_output(r"ThreadSanitizer: data race(?s:.*?) push_dense (?s:.*?)SUMMARY", timeout=120)
    assert "libtillite" in worker.output
