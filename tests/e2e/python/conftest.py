import os
import shutil
import subprocess
import sys

import pytest


@pytest.fixture(autouse=True)
def package_on_path(build, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(build / "ps/python"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def pytorch_2(tmp_path_factory):
    """A Python with conda-forge's PyTorch 2, of the version that the extension was built for."""
    if given := os.environ.get("TEST_PYTORCH_2_PYTHON"):
        return given
    if not shutil.which("micromamba"):
        pytest.skip("SKIPPED: PyTorch 2 needs micromamba, or a Python that has it in TEST_PYTORCH_2_PYTHON")
    prefix = tmp_path_factory.mktemp("pytorch") / "env"
    subprocess.run(["micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge", "--override-channels",
                    "python={}.{}".format(*sys.version_info), "pytorch-cpu>=2.8", "numpy"], check=True, timeout=1800)
    return prefix / "bin/python"
