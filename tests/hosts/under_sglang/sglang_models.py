"""The models that run under SGLang, and some that must not."""

import json
from pathlib import Path

from host_models import Model, built, probe, published, renamed_gpt2, tiny


def shape(name):
    """A config without weights."""
    return Model(lambda *_: Path(__file__).parents[2] / "bench" / "shapes" / name)


def modelopt_fp8(request, folder):
    """Declared only in ModelOpt's side file, which SGLang reads too, whatever the parser."""
    import safetensors.torch
    import torch

    path = tiny("llama").make(request, folder) / "model.safetensors"
    weights = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[f"{name}_scale"] = scale = weights[name].abs().max().float() / 400
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
    safetensors.torch.save_file(weights, path)
    side = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(side))
    return folder


# An entry here joins the test of batches, retraction, chunks and prefix hits.
RUNNING = {
    "smollm2": published("smollm2"),
    "gpt2": published("gpt2"),
    "tiny": tiny("llama"),
    "deepseek-v3": built("deepseek_models", "random_model"),
    "modelopt-fp8": Model(modelopt_fp8),
    "two-groups": Model(probe()),
    "fixed-pages": Model(probe(block_size=8, cache_dtype=2)),
}

MODELS = RUNNING | {
    "renamed-gpt2": Model(renamed_gpt2, downloads=True),
    "placeholders": built(
        "qwen3_5_models", "random_dense", layer_types=["full_attention"] * 4, image_token_id=7
    ),
    "windows": tiny("qwen2", use_sliding_window=True, sliding_window=21, max_window_layers=1),
    "nemotron-h": built("hybrid_models", "random_nemotron"),
    "switch": shape("small-shadow-residual"),
    "bert": shape("all-minilm-l6"),
}
