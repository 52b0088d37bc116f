"""Writes a GGUF file of a Llama or Qwen3 shape with random weights, and without a tokenizer.

    python tests/bench/random_gguf.py CONFIG_FOLDER FILE.gguf [BF16|Q4_K_M]

Q4_K_M has the mix of types that llama.cpp's tool chooses, and random blocks.
"""

import json
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "parity"))
import gguf_files

KEYS = {
    ".block_count": "num_hidden_layers",
    ".context_length": "max_position_embeddings",
    ".embedding_length": "hidden_size",
    ".feed_forward_length": "intermediate_size",
    ".attention.head_count": "num_attention_heads",
    ".attention.head_count_kv": "num_key_value_heads",
    ".attention.key_length": "head_dim",
    ".attention.value_length": "head_dim",
    ".vocab_size": "vocab_size",
}
DISTINCT_ROWS = 251


def shapes_of(config):
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = dict.fromkeys(["attn_norm", "ffn_norm"], (hidden,))
    layer |= {"attn_q": (queries, hidden), "attn_output": (hidden, queries)}
    layer |= dict.fromkeys(["attn_k", "attn_v"], (keys, hidden))
    layer |= dict.fromkeys(["ffn_gate", "ffn_up"], (inner, hidden)) | {"ffn_down": (hidden, inner)}
    if config["model_type"] == "qwen3":
        layer |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (head,))
    tables = ["token_embd"] if config.get("tie_word_embeddings") else ["token_embd", "output"]
    shapes = dict.fromkeys(tables, (config["vocab_size"], hidden)) | {"output_norm": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def gets_six_bits(name, config):
    if not name.endswith(("attn_v", "ffn_down")):
        return name == ("token_embd" if config.get("tie_word_embeddings") else "output")
    layer, layers = int(name.split(".")[1]), config["num_hidden_layers"]
    return not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def write(shape_folder, path, recipe="BF16"):
    config = json.loads(Path(shape_folder, "config.json").read_text())
    rng = np.random.default_rng(0)

    def tensor(name, shape):
        if len(shape) == 1:
            return gguf_files.stored(np.ones(shape))
        mixed = "Q6_K" if gets_six_bits(name, config) else "Q4_K"
        type_name = {"BF16": "BF16", "Q4_K_M": mixed}[recipe]
        few = gguf_files.random_tensor(rng, (DISTINCT_ROWS, shape[1]), type_name, 0.02)
        return few.changed(lambda rows: rows[np.arange(shape[0]) % DISTINCT_ROWS])

    keys = {key: config[name] for key, name in KEYS.items()}
    keys[".attention.layer_norm_rms_epsilon"] = config.get("rms_norm_eps", 1e-6)
    keys |= {".rope.freq_base": float(config["rope_theta"]), "tokenizer.ggml.model": "none"}
    tensors = {f"{name}.weight": tensor(name, shape) for name, shape in shapes_of(config).items()}
    gguf_files.write(path, config["model_type"], keys, tensors)


if __name__ == "__main__":
    write(*sys.argv[1:])
