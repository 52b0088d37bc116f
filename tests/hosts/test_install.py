"""An installation that was moved, as the example program's builders find it."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPT = "The capital of France is"


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def test_the_command_finds_its_own_files(prefix):
    for name in ("include", "lib", "plugins", "triton-backends"):
        folder = Path(output(prefix / "bin" / "ferrule", "path", name).rstrip("\n"))
        assert folder.is_relative_to(prefix)
        assert any(folder.iterdir())


def test_pkg_config(prefix, tmp_path):
    environment = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib" / "pkgconfig")}
    flags = shlex.split(output("pkg-config", "--cflags", "--libs", "ferrule", env=environment))
    output("cc", EXAMPLES / "generate.c", *flags, "-o", tmp_path / "generate")
    command = [tmp_path / "generate", tmp_path, PROMPT]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "config.json" in done.stderr


def build_with_cmake(source, prefix):
    output("cmake", "-S", source, "-B", source / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", source / "build")
    return source / "build" / "gpt2.so"


def build_as_its_comment_says(source, prefix):
    command = re.search(r"cc -shared .*", (source / "gpt2.c").read_text())[0]
    path = f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
    output(command, shell=True, cwd=source, env=os.environ | {"PATH": path})
    return source / "gpt2.so"


@pytest.mark.parametrize("build", [build_with_cmake, build_as_its_comment_says])
def test_the_example_plugin_builds_outside_the_checkout(prefix, gpt2, build, tmp_path):
    plugin = build(shutil.copytree(EXAMPLES / "gpt2", tmp_path / "source"), prefix)
    assert output("nm", "-D", "--defined-only", "-j", plugin).split() == ["fr_plugin_entry"]
    assert not list(prefix.rglob("*gpt2*"))
    flags = ["--plugin", plugin, "--device", "cpu", "--max-tokens", "3", "--json"]
    reply = output(prefix / "bin" / "ferrule", "run", gpt2, "one, two, three,", *flags)
    assert json.loads(reply)["text"] == " four, five"


def test_the_example_is_short():
    assert len((EXAMPLES / "generate.c").read_text().splitlines()) < 100
