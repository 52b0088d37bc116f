"""Measures how prefill time grows with length, on random weights of the Nemotron-H shapes.

    python tests/bench/hybrids.py DEVICE

Each shape runs without its attention layers, which leaves what should be linear, and then whole.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import ferrule

SHAPES = Path(__file__).parent / "shapes"
LENGTHS = (2048, 8192, 16384, 65536)


def microseconds_a_token(model, length):
    """The median of three for a short prompt, and one run of a long one."""
    ids, times = random.Random(0).choices(range(1000, 30000), k=length), []
    for _ in range(3 if length <= 8192 else 1):
        started = time.perf_counter()
        model.generate(ids, 1, temperature=0)
        times.append(time.perf_counter() - started)
    return 1e6 * statistics.median(times) / length


def measure(config, device):
    options = {"max_context": LENGTHS[-1] + 1, "max_sequences": 1, "prefix_cache": False}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with ferrule.load(folder, device, dummy_weights=True, **options) as model:
            return [microseconds_a_token(model, length) for length in LENGTHS]


def main(device):
    print(f"{'microseconds a token':45}" + "".join(f"{length:8}" for length in LENGTHS))
    for shape in ("nemotron-nano-9b-v2", "nemotron-3-nano-30b-a3b"):
        whole = json.loads((SHAPES / shape / "config.json").read_text())
        pattern = whole["hybrid_override_pattern"].replace("*", "")
        variants = {", no attention": whole | {"hybrid_override_pattern": pattern}, "": whole}
        for name, config in variants.items():
            cells = "".join(f"{each:8.2f}" for each in measure(config, device))
            print(f"{shape + name:45}{cells}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
