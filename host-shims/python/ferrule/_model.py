"""Opening a model, and what can be done with one."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from ctypes import POINTER, c_float, c_void_p
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import numpy.typing as npt

from ferrule import _abi, _adapters, _arguments, _audio, _chat, _hub, _lifecycle, _settings
from ferrule._abi import Status, fr_request, fr_sampling
from ferrule._arguments import Ids, PathName
from ferrule._embedder import Embedder, Embeddings
from ferrule._engine import Submission
from ferrule._errors import Error
from ferrule._library import call, call_for_map, destroy, open_model, packed
from ferrule._lifetime import Lifetime, when_collected
from ferrule._recogniser import TransformersRecogniser
from ferrule._result import Result, defer_text
from ferrule._settings import ChatSettings, Settings
from ferrule._stream import Stream
from ferrule._tensors import Tensors, Weights
from ferrule._tokenizer import BorrowedTokenizer, HeldTokenizerFile, tokenizer_file

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ENGINE_OPTIONS = (
    "cache_tokens",
    "cache_states",
    "block_size",
    "prefix_cache",
    "max_queue",
    "overlap",
    "warm_up",
)


@contextlib.contextmanager
def _naming_engine_options() -> Iterator[None]:
    """Completes the list in a model's refusal of an unknown option, which has only its own."""
    try:
        yield
    except Error as error:
        if not str(error).startswith("unknown option"):
            raise
        raise Error(", ".join([str(error), *_ENGINE_OPTIONS]), error.status) from None


