"""Opening a model, and what can be done with one."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_float, c_void_p
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import numpy.typing as npt

from ferrule import _abi, _arguments, _hub, _settings
from ferrule._abi import Status, fr_request, fr_sampling
from ferrule._arguments import Ids, PathName
from ferrule._engine import Submission
from ferrule._errors import Error
from ferrule._library import call, call_for_map, destroy, packed
from ferrule._lifetime import Lifetime, when_collected
from ferrule._result import Result, defer_text
from ferrule._settings import Settings
from ferrule._stream import Stream
from ferrule._tokenizer import BorrowedTokenizer, Tokenizer, tokenizer_file

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ENGINE_OPTIONS = ("cache_tokens", "block_size", "prefix_cache", "max_queue", "overlap", "warm_up")


class _Handles:
    """The C objects behind a model. Results refer to these, and so do not keep the model open."""

    def __init__(self, folder: bytes) -> None:
        self.folder = folder
        self.model = c_void_p()
        self.engine = c_void_p()
        self.lifetime = Lifetime("model", self._destroy)

    def _destroy(self) -> None:
        destroy("fr_engine_destroy", self.engine)
        destroy("fr_model_close", self.model)

    def open(self, plugins: object, options: Mapping[str, object]) -> None:
        paths = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
        runtime = c_void_p()
        try:
            with packed({"plugins": paths}) as msgpack:
                call("fr_runtime_create", _abi.FR_ABI_VERSION, msgpack, runtime)
            with packed(options) as msgpack:
                call("fr_model_open", runtime, self.folder, msgpack, self.model)
        finally:
            destroy("fr_runtime_destroy", runtime)

    def tokenizer(self) -> BorrowedTokenizer:
        pointer = c_void_p()
        call("fr_model_tokenizer", self.model, pointer)
        return BorrowedTokenizer(pointer)

    @functools.cached_property
    def _tokenizer_after_close(self) -> Tokenizer:
        return Tokenizer(os.fsdecode(self.folder))

    def continuation(self, prompt: Ids, tokens: Sequence[int]) -> str:
        """The text of tokens that follow a prompt, whether or not the model is still open."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self.lifetime.use())
            except Error:
                decoder = self._tokenizer_after_close.stream_decoder(prompt)
            else:
                decoder = self.tokenizer().stream_decoder(prompt)
            text = "".join(map(decoder.push, tokens)) + decoder.finish()
            del decoder  # before the model, whose tokenizer it may borrow, can close
        return text


