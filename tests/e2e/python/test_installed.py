"""What users get from `meson install` and from pip works with nothing from the checkout."""
import os
import shutil
import subprocess
import sys

import pytest

from support.jobs import Process, free_address


def shell(script, folder, timeout=120, **variables):
    """Run a script as a user would, in an environment that knows neither the checkout nor the build."""
    environment = {"PATH": "/usr/bin:/bin", "HOME": str(folder)} | {name: str(text) for name, text in variables.items()}
    with Process(["sh", "-ec", script], env=environment, cwd=folder) as process:
        return process.succeed(timeout)


@pytest.fixture(scope="module")
def prefix(build, tmp_path_factory):
    stage = tmp_path_factory.mktemp("stage")
    subprocess.run(["meson", "install", "-C", build, "--no-rebuild", "--quiet", "--destdir", stage], check=True)
    return next(stage.rglob("bin/tillite")).parents[1]


def follow_example(prefix, folder, name):
    """Run the commands in the example's opening comment."""
    source = shutil.copy(prefix / "share/doc/tillite/examples" / name, folder)
    with open(source) as file:
        opening = file.read().split("\n#include")[0].split("\nimport")[0]
    commands = [line[5:] if line[0] != " " else line.lstrip(" *") for line in opening.splitlines()
                if line.startswith((" *   ", "//   ", "    "))]
    pkg_config = next(prefix.rglob("tillite.pc")).parent
    (folder / "pkg-config").write_text(f'#!/bin/sh\nexec /usr/bin/pkg-config --define-variable=prefix={prefix} "$@"\n')
    (folder / "pkg-config").chmod(0o755)
    return shell("\n".join(commands).replace("127.0.0.1:9400", free_address()), folder,
                 PATH=f"{folder}:{prefix}/bin:/usr/bin:/bin", PKG_CONFIG_PATH=pkg_config,
                 PYTHONPATH=next(prefix.rglob("py.typed")).parents[1])


@pytest.mark.parametrize("name, lines", [
    ("push_pull.c", ["weight 0.500, loss 0.125"]),
    ("rdma_write.c", ['success: the target holds "hello"']),
    ("handlers.c", ["ticket 1 of 2", "ticket 2 of 2"]),
    ("ps_lite_sum.cc", ["sums [2]: 3 3"]),
    ("tables.py", ["weight 0.500, sevens 4, highest rank 1"]),
])
def test_an_installed_example_runs_as_its_comment_says(prefix, tmp_path, name, lines):
    output = follow_example(prefix, tmp_path, name)
    assert all(line in output for line in lines), output


def test_nothing_installed_looks_for_libraries_in_the_checkout(prefix, root, build):
    binaries = [path for path in prefix.rglob("*") if path.is_file() and path.read_bytes()[:4] == b"\x7fELF"]
    libraries = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=True).stdout
    assert len(binaries) >= 5 and "not found" not in libraries
    assert f"{root}/" not in libraries and f"{build}/" not in libraries


def install_and_run(root, folder, how):
    shutil.copy(root / "apps/examples/tables.py", folder)
    output = shell(f"""
        {sys.executable} -m venv --system-site-packages --without-pip venv
        . venv/bin/activate
        {how}
        tillite run -w 2 -s 1 -- python3 tables.py
        python3 -c 'import tillite; print("from", tillite.__file__)'
        cat venv/lib/*/site-packages/tillite-*/entry_points.txt
    """, folder, timeout=900, PIP_NO_INDEX=1, PIP_NO_CACHE_DIR=1, PYTHONDONTWRITEBYTECODE=1, ROOT=root)
    assert "weight 0.500" in output and f"from {folder}/venv/" in output
    assert "[torch.distributed.backends]\ntillite = tillite._torch_backend:register" in output


def test_pip_installs_the_wheel_of_this_build(root, build, tmp_path):
    install_and_run(root, tmp_path, f"""python3 -m pip wheel -q --no-deps --config-settings build-dir={build} "$ROOT"
                                        python3 -m pip install -q tillite-*.whl""")


@pytest.mark.slow
def test_pip_builds_and_installs_from_a_git_url(root, tmp_path):
    if not os.path.exists(root / ".git"):
        pytest.skip("this copy of the source is no git checkout")
    install_and_run(root, tmp_path, 'python3 -m pip install -q "git+file://$ROOT"')
