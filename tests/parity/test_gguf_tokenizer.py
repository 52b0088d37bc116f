"""Tokenizers from GGUF, against sentencepiece, the tokenizers package and llama.cpp."""

import io
import json
import os
import re
import unicodedata

import gguf
import pytest
import sentencepiece
import tokenizers

import ferrule
import gguf_files
import llama_tools
import tokenizer_files
from ferrule._library import read_gguf
from random_text import random_texts
from tokenizer_pair import Pair

Kind = gguf.TokenType


def write(folder, keys, architecture="llama"):
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return gguf_files.write(folder / "tokenizer.gguf", architecture, named)


def keys_of(path):
    """Those of a tokenizer.json, as the converter makes them."""
    oracle = tokenizers.Tokenizer.from_file(str(path))
    added = oracle.get_added_tokens_decoder()
    kinds = {i: Kind.CONTROL if each.special else Kind.USER_DEFINED for i, each in added.items()}
    ids = range(oracle.get_vocab_size())
    start = oracle.encode("").ids
    return {
        "model": "gpt2",
        "tokens": [*map(oracle.id_to_token, ids), "[PAD]"],
        "token_type": [int(kinds.get(i, Kind.NORMAL)) for i in ids] + [int(Kind.UNUSED)],
        "merges": [" ".join(pair) for pair in json.loads(oracle.to_str())["model"]["merges"]],
        "bos_token_id": start[0] if start else 0,
    }


def check_pair(pair, count=1000):
    id_lists = pair.check_encode(pair.texts(1, count))[:200] + pair.random_ids(2, 200)
    pair.check_decode(id_lists)
    pair.check_stream(id_lists)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("smollm2", {"pre": "smollm"}),
        ("granite", {"pre": "dbrx"}),
        ("gpt2", {"pre": "gpt-2"}),
        ("llama3", {"pre": "llama-bpe"}),
        ("qwen", {"pre": "qwen2"}),
        ("tekken", {"pre": "tekken", "add_bos_token": False}),
        ("tekken", {"pre": "pixtral", "add_bos_token": False}),
    ],
)
def test_a_named_pipeline_is_that_of_the_original(name, keys, tmp_path):
    original = tokenizer_files.tokenizer_file(name, tmp_path)
    pair = Pair(original)
    pair.ours = ferrule.Tokenizer(write(tmp_path, keys_of(original) | keys))
    check_pair(pair)


def test_gemma_4_merges_runs_of_newlines(tmp_path):
    contents = tokenizer_files.gemma() | {"added_tokens": tokenizer_files.specials("<unk>", "<s>")}
    original = tokenizer_files.write(contents, tmp_path)
    pair = Pair(original)
    pair.ours = ferrule.Tokenizer(write(tmp_path, keys_of(original) | {"model": "gemma4"}))
    texts = [f"the{run * count}word" for run in ("\n", " \n") for count in range(1, 40)]
    id_lists = pair.check_encode(texts)
    assert any("\n\n" in pair.oracle.id_to_token(each) for ids in id_lists for each in ids)


def train_sentencepiece(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(random_texts(1, 2000)),
        model_writer=model,
        model_type="bpe",
        vocab_size=8000,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def keys_of_pieces(pieces):
    def kind(i):
        tests = {Kind.UNKNOWN: pieces.IsUnknown, Kind.CONTROL: pieces.IsControl}
        tests |= {Kind.BYTE: pieces.IsByte, Kind.NORMAL: lambda _: True}
        return next(int(each) for each, holds in tests.items() if holds(i))

    ids = range(pieces.vocab_size())
    return {
        "model": "llama",
        "tokens": list(map(pieces.IdToPiece, ids)),
        "scores": list(map(pieces.GetScore, ids)),
        "token_type": list(map(kind, ids)),
        "bos_token_id": pieces.bos_id(),
    }


@pytest.mark.parametrize(("prefix", "bytes_too"), [(True, True), (False, True), (True, False)])
def test_merging_by_scores_is_sentencepieces(prefix, bytes_too, tmp_path):
    trained = train_sentencepiece(add_dummy_prefix=prefix, byte_fallback=bytes_too)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained)
    keys = keys_of_pieces(pieces) | {"add_space_prefix": None if prefix else False}
    ours = ferrule.Tokenizer(write(tmp_path, keys))
    for text in random_texts(2, 2000):
        ids = ours.encode(text)
        assert ids == pieces.encode(text, add_bos=True), ascii(text)
        assert not bytes_too or ours.decode(ids) == text.replace("▁", " ")


def small(**changes):
    keys = gguf_files.small_tokenizer(312).items()
    return {key.split(".")[-1]: value for key, value in keys if ".ggml." in key} | changes


def spelled(folder, text, architecture="llama", **changes):
    keys = small(**changes)
    ids = ferrule.Tokenizer(write(folder, keys, architecture)).encode(text)
    return " ".join(keys["tokens"][i] for i in ids)


def test_equal_scores_merge_from_the_left(tmp_path):
    keys = {"tokens": ["a", "b", "c", "bc", "ab"], "token_type": None}
    keys |= {"add_bos_token": False, "add_space_prefix": False}
    assert spelled(tmp_path, "abc", **keys, scores=[0.0, 0.0, 0.0, 0.0, -0.0]) == "ab c"
    assert spelled(tmp_path, "abc", **keys, scores=[0.0, 0.0, 0.0, 0.5, -0.5]) == "a bc"
    assert spelled(tmp_path, "abc", **keys, scores=[0.0, 0.0, 0.0, 2.0, 3.0]) == "ab c"


