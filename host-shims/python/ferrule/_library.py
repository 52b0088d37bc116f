"""Finding libferrule, and calling it."""

import ctypes
import functools
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ferrule import _abi
from ferrule._abi import Status, fr_buffer, fr_error
from ferrule._errors import Error


@functools.cache
def library_path() -> Path:
    if chosen := os.environ.get("FERRULE_LIBRARY"):
        return Path(chosen).resolve()
    # An editable install spreads the package over two folders.
    paths = [Path(folder, "lib", "libferrule.so") for folder in sys.modules["ferrule"].__path__]
    return next(filter(Path.exists, paths), paths[0]).resolve()


def program_path() -> Path:
    """The `ferrule` command that was built with the library."""
    return library_path().parent.parent / "bin" / "ferrule"


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library_path()))
    except OSError as error:
        raise Error(
            f"cannot load the library: {error}. Run `pip install .` in Ferrule's source folder, "
            "or set FERRULE_LIBRARY to a built libferrule.so",
            Status.NOT_FOUND,
        ) from None


@functools.cache
def bind(name: str) -> Any:
    """The C function, with its prototype."""
    try:
        function = _library()[name]
    except AttributeError:
        raise Error(f"{library_path()} has no function {name}", Status.UNSUPPORTED) from None
    if name in _abi.DESTRUCTORS:
        function.argtypes, function.restype = (ctypes.c_void_p,), None
    else:
        function.argtypes = (*_abi.FALLIBLE_FUNCTIONS[name], ctypes.POINTER(fr_error))
        function.restype = ctypes.c_int32
    return function


def to_exception(error: fr_error) -> Error:
    return Error(error.message.decode(errors="replace"), error.status)


def call(name: str, *arguments: object) -> None:
    """Calls a function that can fail. Other Python threads run meanwhile."""
    error = fr_error()
    if bind(name)(*arguments, error) != Status.OK:
        raise to_exception(error)


def destroy(name: str, pointer: object) -> None:
    if pointer:
        bind(name)(pointer)


@contextmanager
def _returned_buffers(name: str, count: int, *arguments: object) -> Iterator[list[fr_buffer]]:
    buffers = [fr_buffer() for _ in range(count)]
    try:
        call(name, *arguments, *buffers)
        yield buffers
    finally:
        for buffer in buffers:
            if buffer.data:
                destroy("fr_buffer_free", ctypes.byref(buffer))


def call_for_buffers(name: str, count: int, *arguments: object) -> list[bytes]:
    """Calls a function whose last `count` arguments each receive a buffer."""
    with _returned_buffers(name, count, *arguments) as buffers:
        return [ctypes.string_at(buffer.data, buffer.size) for buffer in buffers]


def call_for_bytes(name: str, *arguments: object) -> bytes:
    """Calls a function whose last argument receives a buffer."""
    return call_for_buffers(name, 1, *arguments)[0]


def call_for_map(name: str, *arguments: object) -> dict[str, Any]:
    """Calls a function whose last argument receives a msgpack map."""
    with _returned_buffers(name, 1, *arguments) as (msgpack,):
        text = call_for_bytes("fr_msgpack_to_json", msgpack)
    result: dict[str, Any] = json.loads(text.decode(errors="replace"))
    return result


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    raise TypeError


def _option_as_json(key: str, value: object) -> str:
    try:
        text = json.dumps(value, default=_plain, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError):
        raise Error(f'the option "{key}" cannot be {value!r}') from None
    if r"\u0000" in text.replace(r"\\", ""):
        raise Error(f'the option "{key}" cannot hold a NUL character')
    return f"{json.dumps(key)}: {text}"


@contextmanager
def packed(options: Mapping[str, object]) -> Iterator[fr_buffer]:
    """The options as a msgpack map."""
    text = "{" + ", ".join(_option_as_json(key, value) for key, value in options.items()) + "}"
    encoded = text.encode(errors="surrogatepass")
    with _returned_buffers("fr_msgpack_from_json", 1, encoded) as (msgpack,):
        yield msgpack


@contextmanager
def _runtime(plugins: object) -> Iterator[ctypes.c_void_p]:
    paths = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    runtime = ctypes.c_void_p()
    try:
        with packed({"plugins": paths}) as msgpack:
            call("fr_runtime_create", _abi.FR_ABI_VERSION, msgpack, runtime)
        yield runtime
    finally:
        destroy("fr_runtime_destroy", runtime)


def open_model(
    folder: bytes, plugins: object, options: Mapping[str, object], model: ctypes.c_void_p
) -> None:
    """Fills `model`, in a runtime of its own."""
    with _runtime(plugins) as runtime, packed(options) as msgpack:
        call("fr_model_open", runtime, folder, msgpack, model)


def read_gguf(path: bytes, name: str) -> bytes:
    """One of the JSON files that a GGUF file stands for."""
    with _runtime(()) as runtime:
        return call_for_bytes("fr_runtime_read_gguf", runtime, path, name.encode())
