"""Add up what the parts of `./dev test` left in a folder: name every skip and failure, then give the verdict."""
import collections
import json
import pathlib
import re
import sys
from xml.etree import ElementTree

# Criterion passes a test whose process is faulted by a sanitizer on its way out.
SANITIZER_REPORT = re.compile(r"ERROR: \w+Sanitizer|runtime error:")


def tap_verdicts(program, text):
    for line in text.splitlines():
        if match := re.match(r"(ok|not ok) - (.*)", line):
            verdict = "failed" if match[1] == "not ok" else "skipped" if "# SKIP" in line else "passed"
            yield verdict, f"{program}: {match[2]}"


def meson_verdicts(path):
    for program in map(json.loads, path.read_text().splitlines()):
        name, errors = program["name"], program.get("stderr") or ""
        verdicts = list(tap_verdicts(name, program["stdout"] or ""))
        yield from verdicts
        if program["result"] not in ("OK", "SKIP") or SANITIZER_REPORT.search(errors):
            print(f"--- {name} ---\n{errors[-8000:]}")
            if all(verdict != "failed" for verdict, _ in verdicts):
                yield "failed", f"{name}: {'a sanitizer report' if program['result'] == 'OK' else program['result']}"
        elif not verdicts:
            yield "passed" if program["result"] == "OK" else "skipped", name


def junit_verdicts(path):
    for case in ElementTree.parse(path).iter("testcase"):
        name = f"{case.get('classname')}.{case.get('name')}"
        if case.find("failure") is not None or case.find("error") is not None:
            yield "failed", name
        elif (skip := case.find("skipped")) is not None:
            yield "skipped", f"{name}: {skip.get('message')}"
        else:
            yield "passed", name


def plain_verdicts(path):
    return (line.split(" ", 1) for line in path.read_text().splitlines())


def main(folder):
    readers = {".json": meson_verdicts, ".xml": junit_verdicts, ".txt": plain_verdicts}
    names = collections.defaultdict(list)
    for path in sorted(folder.iterdir()):
        for verdict, name in readers[path.suffix](path):
            names[verdict].append(name)
    for verdict in ("skipped", "failed"):
        for name in names[verdict]:
            print(verdict.upper(), name)
    print(", ".join(f"{len(names[verdict])} {verdict}" for verdict in ("passed", "failed", "skipped")))
    return 1 if names["failed"] or not (names["passed"] or names["skipped"]) else 0


if __name__ == "__main__":
    sys.exit(main(pathlib.Path(sys.argv[1])))
