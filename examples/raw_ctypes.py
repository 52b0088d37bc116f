"""A host in Python's standard library alone, as a pattern for binding any other language.

python raw_ctypes.py "$(ferrule path lib)/libferrule.so" MODEL_FOLDER "Once upon a time"
"""

import contextlib
import ctypes
import os
import sys
from ctypes import POINTER, Structure, byref, c_char_p, c_int32, c_uint32, c_uint64, c_void_p

ABI_VERSION = 1 << 16 | 0  # the oldest that has all that is used here
WAIT_FOREVER = -1


class Error(Structure):
    _fields_ = (("status", c_int32), ("message", ctypes.c_char * 2044))


# These mirror the headers only as far as they are needed. struct_size tells the library how far
# that is, and it takes the rest as zero.
class Sampling(Structure):
    _fields_ = (("struct_size", c_uint32), ("temperature", ctypes.c_float))


class Request(Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("flags", c_uint32),
        ("text", c_char_p),
        ("text_size", c_uint64),
        ("tokens", c_void_p),
        ("token_count", c_int32),
        ("max_tokens", c_int32),
        ("sampling", POINTER(Sampling)),
    )


class Event(Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("finish_reason", c_int32),
        ("request", c_uint64),
        ("tokens", c_void_p),
        ("text", c_void_p),
        ("text_size", c_uint64),
        ("logprobs", c_void_p),
        ("prompt_logprobs", c_void_p),
        ("error", POINTER(Error)),
    )


def generate(library: ctypes.CDLL, folder: str, prompt: str) -> str:
    def call(name: str, *arguments: object) -> None:
        error = Error()
        if library[name](*arguments, byref(error)) != 0:
            raise RuntimeError(error.message.decode(errors="replace"))

    # With no prototypes declared, each pointer and 64-bit number must be a ctypes object.
    runtime, model, engine = c_void_p(), c_void_p(), c_void_p()
    with contextlib.ExitStack() as stack:
        call("fr_runtime_create", ABI_VERSION, None, byref(runtime))
        stack.callback(library.fr_runtime_destroy, runtime)
        call("fr_model_open", runtime, os.fsencode(folder), None, byref(model))
        stack.callback(library.fr_model_close, model)
        call("fr_engine_create", model, None, byref(engine))
        stack.callback(library.fr_engine_destroy, engine)

        text = prompt.encode()
        greedy = ctypes.pointer(Sampling(ctypes.sizeof(Sampling), temperature=0))
        request = Request(
            ctypes.sizeof(Request), text=text, text_size=len(text), max_tokens=32, sampling=greedy
        )
        request_id, event = c_uint64(), POINTER(Event)()
        call("fr_engine_submit", engine, byref(ctypes.pointer(request)), 1, byref(request_id))
        # A request that does not stream has one event, at its end.
        call("fr_engine_poll", engine, request_id, WAIT_FOREVER, byref(event))
        stack.callback(library.fr_event_free, event)
        reply = event.contents
        if reply.error:
            raise RuntimeError(reply.error.contents.message.decode(errors="replace"))
        return ctypes.string_at(reply.text, reply.text_size).decode()


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(f"usage: {sys.argv[0]} LIBRARY MODEL_FOLDER PROMPT")
    try:
        print(generate(ctypes.CDLL(sys.argv[1]), sys.argv[2], sys.argv[3]))
    except (OSError, RuntimeError) as failure:
        sys.exit(str(failure))