def test_the_keys_that_frame_a_text(tmp_path):
    text = "the<|user|> the"
    assert spelled(tmp_path, text) == "<s> ▁the <|user|> ▁ ▁the"
    assert spelled(tmp_path, text, "phi3") == "<s> ▁the <|user|> ▁the"
    assert spelled(tmp_path, "a", add_bos_token=False, add_eos_token=True) == "▁a </s>"
    first = {"metaspace.prepend_scheme": "first"}
    assert spelled(tmp_path, "a<|user|>a", **first) == "<s> ▁a <|user|> a"
    assert spelled(tmp_path, "e\u0301", **{"normalizer.nfc": True}) == "<s> ▁ <0xC3> <0xA9>"
    gemma4 = {"model": "gemma4", "merges": ["h e"], "add_bos_token": False}
    assert spelled(tmp_path, "he a", **gemma4) == "<s> he ▁ a"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "gpt2", "pre": "novel"}, 'whose pre is "novel". The known .* qwen2'),
        ({"model": "gpt2"}, 'whose pre is "default"'),
        ({"model": "t5"}, 'whose model is "t5"'),
        ({"model": "bert"}, 'whose model is "bert"'),  # WordPiece
        ({"model": None}, "holds no tokenizer"),
        ({"model": 3}, "model must be a text"),
        ({"model": "gpt2", "pre": "qwen2"}, "no tokenizer.ggml.merges"),
        ({"model": "gpt2", "pre": "qwen2", "merges": ["he"]}, "entry 0 .* not a pair"),
        ({"model": "gpt2", "pre": "qwen2", "merges": ["h x"]}, 'needs "hx"'),
        ({"tokens": None}, "tokens must have 1 to"),
        ({"tokens": [1, 2]}, "tokens must be a list of texts"),
        ({"tokens": ["a"] * 312}, "listed twice"),
        ({"tokens": [b"\xff"] * 312}, "entry 0 .* is not UTF-8"),
        ({"tokens": ["a" * 4097] * 312}, "at most 4096 bytes"),
        ({"scores": None}, "scores has 0 entries, but there are 312 tokens"),
        ({"scores": [float("nan")] * 312}, "score of token 0"),
        ({"token_type": [1]}, "token_type has 1 entries"),
        ({"bos_token_id": 312}, "bos_token_id is none"),
        ({"add_bos_token": 1}, "must be true or false"),
        ({"metaspace.prepend_scheme": "often"}, "often"),
        ({"normalizer.lowercase": True}, "lowercase is not supported"),
    ],
)
def test_a_bad_tokenizer_is_refused(changes, message, tmp_path):
    with pytest.raises(ferrule.Error, match=f"tokenizer.gguf: .*{message}"):
        ferrule.Tokenizer(write(tmp_path, small(**changes)))


def exported_pair(file, folder):
    (folder / "exported.json").write_bytes(read_gguf(os.fsencode(file), "tokenizer.json"))
    pair = Pair(folder / "exported.json")
    pair.ours = ferrule.Tokenizer(file)
    return pair


def test_the_tokenizers_package_reads_what_is_exported(tmp_path):
    pieces = sentencepiece.SentencePieceProcessor(
        model_proto=train_sentencepiece(byte_fallback=True)
    )
    check_pair(exported_pair(write(tmp_path, keys_of_pieces(pieces)), tmp_path))
    keys = keys_of(tokenizer_files.tokenizer_file("llama3", tmp_path)) | {"pre": "llama3"}
    pair = exported_pair(write(tmp_path, keys), tmp_path)
    pair.check_encode(pair.texts(1, 1000))
    assert pair.oracle.get_vocab_size() == len(keys["tokens"])


def long_text(added=()):
    """llama.cpp composes no characters, and only ASCII spaces are taken in by its added tokens."""
    text = unicodedata.normalize("NFC", "".join(random_texts(3, 300, added)))
    return re.sub(r">\s+", "> ", re.sub("[\0\x1c-\x1f]", "", text))


VOCABULARIES = [
    "llama-spm",
    "phi-3",
    "llama-bpe",
    "qwen2",
    "gemma-4",
    "gpt-2",
    "starcoder",
    "refact",
]


@pytest.mark.parametrize("name", VOCABULARIES)
def test_published_vocabularies_give_llama_cpps_ids(name, tmp_path):
    file = llama_tools.path(f"source/models/ggml-vocab-{name}.gguf")
    ours = ferrule.Tokenizer(file)
    mark = "\n__ggml_vocab_test__\n"
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(mark).split(mark)
    lines = file.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        assert ours.encode(text, add_special_tokens=False) == list(map(int, line.split())), text
    text = long_text(["<s>", "<|endoftext|>", "<|end|>", "<|user|>", "<turn|>"])
    assert ours.encode(text) == llama_tools.tokenize(file, text, tmp_path)


@pytest.mark.parametrize("pre", ["qwen35", "gpt-4o", "smaug-bpe", "deepseek-r1-qwen", "llama-v3"])
def test_other_pipelines_give_llama_cpps_ids(pre, tmp_path):
    keys = keys_of(tokenizer_files.tokenizer_file("granite", tmp_path)) | {"pre": pre}
    file, text = write(tmp_path, keys), long_text()
    assert ferrule.Tokenizer(file).encode(text) == llama_tools.tokenize(file, text, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "gemma-4"])
def test_published_vocabularies_are_exported(name, tmp_path):
    pair = exported_pair(llama_tools.path(f"source/models/ggml-vocab-{name}.gguf"), tmp_path)
    pair.check_encode(pair.texts(1, 1000))
