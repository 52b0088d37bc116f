"""The ABI as abidiff sees it. After appending to the ABI, renew the baseline:

python tests/abi/surface.py
"""

import re
import subprocess
import tempfile
from pathlib import Path

INCLUDE = Path(__file__).parents[2] / "abi" / "include"
BASELINE = Path(__file__).with_name("baseline.abi")


def code_of(include, kit=False):
    """Each header's text without its comments, by the name that includes it."""
    return {
        str(path.relative_to(include)): re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)
        for path in sorted(include.rglob("*.h"))
        if kit or path.parent.name != "kit"
    }


def describe(include, folder):
    """Hook tables cross as `void *`, so a library is made that names every struct and function."""
    headers = code_of(include)
    code = "".join(headers.values())
    lines = [f"#include <{name}>" for name in headers]
    lines += [f"{name} *a_{name};" for name in re.findall(r"struct (fr_\w+) \{", code)]
    functions = re.findall(r"FR_API[^(;]*\b(fr_\w+)\(", code)
    lines += [f"__typeof__({name}) *a_{name};" for name in functions]
    (folder / "surface.c").write_text("\n".join(lines))
    build = ["cc", "-g", "-shared", "-fPIC", f"-I{include}", "surface.c", "-o", "surface.so"]
    subprocess.run(build, cwd=folder, check=True)
    omitted = ["architecture", "comp-dir-path", "corpus-path", "elf-needed", "show-locs"]
    flags = [f"--no-{each}" for each in omitted] + ["--type-id-style", "hash"]
    return subprocess.check_output(["abidw", *flags, "surface.so"], cwd=folder, text=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        BASELINE.write_text(describe(INCLUDE, Path(scratch)))
