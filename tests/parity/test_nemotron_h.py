"""Nemotron-H and Granite 4.0-H, against transformers."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import checks
import ferrule
import hybrid_models
import oracle
from edits import edit_config

SHAPES = Path(__file__).parent.parent / "bench" / "shapes"
IDS = oracle.random_ids(150, hybrid_models.VOCABULARY)  # over two chunks of the CUDA scan
NEMOTRON, GRANITE = hybrid_models.random_nemotron, hybrid_models.random_granite
VARIANTS = {
    "every kind of layer": (NEMOTRON, {}),
    "latent experts in groups": (NEMOTRON, {"moe_latent_size": 40, "n_group": 4, "topk_group": 2}),
    "heads of 80": (NEMOTRON, {"mamba_head_dim": 80, "ssm_state_size": 128}),
    "odd sizes and biases": (
        NEMOTRON,
        {"mamba_head_dim": 12, "ssm_state_size": 144, "conv_kernel": 3, "norm_topk_prob": False}
        | {"use_conv_bias": False, "use_bias": True, "mlp_bias": True},
    ),
    "no attention": (NEMOTRON, {"hybrid_override_pattern": "M-M"}),
    "granite": (GRANITE, {}),
    "granite, limited steps": (GRANITE, {"mamba_n_groups": 2, "time_step_limit": (0.01, 0.3)}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_parity(variant, device, tmp_path):
    make, changes = VARIANTS[variant]
    make(**changes).bfloat16().save_pretrained(tmp_path)
    checks.assert_parity(
        tmp_path, device, IDS, [{"max_outputs": len(IDS)}, {"max_batch_tokens": 3}]
    )


def logits_of(folder):
    with ferrule.load(folder, "cpu", cache_tokens=512) as model:
        assert not model.description["warnings"]
        return model.logits(IDS)


@pytest.fixture(scope="module")
def reference():
    return NEMOTRON()


def test_it_follows_the_token_recurrence_and_not_the_floor(reference, tmp_path):
    """transformers floors no step when it decodes, so that path is an oracle for real configs."""
    reference.save_pretrained(tmp_path)
    edit_config(tmp_path, time_step_min=0.05)
    floored = type(reference).from_pretrained(tmp_path)
    with torch.no_grad():
        step = reference(torch.tensor([IDS[:1]]), use_cache=True)
        rows = [step.logits[0]]
        for token in IDS[1:]:
            step = floored(torch.tensor([[token]]), past_key_values=step.past_key_values)
            rows.append(step.logits[0])
        in_one_pass = floored(torch.tensor([IDS])).logits[0].numpy()
    ours = logits_of(tmp_path)
    oracle.assert_float32_parity(ours, torch.cat(rows).numpy())
    assert oracle.error(ours, in_one_pass) > 100 * oracle.FLOAT32_BOUND


def test_every_spelling_is_the_same_model(reference, tmp_path):
    reference.save_pretrained(tmp_path)
    expected = logits_of(tmp_path)
    on_disk = load_file(tmp_path / "model.safetensors")
    assert "backbone.layers.4.mixer.experts.0.up_proj.weight" in on_disk
    in_memory = {name: weight.clone() for name, weight in reference.state_dict().items()}
    save_file(in_memory | {"mtp.layers.0.norm.weight": torch.ones(3)}, tmp_path / "next")
    (tmp_path / "next").rename(tmp_path / "model.safetensors")
    edits = [
        {"layers_block_type": ["mamba", "mlp", "mamba", "attention", "moe", "mamba", "mlp"]},
        {"drop": ["layers_block_type"], "hybrid_override_pattern": "M-M*EM-"},
        {"rope_theta": 10000, "partial_rotary_factor": 1.0, "expand": 7},
        {"time_step_limit": [0.0, float("inf")], "intermediate_size": [136, 136]},
        {"drop": ["n_groups", "ssm_state_size", "head_dim"], "mamba_num_groups": 3}
        | {"mamba_state_dim": 32, "attention_head_dim": 32},
    ]
    for edit in edits:
        edit_config(tmp_path, **edit)
        assert np.array_equal(logits_of(tmp_path), expected), edit


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hybrid_override_pattern": "M-X*"}, 'hybrid_override_pattern has the layer kind "X"'),
        ({"layers_block_type": ["mamba", "rwkv"]}, 'layers_block_type has the layer kind "rwkv"'),
        ({"hybrid_override_pattern": ""}, "has 0 layers"),
        ({"num_hidden_layers": 9}, "has 7 layers, which is none or not num_hidden_layers"),
        ({"n_groups": 4}, "cannot share 4 groups among 6 heads"),
        ({"mamba_head_dim": 130}, "head size is 130"),
        ({"ssm_state_size": 24}, "state size is 24"),
        ({"conv_kernel": 5}, "5 taps"),
        ({"time_step_limit": [0.5, 0.1]}, "steps from 0.5 to 0.1"),
        ({"time_step_limit": [0.0, 0.0]}, "time_step_limit must be two numbers"),
        ({"mamba_hidden_act": "gelu"}, "mamba_hidden_act must be silu"),
        ({"intermediate_size": [136, 136], "hybrid_override_pattern": "---"}, "size.2"),
        ({"n_group": 3}, "3 of 8 experts from 1 of 3 equal groups"),
        ({"n_group": 4}, "3 of 8 experts from 1 of 4 equal groups"),
        ({"sliding_window": 64}, "sliding_window"),
    ],
)
def test_refusals(tmp_path, changes, message):
    config = hybrid_models.NEMOTRON | {"model_type": "nemotron_h"} | changes
    checks.assert_config_refused(tmp_path, config, message)


def test_a_weight_of_another_shape_is_named(reference, tmp_path):
    reference.save_pretrained(tmp_path)
    edit_config(tmp_path, mamba_head_dim=32)
    with pytest.raises(ferrule.Error, match=r"layers\.0\.mixer\.in_proj\.weight has shape"):
        ferrule.inspect(tmp_path)


@pytest.mark.parametrize(
    ("shape", "billions", "state_mebibytes", "kibibytes_a_token"),
    [("nemotron-nano-9b-v2", 8.9, 139, 16), ("nemotron-3-nano-30b-a3b", 31.6, 48, 6)],
)
def test_published_shapes(shape, billions, state_mebibytes, kibibytes_a_token):
    described = ferrule.inspect(SHAPES / shape)
    recurrent, full = described["cache_groups"]
    assert round(described["parameters"] / 1e9, 1) == billions
    assert (recurrent["kind"], full["kind"]) == ("recurrent", "full")
    assert round(recurrent["state_bytes"] / 2**20) == state_mebibytes
    assert full["bytes_per_token"] == kibibytes_a_token * 1024
