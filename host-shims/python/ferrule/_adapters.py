"""Finding an adapter by name, and where a built-in one starts in a prompt.

A composed checkpoint's config and weights do not tell a LoRA from an aLoRA. Its side files do.
"""

import ast
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ferrule import _arguments, _side_files
from ferrule._abi import Status
from ferrule._errors import Error

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ADAPTER_MAP = re.compile(rf"""\{{%-?\s*set adapter_map\s*=((?:{_STRING}|[^'"%-])*)-?%\}}""", re.S)


def find(description: Mapping[str, Any], name: object) -> Mapping[str, Any]:
    """The adapter's entry in a model's description."""
    _arguments.c_string("adapter", name)
    adapters: dict[object, Mapping[str, Any]] = {
        adapter["name"]: adapter for adapter in description.get("adapters", ())
    }
    if name not in adapters:
        known = f"the adapters are {', '.join(map(repr, adapters))}"
        raise Error(
            f"unknown adapter {name!r}; {known if adapters else 'the model has none'}",
            Status.NOT_FOUND,
        )
    return adapters[name]


def _template_entries(template: str) -> dict[str, dict[str, Any]]:
    """The template's adapter_map, which is read as a literal so that Jinja is not needed."""
    if not (found := _ADAPTER_MAP.search(template)):
        return {}
    # Unlike Python's, a Jinja string can span lines.
    literal = re.sub(_STRING, lambda text: text[0].replace("\n", r"\n"), found[1], flags=re.S)
    try:
        return {name: dict(entry) for name, entry in ast.literal_eval(literal.strip()).items()}
    except (SyntaxError, ValueError, TypeError, AttributeError):
        return {}


def _indexed_kinds(index: Mapping[str, Any]) -> dict[str, object]:
    try:
        return {each["adapter_name"]: each.get("technology") for each in index.get("adapters", ())}
    except (TypeError, KeyError):
        raise Error("adapter_index.json has an adapter without a name", Status.BAD_FILE) from None


def _last_occurrence(part: list[int], whole: list[int]) -> int | None:
    starts = range(len(whole) - len(part), -1, -1)
    return next(
        (i for i in starts if whole[i] == part[0] and whole[i : i + len(part)] == part), None
    )


class BuiltInAdapters:
    """Those of the checkpoint in `folder`. `encode` adds no special tokens."""

    def __init__(self, folder: bytes, streams: int, encode: Callable[[str], list[int]]) -> None:
        self._folder = folder
        self._streams = streams
        self._encode = encode

    @functools.cached_property
    def _entries(self) -> dict[str, dict[str, Any]]:
        kinds = _indexed_kinds(_side_files.read_map(self._folder, "adapter_index.json"))
        template = _side_files.chat_templates(self._folder).get("default", "")
        return {name: {"type": kind} for name, kind in kinds.items()} | _template_entries(template)

    def start(self, adapter: Mapping[str, Any], prompt: Sequence[int]) -> int:
        """The first position that the adapter applies to."""
        if not (invocation := self._invocation(adapter)):
            return 0
        if (start := _last_occurrence(invocation, list(prompt))) is None:
            raise self._not_invoked(adapter["name"], f"the tokens {invocation}")
        return start

    def template_can_start(self, name: str, asked: Sequence[str], history: str, text: str) -> bool:
        """Whether the chat template puts the control token in the right place. If not, the request
        must name the adapter. `asked` is what users wrote, and `history` is the prompt, `text`,
        without its generation prompt."""
        if not (invocation := self._invocation_text(name)):
            return self._streams == 1 or history != text
        # A template searches what users wrote, and then takes the generation prompt's role marker.
        if invocation in text and any(invocation in each for each in asked):
            return True
        if text.startswith(invocation, len(history)):
            return True
        if invocation in text[max(0, len(history) - len(invocation) + 1) :]:
            return False
        raise self._not_invoked(name, "it belongs in a user's message")

    def _not_invoked(self, name: str, detail: str) -> Error:
        text = f" {text!r}" if (text := self._invocation_text(name)) else ""
        return Error(f"the prompt lacks the invocation{text} of the adapter {name!r}: {detail}")

    def _invocation_text(self, name: str) -> str:
        entry = self._entries.get(name, {})
        return str(entry.get("invocation_text", "")) if entry.get("type") == "alora" else ""

    def _invocation(self, adapter: Mapping[str, Any]) -> list[int]:
        """Empty for an adapter that applies to all of a prompt."""
        if self._streams == 2:
            return []
        if adapter["invocation"]:
            return list(adapter["invocation"])
        if self._entries.get(adapter["name"], {}).get("type") == "lora":
            return []
        if (text := self._invocation_text(adapter["name"])) and (ids := self._encode(text)):
            return ids
        raise Error(
            f"adapter_index.json and the chat template do not tell where {adapter['name']!r} "
            f"starts; put its control token, {adapter['control_token']}, in the prompt instead",
            Status.UNSUPPORTED,
        )
