"""The 26B-A4B and E2B shapes against transformers, with fewer layers and a smaller vocabulary.

CUDA runs them at full width, with the oracle on the GPU. The CPU runs the same steps, narrowed."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import checks
import ferrule
import gemma_models
import oracle

SHAPES = Path(__file__).parent.parent / "bench" / "shapes"
CUTS = {"26b-a4b": ("sf", {}), "e2b": ("sfssf", {"num_kv_shared_layers": 2})}
NARROW = {"hidden_size": 64, "intermediate_size": 48, "moe_intermediate_size": 16}
NARROW |= {"head_dim": 16, "global_head_dim": 32, "sliding_window": 64}


def shape_of(name, vocabulary):
    settings = json.loads((SHAPES / f"gemma-4-{name}" / "config.json").read_text())
    del settings["dtype"]
    return settings | {"vocab_size": vocabulary, "vocab_size_per_layer_input": vocabulary}


@pytest.fixture(scope="module", params=CUTS)
def checkpoint(request, device, tmp_path_factory):
    letters, changes = CUTS[request.param]
    settings = shape_of(request.param, 16384 if device == "cuda" else 512) | changes
    settings |= {
        "num_hidden_layers": len(letters),
        "layer_types": gemma_models.layer_types(letters),
    }
    settings |= {} if device == "cuda" else NARROW
    model = checks.restore_frequencies(gemma_models.random_model(settings, device=device))
    ids = oracle.random_ids(2 * settings["sliding_window"] + 150, settings["vocab_size"])
    if model.config.enable_moe_block:
        ids = gemma_models.without_router_ties(model, ids)
    with checks.large_checkpoint(model, ids, tmp_path_factory.mktemp(request.param)) as saved:
        yield saved


def load(folder, device, **options):
    return ferrule.load(folder, device=device, cache_tokens=4096, max_context=4096, **options)


def test_float32(checkpoint, device):
    folder, ids, float32, _ = checkpoint
    with load(folder, device, dtype="float32") as model:
        # Here the layers that share caches skip all but the last row.
        (top,) = model.generate(ids, max_tokens=1, logprobs=20).logprobs
        oracle.assert_float32_parity(model.logits(ids), float32)
    expected = torch.from_numpy(float32[-1]).log_softmax(0)[list(top)]
    bound = 2 * oracle.FLOAT32_BOUND * np.abs(float32).max()
    np.testing.assert_allclose(list(top.values()), expected, rtol=0, atol=bound)


@pytest.mark.parametrize("rows", [1, 24, 2048])
def test_bfloat16(checkpoint, device, rows):
    folder, ids, float32, bfloat16 = checkpoint
    with load(folder, device, max_batch_tokens=rows, max_outputs=rows) as model:
        oracle.assert_bfloat16_parity(model.logits(ids), float32, bfloat16)


def test_a_late_tap_changes_no_bit_in_exact_mode(checkpoint, device):
    """As a drafter's does, it moves the point from which only the output rows are run."""
    folder, ids, _, _ = checkpoint
    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    found = []
    for taps in ([], [layers - 1], [layers]):
        with load(folder, device, exact=True, taps=taps) as model:
            found.append(model.logits(ids[:100]))
    np.testing.assert_array_equal(found[1], found[0])
    np.testing.assert_array_equal(found[2], found[0])


def save_at_the_end_of_the_vocabulary(weights, vocabulary, path):
    """The tables' other rows are holes in the file, which take neither time nor disk."""
    header = {}
    end = 0
    for name, weight in weights.items():
        shape = [vocabulary, weight.shape[1]] if "embed_tokens" in name else list(weight.shape)
        start, end = end, end + 2 * int(np.prod(shape))
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, weight in weights.items():
            data = weight.bfloat16().view(torch.int16).numpy().tobytes()
            file.seek(8 + len(text) + header[name]["data_offsets"][1] - len(data))
            file.write(data)


def test_tokens_from_the_end_of_a_table_of_more_than_2_to_the_31_elements(device, tmp_path):
    used, vocabulary = 200, 262144
    model = gemma_models.random_model(shape_of("e2b", used) | NARROW)
    weights = {name: w for name, w in model.state_dict().items() if name != "lm_head.weight"}
    assert (vocabulary - used) * weights["model.embed_tokens_per_layer.weight"].shape[1] > 2**31
    (tmp_path / "config.json").write_text(json.dumps(shape_of("e2b", vocabulary) | NARROW))
    save_at_the_end_of_the_vocabulary(weights, vocabulary, tmp_path / "model.safetensors")
    ids = [*oracle.random_ids(20, used), used - 1]
    try:
        with load(tmp_path, device, dtype="float32", max_batch_tokens=32) as ours:
            logits = ours.logits([vocabulary - used + token for token in ids])
    finally:
        (tmp_path / "model.safetensors").unlink()
    oracle.assert_float32_parity(logits[:, -used:], oracle.logits_of(model, ids))
