"""Whole folders for the models of small_files.py, with random weights."""

import torch
import transformers
from safetensors.torch import save_file

import gguf_files
import gguf_models
import oracle
import small_files as small


def write_decoder(folder, kind="llama", tokenizer="sentencepiece", **saving):
    """With a generation config, and a LoRA in the subfolder "adapter"."""
    oracle.random_model(**small.DECODERS[kind]).save_pretrained(folder, **saving)
    files = {"generation_config.json": small.GENERATION, "adapter/adapter_config.json": small.LORA}
    small.write(folder, files | {"tokenizer.json": small.TOKENIZERS[tokenizer]})
    stem = "base_model.model.model.layers.0.self_attn.q_proj.lora_"
    shapes = {"A": (2, small.WIDTH), "B": (small.WIDTH, 2)}
    matrices = {f"{stem}{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    save_file(matrices, folder / "adapter" / "adapter_model.safetensors")
    return folder


def write_embedder(folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**small.ENCODERS["bert"])
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    small.write(folder, small.PIPELINE | {"tokenizer.json": small.TOKENIZERS["wordpiece"]})
    dense = {"linear.weight": torch.randn(16, small.WIDTH), "linear.bias": torch.randn(16)}
    save_file(dense, folder / "2_Dense" / "model.safetensors")
    return folder


GGUF_WORDS = {
    "tokenizer.ggml.tokens": small.WORDS,
    "tokenizer.ggml.scores": [-float(i) for i in range(len(small.WORDS))],
    "tokenizer.ggml.token_type": [2, 3, 3] + [1] * 7 + [6, 6, 4, 5],
    "tokenizer.ggml.merges": ["a b", "▁ ab"],
    "general.sampling.temp": 0.5,
}


def write_gguf(folder, kind, architecture, types, more_keys=(), parts=1):
    """Returns the path of the first part."""
    model = oracle.random_model(**small.DECODERS[kind])
    with torch.no_grad():
        keys, tensors = gguf_models.convert(model, architecture, types)
    keys |= GGUF_WORDS | dict(more_keys)
    split = {"split_max_tensors": -(-len(tensors) // parts)} if parts > 1 else {}
    return gguf_files.write(folder / "model.gguf", architecture, keys, tensors, **split)
