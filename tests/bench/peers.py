"""Tokens a second in stock vLLM, in Ferrule under vLLM and in Ferrule's engine, on the same work.

    python tests/bench/peers.py MODEL [--engines ...] [--work ...] [--quantize fp8 | --same-weights]

MODEL is a folder, which may hold only a config. Each engine runs in turn, in a process of its own,
in bfloat16, with greedy sampling and no prefix cache. Decode is the difference between a long and a
short generation. Every time is a median. Random routers differ in how many experts a batch reads,
so give a model with experts --same-weights, which has every engine make the same ones.
In a model with built-in adapters, the prompts take those in turn.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ferrule
import seeded_weights

ENGINES = ("vllm", "in-vllm", "ferrule")
SHORT_OUTPUT = 16
# Requests, tokens of each prompt, and tokens of each output.
WORK = {
    "decode-1": (1, 128, 256),
    "decode-8": (8, 1024, 256),
    "decode-32": (32, 1024, 256),
    "prefill-2k": (1, 2048, 1),
    "prefill-16k": (1, 16384, 1),
    "saturated": (256, 512, 256),
}
MAX_CONTEXT, MAX_SEQUENCES = 17000, 256
STEP_TOKENS = 16384  # vLLM's default on an H100 or H200
PER_LAYER_KEYS = ("global_head_dim", "num_global_key_value_heads")


def apart(function, *arguments):
    """The device's memory is free again afterwards."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def has_weights(folder):
    return any(Path(folder).glob("*.safetensors"))


def copy_for_stock_vllm(options):
    """vLLM 0.26 reads keys of Gemma 4's config that transformers 5.17 hides unless it is asked."""
    config = config_of(options.model)
    hidden = {key: config[key] for key in PER_LAYER_KEYS if key in config}
    if not hidden or has_weights(options.model):
        return {}
    folder = Path(shutil.copytree(options.model, Path(options.scratch, "stock")))
    config["allow_global_per_layer_attribute_access"] = True
    (folder / "config.json").write_text(json.dumps(config))
    return {"model": str(folder), "hf_overrides": hidden}


def start_ferrule(options):
    limits = {"max_context": MAX_CONTEXT, "max_sequences": MAX_SEQUENCES, "prefix_cache": False}
    limits["max_batch_tokens"] = STEP_TOKENS
    weights = {"quantize": options.quantize, "dummy_weights": not has_weights(options.model)}
    model = ferrule.load(options.model, options.device, "bfloat16", **limits, **weights)
    if options.same_weights:
        seeded_weights.send(options.model, options.device, model.update_weights)

    def generate(prompts, count):
        results = model.generate(prompts, count, temperature=0, ignore_eos=True)
        return [result.token_ids for result in results]

    return generate


def start_vllm(options, with_ferrule):
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(FERRULE_VLLM=str(int(with_ferrule)), FERRULE_DEVICE=options.device)
    import vllm

    arguments = {
        "model": options.model,
        "dtype": "bfloat16",
        "quantization": options.quantize,
        "load_format": "auto" if has_weights(options.model) else "dummy",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": MAX_CONTEXT,
        "max_num_seqs": MAX_SEQUENCES,
        "max_num_batched_tokens": STEP_TOKENS,
    }
    if options.same_weights:
        arguments["worker_extension_cls"] = "seeded_vllm.Extension"
        arguments["load_format"] = "dummy" if with_ferrule else "seeded"
    if not with_ferrule:
        arguments |= copy_for_stock_vllm(options) | options.stock_arguments
    llm = vllm.LLM(**arguments)
    if options.same_weights and with_ferrule:
        llm.collective_rpc("load_seeded_weights", args=(options.device,))

    def generate(prompts, count):
        params = vllm.SamplingParams(
            temperature=0, max_tokens=count, ignore_eos=True, detokenize=False
        )
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = llm.generate(inputs, params, use_tqdm=False)
        return [result.outputs[0].token_ids for result in results]

    return generate


