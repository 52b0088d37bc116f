"""An outsider's encoder and pooler, under a host that takes its own steps."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ferrule
from ferrule._steps import StepModel

TABLE = torch.randn(20, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def encoder(folder_with, plugin, monkeypatch):
    monkeypatch.setenv("FERRULE_PLUGIN_PATH", plugin("pooler"))

    def make(mistake="", marked=True):
        folder = folder_with(model_type="encoder", mistake=mistake)
        save_file({"table": TABLE}, folder / "model.safetensors")
        if marked:
            (folder / "pooler.json").write_text(json.dumps({"factor": 3, "mistake": mistake}))
        return str(folder)

    return make


@pytest.fixture
def stepper(encoder, device):
    model = StepModel(encoder(), {"device": device})
    model.allocate_cache(0, arenas=[], block_sizes=[])
    yield model
    model.close()


def expected(ids):
    heads = TABLE[ids].reshape(-1, 2, 8).transpose(0, 1)
    mixed = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
    return 3 * mixed.transpose(0, 1).reshape(-1, 16).amax(0).numpy()


def test_two_steps_in_flight_keep_their_own_embeddings(stepper):
    first = stepper.forward([4, 9, 19, 7], [0, 0], [3, 1], [1, 1], [0, 0])
    second = stepper.forward([1, 2], [0], [2], [1], [0])
    for step, sequences in [(first, [[4, 9, 19], [7]]), (second, [[1, 2]])]:
        vectors = np.ctypeslib.as_array(stepper.wait(step).embeddings, (len(sequences), 16))
        np.testing.assert_allclose(vectors, [expected(ids) for ids in sequences], atol=1e-5)


def test_steps_that_an_encoder_cannot_take(stepper):
    for start, outputs in [(1, 1), (0, 0), (0, 2)]:
        with pytest.raises(ferrule.Error, match="takes each sequence whole"):
            stepper.forward([1, 2], [start], [2], [outputs], [0])
    with pytest.raises(ferrule.Error, match="cannot be sampled"):
        stepper.sample(stepper.forward([1], [0], [1], [1], [0]), None)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("bucket", "lists an odd number of its rows"),
        ("row", "table has no row 20"),
        ("positions", "has 20 rows, but there are 21 positions"),
        ("logits", "can embed but not generate"),
        ("function", "no pooling function 9"),
        ("twice", "pooled again"),
        ("nothing", "was given no value"),
    ],
)
def test_mistakes(encoder, mistake, message):
    with pytest.raises(ferrule.Error, match=message):
        ferrule.inspect(encoder(mistake, marked=mistake != "logits"))
