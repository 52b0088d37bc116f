"""How processor time and memory grow from a job of the usual size to one ten times as large.

    python growth.py [JOB...]

Each measurement is a process of its own, and counts only the job, not the writing of its files.
"""

import ctypes
import json
import multiprocessing
import re
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

import ferrule

WIDTH = 32
CONFIG = {"model_type": "llama", "vocab_size": 32, "hidden_size": WIDTH, "num_hidden_layers": 1}
CONFIG |= {"intermediate_size": WIDTH, "num_attention_heads": 1, "max_position_embeddings": 1 << 20}
SMALL = {"device": "cpu", "threads": 1, "max_sequences": 8, "max_batch_tokens": 64}
SMALL |= {"max_context": 64, "cache_tokens": 512}
TOKENIZER = {"model": {"vocab": {"a": 0, "b": 1, " ": 2, "ab": 3}, "merges": ["a b"]}}


def write(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(content))


def load(folder, **options):
    return ferrule.load(folder, **SMALL | {"dummy_weights": True} | options)


def weights(layers):
    matrices = [f"self_attn.{each}_proj" for each in "qkvo"]
    matrices += [f"mlp.{each}_proj" for each in ("gate", "up", "down")]
    shapes = dict.fromkeys(matrices, (WIDTH, WIDTH))
    shapes |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,))
    shapes = {f"model.layers.{i}.{k}": v for i in range(layers) for k, v in shapes.items()}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (32, WIDTH)) | {"model.norm": WIDTH}
    return {f"{name}.weight": np.full(shape, 0.01, np.float32) for name, shape in shapes.items()}


def layers(folder, count):
    write(folder, "config.json", CONFIG | {"num_hidden_layers": count})
    save_file(weights(count), folder / "model.safetensors")
    return lambda: load(folder, dummy_weights=False).generate([1], max_tokens=2)


def reloaded_layers(folder, count):
    layers(folder, count)
    return load(folder, dummy_weights=False).reload


def tensors(folder, count):
    unused = {f"unused.{i}": np.zeros(1, np.float32) for i in range(count)}
    save_file(weights(1) | unused, folder / "model.safetensors")
    return lambda: ferrule.inspect(folder)


def shards(folder, count):
    every = weights(1) | {f"unused.{i}": np.zeros(1, np.float32) for i in range(count)}
    for name, tensor in every.items():
        save_file({name: tensor}, folder / name)
    write(folder, "model.safetensors.index.json", {"weight_map": {name: name for name in every}})
    return lambda: ferrule.inspect(folder)


def pickled_tensors(folder, count):
    import torch

    every = weights(1) | {f"unused.{i}": np.zeros(1, np.float32) for i in range(count)}
    torch.save({k: torch.from_numpy(v) for k, v in every.items()}, folder / "pytorch_model.bin")
    return lambda: ferrule.inspect(folder)


