"""What every pytest suite shares: the build under test, on PATH, and an environment free of job settings."""
import os
import pathlib
import tempfile

import pytest

from support.mlx5 import mlx5  # noqa: F401 (a fixture)
from support.users import Unprivileged

ROOT = pathlib.Path(__file__).resolve().parent.parent
BUILD = pathlib.Path(os.environ.get("TEST_BUILD_DIR", ROOT / "build")).resolve()


def pytest_configure(config):
    # By default pytest passes over any folder called "build", which would silently leave out tests/e2e/build.
    config.getini("norecursedirs").remove("build")


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def build():
    return BUILD


@pytest.fixture(scope="session")
def nobody():
    if os.geteuid() != 0:
        pytest.skip("SKIPPED: only root can run a program as another user")
    with tempfile.TemporaryDirectory(prefix="tillite-nobody-", dir="/tmp") as folder:
        yield Unprivileged(BUILD, folder)


@pytest.fixture(scope="session", autouse=True)
def programs_on_path():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("TILLITE_", "DMLC_"))]:
            patch.delenv(name)
        patch.setenv("PATH", str(BUILD / "apps"), prepend=os.pathsep)
        yield
