"""The engine, for asyncio.

A call into the library can wait for a change of weights, so none that takes the engine's lock is
made on the event loop. Everything else happens there, and so needs no lock of its own.
"""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from ctypes import POINTER, c_char_p, c_uint64, c_void_p
from typing import Any, TypeAlias

from ferrule import _abi, _engine
from ferrule._abi import Status, fr_event, fr_request
from ferrule._errors import Error
from ferrule._library import call, destroy
from ferrule._lifetime import Lifetime
from ferrule._result import Result, add_event, start_result
from ferrule.server.grammars import Grammar

_Event: TypeAlias = Any  # a pointer to an fr_event, which is ours to free
_EVENTS_AT_ONCE = 1024  # bounds a poll that a fast engine would keep going


def _closed() -> Error:
    return Error("the model is closed", Status.WRONG_STATE)


@dataclasses.dataclass
class Choice:
    """One of the engine's requests, and what it has produced."""

    request: fr_request
    grammar: Grammar | None = None
    result: Result = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.result = start_result(self.request)

    @property
    def can_wait(self) -> bool:
        """Whether it is in mid-stream, and the engine goes on without it being polled."""
        return bool(self.result.token_ids) and self.grammar is None


class Generation:
    """Choices that were submitted together, and that fail or are cancelled together."""

    def __init__(self, choices: list[Choice]) -> None:
        self.choices = choices
        self.ids: list[int] = []
        self.closed = False
        self._unfinished = len(choices)
        self._changed: set[int] = set()
        self._error: BaseException | None = None
        self._news = asyncio.Event()

    def add(self, index: int, event: fr_event) -> None:
        try:
            add_event(self.choices[index].result, event)
        except Error as error:
            self.fail(error)
        self._unfinished -= event.finish_reason != _abi.FR_UNFINISHED
        self._changed.add(index)
        self._news.set()

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._news.set()

    async def changes(self) -> AsyncIterator[list[int]]:
        """Yields the choices that have news. A slow reader gets more in each, and delays no one."""
        while self._unfinished or self._changed or self._error:
            await self._news.wait()
            self._news.clear()
            if self._error:
                raise self._error
            changed, self._changed = sorted(self._changed), set()
            yield changed


