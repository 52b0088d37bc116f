"""Tiny sentence-transformers folders with random weights, and the published ones."""

import json
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import tokenizer_files
from random_text import random_texts

ELEMENT_BOUND = 1e-4
BFLOAT16_COSINE = 0.999

WIDTH = 48
LIMIT = 300  # tokens, so more than one stretch of queries on the CPU
PROMPTS = {"query": "task: search | query: ", "document": "text: "}

TEXTS = [
    "",
    " ",
    "The cat sat on the mat.",
    "Où est le café, Señor Müller? ÅNGSTRÖM",
    "東京は日本の首都です。你好，世界！안녕하세요",
    "emoji 🙂👩‍👩‍👧 and a flag 🇯🇵",
    "a pad <pad> or [PAD] or </s> or <unk> within\nthe text\t ",
    "Each of these words adds to a text that is far too long. " * 70,
    "Some dozens of tokens make a text longer than a small window. " * 4,
    *random_texts(7, 12),
]

ENCODER = {
    "hidden_size": WIDTH,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": LIMIT + 8,
    "pad_token_id": 0,
}
DECODER = ENCODER | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32}
BACKBONES = {
    "bert": ENCODER,
    "roberta": ENCODER | {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "xlm-roberta": ENCODER | {"pad_token_id": 2},
    "mpnet": ENCODER | {"num_attention_heads": 3},
    "distilbert": {
        "dim": WIDTH,
        "hidden_dim": 80,
        "n_layers": 2,
        "n_heads": 6,
        "max_position_embeddings": LIMIT,
    },
    "gemma3_text": DECODER
    | {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": 24,
        "query_pre_attn_scalar": 20,
        "use_bidirectional_attention": True,
    },
    "qwen3": DECODER,
}


def randomise(module):
    """Makes every gain and bias matter, with weights that bfloat16 holds."""
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if weight.ndim == 2:
                weight.normal_(0, 1 if "relative" in name else weight.shape[1] ** -0.5)
            else:
                weight.normal_(1 if name.endswith("weight") and weight.any() else 0, 0.2)
            weight.copy_(weight.bfloat16())
    return module


def save_backbone(folder, model_type, auto=transformers.AutoModel, **changes):
    torch.manual_seed(0)
    settings = BACKBONES.get(model_type, {}) | {"vocab_size": 3000} | changes
    config = transformers.AutoConfig.for_model(model_type, **settings)
    randomise(auto.from_config(config)).save_pretrained(folder)
    document = tokenizer_files.llama2(post_processor=tokenizer_files.template([1], [2]))
    tokenizer_files.write(document, folder)
    named = {"pad_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    edit(
        Path(folder, "tokenizer_config.json"),
        named | {"tokenizer_class": "PreTrainedTokenizerFast"},
    )
    return folder


def save(folder, model_type, stages=None, *, changes=None, safetensors=True, **settings):
    """`stages` follow the backbone; `settings` are the SentenceTransformer's."""
    stages = [modules.Pooling(WIDTH), modules.Normalize()] if stages is None else stages
    with tempfile.TemporaryDirectory() as backbone:
        save_backbone(backbone, model_type, **changes or {})
        first = modules.Transformer(backbone, max_seq_length=LIMIT)
        pipeline = SentenceTransformer(
            modules=[first, *map(randomise, stages)], device="cpu", **settings
        )
        pipeline.save(str(folder), create_model_card=False, safe_serialization=safetensors)
    return folder


def save_embeddinggemma(folder, **options):
    identity = {"bias": False, "activation_function": torch.nn.Identity()}
    stages = [
        modules.Pooling(WIDTH),
        modules.Dense(WIDTH, 96, **identity),
        modules.Dense(96, WIDTH, **identity),
        modules.Normalize(),
    ]
    return save(folder, "gemma3_text", stages, prompts=PROMPTS, **options)


def edit(path, change):
    """Replaces a JSON file's content with change(content), or merges a dict into it."""
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(change(content) if callable(change) else content | change))


def published(name):
    files = ["*.json", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))


def reference(folder, texts=TEXTS, **options):
    """One text at a time, so that no padding is involved."""
    pipeline = SentenceTransformer(str(folder), device="cpu", local_files_only=True)
    return pipeline.encode(texts, batch_size=1, **options)


def assert_same_vectors(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, np.float32)
    print(f"largest difference {np.abs(ours - theirs).max():.1e}")
    assert np.abs(ours - theirs).max() <= ELEMENT_BOUND


def assert_same_directions(ours, theirs):
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    cosines = (ours * theirs).sum(axis=1) / lengths
    print(f"least cosine {cosines.min():.5f}")
    assert cosines.min() >= BFLOAT16_COSINE
