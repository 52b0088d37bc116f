"""Texts to vectors, through an fr_embedder."""

import itertools
import re
import threading
from collections.abc import Mapping
from ctypes import c_void_p
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ferrule import _arguments
from ferrule._abi import Status, fr_embed_request
from ferrule._errors import Error
from ferrule._library import call
from ferrule._lifetime import Lifetime

# Python handles a signal only between C calls, so this bounds the delay of Ctrl-C and of close().
_BYTES_PER_CALL = {"cpu": 1 << 15, "cuda": 1 << 23}
_BYTES_PER_TEXT = 8  # for its start and end tokens


def _encoded(texts: list[Any]) -> list[bytes]:
    try:
        return list(map(str.encode, texts))
    except (TypeError, UnicodeEncodeError):
        return [_arguments.utf8(f"text {index}", text) for index, text in enumerate(texts)]


class Embeddings(NamedTuple):
    """Each has an entry for each text."""

    vectors: npt.NDArray[np.float32]
    token_counts: npt.NDArray[np.int32]
    truncated: npt.NDArray[np.uint8]


class Embedder:
    """Lets threads take turns. Call it while using the lifetime."""

    def __init__(
        self, handle: c_void_p, lifetime: Lifetime, description: Mapping[str, Any]
    ) -> None:
        self._handle = handle
        self._lifetime = lifetime
        self._width: int = description["embedding"]["dimensions"]
        self._bytes_per_call = _BYTES_PER_CALL[description["device"]["kind"]]
        self._turn = threading.Lock()
        self.counts = {"texts": 0, "truncated_texts": 0}

    def __call__(
        self,
        texts: list[Any],
        prompt_name: object,
        dimensions: object,
        prompt: object,
        abandoned: threading.Event | None,
    ) -> Embeddings:
        request = fr_embed_request()
        if prompt_name is not None:
            request.prompt_name = _arguments.c_string("prompt_name", prompt_name)
        if prompt is not None:
            request.prompt = _arguments.c_string("prompt", prompt)
        if dimensions is not None:
            request.dimensions = _arguments.integer("dimensions", dimensions, 1, self._width)
        try:
            vectors = np.empty((len(texts), request.dimensions or self._width), np.float32)
        except MemoryError:
            raise Error(f"no memory for {len(texts)} vectors", Status.OUT_OF_MEMORY) from None
        made = Embeddings(vectors, np.empty(len(texts), np.int32), np.empty(len(texts), np.uint8))
        encoded = _encoded(texts)
        sizes = np.fromiter(map(len, encoded), np.uint64, len(encoded))
        calls = np.cumsum(sizes + _BYTES_PER_TEXT) // self._bytes_per_call
        bounds = [0, *(np.flatnonzero(np.diff(calls)) + 1).tolist(), len(texts)]
        for first, end in itertools.pairwise(bounds):
            self._lifetime.check_open()
            if abandoned and abandoned.is_set():
                raise Error("no one awaits these vectors any more", Status.WRONG_STATE)
            part = Embeddings._make(array[first:end] for array in made)
            try:
                self._run(request, encoded[first:end], sizes[first:end], part)
            except Error as error:
                raise _counting_from(first, error) from None
        return made

    def _run(
        self,
        request: fr_embed_request,
        texts: list[bytes],
        sizes: npt.NDArray[np.uint64],
        made: Embeddings,
    ) -> None:
        ends = np.cumsum(sizes)
        request.count = len(texts)
        request.texts = b"".join(texts)
        request.ends = ends.ctypes.data
        request.vectors = made.vectors.ctypes.data
        request.token_counts = made.token_counts.ctypes.data
        request.truncated = made.truncated.ctypes.data
        with self._turn:
            call("fr_embedder_run", self._handle, request)
            self.counts["texts"] += len(texts)
            self.counts["truncated_texts"] += int(np.count_nonzero(made.truncated))


def _counting_from(first: int, error: Error) -> Error:
    """The library numbers the texts of one call."""
    message = re.sub(r"^text (\d+)", lambda match: f"text {first + int(match[1])}", str(error))
    return Error(message, error.status)
