"""Layers, hooks and overrides that a plugin registers, seen from a host."""

import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ferrule
import probe_model

FLOAT32, FLOAT16, BFLOAT16 = 1, 2, 3
ALWAYS, UNIFORM_DECODE, NEVER = 1, 2, 3
SHIFT = 5
IDS = np.random.default_rng(0).integers(probe_model.VOCABULARY, size=150).tolist()
WEIGHTS = probe_model.random_weights()
EXPECTED = probe_model.logits(WEIGHTS, IDS, SHIFT)
EVERY_OVERRIDE = {
    "block_size": 48,
    "cache_dtype": FLOAT16,
    "split_tokens": 32,
    "heads_per_task": 2,
    "graph_capture": UNIFORM_DECODE,
}


def error(ours, reference=EXPECTED):
    return np.abs(ours - reference).max() / np.abs(reference).max()


@pytest.fixture
def probe(folder_with):
    def make(**config):
        folder = folder_with(**{"model_type": "probe", "shift": SHIFT} | config)
        save_file(WEIGHTS, folder / "model.safetensors")
        return folder

    return make


@pytest.fixture
def plugins(plugin):
    return [plugin("probe"), plugin("layers")]


@pytest.fixture
def load(probe, plugins, device):
    def load_probe(config=(), **options):
        defaults = {"plugins": plugins, "device": device, "exact": True, "cache_tokens": 960}
        return ferrule.load(probe(**dict(config)), **defaults | options)

    return load_probe


@pytest.mark.parametrize("options", [{}, {"max_batch_tokens": 3}, {"fuse": False}], ids=str)
@pytest.mark.parametrize("layer", ["test.twist", "test.twist_uncaptured"])
def test_a_registered_layer_and_the_general_ones(load, layer, options):
    with load({"layer": layer}, **options) as model:
        assert error(model.logits(IDS)) <= 1e-4
        last = model.generate(IDS, max_tokens=1, logprobs=1, temperature=0).logprobs[0]
        rows = {each["kind"]: each["rows"] for each in model.description["operations"]}
    expected = torch.tensor(EXPECTED[-1]).log_softmax(0)
    assert last == pytest.approx({int(expected.argmax()): float(expected.max())}, abs=1e-4)
    assert rows[layer] == "output"


def test_a_layer_that_fails_fails_its_request_each_time(load):
    with load({"shift": -7}) as model:
        for prompt in (IDS, IDS[:1]):
            with pytest.raises(ferrule.Error, match=r"test\.twist failed with code 7"):
                model.generate(prompt)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"layer": "test.absent"}, "no plugin has registered the layer test.absent"),
        ({"twist_width": 9}, "test.twist cannot be used here: the gain must be a vector"),
    ],
)
def test_a_layer_that_cannot_be_used(load, config, message):
    with pytest.raises(ferrule.Error, match=message):
        load(config)


def test_a_layer_without_cuda_is_refused_there_and_keeps_auto_on_the_cpu(probe, plugins):
    folder = probe(layer="test.twist_on_cpu")
    with pytest.raises(ferrule.Error, match="twist_on_cpu has no function for CUDA"):
        ferrule.load(folder, plugins=plugins, device="cuda")
    with pytest.warns(UserWarning, match="running on the CPU"):
        model = ferrule.load(folder, plugins=plugins)
    with model:
        assert model.description["device"]["kind"] == "cpu"


def test_block_size_sets_where_a_prefix_hit_ends(load):
    for config, hit in (({}, 128), ({"block_size": 48}, 96)):
        with load(config) as model:
            assert error(model.logits(IDS)) <= 1e-4
            assert model.generate(IDS[:140], max_tokens=1).cached_tokens == hit
    with pytest.raises(ferrule.Error, match="fixes the block size of cache group 1 at 48"):
        load({"block_size": 48}, block_size=16)


@pytest.mark.parametrize(("code", "dtype"), [(FLOAT16, torch.float16), (BFLOAT16, torch.bfloat16)])
def test_cache_dtype_rounds_that_group_alone(load, code, dtype):
    rounded = probe_model.logits(WEIGHTS, IDS, SHIFT, dtype)
    with load({"cache_dtype": code}) as narrow, load() as plain:
        ours = narrow.logits(IDS)
        sizes = [model.description["memory"]["cache"] for model in (narrow, plain)]
    assert np.abs(ours - rounded).mean() < np.abs(ours - EXPECTED).mean() / 10
    assert sizes[0] == sizes[1] * 3 // 4


