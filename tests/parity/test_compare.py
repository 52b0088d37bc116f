"""ferrule.dump and ferrule.compare."""

import copy
import json
import math
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import deepseek_models
import embedding_models
import ferrule
import hybrid_models
import oracle

SIZES = {"vocab_size": 99, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8}
IDS = oracle.random_ids(40, 99)


@pytest.fixture(scope="module")
def reference():
    return oracle.random_model("qwen3", **SIZES)


@pytest.fixture(scope="module")
def folder(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    reference.save_pretrained(folder)
    return folder


def with_weight_changed(folder, copied, name, change):
    shutil.copytree(folder, copied)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    change(weights[f"{name}.weight"].view(-1)[3:4])
    safetensors.torch.save_file(weights, copied / "model.safetensors")
    return copied


def test_a_dump_has_the_values_in_order(folder, reference, device):
    values = ferrule.dump(folder, IDS, ["logits", "model.norm", "*.[12].input"], device=device)
    assert list(values) == ["model.layers.1.input", "model.layers.2.input", "model.norm", "logits"]
    with torch.no_grad():
        result = reference(torch.tensor([IDS]), output_hidden_states=True)
    expected = [*result.hidden_states[1:], result.logits]
    for ours, theirs in zip(values.values(), expected, strict=True):
        oracle.assert_float32_parity(ours, theirs[0].numpy())


def test_a_dump_needs_no_torch(folder):
    code = f"import ferrule, sys; ferrule.dump('{folder}', [1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("length", [1, 6, 16, 17])
def test_a_sound_model_agrees_everywhere(folder, reference, device, length):
    result = ferrule.compare(folder, reference, IDS[:length], device=device)
    assert result, result
    assert (result.first_wrong, result.skipped, len(result.errors)) == (None, {}, 3 * 12 + 4)
    assert str(result).startswith("40 values agree")


@pytest.mark.parametrize(
    "name",
    ["model.layers.0.self_attn.k_norm", "model.layers.1.mlp.up_proj", "model.norm", "lm_head"],
)
@pytest.mark.parametrize("change", [lambda x: x.add_(0.02), lambda x: x.fill_(math.nan)])
def test_one_wrong_number_is_found(folder, reference, tmp_path, name, change):
    faulty = with_weight_changed(folder, tmp_path / "faulty", name, change)
    result = ferrule.compare(faulty, reference, IDS, device="cpu")
    assert not result
    assert result.first_wrong == name


def test_a_fault_between_named_values_is_bracketed(folder, reference, tmp_path):
    faulty = shutil.copytree(folder, tmp_path / "faulty")
    config = json.loads((folder / "config.json").read_text())
    config |= {"use_sliding_window": True, "sliding_window": 30}
    config["layer_types"][1] = "sliding_attention"
    (faulty / "config.json").write_text(json.dumps(config))
    right, wrong = str(ferrule.compare(faulty, reference, IDS, device="cpu")).splitlines()
    assert right.startswith("last right:  model.layers.1.self_attn.k_norm, off by")
    assert wrong.startswith("first wrong: model.layers.1.self_attn.o_proj, off by")


class Renamed(torch.nn.Module):
    """Has other names, takes the tokens first, drops out, and changes a result in place."""

    def __init__(self, original):
        super().__init__()
        self.body, self.out = copy.deepcopy(original.model), copy.deepcopy(original.lm_head)
        self.dropout = torch.nn.Dropout(0.5)

    def forward(self, ids, *, scale):
        hidden = self.body(ids.T).last_hidden_state
        logits = self.out(self.dropout(hidden).transpose(0, 1)) * scale
        hidden.zero_()
        return logits


def test_any_module_through_a_name_map(folder, reference):
    module = Renamed(reference)
    module.dropout.train()

    def compare(scale):
        names = {"*.q_norm": None, "model.*": "body.*", "lm_head": "out"}
        return ferrule.compare(
            folder, module, IDS, names, device="cpu", forward=lambda ids: module(ids.T, scale=scale)
        )

    def state():
        parts = module.modules()
        return [(p.training, len(p._forward_hooks), len(p._forward_pre_hooks)) for p in parts]

    before = state()
    sound = compare(1)
    assert sound, sound
    assert list(sound.skipped) == [f"model.layers.{i}.self_attn.q_norm" for i in range(3)]
    assert compare(1.01).first_wrong == "logits"
    assert state() == before


@pytest.mark.parametrize("length", [6, 40])
def test_heads_before_tokens(tmp_path, length):
    reference = oracle.random_model("gemma3_text", **SIZES, sliding_window=16)
    reference.save_pretrained(tmp_path)
    result = ferrule.compare(tmp_path, reference, IDS[:length], device="cpu")
    assert result, result
    assert "model.layers.2.self_attn.q_norm" in result.errors


@pytest.mark.parametrize("make", [hybrid_models.random_nemotron, deepseek_models.random_model])
def test_states_latents_and_experts(make, tmp_path):
    reference = make()
    reference.save_pretrained(tmp_path)
    result = ferrule.compare(tmp_path, reference, IDS, device="cpu")
    assert result, result
    assert len(result.errors) > 10


def test_an_encoder(tmp_path):
    embedding_models.save(tmp_path, "bert")
    reference = transformers.AutoModel.from_pretrained(tmp_path)
    result = ferrule.compare(tmp_path, reference, IDS[:20], device="cpu")
    assert result, result
    assert len(result.errors) > 10
    assert "logits" not in result.errors | result.skipped


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"ids": []}, "ids is empty"),
        ({"ids": [99]}, "99"),
        ({"max_context": 8}, "40 ids, but the context is 8"),
        ({"only": "nothing*"}, 'no value that matches "nothing'),
        ({"taps": [0]}, '"taps" cannot be set'),
        ({"tolerance": math.nan}, "tolerance must be finite"),
        ({"reference": np.zeros(1)}, "must be a torch.nn.Module"),
        ({"names": ["a"]}, "names must be a dict"),
        ({"names": {"a": 1}}, "must be two strings"),
        ({"names": {"lm_head": "*"}}, r"has more \*"),
        ({"names": {"modle.*": "model.*"}}, "applies to no value"),
        ({"names": {"model.*": "modle.*"}}, "the reference has no modle.layers.0.input"),
        ({"names": {"lm_head": "model.norm"}}, r"it is \[40, 99\], but .* is \[1, 40, 48\]"),
        ({"names": {"lm_head": "model.layers"}}, "ran model.layers 0 times"),
        ({"names": {"*": None}}, "no value could be compared"),
        ({"forward": lambda ids: torch.zeros(3)}, "cannot compare the logits"),
    ],
)
def test_what_would_check_nothing_is_an_error(folder, reference, arguments, cause):
    with pytest.raises(ferrule.Error, match=cause):
        ferrule.compare(folder, **{"reference": reference, "ids": IDS, "device": "cpu"} | arguments)
