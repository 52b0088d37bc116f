"""The files beside a model's weights that only Python reads."""

import json
import os
import re
from typing import Any

from ferrule._abi import Status
from ferrule._errors import Error
from ferrule._library import read_gguf

_IN_GGUF = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
_HUB_BLOB = re.compile(r"/models--.*/blobs/|/blobs/[0-9a-f]{2}/[0-9a-f]{64}$")


def read_text(folder: bytes, name: str) -> str | None:
    """`folder` may be a GGUF file."""
    if name in _IN_GGUF and os.path.isfile(folder):
        return read_gguf(folder, name).decode()
    path = os.path.join(os.fsdecode(folder), name)
    if not os.path.isfile(path):
        return None
    root, target = os.path.realpath(os.fsdecode(folder)), os.path.realpath(path)
    if os.path.commonpath([root, target]) != root and not _HUB_BLOB.search(target):
        message = f"{path} is a link that leads out of the model's folder, to {target}"
        raise Error(message, Status.BAD_FILE)
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {error}", Status.BAD_FILE) from None


def read_map(folder: bytes, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    text = read_text(folder, name)
    try:
        content = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"{name} is not JSON: {error}", Status.BAD_FILE) from None
    if not isinstance(content, dict):
        raise Error(f"{name} does not hold a JSON object", Status.BAD_FILE)
    return content


def chat_templates(folder: bytes) -> dict[str, str]:
    """By name. A model with only one calls it "default"."""
    found = read_text(folder, "chat_template.jinja")
    if found is None:
        found = read_map(folder, "tokenizer_config.json").get("chat_template", [])
    if isinstance(found, str):
        return {"default": found}
    try:
        return {entry["name"]: "" + entry["template"] for entry in found or ()}
    except (TypeError, KeyError):
        message = "the chat_template of tokenizer_config.json is neither text nor named templates"
        raise Error(message, Status.BAD_FILE) from None
