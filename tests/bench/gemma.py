"""Measures, on random weights, what windows, shared caches and an Eagle3 head save and cost.

    python tests/bench/gemma.py DEVICE [memory] [prefill] [round]

`memory` and `round` use the 31B shape, and so about 70 GB.
"""

import random
import statistics
import sys
import time
from pathlib import Path

import ferrule

SHAPES = Path(__file__).parent / "shapes"
GREEDY = {"temperature": 0, "ignore_eos": True}


def load(shape, device, **options):
    options |= {"dummy_weights": True, "prefix_cache": False, "max_sequences": 1}
    return ferrule.load(SHAPES / f"gemma-4-{shape}", device, **options)


def prompt(length):
    return random.Random(0).choices(range(1000, 30000), k=length)


def seconds(model, length, tokens):
    """The median of three, after one more, and the steps that each takes."""
    times, ids = [], prompt(length)
    for _ in range(4):
        steps, started = model.statistics()["steps"], time.perf_counter()
        model.generate(ids, tokens, **GREEDY)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:]), model.statistics()["steps"] - steps


def memory(device, length=32768):
    with load("31b", device, max_context=length + 512) as model:
        stream, used = model.stream(prompt(length), 256, **GREEDY), []
        while (counts := model.statistics())["generated_tokens"] < 200:
            assert counts["running"] + counts["waiting"], "the request failed"
            used += [counts["cache_bytes_used"]] if counts["generated_tokens"] > 2 else []
            time.sleep(0.005)
        stream.close()
        groups = model.description["cache_groups"]
        need = sum(each["bytes_per_token"] * (each["window"] or length) for each in groups)
        whole = sum(each["bytes_per_token"] * length for each in groups)
        print(
            f"31B, decoding at {length}: at most {max(used) / 1e9:.3f} GB of cache in use,", end=" "
        )
        print(f"{max(used) / need:.3f} times the need; {whole / 1e9:.1f} GB if nothing were freed")


def prefill(device):
    lengths = (2048, 8192) if device == "cuda" else (512,)
    times = []
    for taps in ([], [35]):  # a tap after the last layer needs every layer on every row
        with load("e2b", device, max_context=16384, taps=taps) as model:
            times.append([seconds(model, length, 1)[0] for length in lengths])
    for length, skipping, whole in zip(lengths, *times, strict=True):
        print(f"E2B, prefill of {length}: {1e3 * skipping:.1f} ms,", end=" ")
        print(f"{skipping / whole:.3f} of the {1e3 * whole:.1f} ms with every layer on every row")


def draft_round(device):
    times = []
    for options in ({}, {"draft": SHAPES / "gemma-4-31b-eagle3", "draft_tokens": 3}):
        with load("31b", device, max_context=4096, **options) as model:
            (long, long_steps), (short, short_steps) = (seconds(model, 1024, n) for n in (56, 8))
            times.append((long - short) / (long_steps - short_steps))
            counts = model.statistics()
    print(f"31B at 1K: a step takes {1e3 * times[0]:.2f} ms, and a round of three drafts", end=" ")
    print(f"{1e3 * times[1]:.2f} ms, {times[1] / times[0]:.3f} times that.", end=" ")
    print(f"Verified by position: {counts['verified_drafts']} in {counts['steps']} steps")


if __name__ == "__main__":
    parts = {"memory": memory, "prefill": prefill, "round": draft_round}
    for part in sys.argv[2:] or parts:
        parts[part](sys.argv[1])
