"""Runs a few CUDA steps of each kind on random weights: little enough work for a sanitizer.

python tests/bench/few_steps.py CONFIG_FOLDER[:QUANTIZE|:exact]
"""

import sys

import ferrule

folder, _, mode = sys.argv[1].partition(":")
options = {"dummy_weights": True, "cache_tokens": 1024}
options |= {"exact": True} if mode == "exact" else {"quantize": mode or None}
with ferrule.load(folder, "cuda", **options) as model:
    # The last id is a control token, in a model that has any.
    vocabulary = model.description["vocabulary"]
    for lengths in ([40], [3, 1, 20], [200]):
        prompts = [[(-1 - i * n) % vocabulary for i in range(n)] for n in lengths]
        model.generate(prompts, 2, temperature=0, ignore_eos=True)
        print(f"prompts of {lengths} done", flush=True)
