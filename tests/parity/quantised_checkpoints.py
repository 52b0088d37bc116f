"""Tiny FP8 and NVFP4 checkpoints, each written by the library whose layout it has.

    python quantised_checkpoints.py FOLDER

writes FOLDER/FAMILY-LAYOUT, with transformers' logits for the dequantised weights in it. That is a
process of its own because importing ModelOpt patches transformers.
"""

import copy
import functools
import json
import re
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

import deepseek_models
import gemma_models
import oracle
import qwen3_5_models

IDS = oracle.random_ids(70, 250)
LEFT_PLAIN = re.compile(
    r"embed_tokens|lm_head|router\.|mlp\.gate\.|expert_gate|in_proj_[ab]|conv1d"
)


def is_matrix(name, tensor):
    return tensor.ndim > 1 and not LEFT_PLAIN.search(name)


def qwen(hidden, width):
    layers = {"num_hidden_layers": 2, "layer_types": [qwen3_5_models.LINEAR, qwen3_5_models.FULL]}
    return qwen3_5_models.random_sparse(
        **layers,
        hidden_size=hidden,
        moe_intermediate_size=width,
        num_experts=3,
        num_experts_per_tok=2,
    )


def gemma(hidden, width):
    layers = {"num_hidden_layers": 2, "layer_types": gemma_models.layer_types("sf")}
    sizes = {"hidden_size": hidden, "intermediate_size": 128, "moe_intermediate_size": width}
    settings = gemma_models.settings_of("26b", **layers, **sizes, num_experts=3, top_k_experts=2)
    return gemma_models.random_model(settings)


def moonlight(hidden, width):
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": 2}
    return deepseek_models.random_model(**deepseek_models.MOONLIGHT_LIKE, **sizes)


def apart(tensors):
    """With a matrix for each expert, as most quantised checkpoints have them."""
    result = {}
    for name, tensor in tensors.items():
        stem, _, last = name.rpartition(".")
        if last not in ("gate_up_proj", "down_proj"):
            result[name] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                result[f"{stem}.{expert}.{part}.weight"] = rows.clone()
    return result


def save_plain(model, folder, stacked=False):
    model.save_pretrained(folder, save_original_format=False)
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    return tensors if stacked else apart(tensors)


