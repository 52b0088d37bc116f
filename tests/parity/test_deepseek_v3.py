"""DeepSeek-V3 and Moonlight, against transformers."""

from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import checks
import deepseek_models
import ferrule
import oracle
from edits import edit_json
from granite_models import save_adapter

MOONLIGHT = Path(__file__).parent.parent / "bench" / "shapes" / "moonlight-16b-a3b"
LENGTH = 420  # over one split of the keys
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 64}
STRETCHED = {"max_position_embeddings": 2560}
VARIANTS = {
    "v3": STRETCHED | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "moonlight": deepseek_models.MOONLIGHT_LIKE | {"rope_theta": 50000.0},
    "unequal mscales, and halves": STRETCHED
    | {"rope_parameters": YARN | {"mscale": 1.2, "mscale_all_dim": 0.5}, "rope_interleave": False},
    "odd sizes and biases": {"attention_bias": True, "tie_word_embeddings": True}
    | {"q_lora_rank": None, "num_attention_heads": 5, "num_key_value_heads": 5}
    | {"kv_lora_rank": 72, "qk_rope_head_dim": 24, "qk_nope_head_dim": 16, "v_head_dim": 8}
    | {"first_k_dense_replace": 0, "norm_topk_prob": False, "routed_scaling_factor": 1.3},
}


def load(folder, device, dtype="auto", **options):
    return ferrule.load(folder, device, dtype, cache_tokens=2048, max_context=1024, **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_parity(variant, device, tmp_path):
    reference = deepseek_models.random_model(**VARIANTS[variant])
    ids = deepseek_models.prompt_without_ties(reference, LENGTH)
    reference.bfloat16().save_pretrained(tmp_path)
    (float32,) = oracle.reference_logits(tmp_path, [ids], torch.float32)
    (bfloat16,) = oracle.reference_logits(tmp_path, [ids], torch.bfloat16)
    for options in ({}, {"fuse": False}):
        with load(tmp_path, device, "float32", **options) as model:
            oracle.assert_float32_parity(model.logits(ids), float32)
            assert not model.description["warnings"]
    for options in ({"max_outputs": LENGTH}, {"max_batch_tokens": 3}, {"fuse": False}):
        with load(tmp_path, device, **options) as model:
            oracle.assert_bfloat16_parity(model.logits(ids), float32, bfloat16)


@pytest.fixture(scope="module")
def reference():
    return deepseek_models.random_model(**VARIANTS["v3"])


@pytest.fixture(scope="module")
def folder(reference, tmp_path_factory):
    saved = tmp_path_factory.mktemp("deepseek")
    reference.save_pretrained(saved)
    return saved


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_whole_chunked_and_batched_runs_give_the_same_bits(folder, device, dtype):
    prompts = [oracle.random_ids(n, deepseek_models.VOCABULARY) for n in (LENGTH, 5, 379)]
    greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 5, "prompt_logprobs": 1}

    def outcomes(results):
        return [(r.token_ids, r.logprobs, r.prompt_logprobs) for r in results]

    with load(folder, device, dtype, exact=True, prefix_cache=False) as model:
        whole = model.logits(prompts[0])
        alone = outcomes(model.generate(prompt, 12, **greedy) for prompt in prompts)
        assert outcomes(model.generate(prompts, 12, **greedy)) == alone
    for chunk in (1, 2, 7, 64):
        with load(folder, device, dtype, exact=True, max_batch_tokens=chunk) as model:
            np.testing.assert_array_equal(model.logits(prompts[0]), whole)
            assert outcomes(model.generate(prompts, 12, **greedy)) == alone


def test_cache_hits_and_drafts_change_no_bit(folder, device):
    prompt = oracle.random_ids(20, deepseek_models.VOCABULARY) * 4
    greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 3}
    with load(folder, device, "bfloat16", exact=True) as model:
        cold, warm = (model.generate(prompt, 40, **greedy) for _ in range(2))
    with load(folder, device, "bfloat16", exact=True, draft="ngram", draft_tokens=3) as model:
        drafted = model.generate(prompt, 40, **greedy)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 64)
    assert warm.logprobs == drafted.logprobs == cold.logprobs


