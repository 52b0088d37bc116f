"""Measures what adapters cost beside the base model, on random weights of Granite 4.1 3B's shape.

    python tests/bench/adapters.py DEVICE

Every adapter has rank 32, on all the linear layers that its kind may change. The CPU runs four
layers and shorter prompts.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import ferrule

BASE = json.loads((Path(__file__).parent / "shapes/granite-4.1-3b/config.json").read_text())
GREEDY = {"temperature": 0, "ignore_eos": True}
RANK, USED, BATCH = 32, 12, 32


def composed(base, count, shadows=False):
    first = base["vocab_size"]
    return base | {
        "model_type": "granite_switch",
        "switch_type": "multi",
        "vocab_size": first + count,
        "num_hidden_layers": base["num_hidden_layers"] + 2,
        "num_adapters": count,
        "adapter_token_ids": list(range(first, first + count)),
        "adapter_substitute_token_ids": [0] * count,
        "adapter_ranks": [RANK] * count,
        "max_lora_rank": RANK,
        "dual_stream": shadows,
        "cross_stream_rank": RANK if shadows else None,
    }


def prompts(config, count, length):
    """Each begins with a control token, if the model has any."""
    firsts = config.get("adapter_token_ids", [0])[:USED]
    return [
        [firsts[i % len(firsts)], *random.Random(i).choices(range(1000, 30000), k=length - 1)]
        for i in range(count)
    ]


def seconds(model, texts, tokens, cached):
    """The median of five, after one more."""
    times = []
    for _ in range(6):
        if not cached:
            model.reset_prefix_cache()
        started = time.perf_counter()
        model.generate(texts, tokens, **GREEDY)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def measure(config, device):
    """The time of a prefill, and of a decode step of one sequence and of a batch."""
    context, steps = (1024, 64) if device == "cuda" else (64, 8)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        options = {"max_context": 4096, "max_sequences": BATCH, "cache_tokens": 48 * 1024}
        with ferrule.load(folder, device, dummy_weights=True, **options) as model:
            times = [seconds(model, prompts(config, 1, 2 * context), 1, cached=False)]
            for batch in (1, BATCH):
                texts = prompts(config, batch, context)
                long, short = (seconds(model, texts, n, cached=True) for n in (4 + steps, 4))
                times.append((long - short) / steps)
    return times


def main(device):
    base = BASE if device == "cuda" else BASE | {"num_hidden_layers": 4}
    models = {
        "base": base,
        "12 Shadow Residual": composed(base, USED, shadows=True),
        "12 LoRA": composed(base, USED),
        "12 LoRA of 64": composed(base, 64),
    }
    print(f"{'':20}{'prefill':>21}{'step of 1':>21}{f'step of {BATCH}':>21}")
    plain = None
    for name, config in models.items():
        times = measure(config, device)
        plain = plain or times
        cells = [f"{1e3 * t:10.3f} ms {t / p:6.3f}x" for t, p in zip(times, plain, strict=True)]
        print(f"{name:20}{''.join(cells)}{BATCH / times[2]:8.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
