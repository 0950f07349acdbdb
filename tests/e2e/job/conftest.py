import pytest


@pytest.fixture(scope="session")
def probe(build):
    return str(build / "tests/e2e/job/job-probe")
