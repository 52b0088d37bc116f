"""Moonlight's shape and V3's attention against transformers, with few layers and tokens.

CUDA runs them at full width, with the oracle on the GPU. The CPU runs the same steps, narrowed."""

import json
from pathlib import Path

import numpy as np
import pytest

import checks
import deepseek_models
import ferrule
import oracle

MOONLIGHT = Path(__file__).parent.parent / "bench" / "shapes" / "moonlight-16b-a3b"
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
CUTS = {
    "moonlight": {"num_hidden_layers": 3},
    "v3-attention": {"num_hidden_layers": 2, "first_k_dense_replace": 2, "q_lora_rank": 1536}
    | {"num_attention_heads": 128, "num_key_value_heads": 128, "max_position_embeddings": 163840}
    | {"rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}},
}
NARROW = {"hidden_size": 64, "intermediate_size": 48, "moe_intermediate_size": 16}
NARROW |= {"kv_lora_rank": 32, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}


@pytest.fixture(scope="module", params=CUTS)
def checkpoint(request, device, tmp_path_factory):
    settings = json.loads((MOONLIGHT / "config.json").read_text()) | CUTS[request.param]
    del settings["dtype"], settings["model_type"]
    settings |= {"vocab_size": 8192} if device == "cuda" else NARROW | {"vocab_size": 512}
    model = deepseek_models.random_model(device, **settings)
    ids = deepseek_models.prompt_without_ties(model, 1500 if device == "cuda" else 70)
    with checks.large_checkpoint(model, ids, tmp_path_factory.mktemp(request.param)) as saved:
        yield saved


def load(folder, device, rows, **options):
    limits = {"cache_tokens": 4096, "max_context": 4096, "max_batch_tokens": rows}
    return ferrule.load(folder, device=device, max_outputs=rows, **limits, **options)


def test_float32(checkpoint, device):
    folder, ids, float32, _ = checkpoint
    with load(folder, device, 1024, dtype="float32") as model:
        oracle.assert_float32_parity(model.logits(ids), float32)


@pytest.mark.parametrize("rows", [1, 24, 1024])
def test_bfloat16(checkpoint, device, rows):
    folder, ids, float32, bfloat16 = checkpoint
    with load(folder, device, rows) as model:
        oracle.assert_bfloat16_parity(model.logits(ids), float32, bfloat16)


def test_chunking_changes_no_bit_in_exact_mode(checkpoint, device):
    folder, ids, float32, bfloat16 = checkpoint
    found = []
    for rows in (7, 1024):
        with load(folder, device, rows, exact=True) as model:
            found.append(model.logits(ids))
    oracle.assert_bfloat16_parity(found[0], float32, bfloat16)
    np.testing.assert_array_equal(found[1], found[0])
