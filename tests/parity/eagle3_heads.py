"""Random Eagle3 heads that need no other package, and drafting through the step API."""

import json
from array import array

import numpy as np
import torch
from safetensors.torch import save_file

from ferrule._library import call
from ferrule._steps import DRAFT_ROW, StepModel, address

BLOCK = 8


def layer_config(width, vocabulary, **changes):
    config = {"model_type": "llama", "vocab_size": vocabulary, "hidden_size": width}
    config |= {"intermediate_size": 136, "num_hidden_layers": 1, "rms_norm_eps": 0.01}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    return config | {"rope_theta": 300.0, "max_position_embeddings": 64} | changes


def write_head(folder, width, vocabulary, tokens, **changes):
    """In the EAGLE layout, with no embedding of its own. It drafts only from `tokens`."""
    config = layer_config(width, vocabulary, architectures=["LlamaForCausalLMEagle3"])
    config |= {"draft_vocab_size": len(tokens), "num_hidden_layers": 36} | changes
    shapes = {"fc": (width, 3 * width), "norm": (width,), "lm_head": (len(tokens), width)}
    layer = {f"{name}norm": (width,) for name in ("input_layer", "hidden_", "post_attention_layer")}
    layer |= {f"self_attn.{name}_proj": (32, 2 * width) for name in "kv"}
    layer |= {"self_attn.q_proj": (64, 2 * width), "self_attn.o_proj": (width, 64)}
    layer |= {f"mlp.{name}_proj": (136, width) for name in ("gate", "up")}
    layer |= {"mlp.down_proj": (width, 136)}
    shapes |= {f"midlayer.{name}": shape for name, shape in layer.items()}
    torch.manual_seed(2)
    weights = {
        f"{name}.weight": torch.randn(shape) * shape[1] ** -0.5
        if shape[1:]
        else 1 + torch.randn(shape) / 3
        for name, shape in shapes.items()
    }
    weights["d2t"] = torch.tensor(tokens) - torch.arange(len(tokens))
    weights["t2d"] = torch.isin(torch.arange(vocabulary), torch.tensor(tokens))
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return folder


class Drafting:
    """One sequence of a model with a head, in scattered blocks."""

    def __init__(self, target, head, device="cpu", **options):
        options = {"device": device, "dtype": "float32", "draft_tokens": 3} | options
        self.model = StepModel(str(target), {"draft": str(head), "max_context": 256, **options})
        self.description = self.model.describe()
        groups = range(len(self.description["cache_groups"]))
        self.model.allocate_cache(256 // BLOCK + 1, list(groups), [BLOCK for _ in groups])
        self.row = self.model.tables.take_row()
        for group in groups:
            blocks = np.random.default_rng(group).permutation(256 // BLOCK) + 1
            self.model.tables.append(self.row, group, blocks.tolist())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.model.close()

    def run(self, tokens, start, history, wanted=3):
        """Returns the drafts that follow the history, and the logits of each."""
        step = self.model.forward(tokens, [start], [len(tokens)], [1], [self.row])
        known = array("i", history)
        drafts, logits = (
            [],
            np.empty((wanted, self.description["drafter"]["vocabulary"]), np.float32),
        )
        for count in range(min(wanted, 1), wanted + 1):
            self.model.draft(step, DRAFT_ROW.pack(address(known), len(known), 0, count))
            result = self.model.wait(step)
            drafts = result.drafts[: result.draft_counts[0]]
            assert len(drafts) == count
            if count:
                call("fr_step_read_draft_logits", step, 0, logits[count - 1].ctypes.data)
        self.model.release(step)
        return drafts, logits
