"""Rendering a model's chat template as transformers does. Importing this imports Jinja."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ferrule import _side_files
from ferrule._abi import Status
from ferrule._errors import Error, missing_extra

try:
    import jinja2.ext
    import jinja2.parser
    import jinja2.sandbox
except ImportError as error:
    raise missing_extra("chat needs", "serve", error) from None

# transformers acts on these itself, so as variables they would be ignored.
_NOT_VARIABLES = ("messages", "chat_template", "continue_final_message", "tokenize")


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks a reply for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **more: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)


def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json  # Jinja's own escapes HTML
    functions = {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.datetime.now().strftime(form),
    }
    try:
        return environment.from_string(source, functions)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise Error(f"the chat template is not valid Jinja: {error}", Status.BAD_FILE) from None


def _special_tokens(folder: bytes) -> dict[str, str]:
    config = _side_files.read_map(folder, "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= _side_files.read_map(folder, "special_tokens_map.json")
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        config |= extra
    texts = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


class ChatTemplate:
    """The template of the model in `folder`. Any number of threads may use it at once."""

    def __init__(self, folder: bytes) -> None:
        sources = _side_files.chat_templates(folder)
        if "default" not in sources:
            raise Error(
                "the model has no default chat template, in chat_template.jinja or "
                "tokenizer_config.json; use generate",
                Status.NOT_FOUND,
            )
        self._default = _compile(sources["default"])
        self._for_tools = _compile(sources["tool_use"]) if "tool_use" in sources else self._default
        self._variables = _special_tokens(folder) | {
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
        }

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """The prompt, with any start token in it: tokenise it without special tokens."""
        if refused := [name for name in _NOT_VARIABLES if variables.get(name)]:
            raise Error(f"chat_template_kwargs cannot set {refused[0]}", Status.UNSUPPORTED)
        template = self._default if variables.get("tools") is None else self._for_tools
        try:
            return template.render({**self._variables, **variables, "messages": messages})
        except Exception as error:
            raise Error(f"the chat template failed on these messages: {error}") from error

    @functools.cached_property
    def takes_parts(self) -> bool:
        """Whether content may be a list. Other templates fail on one, or print it as Python."""
        part = {"type": "text", "text": "<shown>", "note": "<hidden>"}
        try:
            text = self.render([{"role": "user", "content": [part]}], {})
        except Error:
            return False
        return part["text"] in text and part["note"] not in text
