"""Tokens a second on the CPU, beside llama.cpp on the same GGUF files and threads.

    python tests/bench/cpu_generation.py LLAMA_BIN FILE.gguf... [--threads N] [--isa NAME]
    python tests/bench/cpu_generation.py LLAMA_BIN --random-1b FOLDER

LLAMA_BIN holds llama-bench, llama-batched-bench and llama-quantize, built for this processor. The
second form times random weights at the Llama-3.2-1B shape in three formats, and keeps the files in
the folder. The two take turns, and each figure is the median of its rounds. The peer runs with and
without its flash attention, and has the better of the two in each figure. It samples no tokens.
"""

import argparse
import json
import os
import statistics
import subprocess
from pathlib import Path

import gguf
import numpy as np

SHAPE = Path(__file__).parent / "shapes" / "llama-3.2-1b" / "config.json"
BUILD = Path(os.environ.get("FERRULE_BUILD_DIR", Path(__file__).parents[2] / "build" / "dev"))
PROMPT, REQUESTS, REQUEST_PROMPT = 512, 8, 64
WORK = [
    "decode",
    f"prefill of {PROMPT}",
    f"{REQUESTS} requests, decode",
    f"{REQUESTS} requests, with prompts of {REQUEST_PROMPT}",
]


def write_random_model(path):
    config = json.loads(SHAPE.read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    layer = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (hidden,)),
        **dict.fromkeys(["attn_q", "attn_output"], (hidden, hidden)),
        **dict.fromkeys(["attn_k", "attn_v"], (keys, hidden)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (inner, hidden)),
        "ffn_down": (hidden, inner),
    }
    shapes = {"token_embd": (config["vocab_size"], hidden), "output_norm": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    bfloat16 = gguf.GGMLQuantizationType.BF16
    values = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float32)
    halves = gguf.quantize(values, bfloat16).view(np.uint16)
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            writer.add_tensor(f"{name}.weight", np.resize(halves, shape), raw_dtype=bfloat16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def random_models(options):
    folder = options.random_1b
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"random-1b-{name}.gguf" for name in ("BF16", "Q8_0", "Q4_K_M")}
    unfinished = folder / "unfinished.gguf"
    for name, path in paths.items():
        if path.exists():
            continue
        if name == "BF16":
            write_random_model(unfinished)
        else:
            output_of(options.llama_bin / "llama-quantize", paths["BF16"], unfinished, name)
        unfinished.rename(path)
    return list(paths.values())


def time_ferrule(path, options):
    """The figures of WORK, and decode's share of the bandwidth."""
    report = output_of(
        *(BUILD / "bin" / "ferrule", "bench", path, "--json", "--device", "cpu"),
        *("--dtype", "bfloat16", "--threads", options.threads, "--repeats", 1),
        *("--option", f"cpu_isa={options.isa}", "--output-tokens", options.output_tokens),
        *("--batch", f"1,1,{REQUESTS}", "--prompt-tokens", f"1,{PROMPT},{REQUEST_PROMPT}"),
    )
    short, long, batch = json.loads(report)["cases"]
    batch_ms = batch["prefill_ms"] + options.output_tokens * batch["decode_ms_per_step"]
    return [
        short["decode_tokens_per_second"],
        long["prefill_tokens_per_second"],
        batch["decode_tokens_per_second"],
        1000 * REQUESTS * options.output_tokens / batch_ms,
        short["bandwidth_share"],
    ]


def time_peer(path, options, flash_attention):
    common = ("-m", path, "-t", options.threads, "-fa", flash_attention)
    report = output_of(
        *(options.llama_bin / "llama-bench", *common, "-o", "json", "-r", 1),
        *("-p", PROMPT, "-n", options.output_tokens),
    )
    prefill, decode = (each["avg_ts"] for each in json.loads(report))
    report = output_of(
        *(options.llama_bin / "llama-batched-bench", *common, "--output-format", "jsonl"),
        *("-npl", REQUESTS, "-npp", REQUEST_PROMPT, "-ntg", options.output_tokens),
        *("-tb", options.threads, "-c", REQUESTS * (REQUEST_PROMPT + options.output_tokens)),
    )
    batch = json.loads(report)
    return [decode, prefill, batch["speed_tg"], REQUESTS * options.output_tokens / batch["t"]]


def medians(rounds):
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def compare(path, options):
    ours, theirs = [], {"on": [], "off": []}
    for _ in range(options.rounds):
        ours.append(time_ferrule(path, options))
        for flash_attention, rounds in theirs.items():
            rounds.append(time_peer(path, options, flash_attention))
    *mine, share = medians(ours)
    best = map(max, *map(medians, theirs.values()))
    print(f"{path.name}: decode reads at {share:.0%} of the bandwidth")
    for work, ferrule, peer in zip(WORK, mine, best, strict=True):
        ratio = ferrule / peer
        print(
            f"  {work:32} Ferrule {ferrule:7.1f}, llama.cpp {peer:7.1f}: {ratio:.2f} times",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("llama_bin", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--random-1b", type=Path, metavar="FOLDER")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--isa", default="auto", help="Ferrule's cpu_isa; build the peer to match")
    parser.add_argument("--output-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for each in arguments.files + (random_models(arguments) if arguments.random_1b else []):
        compare(each, arguments)