def gguf_lists(folder, count):
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    for key in ("context_length", "embedding_length", "feed_forward_length", "vocab_size"):
        writer.add_uint32(f"llama.{key}", WIDTH)
    for key in ("block_count", "attention.head_count"):
        writer.add_uint32(f"llama.{key}", 1)
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", 1e-5)
    for i in range(count):
        writer.add_array(f"llama.unused.{i}", [1])
    writer.add_tensor("token_embd.weight", np.zeros((32, WIDTH), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    return lambda: ferrule.inspect(folder / "model.gguf", dummy_weights=True)


def vocabulary(folder, count):
    words = {chr(0x4E00 + i): i for i in range(2000)}
    pairs = [[chr(0x4E00 + i // 2000), chr(0x4E00 + i % 2000)] for i in range(count)]
    words |= {"".join(pair): 2000 + i for i, pair in enumerate(pairs)}
    write(folder, "tokenizer.json", {"model": {"vocab": words, "merges": pairs}})
    return lambda: ferrule.Tokenizer(folder)


def added_tokens(folder, count):
    added = [{"id": 0, "content": f"<unused{i}>", "special": True} for i in range(count)]
    write(folder, "tokenizer.json", TOKENIZER | {"added_tokens": added})
    return lambda: ferrule.Tokenizer(folder)


def bytes_in_one_word(folder, count):
    tokenizer, text = ferrule.Tokenizer(folder), "ab" * (count // 2)
    return lambda: tokenizer.encode(text)


def suppressed_tokens(folder, count):
    write(folder, "config.json", CONFIG | {"vocab_size": count + 1})
    write(folder, "generation_config.json", {"suppress_tokens": list(range(count))})
    return lambda: ferrule.inspect(folder)


def as_embedder(folder, **settings):
    kinds = {"": "Transformer", "pool": "Pooling"}
    modules = [{"path": k, "type": f"sentence_transformers.models.{v}"} for k, v in kinds.items()]
    write(folder, "modules.json", modules)
    write(folder, "pool/config.json", {"pooling_mode": "lasttoken"})
    write(folder, "config_sentence_transformers.json", settings)


def prompt_names(folder, count):
    as_embedder(folder, prompts={f"task{i}": "a" for i in range(count)})
    return lambda: ferrule.inspect(folder)


def embedded_texts(folder, count):
    as_embedder(folder)
    model, texts = load(folder, cache_tokens=None), ["a b"] * count
    return lambda: model.embed(texts)


def queued_requests(folder, count):
    model, prompts = load(folder), [[1, i % 32, i // 32 % 32] for i in range(count)]
    return lambda: model.generate(prompts, max_tokens=2)


def stop_strings(folder, count):
    model, stops = load(folder), [f"stop {i}" for i in range(count)]
    return lambda: model.generate("ab", max_tokens=32, stop=stops)


def adapter_patterns(folder, count, spell=str):
    """A target and a rank for each module, as some trainers write."""
    write(folder, "config.json", CONFIG | {"num_hidden_layers": count // 7})
    modules = [k.removesuffix(".weight") for k in weights(count // 7) if "proj" in k]
    config = {"r": 2, "target_modules": modules, "rank_pattern": {spell(k): 1 for k in modules}}
    write(folder, "lora/adapter_config.json", config)
    shapes = {"A": (1, WIDTH), "B": (WIDTH, 1)}
    matrices = {
        f"base_model.model.{module}.lora_{name}.weight": np.ones(shape, np.float32)
        for module in modules
        for name, shape in shapes.items()
    }
    save_file(matrices, folder / "lora" / "adapter_model.safetensors")
    model = load(folder)
    return lambda: model.load_adapter("lora", folder / "lora")


def adapter_regexes(folder, count):
    return adapter_patterns(folder, count, lambda module: f"^{re.escape(module)}$")


USUAL_SIZES = {
    layers: 80,
    reloaded_layers: 80,
    tensors: 10_000,
    shards: 200,
    pickled_tensors: 1_000,
    gguf_lists: 1_000,
    vocabulary: 150_000,
    added_tokens: 6_000,
    bytes_in_one_word: 100_000,
    suppressed_tokens: 10_000,
    prompt_names: 1_000,
    embedded_texts: 10_000,
    queued_requests: 1_000,
    stop_strings: 1_000,
    adapter_patterns: 560,
    adapter_regexes: 560,
}


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(job, size):
    with tempfile.TemporaryDirectory() as name:
        write(Path(name), "config.json", CONFIG)
        write(Path(name), "tokenizer.json", TOKENIZER)
        run = job(Path(name), size)
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = resident_bytes("VmRSS"), time.process_time()
        run()
        return time.process_time() - start, resident_bytes("VmHWM") - before


if __name__ == "__main__":
    print("| Job | Size | CPU ms | Times ten | MB | Times ten |\n|---|---|---|---|---|---|")
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for job, size in USUAL_SIZES.items():
            if job.__name__ in (sys.argv[1:] or [job.__name__]):
                (a, b), (c, d) = (
                    np.min([pool.apply(measure, (job, n)) for _ in range(3)], axis=0)
                    for n in (size, 10 * size)
                )
                name = job.__name__.replace("_", " ").capitalize().replace("Gguf", "GGUF")
                figures = f"{a * 1e3:.0f} | {c * 1e3:.0f} | {b / 1e6:.0f} | {d / 1e6:.0f}"
                print(f"| {name} | {size:,} | {figures} |", flush=True)