class _Handles:
    """The C objects behind a model. Results refer to these, and so do not keep the model open."""

    def __init__(self, folder: bytes) -> None:
        self.folder = folder
        self.model = c_void_p()
        self.engine = c_void_p()
        self.embedder = c_void_p()  # a model has one or the other
        self.lifetime = Lifetime("model", self._destroy)
        self.streams: weakref.WeakSet[Submission] = weakref.WeakSet()
        self.tokenizer_file: HeldTokenizerFile | None = None
        self.tokenizer_loaded = False

    def _destroy(self) -> None:
        for submission in self.streams:
            submission.abandon()
        self.tokenizer_file = None
        destroy("fr_engine_destroy", self.engine)
        destroy("fr_embedder_destroy", self.embedder)
        destroy("fr_model_close", self.model)

    def start(self, engine_options: Mapping[str, object]) -> None:
        if call_for_map("fr_model_describe", self.model)["task"] == "generate":
            with packed(engine_options) as msgpack:
                call("fr_engine_create", self.model, msgpack, self.engine)
            return
        for key, value in engine_options.items():
            if value is not None and key != "prefix_cache":
                raise Error(f"{key} is an option of the engine, and an embedding model has none")
        call("fr_embedder_create", self.model, self.embedder)

    def generating(self) -> contextlib.AbstractContextManager[None]:
        """The lifetime, for a use of the engine."""
        if self.embedder:
            self.lifetime.check_open()
            raise Error("this is an embedding model, so it can only embed", Status.UNSUPPORTED)
        return self.lifetime.use()

    def tokenizer(self) -> BorrowedTokenizer:
        pointer = c_void_p()
        call("fr_model_tokenizer", self.model, pointer)
        self.tokenizer_loaded = True
        return BorrowedTokenizer(pointer)

    def encode_bare(self, text: str) -> list[int]:
        return self.tokenizer().encode(text, add_special_tokens=False)

    def continuation(self, file: HeldTokenizerFile, prompt: Ids, tokens: Sequence[int]) -> str:
        """The text of tokens that follow a prompt, even if the model or its folder is gone."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self.lifetime.use())
                tokenizer = self.tokenizer()
            except Error:
                tokenizer = file.tokenizer
            decoder = tokenizer.stream_decoder(prompt)
            text = "".join(map(decoder.push, tokens)) + decoder.finish()
            del decoder  # before the model, whose tokenizer it may borrow, can close
        return text


class Model:
    """A loaded model and its engine; see load(). Any number of threads may use it at once.

    `description` is a dict of what the model is, and where it runs.
    """

    def __init__(
        self,
        folder: bytes,
        plugins: object,
        options: Mapping[str, object],
        recogniser: _audio.Recogniser | None = None,
    ) -> None:
        self._handles = handles = _Handles(folder)
        when_collected(self, handles.lifetime.close)
        engine_options = {key: options[key] for key in options if key in _ENGINE_OPTIONS}
        model_options = {key: options[key] for key in options if key not in _ENGINE_OPTIONS}
        try:
            with _naming_engine_options():
                open_model(folder, plugins, model_options, handles.model)
            handles.start(engine_options)
            self.description = call_for_map("fr_model_describe", handles.model)
            self._default_sampling = fr_sampling()
            call("fr_model_default_sampling", handles.model, self._default_sampling)
        except BaseException:
            self.close()
            raise
        self._vocabulary: int = self.description["vocabulary"]
        streams = self.description.get("streams", 1)
        self._built_in = _adapters.BuiltInAdapters(folder, streams, handles.encode_bare)
        self._changing_adapters = threading.Lock()
        self._gate = _lifecycle.Gate()
        self._chat = _chat.Chat(folder, self._built_in, handles.encode_bare)
        if recogniser is None:
            wishes = self.description.get("audio", {}).get("recogniser", {})
            recogniser = TransformersRecogniser(folder, wishes)
        self._recogniser = recogniser
        self._embedder = None
        if handles.embedder:
            self._embedder = Embedder(handles.embedder, handles.lifetime, self.description)
        if os.path.exists(tokenizer_file(folder)):
            handles.tokenizer_file = HeldTokenizerFile(folder)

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

    def embed(
        self,
        texts: str | Iterable[str],
        prompt_name: str | None = None,
        dimensions: int | None = None,
        *,
        prompt: str | None = None,
    ) -> npt.NDArray[np.float32]:
        """The vectors of the texts, as an array [len(texts), dimensions]; of one string, its own.

        `prompt`, or else the model's prompt of that name, goes before each text. `dimensions` keeps
        the first elements, and makes them unit length again if the model normalises.
        """
        is_one = isinstance(texts, str)
        items = [texts] if is_one else _arguments.ordered_items("texts", "a list of strings", texts)
        vectors = self._embed(items, prompt_name, dimensions, prompt).vectors
        return vectors.reshape(-1) if is_one else vectors

    def logits(self, ids: Ids, adapter: str | None = None) -> npt.NDArray[np.float32]:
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
        with self._handles.generating():
            self._set_adapter(request, adapter)
            self._submission([request]).run()
        return logits

    # A str is itself a sequence of str, so the first overload has to come first.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: str | Ids,
        max_tokens: int | None = 16,
        *positional: object,
        **settings: Unpack[Settings],
    ) -> Result: ...

    @overload
    def generate(
        self,
        prompt: Sequence[str | Ids],
        max_tokens: int | Sequence[int | None] | None = 16,
        *positional: object,
        **settings: Unpack[Settings],
    ) -> list[Result]: ...

    def generate(
        self,
        prompt: object,
        max_tokens: object = 16,
        *positional: object,
        **settings: Unpack[Settings],
    ) -> Result | list[Result]:
        """Continues a prompt of text or ids, or each of a list of prompts. See Settings.

        By position, max_tokens is followed by temperature, top_p, top_k, seed, stop, ignore_eos,
        logprobs, prompt_logprobs and adapter.

        With a list, `max_tokens`, `seed` and `adapter` may be lists too, and `audio` must be one.
        max_tokens=None fills the context.
        """
        prompts, is_list = _settings.split_prompts(prompt)
        with self._handles.generating():
            named = _settings.by_name(max_tokens, positional, settings)
            requests = self._requests(prompts, named, is_list)
            if self._handles.tokenizer_loaded or not all(map(_needs_no_tokenizer, requests)):
                results = self._submission(requests).run()
                self._handles.tokenizer_loaded = True
            else:
                results = self._run_without_tokenizer(requests)
        return results if is_list else results[0]

    def stream(
        self,
        prompt: str | Ids,
        max_tokens: int | None = 16,
        *positional: object,
        **settings: Unpack[Settings],
    ) -> Stream:
        """As generate() for one prompt, but yields the text in pieces while it is generated."""
        prompts, is_list = _settings.split_prompts(prompt)
        if is_list:
            raise Error("stream takes one prompt; open a stream for each, and they run together")
        with self._handles.generating():
            named = _settings.by_name(max_tokens, positional, settings)
            (request,) = self._requests(prompts, named, is_list)
            request.flags |= _abi.FR_REQUEST_STREAM
            if _needs_no_tokenizer(request) and not self._handles.tokenizer_file:
                request.flags |= _abi.FR_REQUEST_NO_TEXT
            submission = self._submission([request])
            self._handles.streams.add(submission)
            stream = Stream(submission, self)
            if not request.flags & _abi.FR_REQUEST_NO_TEXT:
                self._handles.tokenizer_loaded = True
        return stream

    @overload
    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        adapter: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_tokens: int | None = 16,
        **settings: Unpack[ChatSettings],
    ) -> Result: ...

    @overload
    def chat(
        self,
        messages: Sequence[Sequence[Mapping[str, Any]]],
        adapter: str | Sequence[str | None] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_tokens: int | Sequence[int | None] | None = 16,
        **settings: Unpack[ChatSettings],
    ) -> list[Result]: ...

    def chat(
        self,
        messages: object,
        adapter: object = None,
        chat_template_kwargs: object = None,
        max_tokens: Any = 16,
        **settings: Any,
    ) -> Result | list[Result]:
        """Replies to a conversation, or to each of a list of them, through the chat template."""
        if settings.pop("audio", None) is not None:
            raise Error("chat takes audio as input_audio parts of a message's content")
        conversations, is_list = _chat.split_conversations(messages)
        choices = _settings.split_settings({"adapter": adapter}, len(conversations), is_list)
        with self._handles.generating():
            prompts = [
                self._chat.prompt(self.description, turns, choice["adapter"], chat_template_kwargs)
                for turns, choice in zip(conversations, choices, strict=True)
            ]
        settings.update(adapter=[p.adapter for p in prompts], audio=[p.clips for p in prompts])
        results = self.generate([prompt.ids for prompt in prompts], max_tokens, **settings)
        return results if is_list else results[0]

    def load_adapter(self, name: str, path: PathName) -> None:
        """Loads a PEFT folder, in the place of any adapter that was loaded under this name."""
        encoded = _arguments.c_string("the adapter's name", name)
        folder = _arguments.file_path("the adapter's folder", path)
        self._change_adapters("fr_engine_load_adapter", encoded, folder)

    def unload_adapter(self, name: str) -> None:
        """Gives back the memory of an adapter that came from load_adapter()."""
        encoded = _arguments.c_string("the adapter's name", name)
        self._change_adapters("fr_engine_unload_adapter", encoded)

    def sleep(self, level: int = 1, *, abort: bool = False) -> None:
        """Gives the device's memory back. Level 1 keeps the weights on the host; 2 discards them.

        Here, in reload() and in update_weights(), unfinished requests are awaited, or with `abort`
        cancelled, and cached prefixes are forgotten.
        """
        self._change("sleep", _arguments.integer("level", level), abort=abort)

    def wake(self, tags: str | Iterable[str] | None = None) -> None:
        """Takes the memory of "weights", of "kv_cache" or of both again. It can be retried."""
        self._change("wake", _lifecycle.wake_tags(tags))

    def reload(self, path: PathName | None = None, *, abort: bool = False) -> None:
        """Replaces every weight from a checkpoint of the same shapes, or from the model's own."""
        folder = None if path is None else _hub.resolve(path, weights=True)
        with self._handles.lifetime.use(), self._changing_adapters:
            self._change_model("reload", folder, abort=abort)
            earlier = self.description["warnings"]
            self.description = call_for_map("fr_model_describe", self._handles.model)
        for warning in self.description["warnings"]:
            if warning not in earlier:
                warnings.warn(warning, stacklevel=2)

    def update_weights(self, weights: Weights, *, abort: bool = False) -> None:
        """Replaces any of the weights by name, from numpy or DLPack arrays: a state_dict(), say.

        All are checked before one is written, and none is read after the call.
        """
        tensors = Tensors(weights)
        self._change("update_weights", *tensors.arguments, abort=abort)

    def statistics(self) -> dict[str, Any]:
        """The model's counters and the engine's or the embedder's, in one dict."""
        with self._handles.lifetime.use():
            of_model = call_for_map("fr_model_statistics", self._handles.model)
            if self._embedder:
                return of_model | self._embedder.counts
            return call_for_map("fr_engine_statistics", self._handles.engine) | of_model

    def reset_prefix_cache(self) -> None:
        """Forgets every cached prefix."""
        with self._handles.generating():
            call("fr_engine_reset_prefix_cache", self._handles.engine)

    def _embed(
        self,
        texts: list[Any],
        prompt_name: object,
        dimensions: object,
        prompt: object,
        abandoned: threading.Event | None = None,
    ) -> Embeddings:
        with self._handles.lifetime.use():
            if not self._embedder:
                message = 'this model generates; to pool its states, load it with task="embed"'
                raise Error(message, Status.UNSUPPORTED)
            with self._gate.using():
                return self._embedder(texts, prompt_name, dimensions, prompt, abandoned)

    def _requests(
        self, prompts: Sequence[object], settings: Mapping[str, object], is_list: bool
    ) -> list[fr_request]:
        each = _settings.split_settings(settings, len(prompts), is_list)
        return list(map(self._request, prompts, each))

    def _request(self, prompt: Any, settings: Mapping[str, Any]) -> fr_request:
        adapter = settings.get("adapter")
        clips = _audio.as_list(settings.get("audio"))
        if (self._is_built_in(adapter) or clips) and isinstance(prompt, str):
            prompt = self.tokenize(prompt)
        if clips:
            prompt = _audio.rewrite_prompt(self._handles.model, prompt, clips, self._recogniser)
        request = _settings.build_request(prompt, self._default_sampling, settings)
        self._set_adapter(request, adapter)
        return request

    def _is_built_in(self, adapter: object) -> bool:
        return adapter is not None and _adapters.find(self.description, adapter)["built_in"]

    def _set_adapter(self, request: fr_request, name: str | None) -> None:
        if name is None:
            return
        adapter = _adapters.find(self.description, name)
        request.adapter = name.encode()
        if adapter["built_in"]:
            prompt = request.tokens[: request.token_count]
            request.adapter_start = self._built_in.start(adapter, prompt)
            request.flags |= _abi.FR_REQUEST_ADAPTER_START

    def _change_adapters(self, function: str, *arguments: bytes) -> None:
        with self._handles.generating(), self._changing_adapters:
            try:
                call(function, self._handles.engine, *arguments)
            finally:
                self.description = call_for_map("fr_model_describe", self._handles.model)

    def _change(self, action: str, *arguments: object, abort: object = False) -> None:
        # The lock keeps a description from being made meanwhile.
        with self._handles.lifetime.use(), self._changing_adapters:
            self._change_model(action, *arguments, abort=abort)

    def _change_model(self, action: str, *arguments: object, abort: object) -> None:
        unfinished = _lifecycle.unfinished(abort)
        if self._embedder:
            with self._gate.changing():
                call(f"fr_model_{action}", self._handles.model, *arguments)
        else:
            ending = () if action == "wake" else (unfinished,)
            call(f"fr_engine_{action}", self._handles.engine, *arguments, *ending)

    def _submission(self, requests: Sequence[fr_request]) -> Submission:
        return Submission(self._handles.engine, self._handles.lifetime, requests)

    def _run_without_tokenizer(self, requests: Sequence[fr_request]) -> list[Result]:
        """Leaves each text until it is used, so that a caller of ids pays for no tokenizer."""
        for request in requests:
            request.flags |= _abi.FR_REQUEST_NO_TEXT
        results = self._submission(requests).run()
        if file := self._handles.tokenizer_file:
            for request, result in zip(requests, results, strict=True):
                prompt = request.tokens[: request.token_count]
                tokens = result.token_ids[: -1 if result.finish_reason == "stop" else None]
                decode = functools.partial(self._handles.continuation, file, prompt, tokens)
                defer_text(result, decode)
        return results


