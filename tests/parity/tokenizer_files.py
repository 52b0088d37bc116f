"""tokenizer.json files: published ones, and small ones trained here with a published pipeline."""

import functools
import json
from pathlib import Path

import huggingface_hub
import tokenizers

from random_text import random_texts

PUBLISHED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "granite": "ibm-granite/granite-4.0-350m",
    "roberta": "FacebookAI/roberta-base",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "multilingual-minilm": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "e5": "intfloat/e5-small-v2",
}


def step(kind, **settings):
    return {"type": kind, **settings}


def sequence(key, *steps):
    return step("Sequence", **{key: list(steps)})


def split(regex, behavior="Isolated", invert=False):
    return step("Split", pattern={"Regex": regex}, behavior=behavior, invert=invert)


def replace(old, new, kind="String"):
    return step("Replace", pattern={kind: old}, content=new)


def byte_level(add_prefix_space=False, use_regex=False):
    return step(
        "ByteLevel", add_prefix_space=add_prefix_space, trim_offsets=True, use_regex=use_regex
    )


def metaspace(scheme, split=False):
    return step("Metaspace", replacement="▁", prepend_scheme=scheme, split=split)


def strip(content, start, stop):
    return step("Strip", content=content, start=start, stop=stop)


def template(before, after=()):
    def items(ids):
        return [{"SpecialToken": {"id": f"<{i}>", "type_id": 0}} for i in ids]

    text = {"Sequence": {"id": "A", "type_id": 0}}
    single = [*items(before), text, *items(after)]
    known = {f"<{i}>": {"id": f"<{i}>", "ids": [i], "tokens": ["?"]} for i in [*before, *after]}
    return step("TemplateProcessing", single=single, pair=single, special_tokens=known)


def added(content, *flags):
    names = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    return {"id": 0, "content": content, **{name: name in flags for name in names}}


def specials(*contents):
    return [added(content, "special") for content in contents]


@functools.cache
def trained(style):
    """The vocabulary and merges, as JSON text, for one of three ways to spell words."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    pre = tokenizers.pre_tokenizers
    options = {"vocab_size": 3000, "show_progress": False, "max_token_length": 16}
    if style == "bytes":
        # Whole texts as words give merges across every place where a pipeline may split.
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        options["initial_alphabet"] = pre.ByteLevel.alphabet()
    else:
        tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
        if style == "words":
            tokenizer.pre_tokenizer = pre.Split(tokenizers.Regex("▁*[^▁]+"), "isolated")
        byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
        options["special_tokens"] = ["<unk>", "<s>", "</s>", *byte_tokens]
        options["limit_alphabet"] = 500
    tokenizer.train_from_iterator(random_texts(1, 2000), tokenizers.trainers.BpeTrainer(**options))
    return json.dumps(json.loads(tokenizer.to_str())["model"])


def document(style, model=None, **parts):
    return {"version": "1.0", "model": json.loads(trained(style)) | (model or {}), **parts}


def byte_level_document(*splits, **parts):
    defaults = {
        "pre_tokenizer": sequence("pretokenizers", *splits, byte_level()),
        "decoder": byte_level(True, True),
        "added_tokens": specials("<|begin|>", "<|end|>", "<|end_of_turn|>"),
    }
    return document("bytes", **defaults | parts)


BYTE_DECODERS = [replace("▁", " "), step("ByteFallback"), step("Fuse")]


def sentencepiece_document(style="words", **parts):
    defaults = {
        "model": {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
        "added_tokens": specials("<unk>", "<s>", "</s>"),
        "post_processor": template([1]),
        "decoder": sequence("decoders", *BYTE_DECODERS, strip(" ", 1, 0)),
    }
    return document(style, **defaults | parts)


def word_regex(digits):
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def llama2(**parts):
    prefix = sequence("normalizers", step("Prepend", prepend="▁"), replace(" ", "▁"))
    return sentencepiece_document(normalizer=prefix, **parts)


def llama3():
    result = byte_level_document(
        split(word_regex(r"\p{N}{1,3}")),
        model={"ignore_merges": True},
        post_processor=sequence("processors", byte_level(True, True), template([3000])),
    )
    # Leaves tokens that only ignore_merges can reach, and spells the merges the older way.
    kept = [pair for i, pair in enumerate(result["model"]["merges"]) if i % 7]
    result["model"]["merges"] = [" ".join(pair) for pair in kept]
    return result


def phi3():
    roles = [added(f"<|{role}|>", "special", "rstrip") for role in ("user", "assistant", "end")]
    return llama2(added_tokens=[*specials("<unk>", "<s>"), added("</s>", "rstrip"), *roles])


def qwen():
    return byte_level_document(
        split(word_regex(r"\p{N}")),
        normalizer=step("NFC"),
        post_processor=byte_level(),
        added_tokens=[*specials("<|im_start|>", "<|im_end|>"), added("<think>"), added("</think>")],
    )


def gemma():
    runs = [added(character * length) for character in "\n\t▁" for length in range(2, 32)]
    unused = [added(f"<unused{i}>") for i in range(6000)]
    return sentencepiece_document(
        "texts",
        normalizer=replace(" ", "▁"),
        pre_tokenizer=split(" ", "MergedWithPrevious") | {"pattern": {"String": " "}},
        decoder=sequence("decoders", *BYTE_DECODERS),
        added_tokens=[*specials("<unk>", "<s>", "<start_of_turn>"), *runs, *unused],
    )


def deepseek3():
    words = (
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    return byte_level_document(
        split(r"\p{N}{1,3}"),
        split("[一-龥\u3040-ゟ゠-ヿ]+"),
        split(words),
        normalizer=sequence("normalizers"),
        added_tokens=[*specials("<｜begin▁of▁sentence｜>"), added("<｜User｜>", "normalized")],
    )


def deepseek2():
    return byte_level_document(
        split("[\r\n]"),
        split(r"\s?[A-Za-zµÀ-ÖØ-öø-ƺΑ-ΡЀ-ҁ𐐀-𐑏]+"),
        split(r"\s?[!-/:-~！-／：-～‘-‟\u3000-。]+"),
        split(r"\s+$"),
        split("[一-龥ࠀ-一가-\ud7ff]+"),
        step("Digits", individual_digits=True),
    )


def tekken():
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = (
        rf"[^\r\n\p{{L}}\p{{N}}]?{upper}*{lower}+|[^\r\n\p{{L}}\p{{N}}]?{upper}+{lower}*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    return byte_level_document(split(words), model={"ignore_merges": True})


TRAINED = {
    "llama2": llama2,
    "llama3": llama3,
    "mistral-first": lambda: sentencepiece_document(pre_tokenizer=metaspace("first")),
    "mistral-always": lambda: sentencepiece_document(pre_tokenizer=metaspace("always")),
    "mistral-never": lambda: sentencepiece_document(pre_tokenizer=metaspace("never")),
    "tekken": tekken,
    "phi3": phi3,
    "qwen": qwen,
    "gemma": gemma,
    "deepseek2": deepseek2,
    "deepseek3": deepseek3,
}


def write(contents, folder):
    path = Path(folder) / "tokenizer.json"
    path.write_text(json.dumps(contents, ensure_ascii=False), encoding="utf-8")
    return path


def tokenizer_file(name, folder):
    if name in PUBLISHED:
        return Path(huggingface_hub.hf_hub_download(PUBLISHED[name], "tokenizer.json"))
    return write(TRAINED[name](), folder)
