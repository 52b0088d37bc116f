"""Fusion, rows on demand and the memory plan, on graphs that no model would have."""

from pathlib import Path

import numpy as np
import pytest

import ferrule

IDS = np.random.default_rng(0).integers(50, size=23).tolist()
SHAPES = Path(__file__).parent.parent / "bench" / "shapes"


@pytest.mark.parametrize("seed", range(1, 41))
def test_a_compiled_graph_computes_what_the_plain_one_does(folder_with, plugin, device, seed):
    folder = folder_with(model_type="random_graph", seed=seed)
    common = {
        "plugins": [plugin("random_graph"), plugin("layers")],
        "dummy_weights": True,
        "cache_tokens": 128,
    }
    # With every round tapped, the reference has no dead values and runs every node on every row.
    taps = [f"round.{index}.value" for index in range(24)]
    with ferrule.load(
        folder, device="cpu", fuse=False, cpu_isa="portable", taps=taps, **common
    ) as plain:
        expected = plain.logits(IDS)
        plain_count = len(plain.description["operations"])
    scale = np.abs(expected).max()
    last = expected[-1] - np.log(np.exp(expected[-1]).sum())

    for dtype, bound in (("float32", 1e-4), ("bfloat16", 0.1)):
        with ferrule.load(
            folder, device=device, dtype=dtype, max_batch_tokens=9, **common
        ) as model:
            assert len(model.description["operations"]) < plain_count
            top = model.generate(IDS, max_tokens=1, logprobs=32).logprobs[0]
            assert np.abs(np.array(list(top.values())) - last[list(top)]).max() <= 2 * bound * scale
            assert np.abs(model.logits(IDS) - expected).max() <= bound * scale


def test_a_decoder_layer_is_five_operations_and_the_last_runs_on_demand():
    operations = ferrule.inspect(SHAPES / "qwen3-8b")["operations"]
    layer = ["norm+linear+heads", "attention", "linear+residual"]
    layer += ["norm+linear+gate", "linear+residual"]
    assert [each["kind"] for each in operations] == ["embed", *layer * 36, "norm+linear"]
    assert [each["rows"] for each in operations] == ["all"] * (2 + 5 * 35) + ["output"] * 5


def test_joined_matrices_fuse_as_separate_ones_do(folder_with):
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "max_position_embeddings": 64}
    joined, separate = (
        [
            each["kind"]
            for each in ferrule.inspect(folder_with(model_type=kind, **sizes))["operations"]
        ]
        for kind in ("phi3", "llama")
    )
    assert joined == separate