def _needs_no_tokenizer(request: fr_request) -> bool:
    return request.text is None and not request.stop_string_count


def load(
    model: PathName,
    device: str = "auto",
    dtype: str = "auto",
    exact: bool = False,
    threads: int | None = None,
    plugins: Sequence[PathName] = (),
    quantize: str | None = None,
    dummy_weights: bool = False,
    memory_fraction: float | None = None,
    draft: PathName | None = None,
    draft_tokens: int | None = None,
    max_context: int | None = None,
    cache_tokens: int | None = None,
    max_batch_tokens: int | None = None,
    prefix_cache: bool = True,
    *,
    recogniser: _audio.Recogniser | None = None,
    **options: object,
) -> Model:
    """Loads a model from a folder or a GGUF file, or by its Hugging Face name.

    `recogniser(samples, rate)` returns the text of mono audio, in the place of the model's own
    choice. Further keywords are the runtime's other model and engine options.
    """
    if recogniser is not None and not callable(recogniser):
        raise _arguments.wrong_type("recogniser", "a function of samples and rate", recogniser)
    options.update(
        device=device,
        dtype=dtype,
        exact=exact,
        threads=threads,
        quantize=quantize,
        dummy_weights=dummy_weights,
        memory_fraction=memory_fraction,
        draft=_hub.resolve_drafter(draft, weights=not dummy_weights),
        draft_tokens=draft_tokens,
        max_context=max_context,
        cache_tokens=cache_tokens,
        max_batch_tokens=max_batch_tokens,
        prefix_cache=prefix_cache,
    )
    loaded = Model(_hub.resolve(model, weights=not dummy_weights), plugins, options, recogniser)
    for warning in loaded.description.get("warnings", ()):
        warnings.warn(warning, stacklevel=2)
    return loaded


def inspect(model: PathName, plugins: Sequence[PathName] = (), **options: object) -> dict[str, Any]:
    """The description of a model under these model options. Reads and downloads no weights."""
    handles = _Handles(_hub.resolve(model, weights=False))
    options["draft"] = _hub.resolve_drafter(options.get("draft"), weights=False)
    try:
        open_model(handles.folder, plugins, options, handles.model)
        return call_for_map("fr_model_describe", handles.model)
    finally:
        handles.lifetime.close()
