"""FP8 and NVFP4 checkpoints, and quantising at load, against the dequantised weights."""

import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ferrule
import oracle
import quantised_checkpoints
from edits import edit_json
from granite_models import edit_tensors
from quantised_checkpoints import CASES, IDS, LAYOUTS

QUERIES = "model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A machine without the writers can be given what they wrote elsewhere."""
    if "FERRULE_QUANTISED_CHECKPOINTS" in os.environ:
        return Path(os.environ["FERRULE_QUANTISED_CHECKPOINTS"])
    folder = tmp_path_factory.mktemp("quantised")
    subprocess.run([sys.executable, quantised_checkpoints.__file__, folder], check=True)
    return folder


@pytest.fixture
def editable(written, tmp_path):
    return lambda name: shutil.copytree(written / name, tmp_path / name)


def load(folder, device="cpu", **options):
    small = {"cache_tokens": 512, "max_context": 256, "max_sequences": 2, "threads": 1}
    return ferrule.load(folder, device, **small | options)


def logits_of(folder, device="cpu", **options):
    with load(folder, device, **options) as model:
        return model.logits(IDS)


def tensors_of(folder):
    return {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_parity(written, device, family, layout):
    folder = written / f"{family}-{layout}"
    expected = np.load(folder / "logits.npz")
    with load(folder, device, dtype="float32") as model:
        oracle.assert_float32_parity(model.logits(IDS), expected["float32"])
        described = model.description
    assert not described["warnings"]
    assert described["weight_formats"][LAYOUTS[layout][1]] > 0.3 * described["parameters"]
    for options in ({"max_outputs": len(IDS)}, {"max_batch_tokens": 3}):
        ours = logits_of(folder, device, **options)
        oracle.assert_bfloat16_parity(ours, expected["float32"], expected["bfloat16"])


@pytest.mark.parametrize("name", ["gemma4-compressed-nvfp4", "qwen3.5-native-block"])
def test_chunks_give_the_same_bits(written, device, name):
    whole = logits_of(written / name, device, exact=True, max_outputs=len(IDS))
    for size in (1, 9):
        chunked = logits_of(written / name, device, exact=True, max_batch_tokens=size)
        assert np.array_equal(chunked, whole)


def test_the_weights_stay_packed(written, device):
    folder = written / "gemma4-native-block"
    with load(folder, device) as model:
        held = model.description["memory"]["weight"]
    assert held < 1.15 * (folder / "model.safetensors").stat().st_size


def altered(tensor):
    """Other codes, or scales, that are as valid."""
    if tensor.dtype in (torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu):
        return tensor.view(torch.uint8).roll(1).view(tensor.dtype)
    return tensor * 1.25


@pytest.mark.parametrize(
    "name",
    [
        "qwen3.5-modelopt-nvfp4",
        "qwen3.5-modelopt-block",
        "gemma4-native-stacked-ue8m0",
        "gemma4-compressed-channel",
        "moonlight-compressed-block",
        "moonlight-compressed-nvfp4",
    ],
)
def test_codes_and_scales_arrive_in_any_order(written, editable, device, name):
    second = editable(name)
    changes = {key: altered(tensor) for key, tensor in tensors_of(second).items()}
    save_file(changes, second / "model.safetensors")
    with load(written / name, device, poison_cache=True) as model:
        before = model.logits(IDS)
        twice = 2 * list(changes.items())
        random.Random(0).shuffle(twice)
        for key, tensor in twice:
            model.update_weights({key: tensor.to(device)})
        assert np.array_equal(model.logits(IDS), logits_of(second, device))
        assert not np.array_equal(model.logits(IDS), before)
        model.sleep(2)
        model.wake()
        model.reload()
        assert np.array_equal(model.logits(IDS), before)


def test_a_missing_scale_is_named(written, editable):
    folder = editable("gemma4-modelopt-nvfp4")
    tensors = tensors_of(folder)
    late = "model.layers.1.experts.2.up_proj.weight_scale_2"
    with load(written / folder.name) as model:
        model.sleep(2)
        model.wake()
        model.update_weights({key: tensors[key] for key in tensors if key != late})
        with pytest.raises(ferrule.Error, match=f"missing 1 weight; .* {late}$"):
            model.logits(IDS)
    edit_tensors(folder / "model.safetensors", {late: None})
    with pytest.raises(ferrule.Error, match=f"missing 1 tensor: {late}$"):
        load(folder)


def test_an_update_keeps_the_layout(written):
    folder = written / "gemma4-compressed-channel"
    tensors = tensors_of(folder)
    codes, scales = f"{QUERIES}.weight", f"{QUERIES}.weight_scale"
    with load(folder) as model:
        before = model.logits(IDS)
        for name, tensor, message in [
            (codes, tensors[codes].bfloat16(), "BF16, but the model keeps it in fp8"),
            (scales, tensors[scales].T, r"has 1 by \d+ scales, not \d+ by 1"),
            (scales, tensors[scales].int(), "I32, but scales must be"),
            (f"{codes}_zero_point", torch.ones(1), "cannot be applied, unless it is 0"),
        ]:
            with pytest.raises(ferrule.Error, match=message):
                model.update_weights({name: tensor})
        assert np.array_equal(model.logits(IDS), before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale": None}, "missing 1 tensor: .*q_proj.weight_scale$"),
        ({"weight_scale": torch.ones(3, 5)}, "has 3 by 5 scales, but a matrix of"),
        ({"weight": torch.ones(128, 144)}, "weight_scale cannot be applied to .*, which is F32"),
        ({"weight": torch.ones(128, 144).to(torch.float8_e5m2)}, "stored as F8_E5M2"),
        ({"weight_zero_point": torch.ones(1)}, "weight_zero_point cannot be applied"),
        ({"pre_quant_scale": torch.ones(144)}, "pre_quant_scale cannot be applied"),
    ],
)
def test_tensors_that_cannot_be_honoured(written, editable, changes, message):
    folder = editable("gemma4-compressed-tensor")
    changes = {f"{QUERIES}.{name}": tensor for name, tensor in changes.items()}
    edit_tensors(folder / "model.safetensors", changes)
    with pytest.raises(ferrule.Error, match=message):
        load(folder)
    with load(written / folder.name) as model, pytest.raises(ferrule.Error, match="q_proj"):
        model.reload(folder)


