"""The routes under /v1."""

import asyncio
import base64
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from starlette.responses import Response, StreamingResponse

from ferrule import _arguments
from ferrule._abi import Status
from ferrule._embedder import Embeddings
from ferrule._errors import Error
from ferrule.server import jobs
from ferrule.server.catalogue import Catalogue
from ferrule.server.endpoint import Call, json_response, to_json
from ferrule.server.errors import error_body
from ferrule.server.fields import Fields
from ferrule.server.metrics import Metrics
from ferrule.server.replies import Reply
from ferrule.server.served import ServedModel

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_ENCODINGS: dict[str, Callable[[Any], object]] = {
    "float": lambda vector: vector.tolist(),
    "base64": lambda vector: base64.b64encode(vector.astype("<f4").tobytes()).decode(),
}


def model_card(name: str, served: ServedModel) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": served.loaded_at,
        "owned_by": "ferrule",
        "parent": None if name == served.name else served.name,
        "max_model_len": served.model.description["max_context"],
    }


def _texts(given: object) -> list[Any]:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list) or not texts or not all(isinstance(t, str) for t in texts):
        raise _arguments.wrong_type("input", "a string or a list of strings (not ids)", given)
    return texts


def _embedding_response(name: str, embeddings: Embeddings, encoding: str) -> Response:
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": _ENCODINGS[encoding](vector),
            "truncated": bool(embeddings.truncated[index]),
        }
        for index, vector in enumerate(embeddings.vectors)
    ]
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], int(embeddings.token_counts.sum()))
    return json_response({"object": "list", "model": name, "data": data, "usage": usage})


class Inference:
    def __init__(self, catalogue: Catalogue, max_requests: int, metrics: Metrics) -> None:
        self._catalogue = catalogue
        self._max_requests = max_requests
        self._metrics = metrics
        self._admitted = 0
        metrics.admitted.set_function(lambda: self._admitted)

    async def models(self, _: Call) -> Response:
        cards = [model_card(name, found[0]) for name, found in self._catalogue.names().items()]
        return json_response({"object": "list", "data": cards})

    async def model(self, call: Call) -> Response:
        name = call.request.path_params["name"]
        return json_response(model_card(name, self._catalogue.find(name)[0]))

    async def chat(self, call: Call) -> Response:
        return await self._generate(call, jobs.chat_job)

    async def completions(self, call: Call) -> Response:
        return await self._generate(call, jobs.completion_job)

    async def embeddings(self, call: Call) -> Response:
        body = call.body()
        served, _ = call.held.enter_context(self._catalogue.using(body.take("model", str)))
        texts = _texts(body.need("input"))
        settings = [body.take(key) for key in ("prompt_name", "dimensions", "prompt")]
        if (encoding := body.take("encoding_format", str, "float")) not in _ENCODINGS:
            raise _arguments.wrong_type("encoding_format", " or ".join(_ENCODINGS), encoding)
        body.take("user")
        body.finish()
        call.held.enter_context(self._admit(1))
        embeddings = await served.embed(texts, *settings)
        return await asyncio.to_thread(_embedding_response, served.name, embeddings, encoding)

    @contextlib.contextmanager
    def _admit(self, count: int) -> Iterator[None]:
        most = self._max_requests
        if count > most:
            raise Error(f"the request asks for {count} sequences, and max_requests is {most}")
        if self._admitted + count > most:
            message = f"the queue is full: it holds {self._admitted}, and max_requests is {most}"
            raise Error(message, Status.BUSY)
        self._admitted += count
        try:
            yield
        finally:
            self._admitted -= count

    async def _generate(self, call: Call, read_job: Callable[[Fields], jobs.Job]) -> Response:
        body = call.body()
        served, adapter = call.held.enter_context(self._catalogue.using(body.take("model", str)))
        job = read_job(body)
        call.held.enter_context(self._admit(job.sequences))
        prompts, generation = await call.held.enter_async_context(served.generate(job, adapter))
        reply = Reply(job, adapter or served.name, served.vocabulary, prompts, generation)
        if job.stream:
            events = self._events(reply, call.arrived)
            return StreamingResponse(events, 200, _STREAM_HEADERS, "text/event-stream")
        await reply.until_finished()
        return await asyncio.to_thread(lambda: json_response(reply.whole()))

    async def _events(self, reply: Reply, arrived: float) -> AsyncIterator[str]:
        is_first = True
        try:
            async for chunks in reply.chunks():
                if is_first:
                    self._metrics.first_token_seconds.observe(time.monotonic() - arrived)
                    is_first = False
                yield "".join([f"data: {to_json(chunk)}\n\n" for chunk in chunks])
        except Error as error:
            yield f"data: {to_json(error_body(error))}\n\n"
        yield "data: [DONE]\n\n"
