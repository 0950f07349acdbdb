#!/usr/bin/env python3
"""Write the manual pages and the settings reference from the programs' own --help, so that they cannot drift.

    from_help.py man FOLDER PROGRAM...          a page for each program and subcommand, and tillite.ini(5)
    from_help.py settings PAGE TILLITE-SERVER   rewrite the tables at the end of docs/settings.md
"""
import dataclasses
import os
import pathlib
import re
import subprocess
import sys

SUMMARIES = {
    "tillite": "run, inspect and diagnose parameter-server jobs",
    "tillite-server": "a parameter server in a RoCEv2 poll loop",
    "tillite-train": "train a model through a parameter server",
    "tillite-bench": "measure tillite beside its peers",
    "tillite-launch": "start a program with just the privileges of the mlx5 profile",
    "tillite-acceptance": "test tillite between two hosts",
}
SETTINGS_START = "Settings. "
REFERENCE_MARK = "<!-- docs/man/from_help.py writes the rest from stack/settings/table.c. -->\n"
INI_DESCRIPTION = """\
Every program that uses tillite reads these settings. A flag (--udp-port 4792) beats a variable
(TILLITE_UDP_PORT=4792), which beats a line of this file (udp-port = 4792), which beats the default.

The file is /etc/tillite/tillite.ini, or the one that the config setting names. Sections are optional, and a setting
may stand in any of them. A # or ; starts a comment. An unknown, repeated or out-of-range setting is refused with its
line.

A TIME is a number with ns, us, ms, s, m, h or d, or else seconds. A SIZE is a number with K, M, G or T, which are
powers of 1024, or else bytes. A switch is on or off.
"""


@dataclasses.dataclass
class Setting:
    section: str
    name: str
    argument: str
    meaning: str
    default: str


def help_of(*command: str) -> str:
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("TILLITE_", "DMLC_"))}
    return subprocess.run([*command, "--help"], env=clean | {"TILLITE_CONFIG": os.devnull}, check=True, text=True,
                          stdout=subprocess.PIPE).stdout


def entries(block: str) -> list[tuple[str, str]]:
    """The terms and texts of indented lines like "  -w, --write FILE   text", whose text may run on."""
    found: list[tuple[str, str]] = []
    for line in block.splitlines():
        if line.startswith(" " * 8) and found:
            found[-1] = (found[-1][0], f"{found[-1][1]} {line.strip()}".strip())
        else:
            term, _, text = line.strip().partition("  ")
            found.append((term, text.strip()))
    return found


def settings_in(text: str) -> list[Setting]:
    settings = []
    for section, block in re.findall(r"^ \[(\w+)\]\n((?:  .*\n)+)", text, re.MULTILINE):
        for term, description in entries(block):
            name, _, argument = term.removeprefix("--").removeprefix("[no-]").partition(" ")
            meaning, _, default = description.partition(" Default: ")
            settings.append(Setting(section, name, argument or "on|off", meaning, default))
    return settings


def roff(text: str) -> str:
    text = text.replace("\\", "\\e").replace("-", "\\-").replace("'", "\\(aq")
    return re.sub(r"^\.", r"\\&.", re.sub(r"`([^`]*)`", r"\\fB\1\\fR", text), flags=re.MULTILINE)


def body(text: str) -> list[str]:
    """Prose fills, a list of terms hangs, and other indented lines stay as they are."""
    lines = []
    for block in re.findall(r"(?:^ .*\n?)+|(?:^\S.*\n?)+", text, re.MULTILINE):
        if not block.startswith(" "):
            lines += [".PP", roff(block.strip())]
        elif all(description for _, description in entries(block)):
            for term, description in entries(block):
                lines += [".TP", f"\\fB{roff(term)}\\fR", roff(description)]
        else:
            lines += [".PP", ".EX", roff(block.rstrip()), ".EE"]
    return lines


def write_page(path: pathlib.Path, summary: str, lines: list[str], related: list[str]) -> None:
    name, section = path.stem, path.suffix[1:]
    head = [f'.TH {name.upper()} {section} "" tillite', ".nh", ".ad l", ".SH NAME", f"{name} \\- {roff(summary)}"]
    others = ", ".join(roff(page) for page in related if page != f"{name}({section})")
    path.write_text("\n".join([*head, *lines, '.SH "SEE ALSO"', others, ""]), encoding="utf-8")


def program_page(text: str) -> list[str]:
    own, has_settings, _ = text.partition(f"\n{SETTINGS_START}")
    usage, _, rest = own.partition("\n\n")
    synopsis = [roff(line.removeprefix("usage:").strip()) for line in usage.splitlines()]
    lines = [".SH SYNOPSIS", ".nf", *synopsis, ".fi", ".SH DESCRIPTION", *body(rest)]
    if has_settings:
        lines += [".SH SETTINGS", roff("Every setting of `tillite.ini`(5) is also a flag and a TILLITE_ variable.")]
    return lines


def ini_page(settings: list[Setting]) -> list[str]:
    lines = [".SH DESCRIPTION", *body(INI_DESCRIPTION), ".SH SETTINGS"]
    for section in dict.fromkeys(setting.section for setting in settings):
        lines.append(f".SS [{section}]")
        for setting in (setting for setting in settings if setting.section == section):
            lines += [".TP", f"\\fB{roff(setting.name)}\\fR = {roff(setting.argument)}",
                      roff(setting.meaning + (f" Default: {setting.default}" if setting.default else ""))]
    return lines


def write_manual(folder: pathlib.Path, programs: list[str]) -> None:
    paths = {os.path.basename(program): os.path.abspath(program) for program in programs}
    pages = {name: (SUMMARIES[name], help_of(path)) for name, path in paths.items()}
    for command, summary in re.findall(r"^  (\w+)  +(.*)", pages["tillite"][1], re.MULTILINE):
        pages[f"tillite-{command}"] = (summary, help_of(paths["tillite"], command))
    for name, (summary, text) in pages.items():
        related = [f"{other}(1)" for other in (pages if name == "tillite" else ["tillite"])]
        write_page(folder / f"{name}.1", summary, program_page(text), [*related, "tillite.ini(5)"])
    write_page(folder / "tillite.ini.5", "tillite's settings", ini_page(settings_in(pages["tillite-server"][1])),
               ["tillite(1)", "tillite-server(1)"])


def write_reference(page: pathlib.Path, server: str) -> None:
    settings = settings_in(help_of(server))
    text = page.read_text(encoding="utf-8").partition(REFERENCE_MARK)[0] + REFERENCE_MARK
    for section in dict.fromkeys(setting.section for setting in settings):
        text += f"\n### [{section}]\n\n| Setting | Value | Default | Meaning |\n| --- | --- | --- | --- |\n"
        for setting in (setting for setting in settings if setting.section == section):
            choices = ", ".join(f"`{choice}`" for choice in setting.argument.split("|"))
            default = f"`{setting.default}`" if setting.default else ""
            text += f"| `{setting.name}` | {choices} | {default} | {setting.meaning} |\n"
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) > 3 and sys.argv[1] == "man":
        write_manual(pathlib.Path(sys.argv[2]), sys.argv[3:])
    elif len(sys.argv) == 4 and sys.argv[1] == "settings":
        write_reference(pathlib.Path(sys.argv[2]), sys.argv[3])
    else:
        sys.exit(__doc__)
