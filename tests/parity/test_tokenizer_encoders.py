"""WordPiece, Unigram, their steps and truncation, against the tokenizers package."""

import functools
import json
import random
import subprocess

import numpy as np
import pytest
import tokenizers

import tokenizer_files as files
from random_text import random_texts
from tokenizer_files import metaspace, sequence, step
from tokenizer_pair import BEHAVIORS, Pair, check_variant


def published(name):
    return json.loads(files.tokenizer_file(name, None).read_text(encoding="utf-8"))


@functools.cache
def precompiled():
    return published("multilingual-minilm")["normalizer"]


def bert_normalizer(clean=True, ideographs=True, accents=None, lowercase=True):
    flags = {"clean_text": clean, "handle_chinese_chars": ideographs, "lowercase": lowercase}
    return step("BertNormalizer", strip_accents=accents, **flags)


def revealing(normalizer=None, splitter=None):
    """Its ids spell the normalized bytes, and mark the start of each part and of the text."""
    steps = [splitter] if splitter else []
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    return {
        "model": step("BPE", vocab=vocabulary, merges=[], byte_fallback=True),
        "normalizer": normalizer,
        "pre_tokenizer": sequence(
            "pretokenizers",
            *steps,
            metaspace("first") | {"replacement": "^"},
            metaspace("always") | {"replacement": "|"},
        ),
    }


NORMALIZERS = {
    "uncased": bert_normalizer(),
    "cased": bert_normalizer(lowercase=False),
    "accents-kept": bert_normalizer(ideographs=False, accents=False),
    "accents-only": bert_normalizer(False, False, True, False),
    **{name: step(name) for name in ("Lowercase", "StripAccents", "Nmt")},
    "strip": step("Strip", strip_left=True, strip_right=True),
    "strip-left": step("Strip", strip_left=True, strip_right=False),
    "strip-right": step("Strip", strip_left=False, strip_right=True),
}
SPLITTERS = {
    **{name: step(name) for name in ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")},
    "delimiter": step("CharDelimiterSplit", delimiter="e"),
    "Punctuation": step("Punctuation"),
    **{behavior: step("Punctuation", behavior=behavior) for behavior in BEHAVIORS},
}


def one_step(name, folder):
    normalizer = precompiled() if name == "Precompiled" else NORMALIZERS.get(name)
    return Pair(files.write(revealing(normalizer, SPLITTERS.get(name)), folder))


@pytest.mark.parametrize("name", [*NORMALIZERS, "Precompiled", *SPLITTERS])
def test_each_step(tmp_path, name):
    one_step(name, tmp_path).check_encode(random_texts(12, 1000))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["uncased", "Lowercase", "StripAccents", "Nmt", "Precompiled", "BertPreTokenizer"],
)
def test_every_character(tmp_path, name):
    characters = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    pair = one_step(name, tmp_path)
    for start in range(0, len(characters), 256):
        pair.check_encode(["a".join(characters[start : start + 256])])


def test_parts_that_stem_from_the_first_character(tmp_path):
    """Metaspace's "first" marks each of them, so it shows how a normalizer tracks origins."""
    starts = ["\x01", "\x01\x02", "\u00a8", "\ufdfa", "\u4e2d", "e\u0301", "\u00a8\u0301", " ", "İ"]
    texts = [f"{one}{other}a b" for one in starts for other in ["", *starts]]
    for normalizer in (precompiled(), bert_normalizer(), step("Lowercase")):
        contents = revealing(normalizer, step("Whitespace"))
        Pair(files.write(contents, tmp_path)).check_encode(texts)


@functools.cache
def short_tokens():
    """Pieces of the random texts, so that many ways to cut a word compete."""
    rng = random.Random(13)
    text = "".join(random_texts(9, 300))
    starts = rng.choices(range(len(text) - 4), k=6000)
    return sorted({text[start : start + rng.randint(1, 4)] for start in starts})


