"""From vLLM's model name to a folder. vLLM's own hub client is used, for its flags and settings."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub

_INDEX = "model.safetensors.index.json"


def fetch(model: str, *, weights: bool, **hub_options: Any) -> str:
    if os.path.exists(model):
        return model

    def download(*names: str) -> str:
        folder: str = huggingface_hub.snapshot_download(
            model, allow_patterns=list(names), **hub_options
        )
        return folder

    folder = download("config.json", "generation_config.json", *([_INDEX] if weights else []))
    index = Path(folder, _INDEX)
    if weights and index.exists():
        download(*set(json.loads(index.read_text())["weight_map"].values()))
    elif weights:
        download("model.safetensors")
    return folder
