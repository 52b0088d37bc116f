"""Writes the fuzzers' first inputs to FOLDER/TARGET, and their dictionaries to FOLDER/TARGET.dict.

    python seeds.py FOLDER

Each fuzz_TARGET.c says what its input is. Weight files come from their formats' own libraries.
"""

import base64
import io
import json
import re
import sys
import tempfile
from pathlib import Path

import gguf
import safetensors.torch
import sentencepiece
import torch
from sentencepiece import sentencepiece_model_pb2

import eagle3_heads
import oracle
import quantised_checkpoints
import small_files as small
import small_models

ROOT = Path(__file__).resolve().parents[2]


def as_json(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def quantised(tensors, parts):
    """Replaces each matrix with parts(rows, columns), which gives tensors by suffix."""
    result = {}
    for name, tensor in tensors.items():
        is_matrix = quantised_checkpoints.is_matrix(name, tensor)
        for suffix, part in (parts(*tensor.shape) if is_matrix else {"": tensor}).items():
            result[name + suffix] = part
    return result


def fp8(*shape):
    return torch.zeros(shape, dtype=torch.float8_e4m3fn)


def fp4(rows, columns):
    return torch.zeros(rows, columns // 2, dtype=torch.uint8)


NVFP4_SCHEME = {"weights": {"type": "float", "num_bits": 4, "group_size": 16}}
QUANTISATIONS = [
    (None, lambda *shape: {"": torch.zeros(shape, dtype=torch.bfloat16)}),
    (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        lambda *shape: {"": fp8(*shape), "_scale_inv": torch.ones(1, 1)},
    ),
    (
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        lambda rows, columns: {"": fp8(rows, columns), "_scale": torch.ones(rows, 1)},
    ),
    (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        lambda r, c: {"": fp4(r, c), "_scale": fp8(r, c // 16), "_scale_2": torch.ones(())},
    ),
    (
        {"quant_method": "compressed-tensors", "config_groups": {"all": NVFP4_SCHEME}},
        lambda r, c: {
            "_packed": fp4(r, c),
            "_scale": fp8(r, c // 16),
            "_global_scale": torch.ones(1),
        },
    ),
]


def safetensors_seeds():
    yield safetensors.torch.save({"a": torch.ones(2, 3), "b": torch.arange(2)}, {"format": "pt"})
    for kind in ("llama", "qwen3_5_moe_text"):
        config = small.DECODERS[kind]
        tensors = quantised_checkpoints.apart(oracle.random_model(**config).state_dict())
        for section, parts in QUANTISATIONS:
            file = safetensors.torch.save(quantised(tensors, parts))
            header = file[8 : 8 + int.from_bytes(file[:8], "little")]
            yield as_json(config | {"quantization_config": section}) + b"\0" + header


def torch_file_seeds():
    matrix = torch.arange(6.0).reshape(2, 3)
    views = {"a": matrix, "turned": matrix.T, "row": matrix[1], "empty": matrix[:0]}
    others = {"p": torch.nn.Parameter(matrix.half()), "n": torch.tensor(7), "b": matrix.bool()}
    # With a checksum, nearly every change to a pickle would be refused unread.
    for checksum, zipped in [(True, True), (False, True), (False, False)]:
        torch.serialization.set_crc32_options(checksum)
        for content, protocol in [(views, 2), (others, 4), (torch.nn.Linear(1, 2).state_dict(), 2)]:
            file = io.BytesIO()
            torch.save(
                content, file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
            )
            yield file.getvalue() if zipped else with_fixed_addresses(file.getvalue())


def with_fixed_addresses(file):
    """The legacy layout names storages by their addresses, which differ between runs."""
    for i, address in enumerate(sorted(set(re.findall(rb"\d{8,}", file)))):
        file = file.replace(address, b"%0*d" % (len(address), i))
    return file


def gguf_header(path):
    return path.read_bytes()[: gguf.GGUFReader(path).data_offset]


def gguf_seeds():
    byte_level = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "llama-bpe"}
    families = {
        "llama": ("llama", {"*q_proj*": "Q4_0", "*up_proj*": "Q8_0", "*": "F16"}),
        "qwen3": ("qwen3", {"*": "BF16"}),
        "phi3": ("phi3", {"*": "Q5_1"}),
        "gemma3_text": ("gemma3", {}),
        "gemma4_text": ("gemma4", {}),
        "granitemoehybrid": ("granitehybrid", {"*experts*": "IQ4_NL"}),
        "nemotron_h": ("nemotron_h_moe", {}),
    }
    for i, (kind, (architecture, types)) in enumerate(families.items()):
        keys = {"tokenizer.ggml.add_eos_token": True} | (byte_level if i % 2 else {})
        with tempfile.TemporaryDirectory() as folder:
            small_models.write_gguf(Path(folder), kind, architecture, types, keys, 1 + (i == 1))
            yield b"".join(map(gguf_header, sorted(Path(folder).iterdir())))


def precompiled_rules():
    with tempfile.NamedTemporaryFile("w") as rules:
        rules.write("FB01\t66 69\n65 301\tE9\n9\t20\n")
        rules.flush()
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a b"]),
            model_writer=model,
            model_type="char",
            normalization_rule_tsv=rules.name,
            minloglevel=2,
        )
    spec = sentencepiece_model_pb2.ModelProto.FromString(model.getvalue()).normalizer_spec
    return base64.b64encode(spec.precompiled_charsmap).decode()


def tokenizer_seeds():
    yield from map(as_json, small.TOKENIZERS.values())
    normalizer = {"type": "Precompiled", "precompiled_charsmap": precompiled_rules()}
    yield as_json(small.TOKENIZERS["unigram"] | {"normalizer": normalizer})


def config_seeds():
    source = (Path(__file__).parent / "fuzz_config.c").read_text()
    names = re.findall(r'^    "(\S+\.json)",$', source, re.MULTILINE)
    folders = [{"config.json": config} for config in small.DECODERS.values()]
    folders += [{"config.json": config} | small.PIPELINE for config in small.ENCODERS.values()]
    llama = {"config.json": small.DECODERS["llama"]}
    head = eagle3_heads.layer_config(small.WIDTH, small.VOCABULARY, draft_vocab_size=16)
    speculators = {"speculators_model_type": "eagle3", "transformer_layer_config": head}
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1]}
    folders += [
        llama | small.PIPELINE | {"1_Pooling/config.json": {"pooling_mode": "lasttoken"}},
        llama | {"generation_config.json": small.GENERATION},
        llama | {"adapter/adapter_config.json": small.LORA},
        llama | {"adapter/adapter_config.json": small.LORA | {"alora_invocation_tokens": [14]}},
        {"config.json": small.DECODERS["qwen2"], "draft/config.json": head | taps},
        {"config.json": small.DECODERS["gemma2"], "draft/config.json": speculators | taps},
    ]
    for files in folders:
        assert set(files) <= set(names)
        yield b"\0".join(as_json(files[name]) if name in files else b"" for name in names)


def options_seeds():
    model = {"dummy_weights": True, "device": "cpu", "threads": 1, "max_sequences": 2}
    engine = {"cache_tokens": 64, "cache_states": 4, "block_size": 4, "prefix_cache": True}
    for of_model, of_engine in [
        ({"dtype": "bfloat16", "quantize": "q8_0", "fuse": False}, {"block_size": [1, 3]}),
        ({"draft": "ngram", "draft_tokens": 2, "draft_config": {}}, {"max_queue": 1}),
        ({"max_context": 8, "max_batch_tokens": 2, "max_outputs": 1}, {"overlap": True}),
        ({"taps": [0], "state_group_layers": 1, "memory_fraction": 0.5}, {"warm_up": True}),
    ]:
        yield as_json({"model": model | of_model, "engine": engine | of_engine})
    yield b"\x82\xa5model\x82\xaddummy_weights\xc3\xa4taps\x91\x00\xa6engine\x81\xa9max_queue\x01"


def pattern_seeds():
    for pattern in (r"^model\.layers\.\d{1,2}\..*?_proj$", r"(?:[^a-c\w]|\w+\.)*(q|v)_proj?"):
        yield f"{pattern}\0model.layers.0.self_attn.q_proj".encode()


def dictionary(patterns, as_members):
    """The words in the string literals of those sources."""
    sources = "".join(path.read_text() for each in patterns for path in sorted(ROOT.glob(each)))
    words = sorted(set(re.findall(r'"([A-Za-z][\w.-]{1,50})"', sources)))
    lines = [f'"{word}"' for word in words]
    lines += [f'"\\"{word}\\":1,"' for word in words if as_members and "." not in word]
    return "\n".join(lines) + "\n"


PLUGINS = ["plugins/*/*.c", "adapters/*/*.c", "abi/include/ferrule/kit/*.h"]
TARGETS = {
    "safetensors": (safetensors_seeds, ["abi/runtime/checkpoint/*.c"], True),
    "torch_file": (torch_file_seeds, ["abi/runtime/checkpoint/torch_*.c"], False),
    "gguf": (gguf_seeds, ["abi/runtime/gguf/*.c", "plugins/*/gguf*.c"], False),
    "tokenizer": (tokenizer_seeds, ["abi/runtime/text/*.c"], True),
    "config": (config_seeds, [*PLUGINS, "abi/runtime/checkpoint/generation.c"], True),
    "options": (options_seeds, ["abi/runtime/*/settings.c", "plugins/ngram/*.c"], True),
    "pattern": (pattern_seeds, ["adapters/lora/composed.c"], False),
}

if __name__ == "__main__":
    for target, (seeds, *words) in TARGETS.items():
        folder = Path(sys.argv[1], target)
        folder.mkdir(parents=True, exist_ok=True)
        folder.with_suffix(".dict").write_text(dictionary(*words))
        for number, seed in enumerate(seeds()):
            (folder / f"{number:02}").write_bytes(seed)
