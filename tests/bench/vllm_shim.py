"""Times what the vLLM shim adds to a decode step, under vLLM's real scheduler.

    python tests/bench/vllm_shim.py [CONFIG_FOLDER]        in an environment of scripts/test-vllm

The shim's time is that inside the worker's three calls, less that inside Ferrule's C functions. The
timers' own cost counts against the shim. Without a folder, a tiny model is used.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(FERRULE_VLLM="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")

import vllm

TINY = {"model_type": "llama", "vocab_size": 512, "max_position_embeddings": 2048}
TINY |= {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2}
STEPS = 300


class Clock:
    """Adds up the time in the shim. A call inside another of its kind counts once."""

    def __init__(self):
        self.seconds = 0.0
        self.inside = {1: False, -1: False}

    def time(self, owner, name, sign):
        function = getattr(owner, name)

        def timed(*arguments):
            if self.inside[sign]:
                return function(*arguments)
            self.inside[sign] = True
            started = time.perf_counter()
            result = function(*arguments)
            self.seconds += sign * (time.perf_counter() - started)
            self.inside[sign] = False
            return result

        setattr(owner, name, timed)


def instrument(wrapper, clock):
    from ferrule.vllm.runner import Step

    worker = wrapper.worker
    for owner, name in [(worker, "execute_model"), (worker, "sample_tokens"), (Step, "get_output")]:
        clock.time(owner, name, 1)
    for name in ("_forward", "_sample", "_wait", "release"):
        clock.time(worker._model, name, -1)


def decode(engine, clock, batch):
    """The medians of the shim's time and of the whole step's, in microseconds."""
    params = vllm.SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True)
    for i in range(batch):
        engine.add_request(f"{batch}-{i}", {"prompt_token_ids": [i + 1] * 128}, params)
    shim, whole = [], []
    while engine.has_unfinished_requests():
        clock.seconds, started = 0.0, time.perf_counter()
        if len(engine.step()) == batch:
            shim.append(clock.seconds)
            whole.append(time.perf_counter() - started)
    return [1e6 * statistics.median(times) for times in (shim, whole)]


def main(folder):
    llm = vllm.LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=1024,
        max_num_seqs=64,
        gpu_memory_utilization=0.4,
    )
    clock = Clock()
    llm.collective_rpc(instrument, args=(clock,))
    [described] = llm.collective_rpc("describe_ferrule")
    print(f"vLLM {vllm.__version__}, {described['device']['name']}")
    for batch in (1, 64):
        shim, whole = decode(llm.llm_engine, clock, batch)
        print(f"batch {batch}: the shim takes {shim:.0f} us of a step's {whole:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tiny:
        Path(tiny, "config.json").write_text(json.dumps(TINY))
        main(sys.argv[1] if sys.argv[1:] else tiny)
