"""Reading the JSON of a request, so that no part of it is ignored."""

import json
import reprlib
from typing import Any, NoReturn

from ferrule import _arguments
from ferrule._abi import Status
from ferrule._errors import Error

_KINDS = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def parse_json(name: str, text: str | bytes) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise Error(f"{name} is not JSON: {error}") from None


class Fields:
    """A JSON object whose members are taken one by one. A null counts as absent."""

    def __init__(self, name: str, members: object) -> None:
        if not isinstance(members, dict):
            raise _arguments.wrong_type(name, _KINDS[dict], members)
        self._name = name
        self._left = {key: value for key, value in members.items() if value is not None}

    def take(self, key: str, kind: type = object, default: Any = None) -> Any:
        if key not in self._left:
            return default
        value = self._left.pop(key)
        if not isinstance(value, kind):
            raise _arguments.wrong_type(key, _KINDS[kind], value)
        return value

    def need(self, key: str, kind: type = object) -> Any:
        if key not in self._left:
            raise Error(f"{self._name} lacks {key}")
        return self.take(key, kind)

    def integer(self, key: str, lowest: int, highest: int = _arguments.INT32_MAX) -> int | None:
        value = self.take(key)
        return None if value is None else _arguments.integer(key, value, lowest, highest)

    def allow_only(self, key: str, *values: object) -> None:
        """For a feature that is not offered, but that clients name with its neutral value."""
        if (value := self.take(key)) is not None and value not in values:
            raise Error(f"{key} {reprlib.repr(value)} is not supported", Status.UNSUPPORTED)

    def finish(self) -> None:
        if self._left:
            keys = reprlib.repr(list(self._left))[1:-1]
            raise Error(f"{self._name} has fields that are not supported: {keys}")
