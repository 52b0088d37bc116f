"""A model's folder as people save it, and with paths or numbers that would do harm."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import ferrule
import small_files as small
import small_models
from ferrule import _side_files
from small_files import LINKED_PLACES, move_and_link

TEMPLATE = {"chat_template": "{{ bos_token }}{{ messages[0].content }}", "bos_token": "<s>"}
OUTSIDE = "leads out of the model's folder"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    small_models.write_decoder(root / "decoder", max_shard_size=15000)
    small_models.write_decoder(root / "hybrid", "nemotron_h")
    small.write(root / "hybrid", {"config.json": small.DECODERS["nemotron_h"]})
    small_models.write_embedder(root / "embedder")
    for kind in ("decoder", "hybrid"):
        small.write(root / kind, {"tokenizer_config.json": TEMPLATE})
    return root


@pytest.fixture
def copy(originals, tmp_path):
    return lambda kind: shutil.copytree(originals / kind, tmp_path / kind)


def results(folder):
    """Of calls that between them read every file."""
    with ferrule.load(folder, device="cpu", threads=1) as model:
        if model.description["task"] == "embed":
            return model.embed(["ab a", "b" * 40]).tolist()
        asked = {"max_tokens": 6, "seed": 1, "logprobs": 1}
        if model.description["model_type"] == "llama":
            model.load_adapter("lora", folder / "adapter")
            asked["adapter"] = "lora"
        reply = model.chat([{"role": "user", "content": "ab é"}], **asked)
        return reply.text, reply.logprobs, model.description["end_tokens"]


def with_numbers_as(spell):
    def change(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(k)}: {change(v)}" for k, v in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ", ".join(map(change, value)) + "]"
        return spell(value) if type(value) is int else json.dumps(value)

    return change


def with_nulls(content):
    optional = ["rope_scaling", "quantization_config", "attention_bias", "sliding_window", "dtype"]
    optional += ["typical_p", "use_rslora", "alora_invocation_tokens", "truncation_side", "padding"]
    return json.dumps(dict.fromkeys(optional) | content if isinstance(content, dict) else content)


SPELLINGS = {
    "byte-order mark": lambda content: "\ufeff" + json.dumps(content),
    "CRLF and tabs": lambda content: (
        json.dumps(content, indent="\t").replace("\n", "\r\n") + "\r\n"
    ),
    "2.0": with_numbers_as(lambda number: f"{number}.0"),
    "20e-1": with_numbers_as(lambda number: f"{number * 10}e-1"),
    "null": with_nulls,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("kind", ["decoder", "hybrid", "embedder"])
def test_any_spelling_is_the_same_model(originals, copy, kind, spelling):
    folder = copy(kind)
    for path in folder.rglob("*.json"):
        path.write_bytes(SPELLINGS[spelling](json.loads(path.read_text())).encode())
    assert results(folder) == results(originals / kind)


def test_a_bare_infinity_is_no_limit(originals, copy):
    assert "Infinity]" in (originals / "hybrid" / "config.json").read_text()
    folder = copy("hybrid")
    for limit, is_same in [(1e30, True), (0.001, False)]:
        config = small.DECODERS["nemotron_h"] | {"time_step_limit": [0, limit]}
        small.write(folder, {"config.json": config})
        assert (results(folder) == results(originals / "hybrid")) == is_same


def test_the_hosts_shims_read_a_bare_infinity_too(originals):
    config = _side_files.read_map(bytes(originals / "hybrid"), "config.json")
    assert config["time_step_limit"] == [0, float("inf")]


@pytest.mark.parametrize("kind", small.DECODERS)
def test_a_decoder_marked_bidirectional_is_never_run_as_causal(folder_with, kind):
    ferrule.inspect(folder_with(**small.DECODERS[kind], is_causal=True))
    for task in ("generate", "embed"):
        with pytest.raises(ferrule.Error, match=r"config\.json: .*is_causal"):
            ferrule.inspect(folder_with(**small.DECODERS[kind], is_causal=False), task=task)


DIVISORS = ["hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "n_heads"]
DIVISORS += ["n_groups", "n_group", "mamba_n_heads", "mamba_num_heads", "linear_num_key_heads"]
UNREAD = {"deepseek_v3": ["head_dim"], "distilbert": ["hidden_size", "num_attention_heads"]}


@pytest.mark.parametrize("kind", small.DECODERS | small.ENCODERS)
def test_a_divisor_of_zero_is_named(folder_with, kind):
    config = (small.DECODERS | small.ENCODERS)[kind]
    keys = [key for key in DIVISORS if key in config and key not in UNREAD.get(kind, [])]
    assert keys
    for key in keys:
        with pytest.raises(ferrule.Error, match=key):
            ferrule.inspect(folder_with(**config | {key: 0}))


def test_both_names_of_an_attention_layer(tmp_path):
    def logits(name):
        config = small.DECODERS["granite_switch"] | {"layer_types": [name] * 3}
        folder = small.write(tmp_path / name, {"config.json": config})
        with ferrule.load(folder, device="cpu", dummy_weights=True) as model:
            return model.logits([1, 14, 3])

    assert (logits("attention") == logits("full_attention")).all()


def test_an_adapter_that_matches_no_module(copy):
    folder = copy("decoder")
    save_file({}, folder / "adapter" / "adapter_model.safetensors")
    with pytest.raises(ferrule.Error, match="changes none of the model's linear layers"):
        results(folder)


def test_block_sizes_may_be_reals(originals):
    ferrule.load(originals / "decoder", device="cpu", block_size=[4.0]).close()


FILES = [
    ("decoder", name)
    for name in [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors.index.json",
        "model-00001-of-00003.safetensors",
        "adapter/adapter_config.json",
        "adapter/adapter_model.safetensors",
    ]
]
FILES += [("embedder", name) for name in ("modules.json", "model.safetensors", "1_Pooling")]
FILES += [("embedder", "2_Dense/model.safetensors")]


@pytest.mark.parametrize(("kind", "name"), FILES)
def test_a_link_cannot_lead_out(copy, tmp_path, kind, name):
    folder = copy(kind)
    move_and_link(folder / name, tmp_path / f"{kind}-beside" / "file")
    with pytest.raises(ferrule.Error, match=f"{name}.* {OUTSIDE}"):
        results(folder)


def test_nor_when_reloading(originals, copy, tmp_path):
    folder = copy("embedder")
    move_and_link(folder / "2_Dense", tmp_path / "dense")
    with ferrule.load(originals / "embedder", device="cpu") as model:
        with pytest.raises(ferrule.Error, match=OUTSIDE):
            model.reload(folder)
        assert model.embed(["a"]).any()


@pytest.mark.parametrize("place", LINKED_PLACES.values(), ids=LINKED_PLACES)
def test_links_that_are_followed(originals, copy, tmp_path, place):
    folder = copy("decoder")
    for number, path in enumerate([each for each in folder.iterdir() if each.is_file()]):
        move_and_link(path, folder / place.format(number))
    (tmp_path / "named").symlink_to(folder)
    assert results(tmp_path / "named") == results(originals / "decoder")


def test_a_file_that_cannot_be_looked_at_is_not_taken_for_absent(copy):
    path = copy("decoder") / "generation_config.json"
    path.unlink()
    path.symlink_to(path.name)
    with pytest.raises(ferrule.Error, match=r"cannot read .*generation_config\.json: Too many"):
        results(path.parent)


def spoil_token(folder, name, token):
    weights = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    weights[name][token] = float("nan")
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors")
    return folder


def test_nan_logits_fail_only_their_request(originals, copy, device):
    folder = copy("hybrid")
    (name,) = (each for each in load_file(folder / "model.safetensors") if "embed" in each)
    with (
        ferrule.load(spoil_token(folder, name, 9), device=device, exact=True) as model,
        ferrule.load(originals / "hybrid", device=device, exact=True) as sound,
    ):
        for call in (
            model.logits,
            model.generate,
            lambda ids: model.generate([*ids, 3], prompt_logprobs=1),
        ):
            with pytest.raises(ferrule.Error, match=r"logits at position \d hold a NaN"):
                call([3, 4, 9])
            assert (model.logits([3, 4, 5]) == sound.logits([3, 4, 5])).all()


def test_a_nan_embedding_names_its_text(copy, device):
    folder = spoil_token(copy("embedder"), "embeddings.word_embeddings.weight", small.IDS["ab"])
    with ferrule.load(folder, device=device) as model:
        with pytest.raises(ferrule.Error, match="text 1: its embedding holds a NaN"):
            model.embed(["a", "ab", "b"])
        assert np.isfinite(model.embed(["a", "b"])).all()
