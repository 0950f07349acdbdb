"""The PEP 517 backend: build with the system's Meson, then pack the package, its libraries and two programs.

It needs nothing from a package index, so pip can build on a cluster that reaches none. The config setting
`build-dir` names an existing Meson build to pack instead of making one.
"""
from __future__ import annotations

import base64
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from pathlib import Path
from typing import Iterator, Optional

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ("tillite", "tillite-server")
ENTRY_POINTS = """[console_scripts]
tillite = tillite._programs:tillite
tillite-server = tillite._programs:server

[torch.distributed.backends]
tillite = tillite._torch_backend:register
"""


def version() -> str:
    return re.findall(r"\bversion: '([^']+)'", (ROOT / "meson.build").read_text())[0]


def metadata() -> str:
    return (f"Metadata-Version: 2.1\nName: tillite\nVersion: {version()}\n"
            "Summary: A parameter server and collectives over RoCEv2, for NumPy and PyTorch\n"
            "License: Apache-2.0\nRequires-Python: >=3.9\nRequires-Dist: numpy\n"
            "Provides-Extra: torch\nRequires-Dist: torch>=1.13; extra == 'torch'\n")


def meson(*arguments: object) -> None:
    if not shutil.which("meson"):
        sys.exit("Building tillite needs Meson and a few more system packages: `./dev build` installs them.")
    # pip's isolation would hide Meson's own modules from it.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(["meson", *map(str, arguments)], env=environment, check=True)


def configure(build: Path) -> None:
    native_file = build.with_suffix(".ini")
    native_file.write_text(f"[binaries]\npython = '''{sys.executable}'''\n")
    meson("setup", build, ROOT, f"--native-file={native_file}", "--prefix=/tillite", "--libdir=lib", "-Dtests=false",
          "-Dbench=disabled", "-Dpython=enabled")


def contents(build: Path, stage: Path) -> Iterator[tuple[str, Path]]:
    """Each file's name in the wheel, and where `meson install` put it."""
    options = {each["name"]: each["value"]
               for each in json.loads((build / "meson-info" / "intro-buildoptions.json").read_text())}
    prefix = stage / options["prefix"].lstrip("/")
    package = next(stage.rglob("py.typed")).parent
    for file in sorted(package.iterdir()):
        if file.is_file():
            yield f"tillite/{file.name}", file
    for file in sorted((prefix / options["libdir"]).glob("libtillite*.so.*")):
        if file.suffixes[-2] == ".so":
            yield f"tillite/native/{options['libdir']}/{file.name}", file
    for file in (prefix / options["libdir"]).glob("tillite/*.so"):
        yield f"tillite/native/{options['libdir']}/tillite/{file.name}", file
    for file in sorted((prefix / options["libdir"]).glob("tillite/ibverbs/*")):
        if not file.is_symlink():
            yield f"tillite/native/{options['libdir']}/tillite/ibverbs/{file.name}", file
    for program in PROGRAMS:
        yield f"tillite/native/bin/{program}", prefix / options["bindir"] / program


def write_wheel(folder: Path, files: dict[str, bytes]) -> str:
    own = f"cp{sys.version_info.major}{sys.version_info.minor}"
    python = "cp311-abi3" if "tillite/_core.abi3.so" in files else f"{own}-{own}"
    tag = f"{python}-{re.sub(r'[-.]', '_', sysconfig.get_platform())}"
    info = f"tillite-{version()}.dist-info"
    files[f"{info}/METADATA"] = metadata().encode()
    files[f"{info}/LICENSE"] = (ROOT / "LICENSE").read_bytes()
    files[f"{info}/entry_points.txt"] = ENTRY_POINTS.encode()
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nGenerator: tillite\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()
    digests = {name: base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
               for name, data in files.items()}
    record = "".join(f"{name},sha256={digests[name]},{len(data)}\n" for name, data in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    wheel_name = f"tillite-{version()}-{tag}.whl"
    with zipfile.ZipFile(folder / wheel_name, "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if data.startswith(b"\x7fELF") else 0o100644) << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return wheel_name


def build_wheel(wheel_directory: str, config_settings: Optional[dict[str, str]] = None,
                metadata_directory: Optional[str] = None) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        existing = (config_settings or {}).get("build-dir")
        build, stage = Path(existing or f"{scratch}/build"), Path(scratch, "stage")
        if not existing:
            configure(build)
        meson("install", "-C", build, "--destdir", stage, "--quiet", *(["--no-rebuild"] if existing else []))
        return write_wheel(Path(wheel_directory), {name: file.read_bytes() for name, file in contents(build, stage)})


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: object = None) -> str:
    info = Path(metadata_directory, f"tillite-{version()}.dist-info")
    info.mkdir()
    (info / "METADATA").write_text(metadata())
    return info.name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    name = f"tillite-{version()}"
    with tarfile.open(Path(sdist_directory, f"{name}.tar.gz"), "w:gz") as archive, \
            tempfile.NamedTemporaryFile("w") as description:
        for entry in sorted(ROOT.iterdir()):
            if not entry.name.startswith((".", "build", "dist", "PKG-INFO")):
                archive.add(entry, f"{name}/{entry.name}")
        print(metadata(), end="", file=description, flush=True)
        archive.add(description.name, f"{name}/PKG-INFO")
    return f"{name}.tar.gz"
