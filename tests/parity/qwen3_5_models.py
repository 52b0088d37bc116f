"""Tiny random Qwen3.5 models."""

import torch

import oracle

VOCABULARY = 320
LINEAR, FULL = "linear_attention", "full_attention"

TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, LINEAR, FULL, LINEAR],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
    "max_position_embeddings": 4096,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
DENSE = TEXT | {"intermediate_size": 136}
SPARSE = TEXT | {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 80,
}


def randomise(model):
    """What oracle.random_model leaves: some heads forget in a token, and some in hundreds."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("dt_bias"):
                weight.copy_(torch.linspace(-7, 0, len(weight))[torch.randperm(len(weight))])
            elif name.endswith("norm.weight") and "linear_attn" not in name:
                weight.sub_(1)  # these gains are stored less one
            elif weight.ndim == 3:
                weight.normal_(0, weight.shape[2] ** -0.5)
            weight.copy_(weight.bfloat16())
    return model


def random_dense(device="cpu", **changes):
    return randomise(oracle.random_model("qwen3_5_text", device, **DENSE | changes))


def random_sparse(device="cpu", **changes):
    return randomise(oracle.random_model("qwen3_5_moe_text", device, **SPARSE | changes))
