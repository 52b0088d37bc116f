"""Checks on the caller's values. ctypes would wrap a large integer, and cut a string at a NUL."""

import ctypes
import numbers
import operator
import os
import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ferrule._errors import Error

Ids: TypeAlias = Iterable[int] | npt.NDArray[np.integer[Any]]
PathName: TypeAlias = str | os.PathLike[str]

INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1


def wrong_type(name: str, expected: str, value: object) -> Error:
    return Error(f"{name} must be {expected}, not {reprlib.repr(value)}")


def integer(name: str, value: Any, lowest: int = INT32_MIN, highest: int = INT32_MAX) -> int:
    if isinstance(value, bool):
        raise wrong_type(name, "an integer", value)
    try:
        number = operator.index(value)
    except TypeError:
        raise wrong_type(name, "an integer", value) from None
    if not lowest <= number <= highest:
        bound = f"at least {lowest}" if number < lowest else f"at most {highest}"
        raise Error(f"{name} {number} is out of range: it must be {bound}")
    return number


def real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(name, "a number", value)
    try:
        return float(value)
    except OverflowError:
        raise Error(f"{name} is out of range") from None


def items(name: str, expected: str, values: Any) -> list[Any]:
    """The items of a list, an array or any other iterable that is not text."""
    if isinstance(values, str | bytes | bytearray):
        raise wrong_type(name, expected, values)
    try:
        return list(values.tolist() if hasattr(values, "tolist") else values)
    except TypeError:
        raise wrong_type(name, expected, values) from None


def ordered_items(name: str, expected: str, values: object) -> list[Any]:
    """As items(), where the order matters: a set has none, and a dict would give its keys."""
    if isinstance(values, Mapping | Set):
        raise wrong_type(name, expected, values)
    return items(name, expected, values)


def token_ids(name: str, ids: object) -> "ctypes.Array[ctypes.c_int32]":
    values = ordered_items(name, "a list of token ids", ids)
    plain = set(map(type, values)) == {int}
    # Of plain integers only the extremes can be wrong, which spares a long prompt the slow loop.
    for token in (min(values), max(values)) if plain else values:
        integer("token id", token)
    array = (ctypes.c_int32 * len(values))()
    array[:] = values
    return array


def utf8(name: str, text: object) -> bytes:
    if not isinstance(text, str):
        raise wrong_type(name, "a string", text)
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"{name} is not UTF-8: it has a lone surrogate at {error.start}") from None


def c_string(name: str, text: object) -> bytes:
    encoded = utf8(name, text)
    if b"\0" in encoded:
        raise Error(f"{name} cannot hold a NUL character")
    return encoded


def file_path(name: str, path: Any) -> bytes:
    try:
        encoded = os.fsencode(path)
    except (TypeError, UnicodeEncodeError):
        raise wrong_type(name, "a path", path) from None
    if b"\0" in encoded:
        raise Error(f"{name} cannot hold a NUL character")
    return os.path.expanduser(encoded)
