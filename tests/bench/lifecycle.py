"""Measures sleep, wake and updates on random weights of Qwen3-8B's shape.

    python tests/bench/lifecycle.py cpu|cuda

The CPU gets one layer and a smaller vocabulary, from a mapped file. Memory is the process's
resident set there, and all that the GPU has in use on CUDA, so nothing else may run on it.
"""

import contextlib
import json
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

import ferrule

CONFIG = json.loads((Path(__file__).parent / "shapes" / "qwen3-8b" / "config.json").read_text())
ON_CPU = {"num_hidden_layers": 1, "vocab_size": 32000}
FOR_CYCLES = {"num_hidden_layers": 2, "vocab_size": 4000, "hidden_size": 256}
FOR_CYCLES |= {"intermediate_size": 1024}
IDS = list(range(100, 116))


def random_weights(config, device):
    hidden, wide, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {f"{name}_layernorm": (hidden,) for name in ("input", "post_attention")}
    layer |= {f"self_attn.{name}_norm": (head,) for name in "qk"}
    layer |= {f"self_attn.{name}_proj": (keys, hidden) for name in "kv"}
    layer |= {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
    layer |= {f"mlp.{name}_proj": (wide, hidden) for name in ("gate", "up")}
    layer |= {"mlp.down_proj": (hidden, wide)}
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (config["vocab_size"], hidden))
    shapes["model.norm"] = (hidden,)
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    return {
        f"{name}.weight": torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(
            -0.03, 0.03
        )
        for name, shape in shapes.items()
    }


def used_bytes(device):
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()
        return total - free
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith("VmRSS"))


def seconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def peak_growth(device, action, *arguments):
    before = peak = used_bytes(device)
    thread = threading.Thread(target=action, args=arguments)
    thread.start()
    while thread.is_alive():
        peak = max(peak, used_bytes(device))
        time.sleep(0.001)
    return peak - before


def reply(model):
    return model.generate(IDS, 3, temperature=0, ignore_eos=True, logprobs=1).logprobs


@contextlib.contextmanager
def loaded(config, weights, device):
    """Poisoning makes the whole cache resident."""
    options = {"cache_tokens": 16384, "max_context": 1024, "max_sequences": 4}
    options |= {"dummy_weights": device == "cuda", "poison_cache": device == "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        if device == "cpu":
            from safetensors.torch import save_file

            save_file(weights, Path(folder, "model.safetensors"))
        with ferrule.load(folder, device, **options) as model:
            yield model


def host_to_device_rate():
    host = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    there = torch.empty_like(host, device="cuda")
    return len(host) / min(seconds(there.copy_, host) for _ in range(4))


def fail_to_wake(model):
    free, _ = torch.cuda.mem_get_info()
    ballast = torch.empty(free - (1 << 30), dtype=torch.uint8, device="cuda")
    try:
        model.wake()
    except ferrule.Error as error:
        print(f"wake on a full GPU: {error}")
    else:
        raise AssertionError("the wake found memory")
    del ballast
    torch.cuda.empty_cache()


def measure_sleep(model, device, level, held):
    awake = used_bytes(device)
    took = seconds(model.sleep, level)
    freed = awake - used_bytes(device)
    print(f"level {level}: sleep {took:.2f} s, frees {freed / 1e6:.0f} MB of {held / 1e6:.0f} MB")


def measure(config, device):
    weights = random_weights(config, device)
    size = sum(tensor.nbytes for tensor in weights.values())
    largest = max(tensor.nbytes for tensor in weights.values())
    before_loading = used_bytes(device)
    with loaded(config, weights, device) as model:
        reply(model)
        memory = model.description["memory"]
        held = memory["weight"] + memory["cache"]
        if device == "cpu":
            measure_sleep(model, device, 1, held)
            model.wake()
            reply(model)
        growth = peak_growth(device, model.update_weights, weights)
        took = seconds(model.update_weights, weights)
        print(f"update of {size / 1e9:.2f} GB from {device} memory: {took:.3f} s")
        print(f"  it adds {growth / 1e6:.0f} MB; the largest tensor has {largest / 1e6:.0f} MB")
        expected = reply(model)  # as each later one, it has no cached prefix

        measure_sleep(model, device, 2, held)
        left = used_bytes(device) - before_loading
        print(f"  {left / 1e6:.0f} MB more than before loading: {left / held:.2%} of that")
        if device == "cuda":
            fail_to_wake(model)
        print(f"  wake {seconds(model.wake):.2f} s")
        model.update_weights(weights)
        assert reply(model) == expected
        if device == "cuda":
            measure_sleep(model, device, 1, held)
            rate, link = size / seconds(model.wake, "weights"), host_to_device_rate()
            print(f"  wake {rate / 1e9:.1f} GB/s: {rate / link:.0%} of {link / 1e9:.1f} GB/s")
            model.wake()
            assert reply(model) == expected


def measure_cycles(config, device):
    weights = random_weights(config, device)
    with loaded(config, weights, device) as model:
        asleep = []
        for cycle in range(100):
            model.sleep(1 + cycle % 2)
            asleep.append(used_bytes(device))
            model.wake()
            model.update_weights(weights)
            reply(model)
    print(f"100 cycles: {(asleep[-1] - asleep[3]) / 1e6:+.2f} MB from the fourth to the last")


def main(device):
    sys.stdout.reconfigure(line_buffering=True)
    measure_cycles(CONFIG | FOR_CYCLES, device)
    measure(CONFIG | (ON_CPU if device == "cpu" else {}), device)


if __name__ == "__main__":
    main(*sys.argv[1:])
