"""What a request produced."""

import ctypes
import dataclasses
from collections.abc import Callable
from typing import Any

from ferrule import _abi
from ferrule._abi import fr_event, fr_logprobs, fr_request
from ferrule._errors import Error
from ferrule._library import to_exception

_FINISH_REASONS = {
    _abi.FR_FINISH_STOP: "stop",
    _abi.FR_FINISH_LENGTH: "length",
    _abi.FR_FINISH_CANCELLED: "cancelled",
}


@dataclasses.dataclass
class Result:
    """One prompt's continuation.

    text: without the end token, stop token or stop string.
    token_ids: with the token that ended it.
    finish_reason: "stop" or "length"; None while a stream is running.
    logprobs: for each token, a dict from id to log-probability, of that token and the top ones.
    prompt_logprobs: the same for the prompt, whose first entry is None.
    prompt_tokens, cached_tokens: the prompt's length, and how much of it the prefix cache had.
    accepted_drafts: how many of its tokens a drafter had proposed.
    preemptions: how often the request gave up its cache to others, and was computed again.
    """

    text: str
    token_ids: list[int] = dataclasses.field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[dict[int, float] | None] | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    accepted_drafts: int = 0
    preemptions: int = 0

    def __getattr__(self, name: str) -> Any:
        """Computes `text` on first use, after defer_text()."""
        state = vars(self)
        if name == "text" and (decode := state.get("_decode")):
            self.text = decode()
            state.pop("_decode", None)  # it keeps a file open
        if name not in state:
            raise AttributeError(f"'Result' object has no attribute '{name}'")
        return state[name]

    def __repr__(self) -> str:
        def show(name: str) -> str:
            try:
                return f"{name}={getattr(self, name)!r}"
            except Error as error:
                return f"{name}=<unreadable: {error}>"

        return f"Result({', '.join(show(field.name) for field in dataclasses.fields(self))})"

    def __getstate__(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def defer_text(result: Result, decode: Callable[[], str]) -> None:
    del result.text
    vars(result)["_decode"] = decode


def start_result(request: fr_request) -> Result:
    return Result(
        text="",
        logprobs=[] if request.flags & _abi.FR_REQUEST_LOGPROBS else None,
        prompt_logprobs=[None] if request.flags & _abi.FR_REQUEST_PROMPT_LOGPROBS else None,
    )


def _as_dicts(run: fr_logprobs) -> list[dict[int, float]]:
    dicts = []
    for i in range(run.count):
        top = range(i * run.top_count, (i + 1) * run.top_count)
        entry = {run.tokens[i]: run.logprobs[i]}
        entry.update((run.top_tokens[k], run.top_logprobs[k]) for k in top)
        dicts.append(entry)
    return dicts


def add_event(result: Result, event: fr_event) -> str:
    """Adds what the event holds to the result, and returns its text."""
    if event.finish_reason == _abi.FR_FINISH_ERROR:
        raise to_exception(event.error.contents)
    text = ctypes.string_at(event.text, event.text_size).decode()
    result.text += text
    result.token_ids += event.tokens[: event.token_count]
    if event.logprobs and result.logprobs is not None:
        result.logprobs += _as_dicts(event.logprobs.contents)
    if event.prompt_logprobs and result.prompt_logprobs is not None:
        result.prompt_logprobs += _as_dicts(event.prompt_logprobs.contents)
    result.prompt_tokens = event.prompt_tokens
    result.cached_tokens = event.cached_tokens
    result.accepted_drafts = event.accepted_drafts
    result.preemptions = event.preemptions
    if event.finish_reason != _abi.FR_UNFINISHED:
        result.finish_reason = _FINISH_REASONS[event.finish_reason]
    return text
