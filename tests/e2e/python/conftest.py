import pytest


@pytest.fixture(autouse=True)
def package_on_path(build, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(build / "ps/python"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
