"""Embedding models against sentence-transformers."""

import functools
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

import embedding_models as models
import ferrule
import hybrid_models
from embedding_models import LIMIT, PROMPTS, TEXTS, WIDTH, assert_same_vectors, edit, reference

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PUBLISHED = [
    MINILM,
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def embed(folder, device="cpu", dtype="float32", *, load=None, **options):
    with ferrule.load(folder, device, dtype, **load or {}) as model:
        assert model.description["warnings"] == []
        return model.embed(TEXTS, **options)


def check(folder, device, load=None, **options):
    expected = reference(folder, **options)
    assert_same_vectors(embed(folder, device, load=load, **options), expected)
    if device == "cuda":
        for exact in (False, True):
            ours = embed(
                folder, device, "bfloat16", load={"exact": exact, **(load or {})}, **options
            )
            models.assert_same_directions(ours, expected)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder_of(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        if model_type == "gemma3_text":
            return models.save_embeddinggemma(folder)
        if model_type == "qwen3":
            stages = [modules.Pooling(WIDTH, "lasttoken"), modules.Normalize()]
            return models.save(folder, model_type, stages, prompts=PROMPTS)
        return models.save(folder, model_type)

    return folder_of


@pytest.fixture
def gemma(saved, tmp_path):
    return shutil.copytree(saved("gemma3_text"), tmp_path / "gemma")


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models(name, device):
    check(models.published(name), device)


def test_published_weights_in_a_pytorch_file_give_the_same_bits(tmp_path):
    folder = shutil.copytree(models.published(MINILM), tmp_path / "model")
    expected = embed(folder)
    weights = folder / "model.safetensors"
    torch.save(safetensors.torch.load_file(weights), folder / "pytorch_model.bin")
    weights.unlink()
    assert np.array_equal(embed(folder), expected)


@pytest.mark.parametrize("model_type", models.BACKBONES)
def test_backbones(saved, model_type, device):
    check(saved(model_type), device)


@pytest.mark.parametrize("model_type", ["mpnet", "gemma3_text"])
def test_the_unfused_portable_path(saved, model_type):
    check(saved(model_type), "cpu", {"fuse": False, "cpu_isa": "portable"})


@pytest.mark.parametrize("model_type", ["roberta", "mpnet", "gemma3_text", "qwen3"])
def test_a_text_has_the_same_bits_alone_and_in_any_batch(saved, model_type, device):
    order = np.random.default_rng(0).integers(len(TEXTS), size=150)
    with ferrule.load(saved(model_type), device, exact=True, threads=1) as model:
        alone = np.stack([model.embed(text) for text in TEXTS])
    for limits in [{"threads": 3}, {"max_batch_tokens": LIMIT + 1, "max_sequences": 3}]:
        with ferrule.load(saved(model_type), device, exact=True, **limits) as model:
            assert np.array_equal(model.embed([TEXTS[i] for i in order]), alone[order])


@pytest.mark.parametrize("model_type", ["bert", "gemma3_text", "qwen3"])
def test_texts_of_one_length_do_not_see_each_other(saved, model_type, device):
    """A batch that needs no padding still needs its masks, the window's among them."""
    texts = [f"{TEXTS[8]}{digit}" for digit in "123"]
    with ferrule.load(saved(model_type), device, "float32", exact=True) as model:
        assert len({len(model.tokenize(text)) for text in texts}) == 1
        together = model.embed(texts)
        assert np.array_equal(together, [model.embed(text) for text in texts])
    assert_same_vectors(together, reference(saved(model_type), texts))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode(tmp_path, include_prompt, device):
    pooling = modules.Pooling(WIDTH, MODES[::-1], include_prompt)
    check(models.save(tmp_path, "bert", [pooling], prompts=PROMPTS), device, prompt_name="query")


def test_every_kind_of_stage(tmp_path, device):
    stages = [
        modules.Dense(WIDTH, 40, module_input_name="token_embeddings"),
        modules.Pooling(40, ["mean", "cls"]),
        modules.Dropout(),
        modules.Dense(80, 80, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
        modules.Dense(80, 20, False, torch.nn.ReLU(), use_residual=True),
        modules.LayerNorm(20),
    ]
    check(models.save(tmp_path, "distilbert", stages, safetensors=False), device)
    assert (tmp_path / "4_Dense" / "pytorch_model.bin").exists()


def test_the_oldest_layout(tmp_path):
    stages = [modules.Pooling(WIDTH, "max"), modules.Dense(WIDTH, 16), modules.Normalize()]
    models.save(tmp_path, "bert", stages, safetensors=False)
    inner = tmp_path / "0_Transformer"
    inner.mkdir()
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]:
        (tmp_path / name).rename(inner / name)
    for name in ["sentence_bert_config.json", "config_sentence_transformers.json"]:
        (tmp_path / name).unlink()
    shutil.rmtree(tmp_path / "3_Normalize")
    edit(inner / "sentence_roberta_config.json", {"max_seq_length": 33, "do_lower_case": True})
    edit(
        tmp_path / "modules.json",
        lambda listed: [
            each
            | {"path": each["path"] or inner.name}
            | {"type": "sentence_transformers.models." + each["type"].rpartition(".")[2]}
            for each in listed
        ],
    )
    flags = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": False}
    edit(tmp_path / "1_Pooling/config.json", lambda _: {"word_embedding_dimension": WIDTH} | flags)
    edit(tmp_path / "2_Dense/config.json", lambda _: {"in_features": WIDTH, "out_features": 16})
    check(tmp_path, "cpu")


def test_an_old_config_joins_its_modes_in_a_fixed_order(tmp_path):
    models.save(tmp_path, "bert", [modules.Pooling(WIDTH)])
    keys = ["lasttoken", "mean_tokens", "cls_token", "weightedmean_tokens", "mean_sqrt_len_tokens"]
    old = {"word_embedding_dimension": WIDTH} | {f"pooling_mode_{key}": True for key in keys}
    edit(tmp_path / "1_Pooling/config.json", lambda _: old)
    check(tmp_path, "cpu")


def test_prompts(gemma):
    edit(gemma / "config_sentence_transformers.json", {"default_prompt_name": "document"})
    for options in [{}, {"prompt_name": "query"}, {"prompt": ""}, {"prompt": "Hé: "}]:
        check(gemma, "cpu", **options)
    with pytest.raises(ferrule.Error, match=r'no prompt named "other"; it has: query, document'):
        embed(gemma, prompt_name="other")


def test_shorter_vectors(gemma):
    expected = reference(gemma, truncate_dim=10, normalize_embeddings=True)
    assert_same_vectors(embed(gemma, dimensions=10), expected)
    edit(gemma / "config_sentence_transformers.json", {"truncate_dim": 12})
    check(gemma, "cpu")
    edit(gemma / "modules.json", lambda listed: listed[:-1])
    assert_same_vectors(embed(gemma, dimensions=10), reference(gemma, truncate_dim=10))


def test_length_limits(gemma):
    edit(gemma / "tokenizer_config.json", {"model_max_length": 10**30, "truncation_side": "left"})
    assert ferrule.inspect(gemma)["max_context"] == LIMIT + 8
    edit(gemma / "sentence_bert_config.json", {"max_seq_length": 40})
    expected = reference(gemma)
    assert_same_vectors(embed(gemma), expected)
    edit(gemma / "sentence_bert_config.json", {"max_seq_length": 20})
    assert_same_vectors(embed(gemma, load={"max_context": 40}), expected)


def test_the_side_to_cut_may_be_only_in_the_tokenizers_own_file(gemma):
    left = {"direction": "Left", "max_length": 9, "strategy": "LongestFirst", "stride": 0}
    edit(gemma / "tokenizer.json", {"truncation": left})
    check(gemma, "cpu")
    edit(gemma / "tokenizer_config.json", {"truncation_side": "right"})
    check(gemma, "cpu")


def test_a_decoder_takes_a_long_text_in_chunks(saved, device):
    check(saved("qwen3"), device, {"max_batch_tokens": 37}, prompt_name="query")


def test_qwen3_embedding_names_a_head_that_it_does_not_have(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3"), tmp_path / "model")
    edit(folder / "config.json", {"architectures": ["Qwen3ForCausalLM"]})
    check(folder, "cpu")


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text"])
def test_a_causal_model_can_pool_all_its_tokens(tmp_path, model_type, device):
    changes = {"use_bidirectional_attention": False} if model_type == "gemma3_text" else {}
    stages = [modules.Pooling(WIDTH, ["weightedmean", "lasttoken"])]
    check(models.save(tmp_path, model_type, stages, changes=changes), device)


def test_a_checkpoint_with_a_head_and_no_modules(tmp_path):
    models.save_backbone(tmp_path, "bert", transformers.AutoModelForMaskedLM)
    path = tmp_path / "model.safetensors"
    old_names = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in safetensors.torch.load_file(path).items()
    }
    expected = reference(tmp_path)
    safetensors.torch.save_file(old_names, path)
    with pytest.warns(UserWarning, match="no modules.json.* mean pooling") as warnings:
        model = ferrule.load(tmp_path, "cpu")
    assert len(warnings) == 1
    assert_same_vectors(model.embed(TEXTS), expected)


@pytest.mark.filterwarnings("ignore:there is no modules.json")
def test_any_language_model_can_be_asked_to_embed(tmp_path):
    """This plugin knows nothing of pooling, and has recurrent state to carry between chunks."""
    model = hybrid_models.random_nemotron(vocab_size=3000, max_position_embeddings=LIMIT)
    models.save_backbone(tmp_path, "qwen3")
    model.save_pretrained(tmp_path)
    with ferrule.load(tmp_path, "cpu", task="embed", max_batch_tokens=50) as ours:
        vectors = ours.embed(TEXTS[:7])
        prompts = [torch.tensor([ours.tokenize(text)]) for text in TEXTS[:7]]
    assert max(ids.shape[1] for ids in prompts) > 50
    with torch.no_grad():
        states = [model.base_model(ids, use_cache=False)[0][0, -1] for ids in prompts]
    assert_same_vectors(vectors, torch.stack(states).numpy())


def module(index, **changes):
    return lambda listed: [each | changes if i == index else each for i, each in enumerate(listed)]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", module(2, type="sentence_transformers.models.LSTM"), "models.LSTM is not"),
        ("modules.json", module(2, type="custom.Dense"), "custom.Dense is not supported"),
        ("modules.json", module(0, type="sentence_transformers.models.Router"), "models.Router"),
        ("modules.json", module(0, path="gone"), "gone, which does not exist"),
        ("modules.json", module(2, path="../2_Dense"), "leads out of the model's folder"),
        ("modules.json", module(0, path="/tmp"), "leads out of the model's folder"),
        ("modules.json", module(2, path="gone"), '"gone", which has no config.json'),
        ("modules.json", module(2, path=None), "modules.json has no 2.path"),
        ("modules.json", lambda listed: listed[:1], "has no Pooling module"),
        ("modules.json", lambda listed: listed[::2], "needs a Pooling module before it"),
        ("modules.json", lambda listed: listed * 20, "more than 64 modules"),
        ("modules.json", lambda listed: {}, "must be a list of modules"),
        ("modules.json", lambda listed: [*listed[:2], None, *listed[2:]], "module 2 is null"),
        ("adapter_config.json", {"peft_type": "LORA"}, "has a PEFT adapter"),
        ("tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, '"median" is not supported'),
        ("2_Dense/config.json", {"in_features": 7}, "in_features is 7, but the module is given 48"),
        ("2_Dense/config.json", {"bias": True}, "missing 1 tensor: 2_Dense.linear.bias"),
        ("2_Dense/config.json", {"activation_function": "my.Own"}, "my.Own is not supported"),
        ("3_Dense/config.json", {"out_features": 8}, "3_Dense.linear.weight has shape"),
        ("3_Dense/config.json", {"module_output_name": "scores"}, '"scores" is not supported'),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {}}}, "processing_kwargs"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "not among"),
        ("config_sentence_transformers.json", {"prompts": ["a"]}, "prompts must be an object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(gemma, file, change, message):
    edit(gemma / file, change)
    with pytest.raises(ferrule.Error, match=message):
        ferrule.load(gemma, "cpu")


@pytest.mark.parametrize("key", ["do_lower_case", "strip_accents", "tokenize_chinese_chars"])
def test_tokenizer_files_that_disagree_are_refused(tmp_path, key):
    ignored = shutil.ignore_patterns("*.safetensors")
    folder = shutil.copytree(models.published(MINILM), tmp_path / "model", ignore=ignored)
    edit(folder / "tokenizer_config.json", {key: True})
    ferrule.inspect(folder)
    edit(folder / "tokenizer_config.json", {key: False})
    with pytest.raises(ferrule.Error, match=f"{key} disagrees"):
        ferrule.inspect(folder)


@pytest.mark.parametrize("key", ["is_decoder", "is_causal"])
def test_a_causal_bert_is_refused(saved, tmp_path, key):
    folder = shutil.copytree(saved("bert"), tmp_path / "model")
    edit(folder / "config.json", {key: True})
    with pytest.raises(ferrule.Error, match=key):
        ferrule.load(folder, "cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "generate"}, "has no logits"),
        ({"draft": "ngram"}, "cannot have a draft"),
        ({"max_batch_tokens": 100}, "takes each text whole, and a text may have 300"),
        ({"cache_tokens": 100}, "cache_tokens is an option of the engine"),
    ],
)
def test_options_that_do_not_suit_an_embedding_model(saved, options, message):
    with pytest.raises(ferrule.Error, match=message):
        ferrule.load(saved("bert"), "cpu", **options)
