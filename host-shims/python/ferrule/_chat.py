"""From a conversation to a prompt, with its clips and its adapter."""

from __future__ import annotations

import base64
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ferrule import _adapters, _arguments
from ferrule._abi import Status
from ferrule._errors import Error

if TYPE_CHECKING:
    from ferrule._chat_template import ChatTemplate


@dataclasses.dataclass
class ChatPrompt:
    ids: list[int]
    clips: list[bytes]  # sound files, one for each marker in the ids
    adapter: str | None  # for the request; None if the ids switch it on


def split_conversations(messages: object) -> tuple[list[Any], bool]:
    """The conversations, and whether they came as a list of them."""
    parts = _arguments.ordered_items("messages", "a list of dicts", messages)
    if parts and isinstance(parts[0], list | tuple):
        return parts, True
    return [parts], False


def _sound_file(part: Mapping[str, Any]) -> bytes:
    audio = part.get("input_audio")
    data = audio.get("data") if isinstance(audio, Mapping) else None
    if not isinstance(data, str):
        raise _arguments.wrong_type("input_audio", 'a dict with "data" in base64', audio)
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError as error:
        raise Error(f"the data of an input_audio part is not base64: {error}") from None


def _part(part: object, clips: list[bytes]) -> Mapping[str, Any]:
    if not isinstance(part, Mapping):
        raise _arguments.wrong_type("a content part", "a dict with a type", part)
    if part.get("type") == "input_audio":
        clips.append(_sound_file(part))
        return {"type": "input_audio"}
    if part.get("type") != "text":
        raise Error(
            f"a content part of type {part.get('type')!r} is not supported; the types are text "
            "and input_audio, and no URL is fetched",
            Status.UNSUPPORTED,
        )
    _arguments.utf8("the text of a content part", part.get("text"))
    return part


def _asked(turns: list[Mapping[str, Any]]) -> list[str]:
    """The texts in the users' messages."""
    texts = []
    for content in (turn["content"] for turn in turns if turn["role"] == "user"):
        if isinstance(content, str):
            texts.append(content)
        else:
            texts += [part["text"] for part in content if part["type"] == "text"]
    return texts


def _one_adapter(adapter: object, in_variables: object) -> Any:
    if adapter is not None and in_variables is not None and adapter != in_variables:
        raise Error(f"adapter is {adapter!r}, but adapter_name is {in_variables!r}")
    return in_variables if adapter is None else adapter


class Chat:
    """For the model in `folder`, which need not be loaded. `encode` adds no special tokens."""

    def __init__(
        self, folder: bytes, built_in: _adapters.BuiltInAdapters, encode: Callable[[str], list[int]]
    ) -> None:
        self._folder = folder
        self._built_in = built_in
        self._encode = encode

    @functools.cached_property
    def template(self) -> ChatTemplate:
        from ferrule._chat_template import ChatTemplate

        return ChatTemplate(self._folder)

    def prompt(
        self, description: Mapping[str, Any], messages: object, adapter: object, variables: object
    ) -> ChatPrompt:
        if not isinstance(variables, Mapping | None):
            raise _arguments.wrong_type("chat_template_kwargs", "a dict", variables)
        variables = dict(variables or {})
        name = _one_adapter(adapter, variables.pop("adapter_name", None))
        chosen = None if name is None else _adapters.find(description, name)
        clips: list[bytes] = []
        given = _arguments.ordered_items("messages", "a list of dicts", messages)
        if not (turns := [self._message(message, clips) for message in given]):
            raise Error("there are no messages")
        text = self.template.render(turns, variables)
        self._check_roles(turns, variables)
        if chosen and chosen["built_in"]:
            history = self.template.render(turns, variables | {"add_generation_prompt": False})
            if self._built_in.template_can_start(name, _asked(turns), history, text):
                switched = self.template.render(turns, variables | {"adapter_name": name})
                if switched != text:
                    return ChatPrompt(self._encode(switched), clips, None)
        return ChatPrompt(self._encode(text), clips, name)

    def _check_roles(self, turns: list[Mapping[str, Any]], variables: Mapping[str, Any]) -> None:
        """A template may pass over a role that it does not know."""
        roles = sorted({turn["role"] for turn in turns} - {"system", "user", "assistant"})
        if not roles:
            return
        marks = {role: f"[[{index}]]" for index, role in enumerate(roles)}
        marked = [{**turn, "content": marks.get(turn["role"], "-")} for turn in turns]
        shown = set(re.findall(r"\[\[\d+]]", self.template.render(marked, dict(variables))))
        if dropped := [role for role in roles if marks[role] not in shown]:
            raise Error(f"the chat template leaves out messages with the role {dropped[0][:80]!r}")

    def _message(self, message: object, clips: list[bytes]) -> Mapping[str, Any]:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise _arguments.wrong_type("a message", "a dict with a role", message)
        content = message.get("content")
        if content is None and message["role"] == "assistant":
            return message if message.get("tool_calls") else {**message, "content": ""}
        if isinstance(content, str):
            return message
        listed = _arguments.ordered_items("a message's content", "text or a list of parts", content)
        parts = [_part(part, clips) for part in listed]
        if self.template.takes_parts:
            return {**message, "content": parts}
        return {**message, "content": "\n".join(p["text"] for p in parts if p["type"] == "text")}
