"""Each bad file, plugin or request gets an error that names the cause, and the process goes on."""

import ctypes
import json
import os
import shutil
import subprocess

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ferrule
from ferrule._library import call

CONTEXT, VOCABULARY = 64, 100
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=CONTEXT,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def some_logits(folder):
    with ferrule.load(folder, device="cpu") as model:
        return model.logits([1, 2, 3])


@pytest.fixture(autouse=True)
def a_good_model_loads_afterwards(good):
    before = some_logits(good)
    yield
    assert (some_logits(good) == before).all()


@pytest.fixture
def copy(good, tmp_path):
    return shutil.copytree(good, tmp_path / "copy")


def refused(folder, message, **options):
    with pytest.raises(ferrule.Error, match=message):
        ferrule.load(folder, **{"device": "cpu"} | options)


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    (folder / "model.safetensors").unlink()
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


def change_header(folder, change, padding=0):
    path = folder / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    text += b" " * ((padding - len(text)) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


@pytest.mark.parametrize("kept", [3, 8, 100, 0.5, -1])
def test_a_truncated_file(copy, kept):
    path = copy / "model.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[: int(kept * len(data)) if isinstance(kept, float) else kept])
    refused(copy, r"model\.safetensors is truncated")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer")],
)
def test_a_file_that_is_no_checkpoint(copy, content, message):
    (copy / "model.safetensors").write_bytes(content)
    refused(copy, message)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, f"missing 1 tensor: {DOWN}"),
        (torch.zeros(48, 32), rf"{DOWN} has shape \[48, 32\], but the config implies \[32, 48\]"),
        (torch.zeros(32, 48, dtype=torch.int8), f"{DOWN} is stored as I8"),
    ],
    ids=["missing", "misshapen", "integer"],
)
def test_a_wrong_tensor(copy, tensor, message):
    change_tensors(copy, {DOWN: tensor})
    refused(copy, message)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"shape": [32, -48]}, "malformed"),
        ({"shape": [2**62, 2**62]}, "does not match its"),
        ({"data_offsets": [0, 32 * 48 * 4]}, "overlap"),
        ({"data_offsets": [8, 0]}, "malformed"),
        ({"dtype": 4}, "malformed"),
    ],
    ids=str,
)
def test_a_damaged_header(copy, entry, message):
    change_header(copy, lambda header: header[DOWN].update(entry))
    refused(copy, message)


def test_unaligned_data_is_no_fault(good, copy):
    change_header(copy, lambda header: None, padding=1)
    assert (some_logits(copy) == some_logits(good)).all()


def test_an_unused_tensor_is_reported(copy):
    extra = {"model.norm.bias": torch.ones(32), "model.rotary_emb.inv_freq": torch.ones(4)}
    change_tensors(copy, extra)
    (warning,) = ferrule.inspect(copy)["warnings"]
    assert warning.endswith("does not use these tensors of the checkpoint: model.norm.bias")


def test_warnings_and_errors_go_to_the_caller_and_not_to_the_console(copy, capfd):
    change_tensors(copy, {"spare": torch.ones(2)})
    capfd.readouterr()
    with pytest.warns(UserWarning, match="spare"):
        model = ferrule.load(copy, device="cpu")
    with model, pytest.raises(ferrule.Error, match="context"):
        model.generate([1] * (CONTEXT + 1))
    (copy / "config.json").write_text("{")
    refused(copy, r"config\.json")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("shard", "message"),
    [("absent.safetensors", "cannot read .*absent"), ("../good/x", "not the name of a file")],
)
def test_a_bad_shard_index(copy, shard, message):
    (copy / "model.safetensors").unlink()
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {DOWN: shard}}))
    refused(copy, message)


def test_no_weights(copy):
    (copy / "model.safetensors").unlink()
    refused(copy, "has no weights")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "unheard_of"}, "unknown architecture.*unheard_of.* llama, .*qwen3, phi3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unknown architecture.*Sequence"),
        ({"num_attention_heads": 0}, "num_attention_heads must be an integer from 1"),
        ({"num_key_value_heads": 3}, "4 query heads cannot share 3 key heads"),
        ({"hidden_size": "32"}, 'hidden_size must be an integer .* not "32"'),
        ({"vocab_size": None}, "has no vocab_size"),
        ({"intermediate_size": 2**30}, "gate_proj.weight would have a dimension of 1073741824"),
        ({"num_hidden_layers": 2**31 - 1}, "more than 200000 nodes"),
        ({"hidden_act": "sine"}, 'activation "sine"'),
        ({"rope_parameters": {"rope_type": "spiral"}}, 'RoPE type "spiral"'),
        ({"rope_scaling": {"type": "linear"}}, "has no rope_scaling.factor"),
        ({"rope_scaling": "linear"}, "rope_scaling must be"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "one object for all layers"),
        ({"partial_rotary_factor": 0.5}, "llama has no partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq.*not supported"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_config(copy, changes, message):
    change_config(copy, **changes)
    refused(copy, message)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_entry", "no_entry.so is not a Ferrule plugin: it does not export fr_plugin_entry"),
        ("newer_minor", r"newer_minor.so needs ABI 1\.1, but this runtime has ABI 1\.0"),
        ("newer_major", r"needs ABI 2\.0, but this runtime has ABI 1\.0"),
        ("required_hook", "requires the capability example.org/telepathy/1"),
        ("bad_signature", "test.unloadable is refused: its signature has an unknown parameter"),
        ("absent", "there is no plugin at .*absent.so"),
    ],
)
def test_a_plugin_that_cannot_load(good, plugin, name, message):
    refused(good, message, plugins=[plugin(name)])


