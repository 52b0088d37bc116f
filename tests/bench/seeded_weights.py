"""Random weights that every engine can make for itself, from a list of their names and shapes.

A checkpoint of a large model would take longer to write than the benchmark takes to run.
"""

import json
import zlib
from pathlib import Path

import torch

SHAPES = "shapes.json"
BATCH_BYTES = 1 << 30
HEAD_GAIN = 0.5  # Gemma 4 leaves its scores unscaled, so at 1 rounding would choose the keys


def write_shapes(folder):
    """Beside the config: the tensors that transformers would save."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    tied = model.all_tied_weights_keys
    saved = {name: each for name, each in model.state_dict().items() if name not in tied}
    shapes = {name: each.shape for name, each in revert_weight_conversion(model, saved).items()}
    Path(folder, SHAPES).write_text(json.dumps(shapes))


def tensors(folder, device):
    """A matrix keeps the variance of its input. Gains have either sign, or a tied head would only
    repeat the last token. Biases are 0, and other vectors 1."""
    generator = torch.Generator(device)
    for name, shape in json.loads(Path(folder, SHAPES).read_text()).items():
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
        generator.manual_seed(zlib.crc32(name.encode()))
        if len(shape) > 1:
            yield name, tensor.normal_(std=shape[-1] ** -0.5, generator=generator)
        elif "norm" in name:
            gain = HEAD_GAIN if name.endswith(("q_norm.weight", "k_norm.weight")) else 1
            yield name, tensor.normal_(generator=generator).sign_() * gain
        else:
            yield name, tensor.fill_("bias" not in name)


def send(folder, device, update):
    """Calls update(dict) for a few tensors at a time."""
    batch, size = {}, 0
    for name, tensor in tensors(folder, device):
        batch[name] = tensor
        size += tensor.nbytes
        if size >= BATCH_BYTES:
            update(batch)
            batch, size = {}, 0
    if batch:
        update(batch)
