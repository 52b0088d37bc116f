"""What is over a limit of docs/limits.md is refused by name, in little memory and time."""

import json
import os
import resource
import struct
import subprocess

import pytest

import small_files as small
from tokenizer_files import byte_level, replace, sequence

MEMORY_CAP = 512 << 20
PROCESSOR_SECONDS = 20  # a hundred times what any of these takes, so that a hang fails
LLAMA = small.DECODERS["llama"]
TOKENIZER = small.TOKENIZERS["sentencepiece"]


def with_member(content, text):
    return f'{json.dumps(content)[:-1]}, "extra": {text}}}'.encode()


def config(**changes):
    return {"config.json": json.dumps(LLAMA | changes).encode()}


def tokenizer(**changes):
    return {"tokenizer.json": json.dumps(TOKENIZER | changes).encode()}


def words(vocabulary):
    return tokenizer(model=TOKENIZER["model"] | {"vocab": small.IDS | vocabulary})


def safetensors(header):
    return {"model.safetensors": struct.pack("<Q", len(header)) + header}


def gguf(tensors, keys, rest=b""):
    named = struct.pack("<Q20sIQ5s", 20, b"general.architecture", 8, 5, b"llama")
    return {"model.gguf": b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + named + rest}


def pickled(opcodes):
    return {"pytorch_model.bin": b"\x80\x02" + opcodes}


MANY_MAPS = "[" + "{}," * 2**21 + "{}]"
DOUBLING = [replace("a", "aa")] * 60
CASES = {
    "bytes of JSON; the limit is 104857600": lambda: {"config.json": 2**27},
    "more than 2097152 values": lambda: {"config.json": with_member(LLAMA, MANY_MAPS)},
    "nested more than 32 deep": lambda: {"config.json": with_member(LLAMA, "[" * 32 + "]" * 32)},
    "more than 200000 nodes": lambda: config(num_hidden_layers=2**31 - 1),
    "dimension of 16777217": lambda: config(vocab_size=2**24 + 1),
    "model.safetensors: it has more than 2097152": lambda: safetensors(
        with_member(LLAMA, MANY_MAPS)
    ),
    "hold no whole header": lambda: {"model.safetensors": struct.pack("<Q", 2**40) + b"{}"},
    "keys; the limit is 65536": lambda: gguf(0, 2**16 + 1),
    "tensors; the limit is 1048576": lambda: gguf(2**20 + 1, 1),
    "it ends within k": lambda: gguf(0, 2, struct.pack("<QcIIQ", 1, b"k", 9, 8, 2**60)),
    "more than 4194304 parts": lambda: pickled(b"N" * 2**22),
    "nested more than 64 deep": lambda: pickled(b"(" * 65),
    "tokenizer.json: it has more than 2097152": lambda: {
        "tokenizer.json": with_member(TOKENIZER, "[" + "0," * 2**21 + "0]")
    },
    "16777216": lambda: words({"far": 2**24}),
    "64 steps": lambda: tokenizer(normalizer=sequence("normalizers", *[replace("x", "y")] * 65)),
}
LENGTHENING = {
    "normalizer": sequence("normalizers", *DOUBLING),
    "pre_tokenizer": sequence("pretokenizers", *[byte_level()] * 60),
    "decoder": sequence("decoders", *[replace(".", "aa", "Regex")] * 60),
}


def cap_resources():
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (PROCESSOR_SECONDS, PROCESSOR_SECONDS))


@pytest.fixture
def run_capped(build_dir, tmp_path):
    def run(files):
        """A number stands for a file of that many zeroes."""
        for name, content in (config() | tokenizer() | files).items():
            (tmp_path / name).write_bytes(b"" if isinstance(content, int) else content)
            if isinstance(content, int):
                os.truncate(tmp_path / name, content)
        has_weights = any(not name.endswith(".json") for name in files)
        model = tmp_path / "model.gguf" if "model.gguf" in files else tmp_path
        command = [
            build_dir / "bin" / "ferrule",
            "run",
            model,
            "a é",
            "--device=cpu",
            "--threads=1",
        ]
        command += ["--max-tokens=8", "--temperature=0", *["--dummy-weights"] * (not has_weights)]
        return subprocess.run(
            command, capture_output=True, text=True, preexec_fn=cap_resources, check=False
        )

    return run


def test_the_cap_leaves_room_for_a_good_model(run_capped):
    done = run_capped({"config.json": with_member(LLAMA, "[" * 31 + "]" * 31)})
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("message", CASES)
def test_a_limit(run_capped, message):
    done = run_capped(CASES[message]())
    assert done.returncode == 1
    assert message in done.stderr


@pytest.mark.parametrize("part", LENGTHENING)
def test_steps_that_multiply_a_text(run_capped, part):
    done = run_capped(tokenizer(**{part: LENGTHENING[part]}))
    assert done.returncode == 1
    assert "over 256 times as long" in done.stderr
