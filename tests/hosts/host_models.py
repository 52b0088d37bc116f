"""Makers of the models that the tests run under other projects' schedulers."""

import importlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field


def plugin_path(build_dir):
    libraries = ["examples", "test-plugins/probe.so", "test-plugins/layers.so"]
    return os.pathsep.join(str(build_dir / "lib" / name) for name in libraries)


@dataclass
class Model:
    make: Callable  # (pytest's request, an empty folder) -> the model's folder
    downloads: bool = False  # and so is not run on a GPU, which may be offline
    arguments: dict = field(default_factory=dict)  # for the host


def published(fixture):
    return Model(lambda request, _: request.getfixturevalue(fixture), downloads=True)


def renamed_gpt2(request, folder):
    original = request.getfixturevalue("gpt2")
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).symlink_to(original / name)
    config = json.loads((original / "config.json").read_text())
    config |= {"model_type": "quillon", "architectures": ["QuillonForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    return folder


def tiny(model_type, **settings):
    """Random weights, so that every token in the cache matters to the next one."""

    def make(_, folder):
        import oracle

        sizes = {"vocab_size": 311, "hidden_size": 96, "intermediate_size": 200}
        sizes |= {"num_hidden_layers": 3, "num_attention_heads": 6, "num_key_value_heads": 2}
        sizes |= {"max_position_embeddings": 512, "pad_token_id": None}
        sizes |= {"bos_token_id": 1, "eos_token_id": 2}
        oracle.random_model(model_type, **sizes | settings).bfloat16().save_pretrained(folder)
        return folder

    return Model(make)


def built(module, function, arguments=None, **changes):
    """One of the parity tests' random models."""

    def make(_, folder):
        model = getattr(importlib.import_module(module), function)(**changes)
        model.bfloat16().save_pretrained(folder)
        return folder

    return Model(make, arguments=arguments or {})


def probe(**config):
    """Two cache groups of one kind, and a layer from another plugin."""

    def make(_, folder):
        import safetensors.torch

        import probe_model

        (folder / "config.json").write_text(
            json.dumps({"model_type": "probe", "shift": 3} | config)
        )
        safetensors.torch.save_file(probe_model.random_weights(), folder / "model.safetensors")
        return folder

    return make
