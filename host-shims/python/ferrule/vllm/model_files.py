"""From vLLM's model name to a folder. vLLM's own hub client is used, for its flags and settings."""

import functools
import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub

from ferrule._abi import Status
from ferrule._errors import Error
from ferrule._steps import OpenModel

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in the order that Ferrule prefers
_DESCRIBING = ("config.json", "generation_config.json", "tokenizer.json")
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


def open_unloaded(config: Any) -> OpenModel:
    """The model of vLLM's config, for the front end, which has no use for its weights."""
    folder = fetch(config.model, weights=False, revision=config.revision, token=config.hf_token)
    return OpenModel(folder, {"device": "cpu", "dummy_weights": folder != config.model})


@functools.cache
def _download_adapter(name: str) -> str:
    try:
        return str(huggingface_hub.snapshot_download(name, allow_patterns=["adapter_*"]))
    except Exception as error:
        message = f"the adapter {name} is not a folder, and cannot be downloaded: {error}"
        raise Error(message, Status.NOT_FOUND) from None


def fetch_adapter(path: str) -> str:
    path = os.path.expanduser(path) if "\0" not in path else path
    is_local = os.path.isabs(path) or os.path.exists(path)
    return os.path.abspath(path) if is_local else _download_adapter(path)
