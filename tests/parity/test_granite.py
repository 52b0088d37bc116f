"""Granite without adapters, against transformers."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import checks
import ferrule
import granite_models
import oracle

IDS = oracle.random_ids(70, granite_models.VOCABULARY)
VARIANTS = {
    "dense": ("dense", {"attention_bias": True, "mlp_bias": True}),
    "moe": ("moe", {}),
    "shared": ("shared", {}),
    "hybrid class, dense": ("shared", {"num_local_experts": 0, "num_experts_per_tok": 0}),
    "no positions": ("shared", {"position_embedding_type": "nope"}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_parity(variant, device, tmp_path):
    kind, changes = VARIANTS[variant]
    granite_models.random_base(kind, **changes).bfloat16().save_pretrained(tmp_path)
    checks.assert_parity(tmp_path, device, IDS)


def test_both_spellings_of_the_experts(tmp_path):
    reference = granite_models.random_base("moe")
    reference.save_pretrained(tmp_path)
    older = load_file(tmp_path / "model.safetensors")
    assert older.keys() != reference.state_dict().keys()
    with torch.no_grad():
        expected = reference(torch.tensor([IDS])).logits[0].numpy()
    for weights in (older, reference.state_dict()):
        save_file({name: w.clone() for name, w in weights.items()}, tmp_path / "next")
        (tmp_path / "next").rename(tmp_path / "model.safetensors")
        with ferrule.load(tmp_path, "cpu") as model:
            oracle.assert_float32_parity(model.logits(IDS), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["attention", "rwkv", "attention"]}, 'layer type "rwkv"'),
        ({"logits_scaling": 0}, "logits_scaling must be positive"),
        ({"num_local_experts": 0, "shared_intermediate_size": 0}, "neither experts nor an MLP"),
    ],
)
def test_refusals(tmp_path, changes, message):
    model_type, settings = granite_models.KINDS["shared"]
    config = granite_models.COMMON | settings | {"layer_types": ["attention"] * 3} | changes
    checks.assert_config_refused(tmp_path, config | {"model_type": model_type}, message)