def test_a_host_that_needs_a_newer_abi():
    version = ctypes.CDLL(os.environ["FERRULE_LIBRARY"]).fr_abi_version()
    major, minor = divmod(version, 1 << 16)
    message = rf"host program needs ABI {major}\.{minor + 1}, but .* has ABI {major}\.{minor}"
    with pytest.raises(ferrule.Error, match=message):
        call("fr_runtime_create", version + 1, None, ctypes.byref(ctypes.c_void_p()))


def test_a_truncated_plugin(good, plugin, tmp_path):
    cut = shutil.copy(plugin("probe"), tmp_path)
    os.truncate(cut, 5000)
    refused(good, r"probe\.so is truncated", plugins=[cut])


def test_a_file_that_is_no_library(good):
    refused(good, r"config\.json is not a plugin", plugins=[good / "config.json"])


def test_a_bad_plugin_in_a_folder_is_reported_and_leaves_nothing(
    good, plugin, monkeypatch, tmp_path
):
    shutil.copy(plugin("required_hook"), tmp_path)
    monkeypatch.setenv("FERRULE_PLUGIN_PATH", str(tmp_path))
    description = ferrule.inspect(good)
    monkeypatch.undo()
    assert description["plugin"] == "llama"
    assert "telepathy" in description["warnings"][0]


def test_a_plugin_in_a_model_folder_is_never_loaded(folder_with, plugin, monkeypatch):
    folder = folder_with(model_type="random_graph", seed=1)
    shutil.copy(plugin("random_graph"), folder)
    monkeypatch.chdir(folder)
    refused(folder, "unknown architecture")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("widths", "cannot combine widths 16 and 3"),
        ("slice", "cannot take 8 elements from 9 on, out of 16"),
        ("invented value", "was given no value"),
        ("matrix as value", "was given the matrix table"),
        ("value as matrix", "must come from fr_matrix"),
        ("two shapes", "table is declared in two shapes"),
        ("both ways round", "table is declared in two shapes"),
        ("late prefix", "take prefixes, before any weight"),
        ("late refusal", "fr_refuse_token takes .* before fr_embed"),
        ("nothing to share", "must come from fr_attention"),
        ("stack as matrix", "must come from fr_matrix"),
        ("matrix as stack", "must come from fr_stack"),
        ("other experts", "among 5 experts, but there are 4"),
        ("expert scales", "expert_scales has 3 elements, where 4 are needed"),
        ("narrow gate", r"gate is \[4, 8, 16\], but these experts need \[4, 16, 16\]"),
        ("odd routing", "as many weights, not 3 elements"),
        ("head size", "head size is 4"),
        ("small table", "has 20 rows, but there are 32 positions"),
        ("endless", "more than 200000 nodes"),
        ("value as weight", "input 1 of the layer test.twist must be a weight"),
        ("matrix as gain", "the gain must be a vector"),
        ("late context", "a hook cannot change the context"),
        ("open scope", r"no matching fr_leave \(in block\)"),
        ("no context", "did not call fr_set_context"),
        ("no logits", "did not call fr_set_logits"),
    ],
)
def test_a_mistake_in_a_plugin(folder_with, plugin, mistake, message):
    options = {
        "plugins": [plugin("mistakes"), plugin("layers")],
        "dummy_weights": True,
        "device": "cpu",
    }
    refused(folder_with(model_type="mistakes", mistake=mistake), message, **options)
    with ferrule.load(folder_with(model_type="mistakes", mistake="none"), **options) as model:
        assert len(model.generate([1, 2], max_tokens=3).token_ids) == 3


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([1, VOCABULARY], f"{VOCABULARY}.*(range|vocabulary)"),
        ([-2], "-2.*(range|vocabulary)"),
        ([1] * (CONTEXT + 1), f"{CONTEXT + 1}.*context.*{CONTEXT}"),
    ],
    ids=["large id", "negative id", "long"],
)
def test_a_bad_prompt(good, device, prompt, message):
    with ferrule.load(good, device=device) as model:
        with pytest.raises(ferrule.Error, match=message):
            model.generate(prompt)
        assert len(model.generate([1], max_tokens=2, ignore_eos=True).token_ids) == 2


def test_cuda_without_a_gpu(good, build_dir):
    done = subprocess.run(
        [build_dir / "bin" / "ferrule", "bench", good, "--device", "cuda"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1
    assert "no CUDA device can be used" in done.stderr
    refused(good, "no CUDA device", device="cuda:99")
