"""Tokens a second in stock vLLM, in Ferrule under vLLM and in Ferrule's engine, on the same work.

    python tests/bench/peers.py MODEL [--engines ...] [--work ...] [--quantize fp8] [--same-weights]

MODEL is a folder, which may hold only a config. Each engine runs in turn, in a process of its own,
in bfloat16, with greedy sampling and no prefix cache. Decode is the difference between a long and a
short generation. Every time is a median. Random routers differ in how many experts a batch reads,
so give a model with experts --same-weights, which has transformers write one checkpoint for all.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ferrule

ENGINES = {"vllm": "vLLM", "in-vllm": "Ferrule under vLLM", "ferrule": "Ferrule's engine"}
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


def apart(function, *arguments):
    """The device's memory is free again afterwards."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def has_weights(folder):
    return any(Path(folder).glob("*.safetensors"))


def write_random_weights(shape, folder, device):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(shape)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def start_ferrule(options):
    limits = {"max_context": MAX_CONTEXT, "max_sequences": MAX_SEQUENCES, "prefix_cache": False}
    weights = {"quantize": options.quantize, "dummy_weights": not has_weights(options.model)}
    model = ferrule.load(options.model, options.device, "bfloat16", **limits, **weights)

    def generate(prompts, count):
        results = model.generate(prompts, count, temperature=0, ignore_eos=True)
        return [result.token_ids for result in results]

    return generate


def start_vllm(options, with_ferrule):
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(FERRULE_VLLM=str(int(with_ferrule)), FERRULE_DEVICE=options.device)
    import vllm

    arguments = {
        "dtype": "bfloat16",
        "quantization": options.quantize,
        "load_format": "auto" if has_weights(options.model) else "dummy",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": MAX_CONTEXT,
        "max_num_seqs": MAX_SEQUENCES,
    }
    llm = vllm.LLM(options.model, **arguments | ({} if with_ferrule else options.stock_arguments))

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

    def seconds(requests, length, count):
        times = []
        for _ in range(options.repeats):
            prompts = [rng.choices(ids, k=length) for _ in range(requests)]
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


def draw_chart(figures, work, path):
    """Bars of each later engine's ratio to the first."""
    import matplotlib.pyplot as plt

    (first, baseline), *others = figures.items()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 2.8), layout="constrained")
    ratios = {engine: [each[name] / baseline[name] for name in work] for engine, each in others}
    width = 0.8 / len(others)
    for index, (engine, heights) in enumerate(ratios.items()):
        places = [place - 0.4 + (index + 0.5) * width for place in range(len(work))]
        axes.bar_label(axes.bar(places, heights, width, label=ENGINES[engine]), fmt="%.2f")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(work)), work)
    axes.set_ylabel(f"Speed, over that of {ENGINES[first]}")
    axes.margins(y=0.1)
    figure.legend(loc="outside upper center", ncols=len(others), frameon=False)
    figure.savefig(path, metadata=dict.fromkeys(["Date", "Creator"]))


def main(options):
    vocabulary = ferrule.inspect(options.model, dummy_weights=True)["vocabulary"]
    with tempfile.TemporaryDirectory() as folder:
        if options.same_weights and not has_weights(options.model):
            apart(write_random_weights, options.model, folder, options.device)
            options.model = folder
        limits = ceilings(options)
        figures = {each: apart(time_engine, each, options, vocabulary) for each in options.engines}
    print_table(figures, limits, options.work)
    if options.chart:
        draw_chart(figures, options.work, options.chart)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--quantize")
    parser.add_argument("--same-weights", action="store_true")
    parser.add_argument("--chart", help="an SVG file to draw the ratios in, with matplotlib")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--stock-arguments", type=json.loads, default={}, help="JSON, for stock vLLM's LLM(...)"
    )
    main(parser.parse_args())
