"""llama.cpp as an oracle. Whatever needs it is skipped until scripts/get-llama-cpp has run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parent.parent.parent
FOLDER = Path(os.environ.get("FERRULE_LLAMA_CPP", ROOT / "build" / "llama.cpp"))


def path(inner):
    if not (FOLDER / inner).exists():
        pytest.skip(f"there is no {FOLDER / inner}; run scripts/get-llama-cpp")
    return FOLDER / inner


def output_of(*command):
    done = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    out, err = (each.decode(errors="replace") for each in (done.stdout, done.stderr))
    assert done.returncode == 0, (out + err)[-3000:]
    return out, err


def run(tool, *words):
    return output_of(path(f"bin/llama-{tool}"), *words)


def convert(folder, file, type_name):
    converter = path("source/convert_hf_to_gguf.py")
    output_of(sys.executable, converter, folder, "--outtype", type_name, "--outfile", file)
    return file


def quantise(file, recipe):
    result = file.with_name(f"{file.stem}-{recipe}.gguf")
    run("quantize", file, result, recipe, 2)
    return result


def tokenize(file, text, scratch):
    (scratch / "text").write_bytes(text.encode())
    flags = ["--ids", "--no-escape", "--log-disable"]
    return json.loads(run("tokenize", "-m", file, "-f", scratch / "text", *flags)[0])


def last_logits(file, text, scratch, context=256):
    """The ids of the text, and the logits after the last, with a cache in float32."""
    flags = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", context, "--no-warmup"]
    run("debug", "-m", file, "-p", text, "--save-logits", "--logits-output-dir", scratch, *flags)
    stem = scratch / f"llamacpp-{file.stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", "f4")