class AsyncEngine:
    """It takes every event of the engine, so nothing else may submit to that.

    While all the choices can wait, it polls at most once in `pace` seconds.
    """

    def __init__(
        self, engine: c_void_p, lifetime: Lifetime, submitters: Executor, pace: float
    ) -> None:
        self._pace = pace
        self._polled_at = 0.0
        self._engine = engine
        self._lifetime = lifetime
        self._submitters = submitters
        self._poller = ThreadPoolExecutor(1, "ferrule-poll")
        self._steerer = ThreadPoolExecutor(1, "ferrule-steer")  # sets bitmasks, and cancels
        self._running: dict[int, tuple[Generation, int]] = {}
        self._early: dict[int, list[_Event]] = {}  # polled before their submission returned
        self._to_mask: list[tuple[int, Generation, Grammar, list[int]]] = []
        self._polling = False
        self._submitting: set[asyncio.Future[list[int]]] = set()
        self._aborted = False

    @contextlib.asynccontextmanager
    async def running(self, choices: list[Choice]) -> AsyncIterator[Generation]:
        """Submits the choices. Whatever ends the block, none is left running."""
        if self._aborted:
            raise _closed()
        generation = Generation(choices)
        requests = [choice.request for choice in choices]
        submitted = self._call(self._submitters, _engine.submit, self._engine, requests)
        self._submitting.add(submitted)
        submitted.add_done_callback(lambda ids: self._follow(generation, ids))
        try:
            await asyncio.shield(submitted)
            yield generation
        finally:
            generation.closed = True
            self._cancel(generation)

    async def abort(self) -> None:
        """Fails every request, now and later. A change of weights may be awaiting them, and once
        the model is closing they could not be cancelled."""
        self._aborted = True
        for generation in {generation for generation, _ in self._running.values()}:
            self._give_up(generation)
        await asyncio.gather(*map(asyncio.shield, self._submitting), return_exceptions=True)
        await asyncio.get_running_loop().run_in_executor(self._steerer, lambda: None)

    def _give_up(self, generation: Generation) -> None:
        generation.fail(_closed())
        self._cancel(generation)

    def _call(
        self, threads: Executor, function: Callable[..., Any], *arguments: object
    ) -> "asyncio.Future[Any]":
        def while_open() -> Any:
            with self._lifetime.use():
                return function(*arguments)

        return asyncio.get_running_loop().run_in_executor(threads, while_open)

    def _follow(self, generation: Generation, submitted: "asyncio.Future[list[int]]") -> None:
        self._submitting.remove(submitted)
        if submitted.exception():
            return
        generation.ids = submitted.result()
        for index, request in enumerate(generation.ids):
            self._running[request] = generation, index
            for event in self._early.pop(request, ()):
                self._hand_out(event)
        if generation.closed or self._aborted:
            self._give_up(generation)
        self._go_on()

    def _go_on(self) -> None:
        """The next poll starts only now, so that a busy loop gets fewer and longer events."""
        if self._to_mask:
            self._steer(self._set_bitmasks, self._to_mask, asyncio.get_running_loop())
            self._to_mask = []
        if self._running and not self._polling:
            self._polling = True
            choices = (generation.choices[index] for generation, index in self._running.values())
            paced = self._pace and all(choice.can_wait for choice in choices)
            start = self._polled_at + self._pace if paced else 0.0
            self._call(self._poller, self._poll, start).add_done_callback(self._take)

    def _steer(self, function: Callable[..., None], *arguments: object) -> None:
        self._call(self._steerer, function, *arguments).add_done_callback(self._has_failed)

    def _has_failed(self, done: "asyncio.Future[Any]") -> bool:
        """As when the model has been closed. No reader is then left waiting."""
        if failure := done.exception():
            for generation, _ in self._running.values():
                generation.fail(failure)
        return failure is not None

    def _poll(self, start: float) -> list[_Event]:
        if (pause := start - time.monotonic()) > 0:
            time.sleep(pause)
        events: list[_Event] = []
        with contextlib.suppress(Error):  # no more has come, or there is no memory for it yet
            while len(events) < _EVENTS_AT_ONCE:
                event = POINTER(fr_event)()
                milliseconds = 0 if events else _engine.POLL_MILLISECONDS
                call("fr_engine_poll", self._engine, _abi.FR_ANY_REQUEST, milliseconds, event)
                events.append(event)
        return events

    def _take(self, polled: "asyncio.Future[list[_Event]]") -> None:
        self._polling = False
        self._polled_at = time.monotonic()
        if not self._has_failed(polled):
            for event in polled.result():
                self._hand_out(event)
            self._go_on()

    def _hand_out(self, pointer: _Event) -> None:
        event = pointer.contents
        request = event.request
        if request not in self._running:
            self._early.setdefault(request, []).append(pointer)
            return
        generation, index = self._running[request]
        generation.add(index, event)
        if event.finish_reason != _abi.FR_UNFINISHED:
            del self._running[request]
        elif (grammar := generation.choices[index].grammar) and not generation.closed:
            self._to_mask.append((request, generation, grammar, event.tokens[: event.token_count]))
        destroy("fr_event_free", pointer)

    def _set_bitmasks(
        self,
        waiting: list[tuple[int, Generation, Grammar, list[int]]],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        bitmasks = {}
        for request, generation, grammar, tokens in waiting:
            try:
                bitmasks[request] = grammar.next_bitmask(tokens)
            except Error as error:
                loop.call_soon_threadsafe(generation.fail, error)
                self._cancel_requests([request])
        count = len(bitmasks)
        ids, masks = (c_uint64 * count)(*bitmasks), (c_char_p * count)(*bitmasks.values())
        call("fr_engine_set_bitmasks", self._engine, ids, masks, count)

    def _cancel(self, generation: Generation) -> None:
        if unfinished := [request for request in generation.ids if request in self._running]:
            self._steer(self._cancel_requests, unfinished)

    def _cancel_requests(self, requests: list[int]) -> None:
        for request in requests:
            try:
                call("fr_engine_cancel", self._engine, request)
            except Error as error:
                if error.status != Status.NOT_FOUND:  # it has finished meanwhile
                    raise
