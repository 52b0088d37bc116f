"""A loaded model, as the server uses it. Only this module reaches inside a Model."""

import asyncio
import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from ctypes import pointer
from typing import Any, TypeVar

import ferrule
from ferrule import _abi, _arguments
from ferrule._abi import fr_request, fr_sampling
from ferrule._arguments import PathName
from ferrule._embedder import Embeddings
from ferrule.server.generation import AsyncEngine, Choice, Generation
from ferrule.server.grammars import Grammar, Grammars
from ferrule.server.jobs import Job
from ferrule.server.vocabulary import Vocabulary

T = TypeVar("T")

_PREPARING_THREADS = 8
# On the CPU, writing a chunk takes a core from the engine, whose other threads then wait for it.
_SECONDS_BETWEEN_CHUNKS = {"cpu": 0.025, "cuda": 0.0}


@dataclasses.dataclass
class Prompt:
    ids: list[int]
    text: str  # empty unless it is to be echoed


def _with_later_seed(request: fr_request, offset: int) -> fr_request:
    sampling = fr_sampling.from_buffer_copy(request.sampling.contents)
    sampling.seed = (sampling.seed + offset) % 2**64
    copy = fr_request.from_buffer_copy(request)
    copy.sampling = pointer(sampling)
    copy.original = request  # it keeps the arrays alive
    return copy


class ServedModel:
    """Loads a model with the options of ferrule.load. Use it from one event loop."""

    def __init__(
        self,
        model: PathName,
        name: str | None,
        adapters: Mapping[str, PathName],
        options: Mapping[str, Any],
    ) -> None:
        self.name = os.fsdecode(model) if name is None else name
        _arguments.utf8("the model's name", self.name)
        if self.name in adapters:
            raise ferrule.Error(f"the model and an adapter are both named {self.name!r}")
        if "model" in options:
            raise ferrule.Error('"model" is not an option')
        self.model = ferrule.load(model, **options)
        self.loaded_at = int(time.time())
        self._handles = handles = self.model._handles
        # Calls of embed take turns, so more threads would only wait.
        self._workers = ThreadPoolExecutor(1 if handles.embedder else _PREPARING_THREADS, "ferrule")
        pace = _SECONDS_BETWEEN_CHUNKS[self.model.description["device"]["kind"]]
        self._engine = AsyncEngine(handles.engine, handles.lifetime, self._workers, pace)
        self._grammars: Grammars | None = None
        self._making_grammars = threading.Lock()
        self._users = 0
        self._unused = asyncio.Event()
        try:
            self.vocabulary = Vocabulary(handles.tokenizer(), self.model.description["vocabulary"])
            for adapter, folder in adapters.items():
                self.model.load_adapter(adapter, folder)
        except BaseException:
            self.close()
            raise

    @property
    def adapters(self) -> list[str]:
        return [adapter["name"] for adapter in self.model.description.get("adapters", ())]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        self._unused.clear()
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._unused.set()

    async def until_unused(self) -> None:
        if self._users:
            await self._unused.wait()

    def close(self) -> None:
        self.model.close()

    async def abort_and_close(self) -> None:
        """Unfinished requests fail."""
        await self._engine.abort()
        await asyncio.to_thread(self.close)

    async def embed(
        self, texts: list[Any], prompt_name: object, dimensions: object, prompt: object
    ) -> Embeddings:
        settings, abandoned = (prompt_name, dimensions, prompt), threading.Event()
        try:
            return await self._in_thread(self.model._embed, texts, *settings, abandoned)
        finally:
            abandoned.set()

    @contextlib.asynccontextmanager
    async def generate(
        self, job: Job, adapter: str | None
    ) -> AsyncIterator[tuple[list[Prompt], Generation]]:
        """The generation has the choices of each prompt in turn. Leaving the block cancels it."""
        prompts, choices = await self._in_thread(self._prepare, job, adapter)
        async with self._engine.running(choices) as generation:
            yield prompts, generation

    async def _in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._workers, function, *arguments)

    def _prepare(self, job: Job, adapter: str | None) -> tuple[list[Prompt], list[Choice]]:
        prompts, choices = [], []
        with self._handles.generating():
            grammar = None if job.schema is None else self._compile(job.schema)
            bitmask = grammar and grammar.next_bitmask()
            for given in job.prompts:
                request = self._request(job, given, adapter)
                request.bitmask = bitmask
                request.flags |= _abi.FR_REQUEST_STREAM if job.stream else 0
                ids = request.tokens[: request.token_count]
                prompts.append(Prompt(ids, self._text_of(given) if job.echo else ""))
                choices += [
                    Choice(_with_later_seed(request, offset), grammar and grammar.copy())
                    for offset in range(job.choices)
                ]
        return prompts, choices

    def _request(self, job: Job, prompt: Any, adapter: str | None) -> fr_request:
        settings = job.settings | {"adapter": adapter}
        if job.is_chat:
            description = self.model.description
            chat = self.model._chat.prompt(description, prompt, adapter, job.template_variables)
            prompt = chat.ids
            settings |= {"adapter": chat.adapter, "audio": chat.clips}
        elif isinstance(prompt, str):
            prompt = self.model.tokenize(prompt, job.add_special_tokens)
        return self.model._request(prompt, settings)

    def _text_of(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return self.model.detokenize(prompt, skip_special_tokens=False)

    def _compile(self, schema: dict[str, Any]) -> Grammar:
        with self._making_grammars:
            if self._grammars is None:
                end_tokens = self.model.description["end_tokens"]
                self._grammars = Grammars(self.vocabulary, end_tokens, self._handles.encode_bare)
        return self._grammars.compile(schema)
