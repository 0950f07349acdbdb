import pytest
from replicated import Ledger


@pytest.fixture(scope="session")
def probe(build):
    return str(build / "tests/e2e/job/job-probe")


@pytest.fixture
def ledger(build, tmp_path):
    return Ledger(build, tmp_path)
