"""`ferrule new`, and the project that it writes."""

import os
import re
import resource
import shutil
import subprocess
from pathlib import Path

import pytest

import ferrule
import oracle

STARTER = Path(__file__).parents[2] / "examples" / "starter"


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def shell(command, folder, prefix):
    path = f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    return subprocess.check_output(command, shell=True, cwd=folder, env=environment, text=True)


def test_the_commands_that_it_and_its_readme_give_work(prefix, tmp_path):
    folder = tmp_path / "with space, and comma"
    folder.mkdir()
    advice = shell("ferrule new test", folder, prefix)  # a name that CMake keeps from targets
    commands = re.findall(r"^    (.*)", advice, re.MULTILINE)
    assert "0 tests failed out of 2" in shell(" && ".join(commands), folder, prefix)
    readme = (folder / "test" / "README.md").read_text()
    assert shell(re.search(r"ferrule run .*", readme)[0], folder / "test", prefix)


def test_the_project_computes_llama_and_its_tests_can_fail(cli, build_dir, tmp_path):
    cli.output("new", "llama", cwd=tmp_path)
    project, build = tmp_path / "llama", tmp_path / "build"
    package = f"-DFerrule_DIR={build_dir}/lib/cmake/Ferrule"
    subprocess.check_output(["cmake", "-S", project, "-B", build, package])
    subprocess.check_output(["cmake", "--build", build])

    sizes = {"vocab_size": 99, "hidden_size": 96, "intermediate_size": 80, "num_hidden_layers": 2}
    reference = oracle.random_model("llama", num_attention_heads=6, num_key_value_heads=2, **sizes)
    reference.save_pretrained(tmp_path / "weights")
    plugins = [build / "llama.so"]
    assert ferrule.inspect(tmp_path / "weights", plugins)["plugin_path"] == str(plugins[0])
    assert ferrule.compare(tmp_path / "weights", reference, range(40), plugins=plugins)

    (project / "model" / "config.json").write_text('{"model_type": "llama"}')
    done = subprocess.run(["ctest", "--test-dir", build], capture_output=True, check=False)
    assert b"2 tests failed out of 2" in done.stdout


def test_every_file_is_copied_and_renamed(cli, tmp_path):
    name = "My_model-2" + "x" * 54
    assert cli.json("new", name, cwd=tmp_path) == {"folder": name}
    expected = {file for file in files_in(STARTER) if not file.startswith("build/")}
    assert files_in(tmp_path) == {f"{name}/{file.replace('starter', name)}" for file in expected}
    for file in expected:
        text = (tmp_path / name / file.replace("starter", name)).read_text()
        assert text == (STARTER / file).read_text().replace("starter", name)


@pytest.mark.parametrize("name", ["", ".", "a/b", "a b", "a.b", "2b", "-a", 'a"', "é", "x" * 65])
def test_a_bad_name_writes_nothing(cli, tmp_path, name):
    assert "cannot name a plugin" in cli.failure("new", "--", name, cwd=tmp_path, status=2)
    assert not list(tmp_path.iterdir())


def test_what_exists_is_left_alone(cli, tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "full.c").write_text("mine")
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("nowhere")
    before = sorted(tmp_path.rglob("*"))
    for name in ("full", "empty", "file", "link"):
        assert f"{name} exists already" in cli.failure("new", name, cwd=tmp_path)
    assert sorted(tmp_path.rglob("*")) == before
    assert (tmp_path / "full" / "full.c").read_text() == (tmp_path / "file").read_text() == "mine"


def test_a_failed_write_leaves_nothing(cli, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    message = cli.failure("new", "mine", cwd=tmp_path, preexec_fn=limit_files)
    assert "cannot write mine/mine.c: File too large" in message
    assert not list(tmp_path.iterdir())


def test_a_damaged_installation_is_named(cli, prefix, tmp_path):
    for part in ("bin", "lib"):
        ignored = shutil.ignore_patterns("tokenizer.json", "plugins", "libferrule-cuda.so")
        shutil.copytree(prefix / part, tmp_path / part, ignore=ignored)
    cli.program = tmp_path / "bin" / "ferrule"
    message = cli.failure("new", "mine", cwd=tmp_path)
    assert f"cannot read {tmp_path}/lib/ferrule/starter/model/tokenizer.json" in message
    assert not list(tmp_path.glob("mine*"))