class Model:
    """A loaded model and its engine; see load(). Any number of threads may use it at once.

    `description` is a dict of what the model is, and where it runs.
    """

    def __init__(self, folder: bytes, plugins: object, options: Mapping[str, object]) -> None:
        self._handles = handles = _Handles(folder)
        when_collected(self, handles.lifetime.close)
        engine_options = {key: options[key] for key in options if key in _ENGINE_OPTIONS}
        model_options = {key: options[key] for key in options if key not in _ENGINE_OPTIONS}
        try:
            handles.open(plugins, model_options)
            with packed(engine_options) as msgpack:
                call("fr_engine_create", handles.model, msgpack, handles.engine)
            self.description = call_for_map("fr_model_describe", handles.model)
            self._default_sampling = fr_sampling()
            call("fr_model_default_sampling", handles.model, self._default_sampling)
        except BaseException:
            self.close()
            raise
        self._vocabulary: int = self.description["vocabulary"]
        self._has_tokenizer = os.path.exists(tokenizer_file(folder))

    def close(self) -> None:
        """Cancels what is running, joins the model's threads and returns its memory."""
        self._handles.lifetime.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of the text, as Tokenizer.encode gives them."""
        with self._handles.lifetime.use():
            return self._handles.tokenizer().encode(text, add_special_tokens)

    def detokenize(self, ids: Ids, skip_special_tokens: bool = True) -> str:
        """The text of the ids, as Tokenizer.decode gives it."""
        with self._handles.lifetime.use():
            return self._handles.tokenizer().decode(ids, skip_special_tokens)

    def logits(self, ids: Ids) -> npt.NDArray[np.float32]:
        """The logits after each of the tokens, as an array [len(ids), vocabulary]."""
        tokens = _arguments.token_ids("ids", ids)
        try:
            logits = np.empty((len(tokens), self._vocabulary), np.float32)
        except MemoryError:
            message = f"no memory for the logits of {len(tokens)} tokens"
            raise Error(message, Status.OUT_OF_MEMORY) from None
        request = fr_request(
            flags=_abi.FR_REQUEST_PROMPT_ONLY | _abi.FR_REQUEST_NO_TEXT,
            tokens=tokens,
            token_count=len(tokens),
            logits=logits.ctypes.data_as(POINTER(c_float)),
            logits_rows=len(tokens),
        )
        with self._handles.lifetime.use():
            self._submission([request]).run()
        return logits

    # A str is itself a sequence of str, so the first overload has to come first.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: str | Ids, max_tokens: int | None = 16, **settings: Unpack[Settings]
    ) -> Result: ...

    @overload
    def generate(
        self,
        prompt: Sequence[str | Ids],
        max_tokens: int | Sequence[int | None] | None = 16,
        **settings: Unpack[Settings],
    ) -> list[Result]: ...

    def generate(
        self, prompt: object, max_tokens: object = 16, **settings: Unpack[Settings]
    ) -> Result | list[Result]:
        """Continues a prompt of text or ids, or each of a list of prompts. See Settings.

        With a list, `max_tokens` and `seed` may be lists too. max_tokens=None fills the context.
        """
        prompts, is_list = _settings.split_prompts(prompt)
        with self._handles.lifetime.use():
            requests = self._requests(prompts, max_tokens, settings)
            for request in filter(_needs_no_tokenizer, requests):
                request.flags |= _abi.FR_REQUEST_NO_TEXT
            results = self._submission(requests).run()
        for request, result in zip(requests, results, strict=True):
            if request.flags & _abi.FR_REQUEST_NO_TEXT and self._has_tokenizer:
                self._decode_later(request, result)
        return results if is_list else results[0]

    def stream(
        self, prompt: str | Ids, max_tokens: int | None = 16, **settings: Unpack[Settings]
    ) -> Stream:
        """As generate() for one prompt, but yields the text in pieces while it is generated."""
        prompts, is_list = _settings.split_prompts(prompt)
        if is_list:
            raise Error("stream takes one prompt; open a stream for each, and they run together")
        with self._handles.lifetime.use():
            (request,) = self._requests(prompts, max_tokens, settings)
        request.flags |= _abi.FR_REQUEST_STREAM
        if _needs_no_tokenizer(request) and not self._has_tokenizer:
            request.flags |= _abi.FR_REQUEST_NO_TEXT
        return Stream(self._submission([request]), self)

    def statistics(self) -> dict[str, Any]:
        """The model's counters and the engine's, in one dict."""
        with self._handles.lifetime.use():
            of_engine = call_for_map("fr_engine_statistics", self._handles.engine)
            return of_engine | call_for_map("fr_model_statistics", self._handles.model)

    def reset_prefix_cache(self) -> None:
        """Forgets every cached prefix."""
        with self._handles.lifetime.use():
            call("fr_engine_reset_prefix_cache", self._handles.engine)

    def _requests(
        self, prompts: Sequence[object], max_tokens: object, settings: Settings
    ) -> list[fr_request]:
        _settings.check_names(settings)
        each = _settings.split_settings({**settings, "max_tokens": max_tokens}, len(prompts))
        return [
            _settings.build_request(prompt, self._default_sampling, its_settings)
            for prompt, its_settings in zip(prompts, each, strict=True)
        ]

    def _submission(self, requests: Sequence[fr_request]) -> Submission:
        return Submission(self._handles.engine, self._handles.lifetime, requests)

    def _decode_later(self, request: fr_request, result: Result) -> None:
        prompt = request.tokens[: request.token_count]
        tokens = result.token_ids[: -1 if result.finish_reason == "stop" else None]
        defer_text(result, functools.partial(self._handles.continuation, prompt, tokens))


def _needs_no_tokenizer(request: fr_request) -> bool:
    return request.text is None and not request.stop_string_count


def load(
    model: PathName,
    device: str = "auto",
    dtype: str = "auto",
    exact: bool = False,
    threads: int | None = None,
    plugins: Sequence[PathName] = (),
    quantize: None = None,
    dummy_weights: bool = False,
    memory_fraction: float | None = None,
    draft: None = None,
    draft_tokens: None = None,
    max_context: int | None = None,
    cache_tokens: int | None = None,
    max_batch_tokens: int | None = None,
    prefix_cache: bool = True,
    **options: object,
) -> Model:
    """Loads a model from a folder, or by its Hugging Face name.

    Further keywords are the runtime's other model and engine options.
    """
    _settings.refuse_unsupported(
        quantize=quantize,
        draft=draft,
        draft_tokens=draft_tokens,
        adapter=options.pop("adapter", None),
    )
    options.update(
        device=device,
        dtype=dtype,
        exact=exact,
        threads=threads,
        dummy_weights=dummy_weights,
        memory_fraction=memory_fraction,
        max_context=max_context,
        cache_tokens=cache_tokens,
        max_batch_tokens=max_batch_tokens,
        prefix_cache=prefix_cache,
    )
    loaded = Model(_hub.resolve(model, weights=not dummy_weights), plugins, options)
    for warning in loaded.description.get("warnings", ()):
        warnings.warn(warning, stacklevel=2)
    return loaded


def inspect(model: PathName, plugins: Sequence[PathName] = (), **options: object) -> dict[str, Any]:
    """The description of a model under these model options. Reads and downloads no weights."""
    handles = _Handles(_hub.resolve(model, weights=False))
    try:
        handles.open(plugins, options)
        return call_for_map("fr_model_describe", handles.model)
    finally:
        handles.lifetime.close()
