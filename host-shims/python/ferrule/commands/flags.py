"""The flags, messages and exit statuses that these commands share with the C program's."""

import argparse
import json
import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

from ferrule._abi import Status
from ferrule._errors import Error

_LOAD_FLAGS = (
    "device",
    "dtype",
    "quantize",
    "exact",
    "threads",
    "max_context",
    "dummy_weights",
    "draft",
    "draft_tokens",
    "plugins",
)
_INTERRUPTED = 130


def printable(text: str) -> str:
    """Without the control characters that a terminal would act on."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def notice(message: object) -> None:
    print(f"ferrule: {printable(str(message))}", file=sys.stderr, flush=True)


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _option(text: str) -> tuple[str, Any]:
    key, found, value = text.partition("=")
    if not key or not found:
        raise argparse.ArgumentTypeError(f"it takes KEY=VALUE, not {text!r}")
    return key, json_or_text(value)


def named_adapter(text: str) -> tuple[str, str]:
    name, found, folder = text.partition("=")
    if found and name and "/" not in name:
        return name, folder
    return os.path.basename(os.path.abspath(text)), text


def new_parser(command: str, summary: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"ferrule {command}", description=summary, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="A folder or a Hugging Face name")
    add = parser.add_argument_group("the model").add_argument
    add("--device", metavar="NAME", help="auto, cpu, cuda or cuda:N")
    add("--dtype", metavar="NAME", help="auto, float32 or bfloat16")
    add("--quantize", metavar="NAME", help="Quantise the weights as they load: fp8, q8_0 or q4_0")
    add("--exact", action="store_const", const=True, help="Make results independent of batching")
    add("--threads", type=int, metavar="N", help="CPU threads")
    add("--max-context", type=int, metavar="N", help="The longest sequence")
    add("--dummy-weights", action="store_const", const=True, help="Use random weights")
    add("--draft", metavar="MODEL", help="A drafter: a head, or a name such as ngram")
    add("--draft-tokens", type=int, metavar="N", help="Drafts in each round")
    add("--plugin", action="append", dest="plugins", metavar="PATH", help="A plugin, or a folder")
    add(
        "--option",
        action="append",
        default=[],
        type=_option,
        metavar="KEY=VALUE",
        help="Any model or engine option; the value is JSON, or else a string",
    )
    return parser


def load_options(flags: argparse.Namespace) -> dict[str, Any]:
    """For ferrule.load."""
    given = {name: getattr(flags, name) for name in _LOAD_FLAGS}
    return {name: value for name, value in given.items() if value is not None} | dict(flags.option)


def run(command: Callable[[argparse.Namespace], None], flags: argparse.Namespace) -> None:
    warnings.showwarning = lambda message, *_, **__: notice(f"warning: {message}")
    try:
        command(flags)
    except Error as error:
        notice(error)
        sys.exit(2 if error.status == Status.INVALID_ARGUMENT else 1)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
