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

import random_gguf

SHAPE = Path(__file__).parent / "shapes" / "llama-3.2-1b"
BUILD = Path(os.environ.get("FERRULE_BUILD_DIR", Path(__file__).parents[2] / "build" / "dev"))
PROMPT, REQUESTS, REQUEST_PROMPT = 512, 8, 64
WORK = [
    "decode",
    f"prefill of {PROMPT}",
    f"{REQUESTS} requests, decode",
    f"{REQUESTS} requests, with prompts of {REQUEST_PROMPT}",
]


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
            random_gguf.write(SHAPE, unfinished)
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
