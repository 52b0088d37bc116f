"""Writing GGUF files with the gguf package."""

from typing import NamedTuple

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType

# Where a block has its float16 scales: the factor, and then that of the minimum, with the ratio to
# the first that centres the values.
SCALES = {
    "Q8_0": {0: 1},
    "Q4_0": {0: 1},
    "Q4_1": {0: 1, 2: -7.5},
    "Q5_0": {0: 1},
    "Q5_1": {0: 1, 2: -15.5},
    "IQ4_NL": {0: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
    "IQ4_XS": {0: 1},
}


class Stored(NamedTuple):
    """The bytes of each row of a tensor."""

    rows: np.ndarray
    type_name: str

    def values(self):
        return gguf.dequantize(self.rows, Type[self.type_name]).astype(np.float32)

    def changed(self, change):
        return Stored(np.ascontiguousarray(change(self.rows)), self.type_name)


def stored(values, type_name="F32"):
    rows = gguf.quantize(np.ascontiguousarray(values, np.float32), Type[type_name])
    return Stored(rows.view(np.uint8), type_name)


def random_tensor(rng, shape, type_name, spread):
    """The package cannot quantise to every type, and random blocks use every bit of each."""
    if type_name not in SCALES:
        return stored(rng.normal(0, spread, shape), type_name)
    block_columns, block_bytes = gguf.GGML_QUANT_SIZES[Type[type_name]]
    blocks = rng.integers(256, size=(np.prod(shape) // block_columns, block_bytes), dtype=np.uint8)
    tensor = Stored(blocks.reshape(*shape[:-1], -1), type_name)
    factors = rng.uniform(0.5, 1.5, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))

    def scale_by(factor):
        for place, ratio in SCALES[type_name].items():
            blocks[:, place : place + 2] = (factors * factor * ratio).astype("<f2").view(np.uint8)

    scale_by(1)
    scale_by(spread / tensor.values().std())
    return tensor


def write(path, architecture, keys, tensors=(), alignment=None, **options):
    """A key may start with a dot, for the architecture's name. None leaves one out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, value in keys.items():
        key = architecture + name if name.startswith(".") else name
        if isinstance(value, tuple):
            writer.add_key_value(key, *value)
        elif type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in dict(tensors).items():
        writer.add_tensor(name, tensor.rows, raw_dtype=Type[tensor.type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


LETTERS = "▁abcdefghijklmnopqrstuvwxyz"
PIECES = ["▁t", "he", "▁the", "in", "▁a", "er", "on", "▁▁", '{"', '":', '"}']


def small_tokenizer(size):
    """The keys of a SentencePiece vocabulary, which has no merges."""
    kind = gguf.TokenType
    tokens = {"<unk>": kind.UNKNOWN, "<s>": kind.CONTROL, "</s>": kind.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kind.BYTE for byte in range(256)}
    tokens |= dict.fromkeys([*PIECES, *LETTERS, *'{}":'], kind.NORMAL)
    tokens |= dict.fromkeys(["<|user|>", "<|im_end|>"], kind.CONTROL)
    tokens |= {f"[PAD{i}]": kind.UNUSED for i in range(len(tokens), size)}
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": list(tokens),
        "tokenizer.ggml.scores": [-float(i) for i in range(size)],
        "tokenizer.ggml.token_type": [int(each) for each in tokens.values()],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": "{{ bos_token }}{% for message in messages %}"
        "<|user|>{{ message.content }}<|im_end|>{% endfor %}",
    }