def test_every_spelling_is_the_same_model(reference, tmp_path):
    ids = oracle.random_ids(80, deepseek_models.VOCABULARY)

    def logits():
        with load(tmp_path, "cpu") as model:
            assert not model.description["warnings"]
            return model.logits(ids)

    reference.save_pretrained(tmp_path)
    expected = logits()
    weights = tmp_path / "model.safetensors"
    assert "model.layers.1.mlp.experts.0.up_proj.weight" in load_file(weights)
    in_memory = {name: weight.clone() for name, weight in reference.state_dict().items()}
    assert "model.layers.1.mlp.experts.gate_up_proj" in in_memory
    weights.unlink()
    save_file(in_memory | {"model.layers.3.eh_proj.weight": torch.ones(3)}, weights)
    as_published = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 64}
    edit_json(
        tmp_path / "config.json",
        rope_parameters=None,
        rope_scaling=as_published | {"mscale": 1.0, "mscale_all_dim": 1.0},
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        moe_layer_freq=1,
    )
    np.testing.assert_array_equal(logits(), expected)
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=0)
    assert "model.layers.3.eh_proj.weight" in " ".join(ferrule.inspect(tmp_path)["warnings"])


def test_adapters_work_on_every_projection_but_the_expansion(device, tmp_path):
    reference = deepseek_models.random_model(q_lora_rank=None, first_k_dense_replace=3)
    reference.save_pretrained(tmp_path)
    ids = oracle.random_ids(40, deepseek_models.VOCABULARY)
    targets = ["q_proj", "kv_a_proj_with_mqa", "o_proj"]
    adapter = save_adapter(reference, tmp_path / "around", target_modules=targets)
    on_expansion = save_adapter(reference, tmp_path / "within", target_modules=["kv_b_proj"])
    with torch.no_grad():
        adapted = peft.PeftModel.from_pretrained(reference, adapter)
        expected = adapted(input_ids=torch.tensor([ids])).logits[0].numpy()
    with load(tmp_path, device) as model:
        assert oracle.error(model.logits(ids), expected) > 0.02
        model.load_adapter("around", adapter)
        oracle.assert_float32_parity(model.logits(ids, "around"), expected)
        with pytest.raises(ferrule.Error, match=r"no place for .*kv_b_proj"):
            model.load_adapter("within", on_expansion)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scoring_func": "softmax"}, 'scoring_func is "softmax"'),
        ({"topk_method": "group_limited_greedy"}, 'topk_method is "group_limited_greedy"'),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"num_key_value_heads": 2}, "num_key_value_heads must be num_attention_heads"),
        ({"kv_lora_rank": 1024}, "kv_lora_rank is 1024"),
        ({"qk_rope_head_dim": 128}, "qk_rope_head_dim is 128"),
        ({"qk_nope_head_dim": 20}, "qk_nope_head_dim is 20"),
        ({"v_head_dim": 2**31 - 8}, "v_head_dim is 2147483640"),
        ({"n_shared_experts": 2**30}, "n_shared_experts"),
        ({"first_k_dense_replace": -1}, "first_k_dense_replace"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "spiral"}}, 'RoPE type "spiral"'),
        ({"hidden_act": "mish"}, 'activation "mish"'),
        ({"n_group": 5}, "3 of 12 experts from 2 of 5 equal groups"),
        ({"num_experts_per_tok": 7}, "7 of 12 experts from 2 of 4 equal groups"),
    ],
)
def test_refusals(tmp_path, changes, message):
    config = deepseek_models.TINY | {"model_type": "deepseek_v3"} | changes
    checks.assert_config_refused(tmp_path, config, message)


def test_a_weight_of_another_shape_is_named(reference, tmp_path):
    reference.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", v_head_dim=16)
    with pytest.raises(ferrule.Error, match=r"layers\.0\.self_attn\.kv_b_proj\.weight has shape"):
        ferrule.inspect(tmp_path)


def test_taps_end_with_the_output_of_the_last_layer(folder):
    taps = ferrule.inspect(folder, taps=[0, 1, 2, 3])["taps"]
    assert [tap["width"] for tap in taps] == [deepseek_models.TINY["hidden_size"]] * 4


def test_moonlight_caches_only_the_latent_and_the_rotary_key():
    described = ferrule.inspect(MOONLIGHT)
    (group,) = described["cache_groups"]
    assert round(described["parameters"] / 1e9, 2) == 15.96
    assert (group["kind"], group["bytes_per_token"]) == ("latent", 27 * 576 * 2)