def wordpiece(prefix="##", longest=100, cleanup=True, inner="##"):
    dirty = ["do not", "n't", "'m", "'s", "'ve", "'re", "' a", "a ! ? , .", "##", "####"]
    tokens = ["[UNK]", *dirty, *short_tokens(), *(inner + token for token in short_tokens())]
    model = step(
        "WordPiece",
        vocab={token: i for i, token in enumerate(dict.fromkeys(tokens))},
        unk_token="[UNK]",
        continuing_subword_prefix=prefix,
        max_input_chars_per_word=longest,
    )
    decoder = step("WordPiece", prefix=prefix, cleanup=cleanup)
    return {"model": model, "pre_tokenizer": step("Whitespace"), "decoder": decoder}


def unigram(extra=(), score=lambda rng: float(np.float32(rng.uniform(-15, -2))), **settings):
    rng = random.Random(14)
    vocabulary = [[token, score(rng)] for token in ["<unk>", *extra, *short_tokens()]]
    return {"model": step("Unigram", vocab=vocabulary, unk_id=0, **settings)}


BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
MODELS = {
    "wordpiece": wordpiece,
    "short-words": lambda: wordpiece(longest=4, cleanup=False),
    "no-prefix": lambda: wordpiece(prefix=""),
    "wide-prefix": lambda: wordpiece(prefix="→", inner="→"),
    "unused-prefix": lambda: wordpiece(prefix="@@@"),
    "unigram": unigram,
    "ties": lambda: unigram(score=lambda rng: rng.randint(-3, -1)),
    "exponents": lambda: unigram(score=lambda rng: -rng.random() * 10.0 ** rng.randint(-30, 30)),
    "repeated-tokens": lambda: unigram(["", "<unk>", *short_tokens()[::3]]),
    "bytes": lambda: unigram(BYTES, byte_fallback=True) | {"decoder": step("ByteFallback")},
    "missing-bytes": lambda: unigram(BYTES[:0xE1] + BYTES[0xE2:], byte_fallback=True),
    "unused-bytes": lambda: unigram(BYTES),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(tmp_path, name):
    check_variant(MODELS[name](), tmp_path)


def test_scores_are_rounded_as_the_oracle_rounds_them(tmp_path):
    """The same tokens in another order tie, but for rounding."""
    rng = random.Random(15)
    letters = [chr(code) for code in range(0x4E00, 0x4F00)]
    scores = [[each * n, rng.uniform(-9, -8)] for each in letters for n in (1, 2, 3)]
    pair = Pair(files.write({"model": step("Unigram", vocab=scores)}, tmp_path))
    pair.check_encode([each * n for each in letters for n in (7, 8, 20)])


@pytest.fixture(scope="module")
def encode_texts(build_dir):
    def encode(path, texts, limit, *words):
        command = [build_dir / "tests" / "drivers" / "encode_texts", path, str(limit), *words]
        data = b"".join(text.encode() + b"\xff" for text in texts)
        lines = subprocess.check_output(command, input=data).splitlines()
        return [(bool(cut), ids) for cut, *ids in (map(int, line.split()) for line in lines)]

    return encode


@pytest.mark.parametrize("name", ["mpnet", "llama2"])
def test_truncation(tmp_path, encode_texts, name):
    path = files.tokenizer_file(name, tmp_path)
    pair = Pair(path)
    texts = ["", *pair.texts(16, 300)]
    for bare in ([], ["bare"]):
        encode = functools.partial(
            pair.oracle.encode_batch_fast, texts, add_special_tokens=not bare
        )
        pair.oracle.no_truncation()
        lengths = [len(whole) for whole in encode()]
        for side, limit in [("right", 2), ("left", 2), ("right", 17), ("left", 17)]:
            pair.oracle.enable_truncation(limit, direction=side)
            expected = [(n > limit, cut.ids) for n, cut in zip(lengths, encode(), strict=True)]
            assert encode_texts(path, texts, limit, side, *bare) == expected


def test_lowercase_before_the_normalizers(tmp_path, encode_texts):
    """This is what sentence-transformers makes of do_lower_case."""
    path = files.write(files.llama2(added_tokens=files.specials("<S>")), tmp_path)
    pair = Pair(path)
    steps = [tokenizers.normalizers.Lowercase(), *pair.oracle.normalizer]
    pair.oracle.normalizer = tokenizers.normalizers.Sequence(steps)
    texts = pair.texts(17, 500)
    expected = [(False, encoding.ids) for encoding in pair.oracle.encode_batch_fast(texts)]
    assert encode_texts(path, texts, 10_000, "lowercase") == expected
