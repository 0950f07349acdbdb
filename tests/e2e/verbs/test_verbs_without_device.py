"""What the verbs transport says on a machine that cannot run it. tests/interop has the rest."""
import pathlib

import pytest

from support.jobs import run_job


def test_a_worker_without_an_rdma_device_is_told_the_cure(build):
    if list(pathlib.Path("/sys/class/infiniband").glob("*")):
        pytest.skip("SKIPPED: this machine has an RDMA device")
    job = run_job([build / "tests/e2e/verbs/mixed-worker"], flags=["--transport", "verbs"], check=False)
    assert job.returncode == 1
    assert "finds no RDMA device" in job.output and "TILLITE_TRANSPORT=dpdk" in job.output


def test_a_worker_on_verbs_needs_a_server(build):
    job = run_job([build / "tests/e2e/verbs/mixed-worker"], servers=0, flags=["--transport", "verbs"], check=False)
    assert job.returncode == 1 and "give the job a server" in job.output
