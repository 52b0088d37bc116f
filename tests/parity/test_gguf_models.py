"""Each family from GGUF, against the same weights in safetensors, transformers and llama.cpp."""

import copy
import functools
import random
import shutil
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import peft
import pytest

import ferrule
import gguf_files
import gguf_models
import llama_tools
import oracle
from ferrule._library import read_gguf
from gguf_models import FAMILIES, VOCABULARY

IDS = oracle.random_ids(70, VOCABULARY)  # longer than any window
TEXT = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz  ", k=70))
SMALL = {"cache_tokens": 512, "max_batch_tokens": 128, "max_sequences": 2, "threads": 1}


class Twins(NamedTuple):
    file: Path
    folder: Path
    model: object
    parts: tuple  # what gguf_files.write takes
    options: dict


@pytest.fixture(scope="module")
def twins_of(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("twins")
        model, *parts = gguf_models.parts_of(name)
        model.save_pretrained(folder)
        file = gguf_files.write(folder / "model.gguf", *parts)
        return Twins(file, folder, model, parts, SMALL | FAMILIES[name].options)

    return make


@pytest.fixture(params=FAMILIES)
def twins(request, twins_of):
    return twins_of(request.param)


def logits(path, device, options, ids=IDS, **more):
    with ferrule.load(path, device, **options | more) as model:
        assert model.description["warnings"] == []
        return model.logits(ids)


def test_the_file_is_the_model_of_its_safetensors(twins, device):
    ours = logits(twins.file, device, twins.options, dtype="float32")
    oracle.assert_float32_parity(ours, oracle.logits_of(twins.model, IDS))
    assert oracle.error(ours, logits(twins.folder, device, twins.options, dtype="float32")) < 2e-5


def test_llama_cpp_reads_the_same_model(twins, tmp_path):
    """Its products round their inputs unless the weights are F32, so it first expands them."""
    is_plain = all(each.type_name == "F32" for each in twins.parts[2].values())
    context = twins.options.get("max_context", 256)
    ids, rounded = llama_tools.last_logits(twins.file, TEXT, tmp_path, context)
    theirs = rounded
    if not is_plain:
        expanded = tmp_path / "expanded.gguf"
        llama_tools.run("quantize", "--allow-requantize", twins.file, expanded, "F32", 1)
        theirs = llama_tools.last_logits(expanded, TEXT, tmp_path, context)[1]
    assert ferrule.Tokenizer(twins.file).encode(TEXT) == ids
    ours = logits(twins.file, "cpu", twins.options, ids, dtype="float32")[-1]
    print(f"error {oracle.error(ours, theirs):.1e}, or as stored {oracle.error(ours, rounded):.1e}")
    assert oracle.error(ours, rounded) < 0.05
    # Its GELU is a table of float16.
    assert oracle.error(ours, theirs) < (3e-3 if "gemma" in twins.parts[0] else 1e-4)


def test_a_reload_after_deep_sleep_gives_the_same_bits(twins, device):
    def outputs():
        reply = model.generate(IDS, 4, temperature=0, ignore_eos=True, logprobs=2)
        return model.logits(IDS).tobytes(), reply.logprobs

    with ferrule.load(twins.file, device, poison_cache=True, **twins.options) as model:
        before = outputs()
        assert np.isfinite(np.frombuffer(before[0], np.float32)).all()
        model.sleep(1)
        model.wake()
        assert outputs() == before
        model.sleep(2)
        model.wake()
        with pytest.raises(ferrule.Error, match="missing"):
            outputs()
        model.reload()
        assert outputs() == before


@pytest.mark.parametrize("name", ["llama-biased", "gemma3", "granite-moe", "nemotron-h"])
def test_either_format_reloads_the_other(twins_of, name, device, tmp_path):
    twins = twins_of(name)
    architecture, keys, tensors = twins.parts
    halved = {
        name: gguf_files.stored(each.values() / 2, each.type_name) for name, each in tensors.items()
    }
    other = gguf_files.write(tmp_path / "other.gguf", architecture, keys, halved)
    options = twins.options | {"dtype": "float32"}
    with ferrule.load(twins.folder, device, **options) as model:
        expected = model.logits(IDS)
        model.reload(other)
        assert oracle.error(model.logits(IDS), logits(other, device, options)) < 2e-5
    with ferrule.load(other, device, **options) as model:
        assert oracle.error(model.logits(IDS), expected) > 0.1
        model.reload(twins.folder)
        assert oracle.error(model.logits(IDS), expected) < 2e-5


def test_an_update_takes_the_rows_in_the_order_of_transformers(twins_of, device):
    twins = twins_of("granite")
    with ferrule.load(twins.file, device, **twins.options) as model:
        before = model.logits(IDS)
        model.update_weights(twins.model.state_dict())
        assert (model.logits(IDS) == before).all()


def test_a_peft_adapter_fits_the_restored_rows(twins_of, device, tmp_path):
    twins = twins_of("llama-every-type")
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "k_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(twins.model), settings).eval()
    adapted.save_pretrained(tmp_path)
    with ferrule.load(twins.file, device, "float32", **twins.options) as model:
        model.load_adapter("lora", tmp_path)
        ours = model.logits(IDS, adapter="lora")
        assert oracle.error(ours, model.logits(IDS)) > 0.01
    oracle.assert_float32_parity(ours, oracle.logits_of(adapted, IDS))


def test_a_decoder_embeds_as_from_its_folder(twins, device, tmp_path):
    folder = shutil.copytree(twins.folder, tmp_path / "folder")
    (folder / "tokenizer.json").write_bytes(read_gguf(bytes(twins.file), "tokenizer.json"))
    vectors = []
    for path in (twins.file, folder):
        with ferrule.load(path, device, "float32", task="embed", max_context=128) as model:
            vectors.append(model.embed([TEXT]))
    assert oracle.error(*vectors) < 2e-5


@pytest.mark.parametrize("first_is_empty", [False, True])
def test_a_split_file_gives_the_same_bits(twins_of, first_is_empty, device, tmp_path):
    twins = twins_of("llama-every-type")
    splitting = {"split_max_tensors": 8, "small_first_shard": first_is_empty}
    first = gguf_files.write(tmp_path / "split.gguf", *twins.parts, **splitting)
    assert first.name == f"split-00001-of-0000{3 + first_is_empty}.gguf"
    whole = logits(twins.file, device, twins.options)
    assert (logits(first, device, twins.options) == whole).all()


def test_llama_cpps_own_parts_give_the_same_bits(twins_of, tmp_path):
    twins = twins_of("qwen2")
    llama_tools.run("gguf-split", "--split-max-tensors", 10, twins.file, tmp_path / "part")
    first = tmp_path / "part-00001-of-00003.gguf"
    llama_tools.run("gguf-split", "--merge", first, tmp_path / "merged.gguf")
    whole = logits(twins.file, "cpu", twins.options)
    for path in (first, tmp_path / "merged.gguf"):
        assert (logits(path, "cpu", twins.options) == whole).all()


@pytest.mark.parametrize(
    ("name", "recipe", "types"),
    [
        ("phi3.5-Q5_K_M", "Q5_K_M", {"Q5_K", "Q6_K"}),
        ("gemma2-tied-Q6_K", "Q4_K_M", {"Q4_K", "Q6_K", "Q5_0"}),
        ("gemma4-gelu-experts", "IQ4_XS", {"IQ4_XS", "IQ4_NL"}),
    ],
)
def test_llama_cpps_own_quantisation(twins_of, name, recipe, types, device, tmp_path):
    twins = twins_of(name)
    architecture, keys, tensors = twins.parts
    plain = {name: gguf_files.stored(each.values()) for name, each in tensors.items()}
    file = llama_tools.quantise(
        gguf_files.write(tmp_path / "plain.gguf", architecture, keys, plain), recipe
    )
    reader = gguf.GGUFReader(file)
    assert "tokenizer.ggml.merges" not in reader.fields
    assert {each.tensor_type.name for each in reader.tensors} >= types
    expanded = {
        each.name: gguf_files.stored(gguf.dequantize(each.data, each.tensor_type))
        for each in reader.tensors
    }
    twin = gguf_files.write(tmp_path / "expanded.gguf", architecture, keys, expanded)
    ours, expected = (logits(x, device, twins.options, dtype="float32") for x in (file, twin))
    oracle.assert_float32_parity(ours, expected)


def changed(twins, folder, keys=(), tensors=()):
    """None removes a key or a tensor."""
    architecture, own_keys, own_tensors = twins.parts
    kept = {name: each for name, each in (own_tensors | dict(tensors)).items() if each}
    return gguf_files.write(folder / "changed.gguf", architecture, own_keys | dict(keys), kept)


ONES = gguf_files.stored(np.ones(96))


def test_what_is_not_used_is_reported(twins_of, tmp_path):
    tensors = {"blk.0.attn_sinks.weight": ONES, "blk.2.attn_norm.weight": ONES}
    file = changed(twins_of("qwen2"), tmp_path, {".attention.clamp_kqv": 8.0}, tensors)
    assert ferrule.inspect(file)["warnings"] == [
        "the model does not use these tensors of the checkpoint: blk.0.attn_sinks.weight, "
        "model.layers.2.input_layernorm.weight",
        "these keys of the GGUF file are not applied: attention.clamp_kqv",
    ]


def test_yarns_ambiguous_factor_is_not_applied(twins_of, tmp_path):
    twins = twins_of("qwen3-yarn")
    file = changed(twins, tmp_path, {".rope.scaling.yarn_attn_factor": 0.878})
    with pytest.warns(UserWarning, match="not applied: rope.scaling.yarn_attn_factor"):
        model = ferrule.load(file, "cpu", **twins.options)
    with model:
        assert (model.logits(IDS) == logits(twins.file, "cpu", twins.options)).all()


def test_a_plugin_may_ignore_tensors(twins_of, tmp_path):
    twins = twins_of("nemotron-h-moe")
    keys = {key: [*value, 2] for key, value in twins.parts[1].items() if key in LISTED}
    keys |= {".block_count": 5, ".nextn_predict_layers": 1}
    file = changed(twins, tmp_path, keys, {"blk.4.nextn.enorm.weight": ONES})
    assert (logits(file, "cpu", SMALL) == logits(twins.file, "cpu", SMALL)).all()


LISTED = (".attention.head_count_kv", ".feed_forward_length")


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("qwen2", {}, {"blk.1.attn_k.bias": None}, r"missing 1 tensor: .*1.self_attn.k_proj.bias"),
        ("qwen2", {".block_count": None}, {}, r"qwen2\.block_count is missing"),
        ("qwen2", {".attention.head_count_kv": [2, 3]}, {}, "head_count_kv differs between layers"),
        ("qwen2", {".embedding_length": "96"}, {}, "embedding_length must be an integer"),
        ("qwen2", {".feed_forward_length": 64}, {}, r"gate_proj.weight has shape \[160, 96\]"),
        ("qwen2", {".attention.causal": False}, {}, "is_causal is false"),
        ("qwen2", {".rope.scaling.type": "other"}, {}, 'RoPE type "other"'),
        ("llama3", {".expert_count": 8}, {}, "it has experts"),
        ("llama3", {".attention.key_length": 40}, {}, "attn_k.weight are not the pairs of whole"),
        ("llama3", {}, {"rope_freqs.weight": ONES}, "must hold 16 positive numbers"),
        ("granite", {".rope.scaling.finetuned": False}, {}, "only a hybrid"),
        (
            "gemma3",
            {},
            {"output_norm.weight": gguf_files.stored(np.ones(96), "F16")},
            "output_norm.weight is stored as F16, but must be F32",
        ),
    ],
)
def test_a_file_that_cannot_be_honoured_is_refused(
    twins_of, name, keys, tensors, message, tmp_path
):
    with pytest.raises(ferrule.Error, match=f"changed.gguf.*{message}"):
        ferrule.inspect(changed(twins_of(name), tmp_path, keys, tensors))


