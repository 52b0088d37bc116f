"""Ids and text against the tokenizers package."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import tokenizer_files as files
from tokenizer_files import added, byte_level, metaspace, replace, sequence, split, step, strip
from tokenizer_pair import BEHAVIORS, Pair, check_variant


@pytest.fixture(scope="module", params=[*files.PUBLISHED, *files.TRAINED])
def pair(request, tmp_path_factory):
    return Pair(files.tokenizer_file(request.param, tmp_path_factory.mktemp("tokenizer")))


def test_random_strings(pair):
    id_lists = pair.check_encode(pair.texts(2, 10_000))
    pair.check_decode(id_lists[:3000])
    pair.check_stream(id_lists[:300])


def test_bare_encoding(pair):
    pair.check_encode(pair.texts(3, 300), add_special_tokens=False)


def test_random_ids(pair):
    id_lists = pair.random_ids(4, 2000)
    pair.check_decode(id_lists)
    pair.check_stream(id_lists)


def test_long_texts(pair):
    rng = random.Random(5)
    runs = [unit * 5000 for unit in (" ", "\n", " \n", "a", "A", "7", "=", "的", "\u0316\u0301")]
    texts = [
        *(f"x{run}y" for run in runs),
        "".join(rng.choices("etaoinshr", k=20_000)),
        "".join(pair.texts(6, 500)),
        *(letter * count for letter in "aé" for count in (0, 99, 100, 101)),  # WordPiece's limit
    ]
    pair.check_decode(pair.check_encode(texts))


def test_stream_continues_its_context(pair):
    """Wherever the ids are cut, the stream gives what the context's whole characters leave."""
    rng = random.Random(7)
    for text in pair.texts(8, 300):
        ids = pair.oracle.encode(text).ids
        whole = pair.oracle.decode(ids)
        if "\ufffd" in whole:
            continue
        cut = end = rng.randint(0, len(ids))
        before = pair.oracle.decode(ids[:cut])
        # A cut inside a character spoils the last character, or the whole last run of byte tokens.
        while before.endswith("\ufffd\ufffd") or not whole.startswith(
            before.removesuffix("\ufffd")
        ):
            end -= 1
            before = pair.oracle.decode(ids[:end])
        before = before.removesuffix("\ufffd")
        assert before + "".join(pair.stream(ids[cut:], ids[:cut])) == whole, (ascii(text), cut)


def test_stream_gives_plain_text_at_once(pair):
    ids = pair.oracle.encode("the model and the word").ids
    pieces = pair.stream(ids)
    for count in range(len(ids) + 1):
        assert "".join(pieces[:count]) == pair.oracle.decode(ids[:count])


def test_listed_tokens_join_to_the_text(pair):
    tokens, special = pair.ours.list_tokens()
    assert len(tokens) == max(pair.oracle.get_vocab().values()) + 1
    assert special == sorted(id_ for id_, token in pair.added.items() if token.special)
    start = pair.oracle.encode("the", add_special_tokens=False).ids
    for ids in pair.check_encode(pair.texts(11, 500), add_special_tokens=False):
        text = pair.oracle.decode(start + ids, skip_special_tokens=False)
        joined = b"the" + b"".join(tokens[id_] for id_ in ids)
        try:
            assert joined.decode() == text, ids
        except UnicodeDecodeError:
            assert "\ufffd" in text, ids


def test_threads_share_a_tokenizer(pair):
    texts = ["".join(pair.texts(seed, 40)) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(pair.ours.encode, texts))
    assert results == [pair.oracle.encode(text).ids for text in texts]


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", BEHAVIORS)
@pytest.mark.parametrize("regex", [r"[\se]", r"\p{Ll}*"])
def test_split_behaviors(tmp_path, regex, behavior, invert):
    check_variant(files.byte_level_document(split(regex, behavior, invert)), tmp_path)


@pytest.mark.parametrize(
    "regex",
    [
        r" ?[^(\s|[.,!?…。，、।۔،])]+",
        r"^.|.$",
        r"\A..|..\z|.\Z",
        r"\d{2}|\D{3,}?|[\d\S]{1,2}",
        r"[^\S\n]+|\P{L}\p{Lu}",
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++",
        r"(?i:k|the)(?<!E)|(?<=a)n(?=d)|(?>a+)b",
        r"\x41|\x{1F600}|\u00e9|[\v\f\t\e-]|{|a{x}|\.|]",
    ],
)
def test_regex_constructs(tmp_path, regex):
    """Replace shows exactly what matched."""
    check_variant(files.byte_level_document(normalizer=replace(regex, "<>", "Regex")), tmp_path)


