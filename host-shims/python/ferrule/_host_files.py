"""A model's files under a Python host, whose own hub client is used for its flags and settings."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub

from ferrule._errors import Error
from ferrule._model import inspect

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in the order that Ferrule prefers
_DESCRIBING = ("config.json", "generation_config.json", "hf_quant_config.json", "tokenizer.json")
_MODULES = "modules.json"
_DESCRIBING_MODULES = (
    "adapter_config.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "tokenizer_config.json",
)


def fetch(model: str, *, weights: bool, **hub_options: Any) -> str:
    if os.path.exists(model):
        return model

    def download(*names: str) -> str:
        folder: str = huggingface_hub.snapshot_download(
            model, allow_patterns=list(names), **hub_options
        )
        return folder

    def download_weights(within: str) -> None:
        for name in (os.path.join(within, each) for each in _WEIGHT_FILES):
            index = Path(folder, f"{name}.index.json")
            download(name, f"{name}.index.json")
            if Path(folder, name).exists():
                break
            if index.exists():
                shards = set(json.loads(index.read_text())["weight_map"].values())
                download(*(os.path.join(within, each) for each in shards))
                break

    folder = download(*_DESCRIBING, _MODULES)
    places = [""]
    if Path(folder, _MODULES).exists():
        places = [each["path"] for each in json.loads(Path(folder, _MODULES).read_text())]
        names = (*_DESCRIBING, *_DESCRIBING_MODULES)
        download(*(os.path.join(within, name) for within in {"", *places} for name in names))
    for within in places if weights else ():
        download_weights(within)
    return folder


def _longest_context(folder: Path, default: int) -> int:
    """Some models give more than their default context to a host that asks for it."""
    offered = json.loads((folder / "config.json").read_bytes()).get("max_position_embeddings")
    if isinstance(offered, int) and offered > default:
        with contextlib.suppress(Error):
            inspect(folder, dummy_weights=True, max_context=offered)
            return offered
    return default


def describe(model: str, **hub_options: Any) -> dict[str, Any]:
    """The model's description and its `longest_context`. Downloads no weights."""
    folder = Path(fetch(model, weights=False, **hub_options))
    # A hub model's weights may be absent or half there, and must not change the answer.
    described = inspect(folder, dummy_weights=not os.path.exists(model))
    return described | {"longest_context": _longest_context(folder, described["max_context"])}