@pytest.mark.parametrize(("variant", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_the_27b_gemmas_scale_their_scores_by_the_hidden_size(variant, layers, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "query_pre_attn_scalar": 8}
    model = gguf_models.gemma(variant, num_hidden_layers=layers, **sizes)().requires_grad_(False)
    file = gguf_files.write(
        tmp_path / "27b.gguf", variant, *gguf_models.convert(model, variant, {})
    )
    ours = logits(file, "cpu", SMALL, IDS[:8])
    oracle.assert_float32_parity(ours, oracle.logits_of(model, IDS[:8]))


def test_end_tokens_and_sampling_come_from_the_file(twins_of, tmp_path):
    twins = twins_of("qwen2")
    end_of_turn = twins.parts[1]["tokenizer.ggml.tokens"].index("<|im_end|>")
    plain = ferrule.inspect(twins.file)
    assert plain["end_tokens"] == [2, end_of_turn]
    assert plain["sampling"]["temperature"] == 0
    sampling = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "mirostat": 2}
    keys = {f"general.sampling.{key}": value for key, value in sampling.items()}
    described = ferrule.inspect(changed(twins, tmp_path, keys | {"tokenizer.ggml.eom_token_id": 7}))
    assert described["end_tokens"] == [2, 7, end_of_turn]
    assert described["sampling"].items() >= {"temperature": 0.6, "top_k": 20, "top_p": 0.95}.items()
    assert described["warnings"][0].endswith("are not applied: mirostat")


@pytest.mark.filterwarnings("ignore:dummy weights")
def test_dummy_weights_take_the_files_shape_and_reload_from_it(twins):
    real = ferrule.inspect(twins.file)
    with ferrule.load(twins.file, "cpu", dummy_weights=True, **twins.options) as model:
        assert model.description["parameters"] == real["parameters"]
        warned = "stored in float32" in str(model.description["warnings"])
        assert warned == ([*real["weight_formats"]] != ["float32"])
        expected = logits(twins.file, "cpu", twins.options, dtype="float32")
        assert oracle.error(model.logits(IDS), expected) > 0.1
        model.reload()
        oracle.assert_float32_parity(model.logits(IDS), expected)
