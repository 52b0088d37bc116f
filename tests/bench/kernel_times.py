"""Shows where a GPU's time goes, by kernel. It needs torch, for its profiler alone.

    python tests/bench/kernel_times.py CONFIG_FOLDER BATCH PROMPT_TOKENS OUTPUT_TOKENS

Kernels overlap, so each is charged the time from the end of the one before it to its own end. With
more than one output token the prompts are cached first, which leaves the decode steps.
In a model with built-in adapters, the prompts take those in turn.
"""

import itertools
import json
import random
import re
import sys
from collections import defaultdict
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

import ferrule

GREEDY = {"temperature": 0, "ignore_eos": True}
LONGEST_GAP = 20  # microseconds; beyond it the device was waiting for the host


def short_name(kernel):
    return re.sub(r"void |\(anonymous namespace\)::|\(.*\)$", "", kernel)[:60]


def traced_kernels(work):
    """The name, start and end of each kernel that `work` runs, in the order of their ends."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        work()
    events = [e for e in trace.profiler.kineto_results.events() if e.device_type().name == "CUDA"]
    spans = [(short_name(e.name()), e.start_ns() / 1e3, e.end_ns() / 1e3) for e in events]
    return sorted(spans, key=lambda span: span[2])


def report(work, shown=16):
    """A kernel's uses are told apart by the kernel before it and by the one before that."""
    times = defaultdict(list)
    before, last_end = ("", ""), None
    for name, start, end in traced_kernels(work):
        waited = last_end is None or start - last_end > LONGEST_GAP
        times[name, before].append(end - (start if waited else last_end))
        before, last_end = (name, before[0]), end
    total = sum(map(sum, times.values()))
    print(f"{total / 1e3:.2f} ms in all\n{'share':>6}{'calls':>7}{'median us':>11}  kernel, after")
    for (name, after), each in sorted(times.items(), key=lambda item: -sum(item[1]))[:shown]:
        median = sorted(each)[len(each) // 2]
        earlier = ", ".join(kernel[:14] for kernel in after)
        print(f"{sum(each) / total:6.1%}{len(each):7}{median:11.1f}  {name}, {earlier}", flush=True)


def report_generation(model, prompts, output_tokens):
    model.generate(prompts, min(output_tokens, 4), **GREEDY)
    if output_tokens == 1:
        model.reset_prefix_cache()
    report(lambda: model.generate(prompts, output_tokens, **GREEDY))


def main(folder, batch, prompt_tokens, output_tokens):
    prompts = [random.Random(i).choices(range(1000, 30000), k=prompt_tokens) for i in range(batch)]
    controls = json.loads(Path(folder, "config.json").read_text()).get("adapter_token_ids", ())
    for prompt, control in zip(prompts, itertools.cycle(controls), strict=False):
        prompt[0] = control
    options = {"max_context": prompt_tokens + output_tokens + 4, "max_sequences": batch}
    with ferrule.load(folder, "cuda", dummy_weights=True, **options) as model:
        report_generation(model, prompts, output_tokens)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
