"""The parts of <ferrule/host.h> that this package uses, under their C names."""

import ctypes
from ctypes import (
    POINTER,
    c_char,
    c_char_p,
    c_float,
    c_int32,
    c_int64,
    c_uint32,
    c_uint64,
    c_void_p,
)
from enum import IntEnum
from typing import Any

FR_ABI_VERSION = 0x0001_0000

FR_ENCODE_BARE = 1 << 0
FR_DECODE_KEEP_SPECIAL = 1 << 0

FR_MAX_TOP_LOGPROBS = 32
FR_MIN_P_FIRST = 1 << 0

FR_NO_TOKEN = -1
FR_MAX_DRAFTS = 16
FR_FIND_START = -1

FR_ROW_LOGPROBS = 1 << 0
FR_ROW_SCORE = 1 << 1

FR_REQUEST_IGNORE_EOS = 1 << 0
FR_REQUEST_NO_TEXT = 1 << 1
FR_REQUEST_LOGPROBS = 1 << 2
FR_REQUEST_PROMPT_LOGPROBS = 1 << 3
FR_REQUEST_PROMPT_ONLY = 1 << 4
FR_REQUEST_STREAM = 1 << 5
FR_REQUEST_ADAPTER_START = 1 << 6

FR_WAKE_WEIGHTS = 1 << 0
FR_WAKE_CACHE = 1 << 1
FR_WAIT_FOR_REQUESTS = 0
FR_ABORT_REQUESTS = 1

FR_ANY_REQUEST = 0

FR_UNFINISHED = 0
FR_FINISH_STOP = 1
FR_FINISH_LENGTH = 2
FR_FINISH_CANCELLED = 3
FR_FINISH_ERROR = 4


class Status(IntEnum):
    """The values of fr_status that this package tests or raises itself."""

    OK = 0
    INVALID_ARGUMENT = 1
    NOT_FOUND = 2
    BAD_FILE = 3
    UNSUPPORTED = 4
    OUT_OF_MEMORY = 5
    WRONG_STATE = 7
    BUSY = 8
    TIMEOUT = 9


class SizedStructure(ctypes.Structure):
    """A struct that can grow, and so starts with its own size."""

    def __init__(self, **fields: object) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)


class fr_error(ctypes.Structure):
    _fields_ = (("status", c_int32), ("message", c_char * 2044))


class fr_buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_uint64))


class fr_sampling(SizedStructure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("temperature", c_float),
        ("seed", c_uint64),
        ("top_k", c_int32),
        ("top_p", c_float),
        ("min_p", c_float),
        ("repetition_penalty", c_float),
        ("frequency_penalty", c_float),
        ("presence_penalty", c_float),
        ("flags", c_uint32),
        ("bias_count", c_int32),
        ("bias_tokens", POINTER(c_int32)),
        ("bias_values", POINTER(c_float)),
    )


class fr_cache_layout(SizedStructure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("arena_count", c_int32),
        ("block_counts", POINTER(c_int32)),
        ("arenas", POINTER(c_int32)),
        ("block_sizes", POINTER(c_int32)),
    )


class fr_batch(SizedStructure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("sequence_count", c_int32),
        ("tokens", c_void_p),
        ("starts", c_void_p),
        ("counts", c_void_p),
        ("outputs", c_void_p),
        ("block_tables", POINTER(c_void_p)),
        ("table_widths", POINTER(c_int32)),
        ("table_rows", c_void_p),
        ("carries", c_void_p),
        ("adapters", c_void_p),
        ("adapter_starts", c_void_p),
        ("snapshot_counts", c_void_p),
        ("snapshot_ends", c_void_p),
        ("pool_starts", c_void_p),
    )


class fr_adapter_choice(SizedStructure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("adapter", c_int32),
        ("start", c_int32),
        ("reserved", c_int32),
        ("cache_key", c_uint64 * 2),
    )


class fr_sample_row(ctypes.Structure):
    _fields_ = (
        ("sampling", c_void_p),
        ("bitmask", c_void_p),
        ("history", c_void_p),
        ("history_length", c_int32),
        ("prompt_length", c_int32),
        ("flags", c_uint32),
        ("token", c_int32),
        ("top_logprobs", c_int32),
        ("reserved", c_int32),
    )