def by_transformers(model, folder, stacked=False, **settings):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(**settings)
    quantise = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    tensors = save_plain(model, folder, stacked)
    tensors |= quantise.convert({k: v for k, v in tensors.items() if is_matrix(k, v)})
    save_file(tensors, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    settings["quantization_config"] = config.to_dict()
    (folder / "config.json").write_text(json.dumps(settings))


def by_modelopt(model, folder, recipe, only_in_side_file=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model.config.architectures = [type(model).__name__]
    mtq.quantize(model, getattr(mtq, recipe), lambda m: m(torch.tensor([IDS]), use_cache=False))
    export_hf_checkpoint(model, export_dir=folder)
    if only_in_side_file:
        settings = json.loads((folder / "config.json").read_text())
        del settings["quantization_config"]
        (folder / "config.json").write_text(json.dumps(settings))


def as_linear_layers(matrices):
    root = torch.nn.Module()
    for name, matrix in matrices.items():
        *path, last, _ = name.split(".")
        parent = root
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        layer = torch.nn.Linear(*reversed(matrix.shape), bias=False, dtype=matrix.dtype)
        layer.weight.data = matrix
        parent.add_module(last, layer)
    return root


def block_of(shape, scheme):
    by_strategy = {"tensor": shape, "channel": (1, shape[1]), "block": scheme.block_structure}
    return by_strategy.get(scheme.strategy, (1, scheme.group_size))


def by_compressed_tensors(model, folder, preset):
    """The library leaves it to its callers to find each block's range."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    tensors = save_plain(model, folder)
    layers = as_linear_layers({k: tensors.pop(k) for k in [*tensors] if is_matrix(k, tensors[k])})
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]})
    quantization.apply_quantization_config(layers, config)
    for layer in layers.modules():
        if isinstance(layer, torch.nn.Linear):
            scheme = layer.quantization_scheme.weights
            sizes = layer.weight.data.abs().float()
            block = tuple(block_of(sizes.shape, scheme))
            largest = torch.nn.functional.max_pool2d(sizes[None], block, ceil_mode=True)[0]
            whole = None
            if hasattr(layer, "weight_global_scale"):
                whole = layer.weight_global_scale.data = generate_gparam(-sizes.max(), sizes.max())
            scales, _ = calculate_qparams(-largest, largest, scheme, whole)
            layer.weight_scale.data.copy_(scales.reshape(layer.weight_scale.shape))
    compressor = ModelCompressor.from_pretrained_model(layers)
    compressor.compress_model(layers)
    save_file(tensors | layers.state_dict(), folder / "model.safetensors")
    compressor.update_config(folder)


# Each has its writer, and the format that it should be held in.
LAYOUTS = {
    "native-tensor": (functools.partial(by_transformers, weight_block_size=None), "fp8"),
    "native-block": (by_transformers, "fp8_block"),
    "native-stacked-ue8m0": (
        functools.partial(by_transformers, stacked=True, scale_fmt="ue8m0"),
        "fp8_block",
    ),
    "modelopt-tensor": (
        functools.partial(by_modelopt, recipe="FP8_DEFAULT_CFG", only_in_side_file=True),
        "fp8",
    ),
    "modelopt-channel": (
        functools.partial(by_modelopt, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
        "fp8",
    ),
    "modelopt-block": (
        functools.partial(by_modelopt, recipe="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
        "fp8_block",
    ),
    "modelopt-nvfp4": (functools.partial(by_modelopt, recipe="NVFP4_DEFAULT_CFG"), "nvfp4"),
    "compressed-tensor": (functools.partial(by_compressed_tensors, preset="FP8"), "fp8"),
    "compressed-channel": (functools.partial(by_compressed_tensors, preset="FP8_DYNAMIC"), "fp8"),
    "compressed-block": (functools.partial(by_compressed_tensors, preset="FP8_BLOCK"), "fp8_block"),
    "compressed-nvfp4": (functools.partial(by_compressed_tensors, preset="NVFP4"), "nvfp4"),
}
FAMILIES = {"qwen3.5": qwen, "gemma4": gemma, "moonlight": moonlight}
CASES = [(family, layout) for family in ("qwen3.5", "gemma4") for layout in LAYOUTS]
CASES += [("moonlight", "compressed-block"), ("moonlight", "compressed-nvfp4")]


def dequantised(tensors, name, is_blocked):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    codes = tensors.get(name, tensors.get(f"{name}_packed"))
    scales = tensors.get(f"{name}_scale", tensors.get(f"{name}_scale_inv"))
    if scales is None:
        return codes.float()
    scales = scales.float()
    if codes.dtype == torch.uint8:
        whole = tensors.get(f"{name}_scale_2") or 1 / tensors[f"{name}_global_scale"]
        values = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
        return values * (scales * whole).repeat_interleave(16, 1)
    if not is_blocked:
        return codes.float() * scales.reshape(-1, 1)
    grid = scales[:, 0, :, 0] if scales.ndim == 4 else scales
    spread = grid.repeat_interleave(128, -2).repeat_interleave(128, -1)
    return codes.float() * spread[..., : codes.shape[-2], : codes.shape[-1]]


def dequantise_into(model, folder, is_blocked):
    stored = load_file(folder / "model.safetensors")
    stored = {name.replace(".language_model.", "."): tensor for name, tensor in stored.items()}
    read = functools.partial(dequantised, stored)
    for name, weight in model.named_parameters():
        if name in stored or weight.ndim == 2:
            new = read(name, is_blocked)
        else:
            parts = [read(piece, is_blocked) for piece in apart({name: weight})]
            new = torch.cat(parts).reshape(weight.shape)
        # So the scales cannot have been misread here in the same way as in the product.
        assert (new - weight).norm() <= 0.15 * weight.norm(), name
        weight.copy_(new)


def write(family, layout, folder):
    # Some writers take only whole blocks. The other sizes end in half a unit.
    is_whole = layout in ("native-block", "native-stacked-ue8m0", "modelopt-block")
    sizes = (256, 128) if is_whole else (144, 48)
    model = FAMILIES[family](*sizes)
    writer, held_format = LAYOUTS[layout]
    writer(copy.deepcopy(model).bfloat16(), folder)
    dequantise_into(model, folder, held_format == "fp8_block")
    with tempfile.TemporaryDirectory() as plain:
        model.save_pretrained(plain)
        exact, rounded = (
            gemma_models.reference_logits(Path(plain), IDS, dtype)
            for dtype in (torch.float32, torch.bfloat16)
        )
    np.savez(folder / "logits.npz", float32=exact, bfloat16=rounded)


if __name__ == "__main__":
    with torch.no_grad():
        for case in CASES:
            write(*case, Path(sys.argv[1]) / "-".join(case))
