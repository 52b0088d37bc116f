"""The files that vLLM's front end needs, and those of its adapters."""

import functools
import os
from typing import Any

import huggingface_hub

from ferrule._abi import Status
from ferrule._errors import Error
from ferrule._host_files import fetch
from ferrule._steps import OpenModel


def open_unloaded(config: Any) -> OpenModel:
    """The model of vLLM's config, for the front end, which has no use for its weights."""
    folder = fetch(config.model, weights=False, revision=config.revision, token=config.hf_token)
    return OpenModel(folder, {"device": "cpu", "dummy_weights": not os.path.exists(config.model)})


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
