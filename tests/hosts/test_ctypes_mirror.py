"""The Python package's copy of the ABI, against the headers."""

import ctypes
import re
import subprocess

import pytest

from ferrule import _abi, _steps

STRUCTS = [value for name, value in vars(_abi).items() if name.startswith("fr_")]
C_NAMES = {
    ctypes.c_int32: "int32_t",
    ctypes.c_uint32: "uint32_t",
    ctypes.c_uint64: "uint64_t",
    ctypes.c_float: "float",
}


def claims():
    for struct in STRUCTS:
        name = struct.__name__
        yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
        for field, kind in struct._fields_:
            member = f"(({name} *)0)->{field}"
            yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
            yield f"sizeof({member}) == {ctypes.sizeof(kind)}"
            if kind in C_NAMES:
                yield f"_Generic({member}, {C_NAMES[kind]}: 1, default: 0)"
    constants = {name: value for name, value in vars(_abi).items() if name.startswith("FR_")}
    # A host asks for the oldest ABI that it needs, which the plugins' side may have outgrown.
    major, minor = divmod(constants.pop("FR_ABI_VERSION"), 1 << 16)
    yield f"FR_ABI_MAJOR == {major} && FR_ABI_MINOR >= {minor}"
    yield from (f"{name} == {value}" for name, value in constants.items())
    yield from (f"FR_{status.name} == {status.value}" for status in _abi.Status)


def compile_c(build_dir, source, *flags):
    command = ["cc", "-std=c11", f"-I{build_dir}/include", *flags, "-x", "c", "-"]
    source = f"#include <ferrule/host.h>\n{source}"
    done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_sizes_offsets_and_constants(build_dir):
    assert _abi.fr_event in STRUCTS
    source = "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims())
    compile_c(build_dir, source, "-fsyntax-only")


def test_packed_rows_are_the_structs():
    assert _steps.SAMPLE_ROW.pack(*range(1, 9)) == bytes(_abi.fr_sample_row(*range(1, 9)))
    assert _steps.DRAFT_ROW.pack(1, 2, 3, 4) == bytes(_abi.fr_draft_row(1, 2, 3, 4))


@pytest.fixture(scope="module")
def declared(build_dir):
    """Each function's result and parameters: the C type, or "*" for any pointer."""
    functions = re.findall(r"(\w+) (fr_\w+)\(([^)]*)\);", compile_c(build_dir, "", "-E", "-P"))
    return {
        name: [result, *("*" if "*" in each else each.split()[0] for each in parameters.split(","))]
        for result, name, parameters in functions
    }


def test_prototypes(declared):
    for name, parameters in _abi.FALLIBLE_FUNCTIONS.items():
        mirrored = [C_NAMES.get(kind, "*") for kind in parameters]
        assert declared[name] == ["fr_status", *mirrored, "*"], name
    for name in _abi.DESTRUCTORS:
        assert declared[name] == ["void", "*"], name
