"""A model's files under a Python host, whose own hub client is used for its flags and settings."""

import atexit
import contextlib
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub

from ferrule import _hub, _side_files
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


def _link_to_gguf(folder: str) -> str:
    """Beside the folder, where no model's own files can put one."""
    return f"{os.path.abspath(folder)}.ferrule-gguf"


def names_tagged_file(model: str) -> bool:
    return not os.path.exists(model) and bool(re.fullmatch(r"[\w./-]+:[^/:].*", model))


def _fetch_tagged(model: str, options: dict[str, Any]) -> str:
    """The `ferrule` command knows which file a tag picks."""
    settings = {"HF_TOKEN": options.get("token"), "HF_HUB_CACHE": options.get("cache_dir")}
    variables = {key: value for key, value in settings.items() if isinstance(value, str)}
    name = f"{model}@{options['revision']}" if options.get("revision") else model
    return os.fsdecode(_hub.resolve(name, weights=True, variables=variables))


def folder_for(gguf_file: str, *, with_tokenizer: bool) -> str:
    """What a host reads in the place of the file, until this process ends. `fetch` leads back."""
    file = os.fsencode(gguf_file)
    # With no model_type and this class, transformers takes the tokenizer as it is written.
    contents = {
        "config.json": '{"architectures": ["Unnamed"]}',
        "generation_config.json": _side_files.read_text(file, "generation_config.json"),
    }
    if with_tokenizer:
        config = _side_files.read_map(file, "tokenizer_config.json")
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        contents["tokenizer_config.json"] = json.dumps(config)
        contents["tokenizer.json"] = _side_files.read_text(file, "tokenizer.json")
    parent = tempfile.mkdtemp(prefix="ferrule-")
    atexit.register(shutil.rmtree, parent, ignore_errors=True)
    os.mkdir(folder := os.path.join(parent, "model"))
    os.symlink(os.path.abspath(gguf_file), _link_to_gguf(folder))
    for name, text in contents.items():
        Path(folder, name).write_text(text or "", encoding="utf-8")
    return folder


def fetch(model: str, *, weights: bool, **hub_options: Any) -> str:
    """A folder, or a GGUF file."""
    if os.path.islink(link := _link_to_gguf(model)):
        return os.readlink(link)
    if os.path.exists(model):
        return model
    if names_tagged_file(model):
        return _fetch_tagged(model, hub_options)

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
                shards = set(json.loads(index.read_bytes())["weight_map"].values())
                download(*(os.path.join(within, each) for each in shards))
                break

    folder = download(*_DESCRIBING, _MODULES)
    places = [""]
    if Path(folder, _MODULES).exists():
        places = [each["path"] for each in json.loads(Path(folder, _MODULES).read_bytes())]
        names = (*_DESCRIBING, *_DESCRIBING_MODULES)
        download(*(os.path.join(within, name) for within in {"", *places} for name in names))
    for within in places if weights else ():
        download_weights(within)
    return folder


def _longest_context(folder: Path, default: int) -> int:
    """Some models give more than their default context to a host that asks for it."""
    offered = _side_files.read_map(bytes(folder), "config.json").get("max_position_embeddings")
    if isinstance(offered, int | float) and offered > default:
        with contextlib.suppress(Error, OverflowError):
            inspect(folder, dummy_weights=True, max_context=int(offered))
            return int(offered)
    return default


def describe(model: str, **hub_options: Any) -> dict[str, Any]:
    """The model's description and its `longest_context`. Downloads no weights."""
    folder = Path(fetch(model, weights=False, **hub_options))
    # A hub model's weights may be absent or half there, and must not change the answer.
    described = inspect(folder, dummy_weights=not os.path.exists(model))
    return described | {"longest_context": _longest_context(folder, described["max_context"])}
