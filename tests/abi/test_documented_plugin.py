"""The plugin that the README shows, built with the command that it gives."""

import os
import re
import subprocess
from pathlib import Path

import ferrule

PAGE = (Path(__file__).parent.parent.parent / "README.md").read_text()


def test_it_takes_the_bundled_plugins_place_with_the_same_result(smollm2, build_dir, tmp_path):
    (tmp_path / "small.c").write_text(re.search(r"```c\n(.*?)```", PAGE, re.DOTALL)[1])
    path = f"{build_dir / 'bin'}{os.pathsep}{os.environ['PATH']}"
    command = re.search(r"^ +(cc .*)", PAGE, re.MULTILINE)[1]
    subprocess.run(command, shell=True, cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)

    with (
        ferrule.load(smollm2, device="cpu", plugins=[tmp_path / "small.so"]) as small,
        ferrule.load(smollm2, device="cpu") as bundled,
    ):
        assert [model.description["plugin"] for model in (small, bundled)] == ["small", "llama"]
        ids = small.tokenize("Once upon a time")
        assert (small.logits(ids) == bundled.logits(ids)).all()