@pytest.mark.parametrize("name", ["weight_zero_point", "pre_quant_scale"])
def test_every_expert_is_checked_for_them(written, editable, name):
    folder = editable("gemma4-compressed-tensor")
    key = f"model.layers.1.experts.2.up_proj.{name}"
    edit_tensors(folder / "model.safetensors", {key: torch.ones(1)})
    with pytest.raises(ferrule.Error, match=f"{key} cannot be applied"):
        load(folder)
    with load(written / folder.name) as model, pytest.raises(ferrule.Error, match=key):
        model.reload(folder)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"quant_method": "gptq"}, 'the method "gptq"'),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, "blocks of 32 by 32"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "INT8"}}},
            'the quant_algo "INT8"',
        ),
        (compressed(type="int", num_bits=8), '"int"'),
        (compressed(type="float", num_bits=4, group_size=32), "group_size.*32"),
        (compressed(type="float", num_bits=8) | {"transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_methods_that_cannot_be_honoured(written, editable, section, message):
    folder = editable("gemma4-compressed-tensor")
    edit_json(folder / "config.json", quantization_config=section)
    with pytest.raises(ferrule.Error, match=message):
        load(folder)
    with load(written / folder.name) as model, pytest.raises(ferrule.Error, match=message):
        model.reload(folder)


def test_the_side_file_is_read(editable):
    folder = editable("gemma4-modelopt-tensor")
    assert "quantization_config" in ferrule.inspect(folder, dummy_weights=True)["warnings"][0]
    edit_json(folder / "hf_quant_config.json", quantization={"quant_algo": "W4A8_AWQ"})
    with pytest.raises(ferrule.Error, match=r"hf_quant_config\.json .*W4A8_AWQ"):
        load(folder)


def test_nothing_is_quantised_twice(written):
    folder = written / "gemma4-compressed-block"
    assert np.array_equal(logits_of(folder, quantize="fp8"), logits_of(folder))
    with pytest.raises(ferrule.Error, match=r"asks for q4_0, but .* is already fp8"):
        load(folder, quantize="q4_0")


def round_trip(matrix, quantize):
    if quantize == "fp8":
        scales = matrix.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
        return (matrix / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[quantize.upper()]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.numpy(), kind), kind))


def qwen2():
    sizes = {"vocab_size": 256, "hidden_size": 96, "intermediate_size": 160}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    return oracle.random_model("qwen2", **sizes, **heads, num_hidden_layers=2)


@pytest.mark.parametrize("quantize", ["fp8", "q8_0", "q4_0"])
@pytest.mark.parametrize("make", [qwen2, lambda: quantised_checkpoints.gemma(96, 64)])
def test_quantising_at_load(tmp_path, device, make, quantize):
    """Embeddings, the head, routers, norms and biases must stay as they are."""
    model = make()
    with torch.no_grad():
        model.get_parameter(f"{QUERIES}.weight")[3] = 0
        model.save_pretrained(tmp_path / "plain")
        for name, weight in model.named_parameters():
            if quantised_checkpoints.is_matrix(name, weight):
                weight.copy_(round_trip(weight, quantize))
    model.save_pretrained(tmp_path / "rounded")
    (expected,) = oracle.reference_logits(tmp_path / "rounded", [IDS], torch.float32)
    ours = logits_of(tmp_path / "plain", device, quantize=quantize, dtype="float32")
    oracle.assert_float32_parity(ours, expected)
    if device == "cpu" and quantize != "fp8":
        (coarse,) = oracle.reference_logits(tmp_path / "rounded", [IDS], torch.bfloat16)
        ours = logits_of(tmp_path / "plain", device, quantize=quantize)
        oracle.assert_bfloat16_parity(ours, expected, coarse)
    assert ferrule.inspect(tmp_path / "plain", quantize=quantize)["dtype"] == "bfloat16"


@pytest.mark.parametrize("quantize", ["fp8", "q8_0", "q4_0"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_quantising_hides_no_nan(tmp_path, device, quantize, value):
    model = qwen2()
    with torch.no_grad():
        model.get_parameter(f"{QUERIES}.weight")[3, 40] = value
    model.save_pretrained(tmp_path)
    with load(tmp_path, device, quantize=quantize) as ours, pytest.raises(ferrule.Error) as raised:
        ours.generate(IDS, 1)
    assert "NaN" in str(raised.value)


def test_widths_that_do_not_fit_are_reported(tmp_path):
    quantised_checkpoints.gemma(96, 48).save_pretrained(tmp_path)
    (warning,) = ferrule.inspect(tmp_path, quantize="q8_0")["warnings"]
    assert re.search("not quantised.*: model.layers.0.experts.down_proj, ", warning)
    sizes = {"hidden_size": 48, "intermediate_size": 72, "num_attention_heads": 3}
    oracle.random_model("llama", vocab_size=8, num_hidden_layers=1, **sizes).save_pretrained(
        tmp_path
    )
    with pytest.raises(ferrule.Error, match="no matrix of this model has a multiple of 32 columns"):
        load(tmp_path, quantize="q8_0")
