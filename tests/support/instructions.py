"""Counting a program's instructions with callgrind, and comparing them with a record that `./dev record` updates."""
import json
import os
import pathlib
import platform
import re
import subprocess

import pytest

TOLERANCE = 0.05


def toolchain(build):
    def introspect(name):
        return json.loads((build / "meson-info" / f"intro-{name}.json").read_text())

    options = {option["name"]: option["value"] for option in introspect("buildoptions")}
    compiler = next(target["target_sources"][0]["compiler"] for target in introspect("targets")
                    if target["name"] == "tillite-server")
    version = subprocess.run([*compiler, "-dumpversion"], capture_output=True, text=True, check=True).stdout.strip()
    vectors = "avx2" if " avx2" in pathlib.Path("/proc/cpuinfo").read_text() else "no avx2"
    return f"{platform.machine()}, {vectors}, compiler {version}, {options['buildtype']}"


def callgrind(folder, *options):
    """The words that go before a program. It calls measured() for each work, and prints its name and its units."""
    folder.mkdir()
    return ["valgrind", "-q", "--tool=callgrind", f"--callgrind-out-file={folder}/out", *options,
            "--zero-before=measured", "--dump-after=measured"]


def count(folder, command):
    """The instructions for one unit of each work."""
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    works = [line.split() for line in run.stdout.splitlines()]
    return {name: int(re.search(r"^totals: (\d+)", (folder / f"out.{dump}").read_text(), re.M)[1]) / int(units)
            for dump, (name, units) in enumerate(works, 1)}


def compare_with_record(build, path, counts):
    assert all(value > 50 for value in counts.values()), f"callgrind saw too little: {counts}"

    if os.environ.get("RECORD_INSTRUCTIONS"):
        path.write_text(json.dumps({"toolchain": toolchain(build), "instructions": counts}, indent=2) + "\n")
    record = json.loads(path.read_text())
    if record["toolchain"] != toolchain(build):
        pytest.skip(f"SKIPPED the instruction counts: they are for {record['toolchain']}, not {toolchain(build)}")
    assert counts == pytest.approx(record["instructions"], rel=TOLERANCE), "if the change is meant, run ./dev record"