def test_match_that_outgrows_the_regex_stack(tmp_path):
    contents = files.byte_level_document(split(r"(?:th|e|the)+ "))
    Pair(files.write(contents, tmp_path)).check_encode(["the" * 100_000 + " end"])


FLAGGED_TOKENS = [
    added("<s>", "special", "normalized"),
    added("</s>", "special", "lstrip", "rstrip"),
    added("<left>", "lstrip"),
    added("<right>", "rstrip", "normalized"),
    added("the", "single_word"),
    added("token", "single_word", "normalized", "lstrip"),
    added("e\u0301", "normalized"),
    added("two words", "normalized"),
    added("\t\t"),
    added("<a"),
    added("<ab>"),
    added("b><"),
    added("<a", "special"),
    added(""),
]
UNKNOWN = {"unk_token": "<unk>"}
DROP_LETTERS = replace("[a-m]", "", "Regex")

SENTENCEPIECE_VARIANTS = {
    "flags": {"added_tokens": FLAGGED_TOKENS, "pre_tokenizer": metaspace("first")},
    "flags-nfc": {"added_tokens": FLAGGED_TOKENS, "normalizer": step("NFC")},
    "flags-prefix": {"added_tokens": FLAGGED_TOKENS, "normalizer": step("Prepend", prepend="▁")},
    "unknown": {"model": UNKNOWN},
    "fused-unknown": {"model": UNKNOWN | {"fuse_unk": True}},
    "no-unknown": {"model": {}},
    "start-and-end": {"post_processor": files.template([1, 5], [2])},
    "cls-and-sep": {"post_processor": step("BertProcessing", cls=["<s>", 1], sep=["</s>", 2])},
    "no-decoder": {"decoder": None},
    "empty-decoder": {"decoder": sequence("decoders")},
    "strip-each-token": {"decoder": strip("▁", 2, 0)},
    "regex-decoder": {"decoder": replace("▁+|e$", "_", "Regex")},
    "empty-matches": {"decoder": replace("e*", "_", "Regex")},
    "empty-pattern": {"decoder": replace("", "_")},
    "fused-first": {"decoder": sequence("decoders", step("Fuse"), metaspace("always"))},
    "bytes-first": {"decoder": sequence("decoders", step("ByteFallback"), metaspace("first"))},
    "first-after-removal": {"normalizer": DROP_LETTERS, "pre_tokenizer": metaspace("first")},
    "first-after-split": {
        "normalizer": sequence("normalizers", step("NFKD"), step("Prepend", prepend="1")),
        "pre_tokenizer": sequence(
            "pretokenizers", step("Digits", individual_digits=False), metaspace("first")
        ),
    },
    "old-metaspace": {"pre_tokenizer": step("Metaspace", replacement="▁", add_prefix_space=True)},
    **{
        scheme: {"pre_tokenizer": metaspace(scheme, split=True), "decoder": metaspace(scheme)}
        for scheme in ("first", "always", "never")
    },
    **{form: {"normalizer": step(form)} for form in ("NFD", "NFKC", "NFKD")},
}


@pytest.mark.parametrize("name", SENTENCEPIECE_VARIANTS)
def test_other_settings(tmp_path, name):
    contents = files.sentencepiece_document("texts", **SENTENCEPIECE_VARIANTS[name])
    check_variant(contents, tmp_path, 1500)


@pytest.mark.parametrize("fuse", [False, True])
def test_missing_byte_tokens(tmp_path, fuse):
    contents = files.llama2(model=UNKNOWN | {"byte_fallback": True, "fuse_unk": fuse})
    vocabulary = contents["model"]["vocab"]
    vocabulary["<gone>"] = vocabulary.pop("<0xE1>")
    check_variant(contents, tmp_path)


def test_prefix_space_and_stripped_ends(tmp_path):
    contents = files.byte_level_document(
        pre_tokenizer=byte_level(add_prefix_space=True, use_regex=True),
        decoder=sequence("decoders", byte_level(), replace("\n", " "), strip(" ", 2, 3)),
    )
    pair = Pair(files.write(contents, tmp_path))
    # The oracle panics if nothing is left between the two ends.
    pair.check_stream(pair.check_encode([f"{text}x{text}" for text in pair.texts(11, 500)]))
