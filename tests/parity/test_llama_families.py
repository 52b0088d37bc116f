"""Each family of the llama plugin against transformers, on tiny random models."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import ferrule
import oracle

VOCABULARY = 311
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 0.01,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
IDS = oracle.random_ids(420, VOCABULARY)  # several windows, and more than one attention split
WINDOWS = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


def longrope(pairs, trained, **settings):
    factors = {
        "short_factor": np.linspace(1, 2, pairs).tolist(),
        "long_factor": np.linspace(1.5, 9, pairs).tolist(),
    }
    return rope("longrope", **factors, **settings) | {"original_max_position_embeddings": trained}


FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 6}),
    "llama3": (
        "llama",
        rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=128,
        )
        | {"head_dim": 32},
    ),
    "smollm2": ("llama", rope("default") | {"tie_word_embeddings": True}),
    "llama-biased": (
        "llama",
        rope("linear", factor=3.0)
        | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    ),
    "mistral": ("mistral", {"sliding_window": 41, "head_dim": 24}),
    "mistral-no-window": ("mistral", rope("dynamic", factor=2.0) | {"sliding_window": None}),
    "qwen2": ("qwen2", WINDOWS),
    "qwen3": ("qwen3", WINDOWS | {"head_dim": 128, "attention_bias": True}),
    "qwen3-yarn": (
        "qwen3",
        rope("yarn", factor=4.0, original_max_position_embeddings=128) | {"head_dim": 64},
    ),
    "phi3": ("phi3", {"sliding_window": 50}),
    "phi3-short": ("phi3", longrope(6, 440, partial_rotary_factor=0.75)),
    "phi3-long": ("phi3", longrope(8, 64)),
}
OPTIONS = {"phi3-long": {"max_context": 512}}


@dataclass
class Checkpoint:
    folder: Path
    options: dict
    float32: np.ndarray
    bfloat16: np.ndarray

    def logits(self, folder=None, **options):
        with ferrule.load(folder or self.folder, **self.options, **options) as model:
            assert model.description["warnings"] == []
            return model.logits(IDS)


@pytest.fixture(scope="module", params=FAMILIES)
def checkpoint(request, tmp_path_factory):
    model_type, settings = FAMILIES[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    model = oracle.random_model(model_type, **TINY | settings)
    model.bfloat16().save_pretrained(folder, max_shard_size="200KB")
    references = [
        oracle.reference_logits(folder, [IDS], dtype)[0]
        for dtype in (torch.float32, torch.bfloat16)
    ]
    options = OPTIONS.get(request.param, {}) | {"cache_tokens": 1024}
    return Checkpoint(folder, options, *references)


# The small batches reach the kernels and graphs of decoding.
PATHS = [{}, {"max_batch_tokens": 1}, {"max_batch_tokens": 5}, {"exact": True}, {"fuse": False}]


@pytest.mark.parametrize("options", [*PATHS, {"cpu_isa": "portable"}], ids=str)
def test_float32(checkpoint, device, options):
    ours = checkpoint.logits(device=device, dtype="float32", **options)
    oracle.assert_float32_parity(ours, checkpoint.float32)


@pytest.mark.parametrize("options", PATHS, ids=str)
def test_bfloat16(checkpoint, device, options):
    ours = checkpoint.logits(device=device, **options)
    oracle.assert_bfloat16_parity(ours, checkpoint.float32, checkpoint.bfloat16)


def test_rope_settings_in_their_older_spelling(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint.folder, tmp_path / "old")
    config = json.loads((folder / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config["rope_theta"] = scaling.pop("rope_theta")
    config["partial_rotary_factor"] = scaling.pop("partial_rotary_factor", 1)
    scaling["type"] = scaling.pop("rope_type")
    config["rope_scaling"] = None if scaling["type"] == "default" else scaling
    config.pop("layer_types", None)
    (folder / "config.json").write_text(json.dumps(config))
    ours = checkpoint.logits(folder, device="cpu", dtype="float32")
    oracle.assert_float32_parity(ours, checkpoint.float32)


@pytest.mark.parametrize("stored", [torch.float32, torch.float16], ids=str)
def test_other_stored_types(stored, device, tmp_path):
    model = oracle.random_model("qwen2", **TINY)
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1.001)  # so that bfloat16 no longer holds them
    model.to(stored).save_pretrained(tmp_path)
    float32, bfloat16 = (
        oracle.reference_logits(tmp_path, [IDS], dtype)[0]
        for dtype in (torch.float32, torch.bfloat16)
    )
    checkpoint = Checkpoint(tmp_path, {"device": device, "cache_tokens": 1024}, float32, bfloat16)
    oracle.assert_float32_parity(checkpoint.logits(dtype="float32"), float32)
    oracle.assert_bfloat16_parity(checkpoint.logits(dtype="bfloat16"), float32, bfloat16)
    automatic = "float32" if stored == torch.float32 else "bfloat16"
    assert ferrule.inspect(tmp_path)["dtype"] == automatic


@pytest.mark.parametrize(
    "changes",
    [
        {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        {"tie_word_embeddings": True},  # beside a stored head that differs
        {"rope_scaling": {}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_an_edited_config_means_what_it_does_to_transformers(changes, tmp_path):
    settings = TINY | rope("default") | {"sliding_window": 41, "head_dim": 16}
    oracle.random_model("mistral", **settings).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with ferrule.load(tmp_path, device="cpu") as model:
        (expected,) = oracle.reference_logits(tmp_path, [IDS], torch.float32)
        oracle.assert_float32_parity(model.logits(IDS), expected)


def test_longrope_holds_the_context_to_what_its_short_factors_are_for(tmp_path):
    transformers.Phi3Config(**TINY | longrope(8, 64)).save_pretrained(tmp_path)
    assert ferrule.inspect(tmp_path)["max_context"] == 64
    assert ferrule.inspect(tmp_path, max_context=65)["max_context"] == 65