def test_schedule_shape_changes_the_order_of_summation_from_its_first_cut(load):
    with load({"split_tokens": 32, "heads_per_task": 1}) as cut, load() as plain:
        ours, default = cut.logits(IDS), plain.logits(IDS)
    assert error(ours) <= 1e-4
    np.testing.assert_array_equal(ours[:32], default[:32])
    assert (ours[32:] != default[32:]).any()


@pytest.mark.parametrize(
    ("config", "replayed"),
    [
        ({}, 4),
        ({"graph_capture": ALWAYS}, 4),
        ({"graph_capture": UNIFORM_DECODE}, 3),
        ({"graph_capture": NEVER}, 0),
        ({"layer": "test.twist_uncaptured"}, 0),
    ],
    ids=str,
)
def test_graph_capture_decides_which_steps_replay(load, device, config, replayed):
    """One step of three tokens, which pads to the size of a decode batch, and three decodes."""
    with load(config) as model, load(graphs=False) as eager:
        ours, theirs = (
            each.generate(IDS[:3], max_tokens=4, temperature=0, logprobs=3)
            for each in (model, eager)
        )
        assert model.statistics()["graph_steps"] == (replayed if device == "cuda" else 0)
        assert eager.statistics()["graph_steps"] == 0
    assert ours.logprobs == theirs.logprobs


def test_overrides_show_in_inspect(probe, plugins, build_dir):
    folder = probe(**EVERY_OVERRIDE)
    description = ferrule.inspect(folder, plugins=plugins)
    plain, tuned = description["cache_groups"]
    changed = {
        "block_size": 48,
        "dtype": "float16",
        "split_tokens": 32,
        "heads_per_task": 2,
        "graph_capture": "uniform_decode",
    }
    assert tuned == plain | changed | {
        "label": "tuned",
        "bytes_per_token": plain["bytes_per_token"] // 2,
        "overrides": list(changed),
    }
    assert plain["overrides"] == []
    assert description["graph_capture"] == "uniform_decode"
    assert description["capabilities"] == ["dtypes/1", "metadata/1"]

    flags = [f"--plugin={path}" for path in plugins]
    text = subprocess.check_output(
        [build_dir / "bin/ferrule", "inspect", folder, *flags], text=True
    )
    assert all(word in text for word in ["tuned", "48", "float16", *changed])


def test_overrides_leave_a_second_model_untouched(load):
    with load() as before:
        expected = before.logits(IDS), before.description["cache_groups"]
    with load(EVERY_OVERRIDE) as changed, load() as beside:
        assert (changed.logits(IDS) != expected[0]).any()
        np.testing.assert_array_equal(beside.logits(IDS), expected[0])
        assert beside.description["cache_groups"] == expected[1]


@pytest.mark.parametrize(
    ("override", "options"),
    [
        ({"block_size": -1}, {}),
        ({"block_size": 1 << 20}, {}),
        ({"cache_dtype": 77}, {}),
        ({"cache_dtype": BFLOAT16}, {"dtype": "float32"}),
        ({"split_tokens": 20}, {}),
        ({"heads_per_task": 3}, {}),
        ({"graph_capture": 9}, {}),
    ],
    ids=str,
)
def test_an_impossible_override_fails_the_load(probe, plugins, override, options):
    with pytest.raises(ferrule.Error, match=f'"tuned".* impossible: {next(iter(override))}'):
        ferrule.load(probe(**override), plugins=plugins, **options)


def test_the_dtypes_hook_steers_auto_and_refuses_by_name(probe, plugins):
    assert ferrule.inspect(probe(), plugins=plugins)["dtype"] == "float32"
    folder = probe(bad_dtype=FLOAT32)
    assert ferrule.inspect(folder, plugins=plugins)["dtype"] == "bfloat16"
    with pytest.raises(ferrule.Error, match="probe does not allow dtype float32"):
        ferrule.load(folder, plugins=plugins, dtype="float32")
    narrow = {name: weight.bfloat16() for name, weight in WEIGHTS.items()}
    for forbidden, chosen in [(FLOAT16, "bfloat16"), (BFLOAT16, "float32")]:
        folder = probe(bad_dtype=forbidden)
        save_file(narrow, folder / "model.safetensors")
        assert ferrule.inspect(folder, plugins=plugins)["dtype"] == chosen


def test_a_tap_by_number_needs_the_hook(probe, plugins):
    taps = ferrule.inspect(probe(), plugins=plugins, taps=["middle", "left"])["taps"]
    assert taps == [{"name": "middle", "width": 64}, {"name": "left", "width": 32}]
    with pytest.raises(ferrule.Error, match="needs the capability taps/1"):
        ferrule.inspect(probe(), plugins=plugins, taps=[0])
