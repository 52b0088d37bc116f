"""Texts a second, from text to vectors, beside sentence-transformers at its best batch size.

    python tests/bench/embeddings.py cpu|cuda [SHAPE...] [--dtype NAME] [--kernels]

The weights are random. The text is Python's own documentation, and each shape gets a tokenizer of
its kind that is trained on it. The two libraries take turns, and each figure is the best of its
rounds.
"""

import argparse
import json
import pydoc_data.topics
import tempfile
import time
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import ferrule

SHAPES = Path(__file__).parent / "shapes"
WORDS = " ".join(pydoc_data.topics.topics.values()).split()
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
LONG_TOKENS = 512
SHORT_WORDS = range(4, 21)
# For short texts and for long ones: how many, and the batch sizes that the peer may choose from.
WORK = {
    "cpu": [(128, [2, 4, 8, 16, 32]), (8, [1, 2, 8])],
    "cuda": [(8192, [256, 1024, 4096]), (512, [32, 128, 512])],
}


def trained_tokenizer(is_gemma):
    options = {"vocab_size": 8000, "special_tokens": SPECIALS, "show_progress": False}
    if is_gemma:
        made = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="[UNK]"))
        made.normalizer = tokenizers.normalizers.Replace(" ", "▁")
        made.train_from_iterator(
            [" " + word for word in WORDS], tokenizers.trainers.BpeTrainer(**options)
        )
    else:
        made = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
        made.normalizer = tokenizers.normalizers.BertNormalizer()
        made.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        made.train_from_iterator(WORDS, tokenizers.trainers.WordPieceTrainer(**options))
    made.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    return made


def build(shape, folder, device, dtype):
    """Saves the pipeline in the folder, and returns it with its tokenizer."""
    config = transformers.AutoConfig.from_pretrained(SHAPES / shape)
    is_gemma = config.model_type == "gemma3_text"
    tokenizer = trained_tokenizer(is_gemma)
    with torch.device(device):
        transformers.AutoModel.from_config(config, dtype=dtype).save_pretrained(folder)
    tokenizer.save(f"{folder}/tokenizer.json")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    width = config.hidden_size
    sizes = [(width, 4 * width), (4 * width, width)] if is_gemma else []
    stages = [
        modules.Transformer(folder, max_seq_length=LONG_TOKENS),
        modules.Pooling(width),
        *(modules.Dense(*pair, False, torch.nn.Identity()) for pair in sizes),
        modules.Normalize(),
    ]
    pipeline = SentenceTransformer(modules=stages, device=device).to(dtype)
    pipeline.save(f"{folder}/saved", create_model_card=False)
    return pipeline, tokenizer


def make_texts(tokenizer, is_long, count):
    rng = np.random.default_rng(0)
    starts = rng.integers(len(WORDS) - 2 * LONG_TOKENS, size=min(count, 512) if is_long else count)
    if not is_long:
        lengths = rng.choice(SHORT_WORDS, count)
        return [" ".join(WORDS[s : s + n]) for s, n in zip(starts, lengths, strict=True)]
    texts = [" ".join(WORDS[s : s + LONG_TOKENS]) for s in starts]
    ends = [each.offsets[LONG_TOKENS - 2][1] for each in tokenizer.encode_batch(texts)]
    texts = [text[:end] for text, end in zip(texts, ends, strict=True)]
    return [texts[i % len(texts)] for i in range(count)]


def compare(ours, theirs, texts, batch_sizes, rounds, clock):
    def timed(work, *arguments, **options):
        start = clock()
        work(*arguments, **options)
        return clock() - start

    sample = texts[: batch_sizes[1]]
    mine, expected = ours.embed(sample), theirs.encode(sample).astype(np.float32)
    cosines = (mine * expected).sum(axis=1) / np.linalg.norm(expected, axis=1)
    by_size = {size: timed(theirs.encode, texts, batch_size=size) for size in batch_sizes}
    best = min(by_size, key=by_size.get)
    our_times, their_times = [], [by_size[best]]
    for _ in range(rounds):
        our_times.append(timed(ours.embed, texts))
        their_times.append(timed(theirs.encode, texts, batch_size=best))
    our_rate, their_rate = len(texts) / min(our_times), len(texts) / min(their_times)
    return (
        f"Ferrule {our_rate:,.1f}, sentence-transformers {their_rate:,.1f} at batch {best}: "
        f"{our_rate / their_rate:.2f} times; least cosine {cosines.min():.5f}"
    )


def measure(shape, options):
    dtype = options.dtype or ("bfloat16" if options.device == "cuda" else "float32")
    clock = time.process_time if options.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as folder:
        theirs, tokenizer = build(shape, folder, options.device, getattr(torch, dtype))
        limits = {"threads": options.threads, "max_batch_tokens": options.max_batch_tokens}
        with ferrule.load(f"{folder}/saved", options.device, dtype, **limits) as ours:
            for is_long in (False, True):
                count, sizes = WORK[options.device][is_long]
                texts = make_texts(tokenizer, is_long, count)
                tokens = np.mean([len(each) for each in tokenizer.encode_batch(texts)])
                result = compare(ours, theirs, texts, sizes, options.rounds, clock)
                print(f"{shape}, {dtype}, {tokens:.0f} tokens a text: {result}", flush=True)
                if options.kernels:
                    import kernel_times

                    kernel_times.report(lambda texts=texts: ours.embed(texts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("shapes", nargs="*", default=["all-minilm-l6", "embeddinggemma-300m"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--threads", type=int, help="for both libraries")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--max-batch-tokens", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kernels", action="store_true", help="also show the GPU's time by kernel")
    arguments = parser.parse_args()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    for each in arguments.shapes:
        measure(each, arguments)
