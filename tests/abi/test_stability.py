"""The headers and the library, against the record of what was released."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import surface

HERE = Path(__file__).parent
PINS = sorted((HERE / "pins").glob("*.c"))
BREAKS = {
    "swapped slots": (
        "ext/pooling.h",
        r"(    const char \*name;\n)(    const char \*marker_file;\n)",
        r"\2\1",
        "marker_file",
    ),
    "a retyped slot": ("plugin/graph_api.h", r"int64_t tokens\)", "int32_t tokens)", "set_context"),
    "a retyped call": ("host/lifecycle.h", "int32_t level", "int64_t level", "fr_model_sleep"),
    "a grown element": ("plugin/layer.h", r"\} fr_run;", "void *more; } fr_run;", "fr_run"),
}


def broken_pins(include):
    command = ["cc", "-fsyntax-only", f"-I{include}", *PINS]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stderr if done.returncode else ""


def differences(include, folder):
    if not shutil.which("abidiff"):
        pytest.skip("there is no abidiff; install abigail-tools")
    (folder / "now.abi").write_text(surface.describe(include, folder))
    command = ["abidiff", "--harmless", surface.BASELINE, folder / "now.abi"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr if done.returncode else ""


def test_the_pins_hold():
    assert broken_pins(surface.INCLUDE) == ""


def test_everything_is_pinned():
    code = "".join(surface.code_of(surface.INCLUDE, kit=True).values())
    declared = set(re.findall(r"(?:FR_API|static inline)[^(;]*\b(fr_\w+)\(", code))
    declared |= set(re.findall(r"(FR_\w+) = ", code))
    declared |= set(re.findall(r"#define (FR_(?:ARG|MAX)_\w+)", code))
    for name, body in re.findall(r"struct (fr_\w+) \{(.*?)\}", code, re.DOTALL):
        for member in body.split(";")[:-1]:
            field = re.search(r"\(\*(\w+)\)", member) or re.search(r"(\w+)(?:\[.*\])?$", member)
            declared.add(f"{name}, {field[1]}")
    pins = " ".join("".join(path.read_text() for path in PINS).split())
    pinned = re.findall(r"FIELD\( ?(\w+, \w+)|(?:FUNCTION|VALUE)\( ?(\w+)", pins)
    assert len(declared) > 500
    assert declared - {field or name for field, name in pinned} == set()


def test_abidiff_finds_no_change(tmp_path):
    assert differences(surface.INCLUDE, tmp_path) == ""


@pytest.mark.parametrize("fault", BREAKS)
def test_a_break_is_caught_twice(fault, tmp_path):
    name, pattern, replacement, culprit = BREAKS[fault]
    include = shutil.copytree(surface.INCLUDE, tmp_path / "include")
    header = include / "ferrule" / name
    header.write_text(re.sub(pattern, replacement, header.read_text(), count=1))
    assert culprit in broken_pins(include)
    assert culprit in differences(include, tmp_path)


def test_the_library_exports_the_list_and_nothing_else(build_dir):
    command = ["nm", "-D", "--defined-only", "--format=posix", build_dir / "lib" / "libferrule.so"]
    listing = subprocess.check_output(command, text=True)
    exported = sorted(line.split()[0] for line in listing.splitlines())
    code = "".join(
        text for name, text in surface.code_of(surface.INCLUDE).items() if "host" in name
    )
    assert exported == (HERE / "exports.txt").read_text().split()
    assert exported == sorted(re.findall(r"FR_API[^(;]*\b(fr_\w+)\(", code))
