"""Programs built against the last release keep running: its symbols, struct layouts and constants do not change."""
import os
import pathlib
import re
import shutil
import subprocess

import pytest

import abi
from support.jobs import run_job

RELEASED = pathlib.Path(__file__).with_name("released_abi.txt").read_text().splitlines()
LIBRARIES = {"stack": ("libtillite.so.0", "TILLITE_0.1"), "ps": ("libtillite-ps.so.0", "TILLITE_PS_0.1")}


def released_functions(folder):
    return {match[1] for fact in RELEASED if (match := re.match(rf"function {folder} (\w+):", fact))}


def is_extended(fact, facts):
    """A struct of options, which starts with its own size, may gain members beyond its released end."""
    released = re.fullmatch(r"(struct \w+): (\d+) bits (\{unsigned long size @0;.*)\}", fact)
    pattern = released and rf"{released[1]}: \d+ bits {re.escape(released[3])}; [^@]*@(\d+).*"
    return released and any((now := re.fullmatch(pattern, other)) and int(now[1]) >= int(released[2])
                            for other in facts)


def broken_facts(tree):
    facts = abi.facts(tree)
    return sorted(fact for fact in set(RELEASED) - set(facts) if not is_extended(fact, facts))


def test_the_headers_keep_every_released_function_layout_and_constant(root):
    assert broken_facts(root) == [], f"these no longer hold; `python3 {abi.__file__} .` prints what holds now"


@pytest.mark.parametrize("folder", LIBRARIES)
def test_a_library_exports_exactly_the_released_symbols_under_the_released_version(build, folder):
    library, version = LIBRARIES[folder]
    table = subprocess.check_output(["nm", "-D", "--defined-only", build / folder / library], text=True)
    exported = [line.split()[2].partition("@@")[::2] for line in table.splitlines() if line.split()[1] != "A"]
    assert {name for name, node in exported if node == version} == released_functions(folder)
    assert [name for name, node in exported if not node or not name.startswith("til_")] == []


def test_a_program_linked_before_symbols_had_versions_runs(root, build, tmp_path):
    """Linked against stand-ins with the release's sonames and unversioned symbols, it asks for what it did then."""
    for folder, (library, _) in LIBRARIES.items():
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library}", "-o", tmp_path / library, "-xc", "-"],
                       input="".join(f"void {name}(void) {{}}\n" for name in released_functions(folder)),
                       text=True, check=True)
    subprocess.run(["cc", root / "apps/examples/push_pull.c", *(f"-I{root / folder}/include" for folder in LIBRARIES),
                    "-Dtil_ps_fail=til_ps_abort",  # The release has only the second.
                    *tmp_path.glob("*.so.0"), "-Wl,-z,now", "-o", tmp_path / "push_pull"], check=True)
    search_path = os.pathsep.join(str(build / folder) for folder in LIBRARIES)
    job = run_job([tmp_path / "push_pull"], workers=2, env={"LD_LIBRARY_PATH": search_path})
    assert "weight 0.500, loss 0.125" in job.output


def edited_headers(root, copy, header, pattern, replacement):
    for folder in abi.FOLDERS:
        shutil.copytree(root / folder / "include", copy / folder / "include")
    file, = copy.glob(f"*/include/tillite/{header}")
    text, count = re.subn(pattern, replacement, file.read_text(), count=1)
    assert count, f"{header} has no {pattern}"
    file.write_text(text)
    return copy


@pytest.mark.parametrize("header, pattern, replacement, broken", [
    ("ps.h", r"struct til_ps_how \{", r"\g<0> long first;", "struct til_ps_how:"),
    ("ps.h", r"(?s)(struct til_ps_how \{.*?int priority;)", r"\1 int in_the_padding;", "struct til_ps_how:"),
    ("stack.h", r"bool driver_resolves;", r"\g<0> bool in_the_last_padding;", "struct til_link_options:"),
    ("address.h", r"uint16_t udp_port;", r"\g<0> long appended;", "struct til_address:"),
    ("address.h", r"uint16_t udp_port;", "int16_t udp_port;", "struct til_address:"),
    ("ps.h", r"TIL_PS_INT64\b", "TIL_PS_ADDED, TIL_PS_INT64", "constant TIL_PS_INT64 "),
    ("base.h", r"TIL_ERROR_MAX 512", "TIL_ERROR_MAX 256", "constant TIL_ERROR_MAX "),
    ("ps.h", r"TIL_API int til_ps_rank\(", "TIL_API long til_ps_rank(", "function ps til_ps_rank:"),
    ("ps.h", r"TIL_API int til_ps_rank\(.*", "", "function ps til_ps_rank:"),
], ids=["member added", "padding used", "last padding used", "appended with no size", "member's type", "enum value",
        "macro", "result type", "function removed"])
def test_the_check_notices_a_change(root, tmp_path, header, pattern, replacement, broken):
    facts = broken_facts(edited_headers(root, tmp_path, header, pattern, replacement))
    assert any(fact.startswith(broken) for fact in facts), facts


@pytest.mark.parametrize("pattern, replacement", [
    (r"TIL_PS_INT64\b", "TIL_PS_INT64, TIL_PS_ADDED = 100"),
    (r"TIL_API int til_ps_rank\(", r"struct til_added { int a; };\nTIL_API int til_ps_added(void);\n\g<0>"),
    (r"struct til_ps_table;", "struct til_ps_table { int anything; };"),
], ids=["enum value", "function and struct", "contents of an opaque struct"])
def test_the_check_allows_an_addition(root, tmp_path, pattern, replacement):
    assert broken_facts(edited_headers(root, tmp_path, "ps.h", pattern, replacement)) == []
