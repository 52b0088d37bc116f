"""Which code may know which, and what the binaries show to their host process."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import ferrule

ROOT = Path(__file__).resolve().parent.parent.parent
PUBLIC = ROOT / "abi" / "include"
HEADERS = sorted(str(path.relative_to(PUBLIC)) for path in PUBLIC.rglob("*.h"))
FAMILIES = "llama|mistral|qwen|phi-?3|smollm|gemma|granite|nemotron|deepseek|moonlight|eagle|gpt"


def sources(*folders):
    found = [
        path
        for folder in folders
        for path in (ROOT / folder).rglob("*")
        if path.suffix in {".c", ".h", ".cu", ".cuh"}
    ]
    assert found
    return found


def project_includes(path):
    """The project's files that this one could be including, wherever the build might look."""
    places = [*path.parents[: len(path.parents) - len(ROOT.parents)], PUBLIC]
    places += [ROOT / "abi" / "runtime", ROOT / "kernels"]
    for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.MULTILINE):
        yield from [(p / name).resolve() for p in places if (p / name).is_file()][:1]


@pytest.mark.parametrize("folder", ["plugins", "adapters", "host-shims", "examples", "abi/include"])
def test_outsiders_include_only_the_public_headers(folder):
    for path in sources(folder):
        for included in project_includes(path):
            assert included.is_relative_to(PUBLIC) or included.is_relative_to(ROOT / folder), path


def test_kernels_know_nothing_of_the_runtime():
    for path in sources("kernels"):
        for included in project_includes(path):
            assert included.is_relative_to(PUBLIC) or included.is_relative_to(ROOT / "kernels"), (
                path
            )
        assert not re.search(r"\bfr_(model|engine|request|graph|runtime)\b", path.read_text()), path


def test_no_architecture_is_named_in_the_runtime_or_the_kernels():
    for path in sources("abi/runtime", "kernels"):
        assert not re.findall(FAMILIES, path.read_text(), re.IGNORECASE), path


@pytest.mark.parametrize("language", [["cc", "-xc", "-std=c11"], ["c++", "-xc++", "-std=c++17"]])
def test_each_header_compiles_alone_and_has_no_padding(language):
    if not shutil.which(language[0]):
        pytest.skip(f"there is no {language[0]}")
    for header in HEADERS:
        # A later field could land in padding and leave struct_size unchanged.
        padding = [] if "kit/" in header else ["-Wpadded"]
        flags = ["-fsyntax-only", "-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{PUBLIC}"]
        source = f"#include <{header}>\ntypedef int not_empty;\n".encode()
        subprocess.run([*language, *flags, *padding, "-"], input=source, check=True)


def symbols(library, which):
    listing = subprocess.check_output(["nm", "-D", which, "--format=posix", library], text=True)
    return {line.split()[0].split("@")[0] for line in listing.splitlines()}


def test_the_library_cannot_print_or_end_its_host(build_dir):
    forbidden = {"exit", "_exit", "printf", "puts", "stdout", "signal", "sigaction", "setenv"}
    assert not symbols(build_dir / "lib" / "libferrule.so", "--undefined-only") & forbidden


@pytest.mark.parametrize("shape", ["qwen3-8b", "qwen3.5-9b"])  # the second has CUDA kernels
def test_a_plugin_exports_one_function_and_needs_nothing_of_ours(build_dir, shape):
    path = ferrule.inspect(ROOT / "tests" / "bench" / "shapes" / shape)["plugin_path"]
    assert Path(path).is_relative_to(build_dir)
    assert symbols(path, "--defined-only") == {"fr_plugin_entry"}
    assert not [name for name in symbols(path, "--undefined-only") if name.startswith("fr_")]
    linked = subprocess.check_output(["readelf", "-d", path], text=True)
    assert not re.findall(r"NEEDED.*\[lib(?:cu|ferrule|stdc)", linked)