class fr_step_result(SizedStructure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("row_count", c_int32),
        ("tokens", POINTER(c_int32)),
        ("logprobs", POINTER(c_float)),
        ("ranks", POINTER(c_int32)),
        ("top_tokens", POINTER(c_int32)),
        ("top_logprobs", POINTER(c_float)),
        ("draft_counts", POINTER(c_int32)),
        ("drafts", POINTER(c_int32)),
        ("embeddings", POINTER(c_float)),
    )


class fr_draft_row(ctypes.Structure):
    _fields_ = (
        ("history", c_void_p),
        ("history_length", c_int32),
        ("verified", c_int32),
        ("wanted", c_int32),
        ("reserved", c_int32),
    )


class fr_request(SizedStructure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("flags", c_uint32),
        ("text", c_char_p),
        ("text_size", c_uint64),
        ("tokens", POINTER(c_int32)),
        ("token_count", c_int32),
        ("max_tokens", c_int32),
        ("sampling", POINTER(fr_sampling)),
        ("stop_tokens", POINTER(c_int32)),
        ("stop_strings", POINTER(c_char_p)),
        ("stop_token_count", c_int32),
        ("stop_string_count", c_int32),
        ("top_logprobs", c_int32),
        ("prompt_top_logprobs", c_int32),
        ("logits", POINTER(c_float)),
        ("logits_start", c_int32),
        ("logits_rows", c_int32),
        ("adapter", c_char_p),
        ("adapter_start", c_int32),
        ("reserved", c_int32),
        ("bitmask", c_char_p),
    )


class fr_logprobs(SizedStructure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("count", c_int32),
        ("tokens", POINTER(c_int32)),
        ("logprobs", POINTER(c_float)),
        ("ranks", POINTER(c_int32)),
        ("top_tokens", POINTER(c_int32)),
        ("top_logprobs", POINTER(c_float)),
        ("top_count", c_int32),
        ("reserved", c_int32),
    )


class fr_event(SizedStructure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("finish_reason", c_int32),
        ("request", c_uint64),
        ("tokens", POINTER(c_int32)),
        ("text", c_void_p),
        ("text_size", c_uint64),
        ("logprobs", POINTER(fr_logprobs)),
        ("prompt_logprobs", POINTER(fr_logprobs)),
        ("error", POINTER(fr_error)),
        ("token_count", c_int32),
        ("prompt_tokens", c_int32),
        ("cached_tokens", c_int32),
        ("preemptions", c_int32),
        ("accepted_drafts", c_int32),
        ("reserved", c_int32),
    )


class fr_embed_request(SizedStructure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("count", c_int32),
        ("texts", c_char_p),
        ("ends", c_void_p),
        ("prompt", c_char_p),
        ("prompt_name", c_char_p),
        ("dimensions", c_int32),
        ("reserved", c_int32),
        ("vectors", c_void_p),
        ("token_counts", c_void_p),
        ("truncated", c_void_p),
    )


class fr_tensor(SizedStructure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("rank", c_int32),
        ("name", c_char_p),
        ("type", c_char_p),
        ("data", c_void_p),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("on_device", c_int32),
        ("reserved", c_int32),
        ("stream", c_void_p),
    )


class fr_clip(SizedStructure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("rate", c_int32),
        ("samples", POINTER(c_float)),
        ("frames", c_int64),
        ("channels", c_int32),
        ("reserved", c_int32),
    )


RECOGNISER = ctypes.CFUNCTYPE(
    c_int32, c_void_p, POINTER(fr_clip), POINTER(c_void_p), POINTER(c_uint64), POINTER(fr_error)
)


class fr_prompt(SizedStructure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("token_count", c_int32),
        ("tokens", POINTER(c_int32)),
        ("clips", POINTER(POINTER(fr_clip))),
        ("clip_count", c_int32),
        ("reserved", c_int32),
        ("recogniser", RECOGNISER),
        ("recogniser_data", c_void_p),
    )


_handle = c_void_p
_handle_out = POINTER(c_void_p)
_buffer = POINTER(fr_buffer)
_ids = POINTER(c_int32)
_tensors = (POINTER(POINTER(fr_tensor)), c_int32)
_text_out = (POINTER(c_void_p), POINTER(c_uint64))