def time_engine(engine, options, vocabulary):
    started = time.perf_counter()
    is_ours = engine == "ferrule"
    generate = start_ferrule(options) if is_ours else start_vllm(options, engine == "in-vllm")
    generate([[1] * 16], 1)
    figures = {"start": time.perf_counter() - started}
    rng, ids = random.Random(0), range(vocabulary // 100, vocabulary // 5)

    controls = config_of(options.model).get("adapter_token_ids")

    def make_prompts(requests, length):
        prompts = [rng.choices(ids, k=length) for _ in range(requests)]
        for prompt, control in zip(prompts, itertools.cycle(controls or ()), strict=False):
            prompt[0] = control
        return prompts

    # Singly, since the engines would batch them differently, and so round differently.
    figures["tokens"] = [generate([prompt], 1)[0][0] for prompt in make_prompts(32, 16)]

    def seconds(requests, length, count):
        times = []
        for _ in range(options.repeats):
            prompts = make_prompts(requests, length)
            start = time.perf_counter()
            outputs = generate(prompts, count)
            times.append(time.perf_counter() - start)
            assert [len(output) for output in outputs] == [count] * requests
        return statistics.median(times)

    for name in options.work:
        requests, length, count = WORK[name]
        if name.startswith("decode"):
            long, short = (seconds(requests, length, n + SHORT_OUTPUT) for n in (count, 0))
            figures[name] = requests * count / (long - short)
        else:
            tokens = length if name.startswith("prefill") else requests * count
            figures[name] = tokens / seconds(requests, length, count)
    print(f"{engine}: {json.dumps(figures)}", file=sys.stderr, flush=True)
    return figures


def product_rate(device):
    """Operations a second in torch's product of square matrices, at its best."""
    import torch

    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (1024, torch.float32)
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    times = []
    for _ in range(10):
        start = time.perf_counter()
        [matrix @ matrix for _ in range(10)][-1][0, 0].item()
        times.append((time.perf_counter() - start) / 10)
    return 2 * size**3 / min(times)


def ceilings(options):
    """Tokens a second if only reading the weights took time, or only multiplying by them."""
    tiny = Path(__file__).parent / "shapes" / "small-hybrid"
    command = [sys.executable, "-m", "ferrule", "bench", tiny, "--json", "--device", options.device]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    reads, products = report["bandwidth_bytes_per_second"], apart(product_rate, options.device)
    name = report["device"]["name"]
    print(f"{name} reads {reads / 1e9:,.0f} GB/s, and multiplies at {products / 1e12:.3g} TFLOP/s")
    packed, plain = (
        ferrule.inspect(options.model, dummy_weights=True, quantize=each)
        for each in (options.quantize, None)
    )
    config = config_of(options.model)
    head = plain["vocabulary"] * config.get("text_config", config)["hidden_size"]
    multiplied = plain["decode_bytes"] * plain["parameters"] / plain["weight_bytes"] - head
    return {"decode-1": reads / packed["decode_bytes"], "prefill-2k": products / (2 * multiplied)}


def print_table(figures, limits, work):
    """The first engine is the baseline of each ratio."""
    baseline = next(iter(figures.values()))
    print(f"{'':12}" + "".join(f"{engine:>11}{'':16}" for engine in figures))
    for name in work:
        cells = []
        for each in figures.values():
            share = f"{each[name] / limits[name]:.0%}" if name in limits else ""
            cells.append(f"{each[name]:11,.0f}{each[name] / baseline[name]:7.2f}x{share:>6}  ")
        print(f"{name:12}{''.join(cells)}")
    print(
        f"{'start, s':12}" + "".join(f"{each['start']:11.1f}{'':16}" for each in figures.values())
    )


def print_agreement(figures):
    """Evidence of the same weights in a dense model. In a deep one with random routers, rounding
    changes nearly every token, even between transformers' own float32 and bfloat16."""
    for (first, baseline), (engine, each) in itertools.combinations(figures.items(), 2):
        same = sum(a == b for a, b in zip(each["tokens"], baseline["tokens"], strict=True))
        print(f"{engine} chose {first}'s token after {same} of {len(each['tokens'])} prompts")


def add_to_record(path, model, figures, work):
    record = json.loads(path.read_text()) if path.exists() else {}
    record[model] = {engine: {w: each[w] for w in work} for engine, each in figures.items()}
    path.write_text(json.dumps(record))


def main(options):
    name = Path(options.model).name
    vocabulary = ferrule.inspect(options.model, dummy_weights=True)["vocabulary"]
    options.same_weights &= not has_weights(options.model)
    with tempfile.TemporaryDirectory() as options.scratch:
        if options.same_weights:
            options.model = shutil.copytree(options.model, f"{options.scratch}/{name}")
            seeded_weights.write_shapes(options.model)
        limits = ceilings(options)
        figures = {each: apart(time_engine, each, options, vocabulary) for each in options.engines}
    print_table(figures, limits, options.work)
    if options.same_weights:
        print_agreement(figures)
    if options.record:
        add_to_record(options.record, name, figures, options.work)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--quantize")
    parser.add_argument("--same-weights", action="store_true")
    parser.add_argument("--record", type=Path, help="a JSON file to add to, for peers_chart.py")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--stock-arguments", type=json.loads, default={}, help="JSON, for stock vLLM's LLM(...)"
    )
    given = parser.parse_args()
    if given.same_weights and given.quantize:
        parser.error("--same-weights does not go with --quantize")
    main(given)
