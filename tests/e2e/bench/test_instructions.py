"""A slowdown is caught without timing: callgrind counts the instructions of fixed work. `./dev record` updates them."""
import json
import os
import pathlib
import platform
import re
import subprocess

import pytest

RECORD = pathlib.Path(__file__).with_name("instructions.json")
TOLERANCE = 0.05


def toolchain(build):
    def introspect(name):
        return json.loads((build / "meson-info" / f"intro-{name}.json").read_text())

    options = {option["name"]: option["value"] for option in introspect("buildoptions")}
    compiler = next(target["target_sources"][0]["compiler"] for target in introspect("targets")
                    if target["name"] == "fixed-work")
    version = subprocess.run([*compiler, "-dumpversion"], capture_output=True, text=True, check=True).stdout.strip()
    vectors = "avx2" if " avx2" in pathlib.Path("/proc/cpuinfo").read_text() else "no avx2"
    return f"{platform.machine()}, {vectors}, compiler {version}, {options['buildtype']}"


def count(build, folder, *options):
    folder.mkdir()
    run = subprocess.run(["valgrind", "-q", "--tool=callgrind", f"--callgrind-out-file={folder}/out", *options,
                          "--zero-before=measured", "--dump-after=measured", build / "tests/e2e/bench/fixed-work"],
                         capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    works = [line.split() for line in run.stdout.splitlines()]
    return {name: int(re.search(r"^totals: (\d+)", (folder / f"out.{dump}").read_text(), re.M)[1]) / int(units)
            for dump, (name, units) in enumerate(works, 1)}


def test_instructions_per_request_and_packet_are_as_recorded(build, tmp_path):
    both = count(build, tmp_path / "both")
    server = count(build, tmp_path / "server", "--collect-atstart=no", "--toggle-collect=in_memory_server_pass")
    counts = {f"server, {name}": round(server[name]) for name in both}
    counts |= {f"worker, {name}": round(both[name] - server[name]) for name in both}
    assert all(value > 50 for value in counts.values()), f"callgrind saw too little: {counts}"

    if os.environ.get("RECORD_INSTRUCTIONS"):
        RECORD.write_text(json.dumps({"toolchain": toolchain(build), "instructions": counts}, indent=2) + "\n")
    record = json.loads(RECORD.read_text())
    if record["toolchain"] != toolchain(build):
        pytest.skip(f"SKIPPED the instruction counts: they are for {record['toolchain']}, not {toolchain(build)}")
    assert counts == pytest.approx(record["instructions"], rel=TOLERANCE), "if the change is meant, run ./dev record"
