"""Tiny checkpoints made with numpy, so that Triton's environment needs no torch."""

import json

import numpy as np
import safetensors.numpy

HIDDEN, INNER = 64, 96
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 49152,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 1 << 18,
    "eos_token_id": 2,
}
MIXERS = {
    "linear_attention": {
        "linear_attn.in_proj_qkv.weight": (256, HIDDEN),
        "linear_attn.in_proj_z.weight": (128, HIDDEN),
        "linear_attn.in_proj_a.weight": (4, HIDDEN),
        "linear_attn.in_proj_b.weight": (4, HIDDEN),
        "linear_attn.conv1d.weight": (256, 1, 4),
        "linear_attn.A_log": (4,),
        "linear_attn.dt_bias": (4,),
        "linear_attn.norm.weight": (32,),
        "linear_attn.out_proj.weight": (HIDDEN, 128),
    },
    "full_attention": {
        "self_attn.q_proj.weight": (256, HIDDEN),
        "self_attn.k_proj.weight": (64, HIDDEN),
        "self_attn.v_proj.weight": (64, HIDDEN),
        "self_attn.q_norm.weight": (32,),
        "self_attn.k_norm.weight": (32,),
        "self_attn.o_proj.weight": (HIDDEN, 128),
    },
}
EVERY_LAYER = {
    "input_layernorm.weight": (HIDDEN,),
    "post_attention_layernorm.weight": (HIDDEN,),
    "mlp.gate_proj.weight": (INNER, HIDDEN),
    "mlp.up_proj.weight": (INNER, HIDDEN),
    "mlp.down_proj.weight": (HIDDEN, INNER),
}


def save_random(shapes, path, seed):
    draw = np.random.default_rng(seed).standard_normal
    tensors = {name: draw(shape, np.float32) * shape[-1] ** -0.5 for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, path)


def save_qwen3_5(folder, tokenizer, seed=0):
    """The tokenizer must have as many tokens as QWEN3_5 says."""
    shapes = dict.fromkeys(
        ["model.embed_tokens.weight", "lm_head.weight"], (QWEN3_5["vocab_size"], HIDDEN)
    )
    shapes["model.norm.weight"] = (HIDDEN,)
    for index, kind in enumerate(QWEN3_5["layer_types"]):
        shapes |= {f"model.layers.{index}.{k}": v for k, v in (MIXERS[kind] | EVERY_LAYER).items()}
    folder.mkdir(exist_ok=True)
    save_random(shapes, folder / "model.safetensors", seed)
    (folder / "config.json").write_text(json.dumps(QWEN3_5))
    (folder / "tokenizer.json").symlink_to(tokenizer)
    return folder


def save_lora(folder, seed):
    """For that model."""
    name = "base_model.model.model.layers.1.mlp.down_proj.lora_{}.weight".format
    folder.mkdir()
    shapes = {name("A"): (4, INNER), name("B"): (HIDDEN, 4)}
    save_random(shapes, folder / "adapter_model.safetensors", seed)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 16, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
