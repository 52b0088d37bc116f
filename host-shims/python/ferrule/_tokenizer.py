"""Text to token ids and back."""

import ctypes
import functools
import itertools
import os
import threading
from ctypes import c_uint64, c_void_p

from ferrule import _abi, _arguments
from ferrule._arguments import Ids, PathName
from ferrule._errors import Error
from ferrule._library import call, call_for_buffers, call_for_bytes, destroy
from ferrule._lifetime import when_collected


def _decode_flags(skip_special_tokens: bool) -> int:
    return 0 if skip_special_tokens else _abi.FR_DECODE_KEEP_SPECIAL


def tokenizer_file(model: bytes) -> bytes:
    return os.path.join(model, b"tokenizer.json") if os.path.isdir(model) else model


class BorrowedTokenizer:
    """An fr_tokenizer that something else keeps alive."""

    def __init__(self, pointer: c_void_p) -> None:
        self._pointer = pointer

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of the text, with the start and end tokens that the tokenizer adds."""
        encoded = _arguments.utf8("the text", text)
        flags = 0 if add_special_tokens else _abi.FR_ENCODE_BARE
        ids = call_for_bytes("fr_tokenizer_encode", self._pointer, encoded, len(encoded), flags)
        return memoryview(ids).cast("i").tolist()

    def decode(self, ids: Ids, skip_special_tokens: bool = True) -> str:
        """The text of the ids, with U+FFFD for bytes that form no character."""
        array = _arguments.token_ids("ids", ids)
        flags = _decode_flags(skip_special_tokens)
        text = call_for_bytes("fr_tokenizer_decode", self._pointer, array, len(array), flags)
        return text.decode()

    def list_tokens(self) -> tuple[list[bytes], list[int]]:
        """By id, the bytes that each token adds in the middle of a text; and the special ids."""
        joined, ends, special = call_for_buffers("fr_tokenizer_list_tokens", 3, self._pointer)
        bounds = itertools.pairwise([0, *memoryview(ends).cast("Q")])
        return [joined[start:end] for start, end in bounds], memoryview(special).cast("i").tolist()

    def stream_decoder(
        self, context: Ids = (), skip_special_tokens: bool = True
    ) -> "StreamDecoder":
        """Decodes one token at a time. `context` holds the ids before, such as a prompt."""
        array = _arguments.token_ids("context", context)
        flags = _decode_flags(skip_special_tokens)
        pointer = c_void_p()
        call("fr_detokenizer_create", self._pointer, array, len(array), flags, pointer)
        return StreamDecoder(pointer, self)


class Tokenizer(BorrowedTokenizer):
    """That of a tokenizer.json, its folder or a GGUF file, for use without a model."""

    def __init__(self, path: PathName) -> None:
        file = _arguments.file_path("the tokenizer's path", path)
        super().__init__(c_void_p())
        when_collected(self, destroy, "fr_tokenizer_close", self._pointer)
        call("fr_tokenizer_open", tokenizer_file(file), self._pointer)


class HeldTokenizerFile:
    """A tokenizer.json that is kept open, so that it can still be read after it is removed."""

    def __init__(self, folder: bytes) -> None:
        self._name = self._path = os.fsdecode(tokenizer_file(folder))
        try:
            descriptor = os.open(self._name, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO would block
        except OSError:
            return  # reading it by name will say why
        when_collected(self, os.close, descriptor)
        if os.path.exists(path := f"/proc/self/fd/{descriptor}"):
            self._path = path

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        try:
            return Tokenizer(self._path)
        except Error as error:
            raise Error(str(error).replace(self._path, self._name), error.status) from None


class StreamDecoder:
    """Turns tokens into text as they come, and holds back what is not yet a whole character."""

    def __init__(self, pointer: c_void_p, tokenizer: BorrowedTokenizer) -> None:
        self._pointer = pointer
        self._tokenizer = tokenizer  # must outlive the pointer
        self._lock = threading.Lock()
        when_collected(self, destroy, "fr_detokenizer_destroy", pointer)

    def push(self, token: int) -> str:
        """Adds a token, and returns the text that is now certain."""
        return self._text_of("fr_detokenizer_push", _arguments.integer("token id", token))

    def finish(self) -> str:
        """Returns the text that was held back."""
        return self._text_of("fr_detokenizer_finish")

    def _text_of(self, function: str, *arguments: int) -> str:
        text, size = c_void_p(), c_uint64()
        with self._lock:
            call(function, self._pointer, *arguments, text, size)
            return ctypes.string_at(text, size.value).decode()
