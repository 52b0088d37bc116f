"""Tiny random models with Mamba-2 layers."""

import torch

import oracle

VOCABULARY = 272  # that of granite_models

NEMOTRON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "hybrid_override_pattern": "M-M*EM-",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 136,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "ssm_state_size": 32,
    "n_groups": 3,
    "chunk_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "moe_shared_expert_intermediate_size": 80,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 4096,
    # transformers floors every step of a prefill at this, which the model itself does not.
    "time_step_min": 1e-30,
}

GRANITE = {
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 8,
    "mamba_d_head": 32,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}


def randomise(model):
    """What oracle.random_model leaves: some heads forget in a token, and some in hundreds."""
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if name.endswith("dt_bias"):
                weight.copy_(torch.linspace(-7, 0, len(weight))[torch.randperm(len(weight))])
            elif name.endswith("e_score_correction_bias"):
                weight.normal_(0, 0.2)
            elif name.endswith(".D"):
                weight.normal_(0.5, 0.3)
            elif weight.ndim == 3:
                weight.normal_(0, weight.shape[2] ** -0.5)
            weight.copy_(weight.bfloat16())
    return model


def random_nemotron(device="cpu", **changes):
    return randomise(oracle.random_model("nemotron_h", device, **NEMOTRON | changes))


def random_granite(**changes):
    import granite_models  # needs PEFT, which vLLM's environments lack

    return randomise(granite_models.random_base("shared", **GRANITE | changes))
