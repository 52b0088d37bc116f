"""What every route shares: the API key, the body, errors, metrics and clients that leave."""

import asyncio
import contextlib
import dataclasses
import hmac
import json
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ferrule._errors import Error
from ferrule.server.errors import HttpError, error_body, http_status
from ferrule.server.fields import Fields, parse_json
from ferrule.server.metrics import Metrics

_CLIENT_LEFT = 499  # as nginx logs it; it is never sent
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

# ASCII alone: some clients split a stream's lines at U+2028, and an error may quote a surrogate.
to_json = json.JSONEncoder(separators=(",", ":")).encode


def json_response(content: object, status: int = 200) -> Response:
    return Response(to_json(content), status, _HEADERS.get(status), "application/json")


def error_response(error: Error) -> Response:
    return json_response(error_body(error), http_status(error))


@dataclasses.dataclass
class Call:
    request: Request
    content: bytes
    arrived: float  # by time.monotonic()
    held: contextlib.AsyncExitStack  # until the response has been sent

    def body(self) -> Fields:
        return Fields("the request", parse_json("the body", self.content))

    def query(self) -> Fields:
        return Fields("the query", dict(self.request.query_params))


Handler = Callable[[Call], Awaitable[Response]]


@dataclasses.dataclass
class Policy:
    api_key: str | None
    max_body_bytes: int
    metrics: Metrics

    def check_access(self, request: Request) -> None:
        if self.api_key is None:
            # Any page that the user opens can send a request to the loopback address.
            if "origin" in request.headers:
                raise HttpError(403, "a request from a web page needs a server with an API key")
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
        if scheme.lower() != "bearer" or not matches:
            raise HttpError(401, "the API key is missing or wrong; send it as a bearer token")

    async def read_body(self, request: Request) -> bytes:
        def check(size: int) -> None:
            if size > self.max_body_bytes:
                raise HttpError(413, f"the body is over the limit of {self.max_body_bytes} bytes")

        if (declared := request.headers.get("content-length", "")).isdecimal():
            check(int(declared))
        content = bytearray()
        async for chunk in request.stream():
            content += chunk
            check(len(content))
        return bytes(content)


async def _no_message() -> Message:
    return await asyncio.Future()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Starlette would notice a client's leaving only in a stream, and perhaps only as it writes."""
    working, watching = asyncio.create_task(work), asyncio.create_task(_disconnection(receive))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
        await asyncio.wait([working])
    if not working.cancelled():
        working.result()


@dataclasses.dataclass
class Endpoint:
    """A handler, as an ASGI application."""

    route: str
    handler: Handler
    policy: Policy
    is_public: bool = False
    is_cancellable: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived, status = time.monotonic(), _CLIENT_LEFT

        async def respond(response: Response) -> None:
            nonlocal status
            status = response.status_code
            await response(scope, _no_message, send)

        async def answer(content: bytes) -> None:
            async with contextlib.AsyncExitStack() as held:
                try:
                    response = await self.handler(Call(request, content, arrived, held))
                except Error as error:
                    await held.aclose()
                    response = error_response(error)
                await respond(response)

        request = Request(scope, receive)
        try:
            if not self.is_public:
                self.policy.check_access(request)
            work = answer(await self.policy.read_body(request))
            await (_while_connected(work, receive) if self.is_cancellable else work)
        except Error as error:
            await respond(error_response(error))
        except ClientDisconnect:
            pass
        except Exception:
            status = 500
            raise
        finally:
            self.policy.metrics.requests.labels(self.route, status).inc()
            self.policy.metrics.request_seconds.labels(self.route).observe(
                time.monotonic() - arrived
            )
