"""A plugin and a host from ABI 1.0 give what they gave then. frozen-1.0 is never edited."""

import json
import re
import shutil
import subprocess
import zlib
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy

import surface

FROZEN = Path(__file__).with_name("frozen-1.0")
TOKENS = [*"abcdefghijklmnopqrstuvwxyz", "ab", "<s>", "</s>", "<clip>"]
TOKENIZER = {
    "added_tokens": [{"id": 29, "content": "<clip>", "special": True}],
    "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(TOKENS)}, "merges": ["a b"]},
}
DECODER_SHAPES = {
    **dict.fromkeys(["q.weight", "compress.weight"], (32, 32)),
    **dict.fromkeys(["q.bias", "first.weight", "mamba_gain", "last_gain", "last_bias"], (32,)),
    **dict.fromkeys(["step_bias", "log_decay", "skip", "expert_scales", "choice_bias"], (4,)),
    **dict.fromkeys(["mlp.gate_proj.weight", "mlp.up_proj.weight"], (8, 32)),
    "table": (30, 32),
    "k.weight": (32, 16),
    "v.weight": (16, 32),
    "expansion": (48, 24),
    "latent_gain": (24,),
    "project.weight": (132, 32),
    "convolution": (96, 3),
    "convolution_bias": (96,),
    "router.weight": (4, 32),
    "gate_up": (4, 16, 32),
    "down": (4, 32, 8),
    "mlp.down_proj.weight": (32, 8),
}
DELTA_SHAPES = {"delta_down": (2, 32), "delta_up": (16, 2)}


def weight(name, *shape):
    """From integers alone, so that no library's release changes it."""
    places = np.arange(np.prod(shape), dtype=np.uint64) + zlib.crc32(name.encode()) % 1000
    return ((places**3 * 7919 % 1009) / 1009 - 0.5).astype(np.float32).reshape(shape) * 0.6


def compile_with(include, build_dir, folder):
    """The sanitizer, if the library has it, sees any access past the end of an old struct."""
    library = build_dir / "lib"
    needs = subprocess.check_output(["readelf", "-d", library / "libferrule.so"], text=True)
    command = ["cc", "-std=c11", "-Werror", f"-I{include}"]
    command += ["-fsanitize=address,undefined"] * ("libasan" in needs)
    plugin, host = folder / "frozen.so", folder / "host"
    subprocess.run(
        [*command, "-shared", "-fPIC", FROZEN / "plugin.c", "-lm", "-o", plugin], check=True
    )
    linking = [f"-L{library}", f"-Wl,-rpath,{library}", "-lferrule"]
    subprocess.run([*command, FROZEN / "host.c", *linking, "-o", host], check=True)
    return host, plugin


def write_folder(folder, files, shapes):
    folder.mkdir()
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    tensors = {name: weight(folder.name + name, *shape) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def write_gguf(path):
    writer = gguf.GGUFWriter(path, "frozen")
    writer.add_context_length(12)
    writer.add_tokenizer_model("frozen")
    writer.add_token_list(TOKENS)
    writer.add_token_types([1] * 27 + [3] * 3)
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(27)
    writer.add_tensor("stored_table", weight("table", 30, 32))
    writer.add_tensor("stored_bias", weight("bias", 3, 2))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def host_arguments(build_dir, plugin, folder):
    files = {
        "config": {"model_type": "frozen", "kept": 0.6},
        "generation_config": {"do_sample": True, "temperature": 2, "repetition_penalty": 1.5},
        "tokenizer": TOKENIZER,
    }
    decoder = write_folder(folder / "decoder", files, DECODER_SHAPES | DELTA_SHAPES)
    command = [build_dir / "bin" / "ferrule", "inspect", decoder, "--plugin", plugin, "--json"]
    described = json.loads(subprocess.check_output(command))
    adapter = write_folder(folder / "adapter", {"frozen_adapter": {}}, DELTA_SHAPES)
    files = {
        "config": {"model_type": "frozen_encoder", "context": 12},
        "frozen_pooler": {},
        "tokenizer": TOKENIZER,
    }
    encoder = write_folder(folder / "encoder", files, {"table": (30, 32), "bias": (3, 2)})
    groups = str(len(described["cache_groups"]))
    return [plugin, decoder, groups, adapter, encoder, write_gguf(folder / "encoder.gguf")]


def with_unknown_tails(folder):
    """Today's headers, as if a later release had added to every struct that can grow."""
    include = shutil.copytree(surface.INCLUDE, folder / "include")
    growable = r"(struct fr_(?:\w+ \{\s+uint32_t struct_size|sample_row|draft_row)[^}]*)\}"
    grown = 0
    for name, code in surface.code_of(include).items():
        text, count = re.subn(growable, r"\1 int64_t tail[2]; }", code)
        text = text.replace("(type) .struct_size", "(type) .tail = {-1, -1}, .struct_size")
        (include / name).write_text(text)
        grown += count
    assert grown > 40
    return include


def words(text):
    return [float(word) if "." in word else word for word in text.split()]


@pytest.mark.parametrize(
    "headers",
    [lambda _: FROZEN / "include", lambda _: surface.INCLUDE, with_unknown_tails],
    ids=["as built then", "built again today", "with unknown tails"],
)
def test_the_frozen_programs(headers, build_dir, tmp_path):
    host, plugin = compile_with(headers(tmp_path), build_dir, tmp_path)
    printed = subprocess.check_output(
        [host, *host_arguments(build_dir, plugin, tmp_path)], text=True
    )
    assert words(printed) == pytest.approx(words((FROZEN / "printed.txt").read_text()), abs=1e-3)
