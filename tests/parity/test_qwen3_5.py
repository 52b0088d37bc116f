"""Qwen3.5 against transformers, and what its DeltaNet layer gets from the runtime."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import checks
import ferrule
import oracle
import qwen3_5_models
from edits import edit_config
from qwen3_5_models import FULL, LINEAR, VOCABULARY, random_dense, random_sparse

NINE_B = Path(__file__).parent.parent / "bench" / "shapes" / "qwen3.5-9b"
IDS = oracle.random_ids(150, VOCABULARY)
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 3}


def heads(key_heads, value_heads, key_size, value_size):
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_size,
        "linear_value_head_dim": value_size,
    }


VARIANTS = {
    "dense": (random_dense, {}),
    "experts": (random_sparse, {}),
    "joined projections": (random_dense, heads(4, 16, 128, 32) | {"tie_word_embeddings": True}),
    "odd sizes and biases": (
        random_dense,
        heads(3, 3, 70, 13) | {"linear_conv_kernel_dim": 2, "attention_bias": True},
    ),
    "the largest heads": (random_dense, heads(1, 2, 256, 256) | {"layer_types": [LINEAR] * 4}),
}


def load(folder, device, dtype="auto", **options):
    return ferrule.load(folder, device, dtype, cache_tokens=2048, max_context=1024, **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_parity(variant, device, tmp_path):
    make, changes = VARIANTS[variant]
    make(**changes).bfloat16().save_pretrained(tmp_path)
    (float32,) = oracle.reference_logits(tmp_path, [IDS], torch.float32)
    (bfloat16,) = oracle.reference_logits(tmp_path, [IDS], torch.bfloat16)
    for options in ({}, {"fuse": False}):
        with load(tmp_path, device, "float32", **options) as model:
            oracle.assert_float32_parity(model.logits(IDS), float32)
            assert not model.description["warnings"]
    for options in ({"max_outputs": len(IDS)}, {"max_batch_tokens": 3}):
        with load(tmp_path, device, **options) as model:
            oracle.assert_bfloat16_parity(model.logits(IDS), float32, bfloat16)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("qwen3_5")
    random_dense(**heads(4, 16, 24, 40)).bfloat16().save_pretrained(made)
    return made


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_chunking_and_threads_change_no_bit(folder, device, dtype):
    with load(folder, device, dtype, exact=True, threads=1, max_outputs=len(IDS)) as model:
        whole = model.logits(IDS)
    for rows in (1, 2, 7, 64):
        with load(folder, device, dtype, exact=True, threads=2, max_batch_tokens=rows) as model:
            np.testing.assert_array_equal(model.logits(IDS), whole)


def replies(results):
    return [(result.token_ids, result.logprobs) for result in results]


def test_batching_and_graphs_change_no_bit(folder, device):
    """The replies end at different times, so graphs run with padding."""
    prompts = [oracle.random_ids(length, VOCABULARY) for length in (1, 2, 15, 17, 33, 70, 150)]
    lengths = [9, 3, 12, 5, 14, 7, 10]
    with load(folder, device, exact=True, prefix_cache=False, graphs=False) as model:
        alone = [model.generate(p, n, **GREEDY) for p, n in zip(prompts, lengths, strict=True)]
        assert model.statistics()["graph_steps"] == 0
    for rows in (37, 512):
        with load(folder, device, exact=True, max_batch_tokens=rows) as model:
            assert replies(model.generate(prompts, lengths, **GREEDY)) == replies(alone)
            assert (model.statistics()["graph_steps"] > 0) == (device == "cuda")


def test_a_prefix_hit_gives_the_cold_reply(folder, device):
    with load(folder, device, exact=True) as model:
        first = model.generate(IDS, 45, **GREEDY)
        # The snapshots are from the middle of a long run, and from decoding.
        prompts = [[*IDS[:140], 5, 6], [*IDS, *first.token_ids, 7, 8]]
        warm = model.generate(prompts, 8, **GREEDY)
    with load(folder, device, exact=True, prefix_cache=False) as model:
        cold = model.generate(prompts, 8, **GREEDY)
    assert [result.cached_tokens for result in warm + cold] == [128, 192, 0, 0]
    assert replies(warm) == replies(cold)


def test_rejected_drafts_are_rolled_back(device, tmp_path):
    """With few tokens, the n-gram drafter always has a guess, and is sometimes right."""
    random_dense(vocab_size=4).bfloat16().save_pretrained(tmp_path)
    prompts = [oracle.random_ids(length, 4) for length in (40, 61, 90)]
    with load(tmp_path, device, exact=True) as model:
        plain = model.generate(prompts, 60, **GREEDY)
    with load(tmp_path, device, exact=True, draft="ngram", draft_tokens=4) as model:
        drafted = model.generate(prompts, 60, **GREEDY)
        offered = sum(model.statistics()["verified_drafts"])
    assert replies(drafted) == replies(plain)
    assert 0 < sum(result.accepted_drafts for result in drafted) < offered


def replace_weights(folder, weights):
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / "next")
    (folder / "next").rename(folder / "model.safetensors")


def logits_of(folder, ids=IDS):
    with load(folder, "cpu") as model:
        assert not model.description["warnings"]
        return model.logits(ids)


@pytest.mark.parametrize(
    ("model_type", "text", "tied"),
    [("qwen3_5", qwen3_5_models.DENSE, True), ("qwen3_5_moe", qwen3_5_models.SPARSE, False)],
)
def test_the_text_model_beside_a_vision_tower(model_type, text, tied, tmp_path):
    image, video = VOCABULARY - 2, VOCABULARY - 1
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=vision | {"out_hidden_size": 96, "num_position_embeddings": 4},
        image_token_id=image,
        video_token_id=video,
        tie_word_embeddings=tied,
    )
    reference = transformers.AutoModelForImageTextToText.from_config(config).eval()
    donor = random_dense() if tied else random_sparse()
    reference.lm_head.load_state_dict(donor.lm_head.state_dict())
    reference.model.language_model.load_state_dict(donor.model.state_dict())
    reference.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert "model.language_model.norm.weight" in stored
    assert ("lm_head.weight" in stored) != tied
    replace_weights(tmp_path, stored | {"mtp.norm.weight": torch.ones(3)})
    ids = oracle.random_ids(40, image)
    with torch.no_grad():
        expected = reference(torch.tensor([ids])).logits[0].numpy()
    oracle.assert_float32_parity(logits_of(tmp_path, ids), expected)
    with load(tmp_path, "cpu") as model:
        for token, what in ((image, "an image"), (video, "video")):
            with pytest.raises(ferrule.Error, match=f"stands for {what}"):
                model.generate([1, token])


def test_every_spelling_is_the_same_model(tmp_path):
    reference = random_sparse(layer_types=[LINEAR, FULL] * 2)
    reference.save_pretrained(tmp_path)
    expected = logits_of(tmp_path)
    assert any(".experts.0.up_proj." in name for name in load_file(tmp_path / "model.safetensors"))
    replace_weights(tmp_path, reference.state_dict())
    edits = [
        {},
        {"drop": ["layer_types"], "full_attention_interval": 2},
        {"drop": ["rope_parameters"], "rope_theta": 500, "partial_rotary_factor": 0.5},
        {"model_type": "qwen3_5_moe"},
    ]
    for edit in edits:
        edit_config(tmp_path, **edit)
        assert np.array_equal(logits_of(tmp_path), expected), edit


def test_taps_end_with_the_output_of_the_last_layer():
    assert [tap["width"] for tap in ferrule.inspect(NINE_B, taps=[0, 3, 32])["taps"]] == [4096] * 3
    with pytest.raises(ferrule.Error, match="no value to tap for 33"):
        ferrule.inspect(NINE_B, taps=[33])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": [LINEAR, "rwkv", FULL, FULL]}, 'layer_types has the layer kind "rwkv"'),
        ({"num_hidden_layers": 5}, "layer_types has 4 layers, but num_hidden_layers is 5"),
        ({"linear_num_key_heads": 4}, "linear_num_value_heads is 6, not a multiple of the 4"),
        ({"linear_key_head_dim": 257}, "linear_key_head_dim"),
        ({"linear_value_head_dim": 0}, "linear_value_head_dim"),
        ({"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim"),
        ({"num_key_value_heads": 3}, "layers.2.self_attn"),
        ({"hidden_act": "gelu"}, "hidden_act must be silu"),
        ({"attn_output_gate": False}, "attn_output_gate must be true"),
        ({"norm_topk_prob": False}, "norm_topk_prob must be true"),
        ({"mlp_only_layers": [1]}, "mlp_only_layers must be empty"),
        ({"architectures": ["Qwen3_5ForTokenClassification"]}, "Qwen3_5ForTokenClassification"),
    ],
)
def test_refusals(tmp_path, changes, message):
    config = qwen3_5_models.SPARSE | {"model_type": "qwen3_5_moe_text"} | changes
    checks.assert_config_refused(tmp_path, config, message)


def test_a_weight_of_another_shape_is_named(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, linear_conv_kernel_dim=3)
    with pytest.raises(ferrule.Error, match=r"layers\.0\.linear_attn\.conv1d\.weight has shape"):
        ferrule.inspect(tmp_path)


def test_the_published_shape():
    described = ferrule.inspect(NINE_B)
    recurrent, full = described["cache_groups"]
    assert round(described["parameters"] / 1e9, 2) == 8.95
    assert (recurrent["kind"], full["kind"]) == ("recurrent", "full")
    assert recurrent["state_bytes"] == 24 * 4 * (32 * 128 * 128 + 3 * 8192)
    assert full["bytes_per_token"] == 32 * 1024
    assert [op["kind"] for op in described["operations"] if ".layers.1." in op["name"] + "."] == [
        *("norm+linear", "norm+linear+heads", "qwen3_5.deltanet", "linear+residual"),
        *("norm+linear+gate", "linear+residual"),
    ]


@pytest.mark.cuda
def test_four_layers_of_the_published_width(tmp_path):
    settings = json.loads((NINE_B / "config.json").read_text())
    settings |= {"num_hidden_layers": 4, "vocab_size": 16384}
    del settings["dtype"]
    model = qwen3_5_models.randomise(oracle.random_model(device="cuda", **settings))
    model.bfloat16().save_pretrained(tmp_path)
    del model
    ids = oracle.random_ids(700, settings["vocab_size"])
    try:
        (float32,) = oracle.reference_logits(tmp_path, [ids], torch.float32, "cuda")
        (bfloat16,) = oracle.reference_logits(tmp_path, [ids], torch.bfloat16, "cuda")
        torch.cuda.empty_cache()
        with load(tmp_path, "cuda", "float32") as ours:
            oracle.assert_float32_parity(ours.logits(ids), float32)
        for rows in (1, 24, 1024):
            with load(tmp_path, "cuda", max_batch_tokens=rows, max_outputs=rows) as ours:
                oracle.assert_bfloat16_parity(ours.logits(ids), float32, bfloat16)
    finally:
        shutil.rmtree(tmp_path)
