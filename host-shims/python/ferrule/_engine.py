"""Submitting requests to an fr_engine, and collecting their events."""

import contextlib
from collections.abc import Iterator, Sequence
from ctypes import POINTER, Array, c_uint64, c_void_p, pointer

from ferrule._abi import Status, fr_event, fr_request
from ferrule._errors import Error
from ferrule._library import call, destroy
from ferrule._lifetime import Lifetime
from ferrule._result import Result, add_event, start_result

# Python handles a signal only between C calls, so this bounds the delay of Ctrl-C and of close().
POLL_MILLISECONDS = 50


def submit(
    engine: c_void_p, requests: Sequence[fr_request], ids: "Array[c_uint64] | None" = None
) -> list[int]:
    """Queues the requests. Their ids reach `ids` even if Ctrl-C comes as the call returns."""
    pointers = (POINTER(fr_request) * len(requests))(*map(pointer, requests))
    ids = (c_uint64 * len(requests))() if ids is None else ids
    call("fr_engine_submit", engine, pointers, len(pointers), ids)
    return list(ids)


class Submission:
    """Requests that are queued together. Call its methods while using the engine's lifetime."""

    def __init__(
        self, engine: c_void_p, lifetime: Lifetime, requests: Sequence[fr_request]
    ) -> None:
        self._engine = engine
        self._requests = requests
        self._ids = (c_uint64 * len(requests))()  # zero until submitted
        self.lifetime = lifetime
        self.abandoned = False
        self.results = [start_result(request) for request in requests]

    def submit(self) -> None:
        submit(self._engine, self._requests, self._ids)

    def run(self) -> list[Result]:
        """Submits and waits. Whatever ends the wait, no request is left running."""
        try:
            self.submit()
            for index, result in enumerate(self.results):
                while result.finish_reason is None:
                    self.advance(index)
        finally:
            self.cancel()
        return self.results

    def advance(self, index: int) -> str:
        """Waits a little for news of one request, and returns its new text."""
        self.lifetime.check_open()
        try:
            with self._event(self._ids[index], POLL_MILLISECONDS) as event:
                return add_event(self.results[index], event)
        except Error as error:
            cancelled_meanwhile = self.results[index].finish_reason is not None
            if error.status != Status.TIMEOUT and not cancelled_meanwhile:
                raise
        return ""

    def cancel(self) -> None:
        """Stops the unfinished requests, and takes their events so that the engine forgets them."""
        for index, result in enumerate(self.results):
            if self._ids[index] and result.finish_reason is None:
                result.finish_reason = "cancelled"
                with contextlib.suppress(Error):  # it failed, and is already forgotten
                    call("fr_engine_cancel", self._engine, self._ids[index])
                    self._drain(self._ids[index])

    def abandon(self) -> None:
        """Notes that the engine is going, with the unfinished requests."""
        for result in self.results:
            if result.finish_reason is None:
                self.abandoned = True
                result.finish_reason = "cancelled"

    def _drain(self, request: int) -> None:
        finished = False
        while not finished:
            with self._event(request, 0) as event:
                finished = bool(event.finish_reason)

    @contextlib.contextmanager
    def _event(self, request: int, milliseconds: int) -> Iterator[fr_event]:
        event = POINTER(fr_event)()
        try:
            call("fr_engine_poll", self._engine, request, milliseconds, event)
            yield event.contents
        finally:
            destroy("fr_event_free", event)
