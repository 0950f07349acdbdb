"""List the facts of the public C interface that a compiled program relies on, one to a line.

They are read with libabigail's abidw from a probe: a small library with one variable for each function, struct, enum
and numeric macro in the public headers. The probe sees nothing private, so a struct that those headers only declare is
free to change. At a release, and only then, record the list anew:

    python3 tests/e2e/build/abi.py . > tests/e2e/build/released_abi.txt
"""
import pathlib
import re
import subprocess
import sys
import tempfile
from xml.etree import ElementTree

# The folders of the source tree that the two libraries are made from.
FOLDERS = ("stack", "ps")


def probe_source(tree):
    includes, variables = [], []
    for folder in FOLDERS:
        for header in sorted((tree / folder / "include/tillite").glob("*.h")):
            text = header.read_text()
            includes.append(f"#include <tillite/{header.name}>")
            variables += [f"__typeof__({name}) *{folder}__{name};"
                          for name in re.findall(r"^TIL_API[^;]*?\b(til_\w+)\(", text, re.MULTILINE)]
            variables += [f"{kind} {name} *type__{name};"
                          for kind, name in re.findall(r"^(struct|union|enum) (til_\w+) \{", text, re.MULTILINE)]
            # Programs compile these in too, often as the size of a buffer that the library fills.
            variables += [f"enum {{ macro_{name} = {name} }} macro__{name};"
                          for name in re.findall(r"^#define (TIL_\w+) [(\d]", text, re.MULTILINE)]
    return "\n".join(includes + variables) + "\n"


class Types:
    """Spells the types of abidw's XML, with typedefs resolved and without qualifiers, which no binary depends on."""

    def __init__(self, corpus):
        self.by_id = {node.get("id"): node for node in corpus.iter() if node.get("id")}

    def of(self, node):
        return self.by_id[node.get("type-id")]

    def spell(self, node):
        if node.tag in ("typedef-decl", "qualified-type-def"):
            return self.spell(self.of(node))
        if node.tag == "pointer-type-def":
            return self.spell(self.of(node)) + "*"
        if node.tag == "array-type-def":
            return self.spell(self.of(node)) + "".join(f"[{each.get('length')}]" for each in node.iter("subrange"))
        if node.tag == "function-type":
            parameters = ["..." if each.get("is-variadic") else self.spell(self.of(each))
                          for each in node.findall("parameter")]
            return f"{self.spell(self.of(node.find('return')))}({', '.join(parameters)})"
        if node.tag in ("class-decl", "union-decl") and node.get("is-anonymous"):
            return self.layout(node)
        # libabigail's releases differ in how they order and abbreviate the words of "unsigned long int".
        words = sorted(node.get("name").split(), reverse=True)
        return " ".join(word for word in words if word != "int" or not {"long", "short"} & set(words))

    def layout(self, node):
        members = [f"{self.spell(self.of(member[0]))} {member[0].get('name')} @{member.get('layout-offset-in-bits', 0)}"
                   for member in node.findall("data-member")]
        return f"{node.get('size-in-bits')} bits {{{'; '.join(members)}}}"


def facts(tree):
    with tempfile.TemporaryDirectory() as scratch:
        probe = f"{scratch}/probe.so"
        subprocess.run(["cc", "-g", "-shared", "-fPIC", *(f"-I{tree / folder}/include" for folder in FOLDERS),
                        "-o", probe, "-xc", "-"], input=probe_source(tree), text=True, check=True)
        corpus = ElementTree.fromstring(subprocess.check_output(["abidw", probe]))
    types = Types(corpus)
    found = {f"constant {each.get('name').removeprefix('macro_')} = {each.get('value')}"
             for each in corpus.iter("enumerator")}
    for variable in corpus.findall("abi-instr/var-decl"):
        kind, name = variable.get("name").split("__", 1)
        target = types.of(types.of(variable)) if kind != "macro" else None
        if kind in FOLDERS:
            found.add(f"function {kind} {name}: {types.spell(target)}")
        elif kind == "type" and target.tag != "enum-decl":
            found.add(f"struct {name}: {types.layout(target)}")
    return sorted(found)


if __name__ == "__main__":
    print("\n".join(facts(pathlib.Path(sys.argv[1]))))
