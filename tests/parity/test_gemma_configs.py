"""What the gemma plugin makes of a config alone."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import ferrule
import gemma_models

SHAPES = Path(__file__).parent.parent / "bench" / "shapes"


@pytest.fixture
def inspect(tmp_path):
    def describe(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return ferrule.inspect(tmp_path, **options)

    return describe


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3", "gemma4", "gemma4_unified"])
def test_omitted_keys_have_the_defaults_of_transformers(inspect, model_type):
    config = transformers.AutoConfig.for_model(model_type).get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    weights = {name: w for name, w in model.state_dict().items() if name != "lm_head.weight"}
    description = inspect({"model_type": model_type, "text_config": {}})
    assert description["parameters"] == sum(weight.numel() for weight in weights.values())
    assert description["max_context"] == config.max_position_embeddings
    windows = {group["window"]: group["layers"] for group in description["cache_groups"]}
    sliding = config.layer_types.count("sliding_attention")
    assert windows == {config.sliding_window: sliding, 0: config.num_hidden_layers - sliding}


@pytest.mark.parametrize(
    ("shape", "kibibytes"), [("e2b", [12, 6]), ("26b-a4b", [200, 20]), ("31b", [800, 80])]
)
def test_the_cache_that_a_token_takes_in_sliding_and_full_layers(shape, kibibytes):
    groups = ferrule.inspect(SHAPES / f"gemma-4-{shape}")["cache_groups"]
    assert [group["bytes_per_token"] / 1024 for group in groups] == kibibytes


def test_decoding_reads_only_the_chosen_experts():
    description = ferrule.inspect(SHAPES / "gemma-4-26b-a4b")
    one_in_each_layer = 30 * 3 * 704 * 2816 * 2
    assert description["expert_bytes_per_row"] == 8 * one_in_each_layer
    expected = description["weight_bytes"] - 120 * one_in_each_layer
    assert description["decode_bytes"] == pytest.approx(expected, rel=1e-3)  # less the vectors
    assert ferrule.inspect(SHAPES / "gemma-4-31b")["expert_bytes_per_row"] == 0


def test_the_older_key_for_the_width_of_experts(inspect):
    config = gemma_models.settings_of("26b")
    expected = inspect(config)["parameters"]
    config["expert_intermediate_size"] = config.pop("moe_intermediate_size")
    assert inspect(config)["parameters"] == expected


ATTENTION = ["norm+linear+heads", "attention", "linear", "norm+residual"]
MLP = ["norm+linear+gate", "linear"]
EXPERTS = ["norm", "norm+linear", "route", "norm+experts", "norm+residual"]


@pytest.mark.parametrize(
    ("shape", "layer"),
    [
        ("31b", [*ATTENTION, *MLP, "norm+residual"]),
        ("26b-a4b", [*ATTENTION, *MLP, *EXPERTS, "norm+residual"]),
    ],
)
def test_what_a_layer_compiles_to(shape, layer):
    operations = ferrule.inspect(SHAPES / f"gemma-4-{shape}")["operations"]
    for scope in ("model.layers.4.", "model.layers.5."):  # sliding, and full
        assert [each["kind"] for each in operations if each["name"].startswith(scope)] == layer


def test_linear_scaling_does_not_extend_the_context(inspect):
    assert inspect(gemma_models.settings_of("gemma3"))["max_context"] == 512


def test_the_dtype_may_be_in_the_text_config(inspect):
    text = gemma_models.settings_of("31b", dtype="bfloat16")
    assert inspect({"model_type": "gemma4", "text_config": text})["dtype"] == "bfloat16"


def test_a_fault_in_the_text_config_names_its_whole_key(inspect):
    with pytest.raises(ferrule.Error, match=r"text_config\.head_dim must be an integer"):
        inspect({"model_type": "gemma4", "text_config": {"head_dim": 0}})
    with pytest.raises(ferrule.Error, match="text_config must be an object"):
        inspect({"model_type": "gemma4", "text_config": 3})


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "both ways"),
        ("31b", {"use_bidirectional_attention": "all"}, "both ways"),
        ("31b", {"layer_types": ["full_attention"]}, "must list 6 layers"),
        ("31b", {"layer_types": ["chunked"] * 6}, '"chunked" is not supported'),
        ("31b", {"per_layer_config": {"2": {"intermediate_size": 8}}}, "can set only head_dim"),
        ("31b", {"rope_parameters": {"rope_theta": 9}}, "an object for each layer type"),
        ("31b", {"rope_parameters": {}}, "no rope_parameters.sliding_attention.rope_theta"),
        ("31b", {"final_logit_softcapping": 0}, "final_logit_softcapping must be positive"),
        ("31b", {"sliding_window": None}, "no sliding_window"),
        ("e4b", {"num_kv_shared_layers": 4}, "no layer of this type with a cache"),
        ("e4b", {"num_kv_shared_layers": 6}, "num_kv_shared_layers must be .* 0 to 5"),
        ("e4b", {"per_layer_config": {"2": {"head_dim": 64}}}, "cannot share the cache"),
        ("e4b", {"vocab_size_per_layer_input": 300}, "300 rows, but there are 311 tokens"),
        ("26b", {"top_k_experts": 13}, "top_k_experts must be .* 1 to 12"),
        ("26b", {"num_experts": 2000}, "cannot choose 3 of 2000 experts"),
        ("gemma2", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar must be positive"),
        ("gemma2", {"num_hidden_layers": 2**31 - 1}, "more than 200000 nodes"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_config(inspect, variant, changes, message):
    with pytest.raises(ferrule.Error, match=message):
        inspect(gemma_models.settings_of(variant, **changes))


def test_a_quantised_config_is_described_with_a_warning(inspect):
    config = gemma_models.settings_of("31b", quantization_config={"quant_method": "modelopt"})
    (warning,) = inspect(config)["warnings"]
    assert "this is the model without it" in warning


def test_a_window_that_was_halved_in_saving_gets_a_warning(inspect):
    config = gemma_models.settings_of(
        "gemma3", architectures=["Gemma3TextModel"], use_bidirectional_attention=True
    )
    assert not any("window" in w for w in inspect(config | {"sliding_window": 512})["warnings"])
    warning = inspect(config | {"sliding_window": 257})["warnings"][0]
    assert "sliding_window is 257" in warning
    assert "halved 512" in warning