# Each of these also takes an fr_error pointer last, and returns an fr_status.
FALLIBLE_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "fr_msgpack_from_json": (c_char_p, _buffer),
    "fr_msgpack_to_json": (_buffer, _buffer),
    "fr_runtime_create": (c_uint32, _buffer, _handle_out),
    "fr_runtime_read_gguf": (_handle, c_char_p, c_char_p, _buffer),
    "fr_model_open": (_handle, c_char_p, _buffer, _handle_out),
    "fr_model_describe": (_handle, _buffer),
    "fr_model_load": (_handle,),
    "fr_model_cache_budget": (_handle, POINTER(c_uint64)),
    "fr_model_allocate_cache": (_handle, POINTER(fr_cache_layout)),
    "fr_model_warm_up": (_handle,),
    "fr_model_statistics": (_handle, _buffer),
    "fr_model_default_sampling": (_handle, POINTER(fr_sampling)),
    "fr_model_tokenizer": (_handle, _handle_out),
    "fr_model_rewrite_prompt": (_handle, POINTER(fr_prompt), _buffer),
    "fr_model_load_adapter": (_handle, c_char_p, c_char_p),
    "fr_model_unload_adapter": (_handle, c_char_p),
    "fr_model_choose_adapter": (
        _handle,
        c_char_p,
        _ids,
        c_int32,
        c_int32,
        POINTER(fr_adapter_choice),
    ),
    "fr_model_route_tokens": (_handle, POINTER(c_uint64), _ids, c_int32, _ids),
    "fr_model_sleep": (_handle, c_int32),
    "fr_model_wake": (_handle, c_uint32),
    "fr_model_update_weights": (_handle, *_tensors),
    "fr_model_reload": (_handle, c_char_p),
    "fr_tokenizer_open": (c_char_p, _handle_out),
    "fr_tokenizer_encode": (_handle, c_char_p, c_uint64, c_uint32, _buffer),
    "fr_tokenizer_decode": (_handle, _ids, c_uint64, c_uint32, _buffer),
    "fr_tokenizer_list_tokens": (_handle, _buffer, _buffer, _buffer),
    "fr_detokenizer_create": (_handle, _ids, c_uint64, c_uint32, _handle_out),
    "fr_detokenizer_push": (_handle, c_int32, *_text_out),
    "fr_detokenizer_finish": (_handle, *_text_out),
    "fr_step_forward": (_handle, POINTER(fr_batch), _handle_out),
    "fr_step_sample": (_handle, c_void_p, c_uint32),
    "fr_step_draft": (_handle, POINTER(fr_batch), c_void_p, c_uint32),
    "fr_step_read_logits": (_handle, c_int32, c_int32, c_void_p),
    "fr_step_read_tap": (_handle, c_int32, c_void_p),
    "fr_step_read_draft_logits": (_handle, c_int32, c_void_p),
    "fr_step_wait": (_handle, POINTER(fr_step_result)),
    "fr_cache_copy_blocks": (_handle, c_int32, _ids, _ids, c_int32),
    "fr_embedder_create": (_handle, _handle_out),
    "fr_embedder_run": (_handle, POINTER(fr_embed_request)),
    "fr_engine_create": (_handle, _buffer, _handle_out),
    "fr_engine_submit": (_handle, POINTER(POINTER(fr_request)), c_int32, POINTER(c_uint64)),
    "fr_engine_poll": (_handle, c_uint64, c_int32, POINTER(POINTER(fr_event))),
    "fr_engine_set_bitmasks": (_handle, POINTER(c_uint64), POINTER(c_char_p), c_int32),
    "fr_engine_cancel": (_handle, c_uint64),
    "fr_engine_reset_prefix_cache": (_handle,),
    "fr_engine_load_adapter": (_handle, c_char_p, c_char_p),
    "fr_engine_unload_adapter": (_handle, c_char_p),
    "fr_engine_sleep": (_handle, c_int32, c_int32),
    "fr_engine_wake": (_handle, c_uint32),
    "fr_engine_update_weights": (_handle, *_tensors, c_int32),
    "fr_engine_reload": (_handle, c_char_p, c_int32),
    "fr_engine_statistics": (_handle, _buffer),
}

# Each of these takes one pointer and returns nothing.
DESTRUCTORS = (
    "fr_buffer_free",
    "fr_runtime_destroy",
    "fr_model_close",
    "fr_tokenizer_close",
    "fr_detokenizer_destroy",
    "fr_step_release",
    "fr_event_free",
    "fr_engine_destroy",
    "fr_embedder_destroy",
)
