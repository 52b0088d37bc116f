"""A generation, as the objects of the chat and the completions API."""

import dataclasses
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from ferrule._result import Result
from ferrule.server import logprobs
from ferrule.server.generation import Generation
from ferrule.server.jobs import Job
from ferrule.server.served import Prompt
from ferrule.server.vocabulary import Vocabulary

_FINISH_REASONS = {None: None, "stop": "stop", "length": "length", "cancelled": "abort"}


@dataclasses.dataclass
class _Reader:
    """How much of one choice has been written."""

    prompt: Prompt
    result: Result
    offsets: logprobs.Offsets
    started: bool = False
    characters: int = 0
    tokens: int = 0


class Reply:
    """Either whole() or chunks() reads the generation. Both write a choice with the same code."""

    def __init__(
        self,
        job: Job,
        model_name: str,
        vocabulary: Vocabulary,
        prompts: list[Prompt],
        generation: Generation,
    ) -> None:
        self._job = job
        self._vocabulary = vocabulary
        self._prompts = prompts
        self._generation = generation
        self._readers = [
            _Reader(prompts[index // job.choices], choice.result, logprobs.Offsets(vocabulary))
            for index, choice in enumerate(generation.choices)
        ]
        chat_object = "chat.completion.chunk" if job.stream else "chat.completion"
        self._heading = {
            "id": ("chatcmpl-" if job.is_chat else "cmpl-") + secrets.token_hex(12),
            "object": chat_object if job.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }

    async def until_finished(self) -> None:
        async for _ in self._generation.changes():
            pass

    def whole(self) -> dict[str, Any]:
        """After until_finished(). With many log-probabilities this takes long, so use a thread."""
        choices = [self._news(index) for index in range(len(self._readers))]
        return self._heading | {"choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[list[dict[str, Any]]]:
        """Yields together those that are ready together."""
        async for changed in self._generation.changes():
            choices = [each for index in changed for each in self._chunks_of(index)]
            yield [self._heading | {"choices": [choice]} for choice in choices]
        if self._job.include_usage:
            yield [self._heading | {"choices": [], "usage": self._usage()}]

    def _chunks_of(self, index: int) -> list[dict[str, Any]]:
        """A message opens with its role alone, or OpenAI's client counts the first scores twice."""
        if self._readers[index].started or not self._job.is_chat:
            return [self._news(index)]
        delta = {"role": "assistant", "content": ""}
        opening = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        news = self._news(index)
        if self._job.return_token_ids:
            opening |= {"token_ids": [], "prompt_token_ids": news.pop("prompt_token_ids")}
        return [opening, news]

    def _usage(self) -> dict[str, Any]:
        results = [reader.result for reader in self._readers]
        prompt = sum(len(prompt.ids) for prompt in self._prompts)
        output = sum(len(result.token_ids) for result in results)
        cached = sum(result.cached_tokens for result in results[:: self._job.choices])
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _news(self, index: int) -> dict[str, Any]:
        """What a choice has gained since it was last written."""
        reader = self._readers[index]
        result = reader.result
        text, tokens = result.text[reader.characters :], result.token_ids[reader.tokens :]
        write = self._for_chat if self._job.is_chat else self._for_completion
        choice = {"index": index, **write(reader, text, tokens)}
        choice["finish_reason"] = _FINISH_REASONS[result.finish_reason]
        if self._job.return_token_ids:
            choice["token_ids"] = tokens
            if not reader.started:
                choice["prompt_token_ids"] = reader.prompt.ids
        reader.started = True
        reader.characters, reader.tokens = len(result.text), len(result.token_ids)
        return choice

    def _for_chat(self, reader: _Reader, text: str, tokens: list[int]) -> dict[str, Any]:
        message = {"content": text} if self._job.stream else {"role": "assistant", "content": text}
        scored = None
        if (scores := reader.result.logprobs) is not None:
            top = self._job.settings["logprobs"]
            scored = logprobs.for_chat(self._vocabulary, tokens, scores[reader.tokens :], top)
        return {"delta" if self._job.stream else "message": message, "logprobs": scored}

    def _for_completion(self, reader: _Reader, text: str, tokens: list[int]) -> dict[str, Any]:
        prompt, result = reader.prompt, reader.result
        echoes = self._job.echo and not reader.started
        scored = None
        if result.logprobs is not None:
            # An aborted request may have scored only the start of its prompt.
            echoed = (result.prompt_logprobs or []) if echoes else []
            ids = prompt.ids[: len(echoed)]
            offsets = reader.offsets.of_prompt(ids, prompt.text) if echoes else []
            offsets += reader.offsets.of_output(tokens)
            scores = [*echoed, *result.logprobs[reader.tokens :]]
            scored = logprobs.for_completion(self._vocabulary, ids + tokens, scores, offsets)
        return {"text": prompt.text + text if echoes else text, "logprobs": scored}
