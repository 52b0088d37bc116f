"""The routes, put together."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Mapping
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ferrule import _arguments
from ferrule._arguments import PathName
from ferrule._errors import Error
from ferrule.server.admin import Admin
from ferrule.server.catalogue import Catalogue
from ferrule.server.endpoint import Call, Endpoint, Handler, Policy, error_response
from ferrule.server.errors import HttpError
from ferrule.server.inference import Inference
from ferrule.server.metrics import Metrics
from ferrule.server.served import ServedModel

MAX_REQUESTS = 1024
MAX_BODY_BYTES = 32 << 20
DRAIN_SECONDS = 60


def chosen_api_key(given: str | None) -> str | None:
    key = os.environ.get("FERRULE_API_KEY") if given is None else given
    if key is not None and not (isinstance(key, str) and key.isascii() and key.split() == [key]):
        raise Error("the API key must be ASCII text without spaces, and cannot be empty")
    return key


async def _health(_: Call) -> Response:
    return Response()


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"there is no route {request.method} {request.url.path}"
    response = error_response(HttpError(error.status_code, message))
    response.headers.update(error.headers or {})
    return response


async def _unexpected(_: Request, error: Exception) -> Response:
    return error_response(HttpError(500, f"the server failed with {type(error).__name__}"))


def _routes(catalogue: Catalogue, policy: Policy, max_requests: int, admin: bool) -> list[Route]:
    def route(method: str, path: str, handler: Handler, **traits: bool) -> Route:
        return Route(path, Endpoint(path, handler, policy, **traits), methods=[method])

    async def metrics(_: Call) -> Response:
        content = await asyncio.to_thread(policy.metrics.render)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    inference = Inference(catalogue, max_requests, policy.metrics)
    routes = [
        route("POST", "/v1/chat/completions", inference.chat, is_cancellable=True),
        route("POST", "/v1/completions", inference.completions, is_cancellable=True),
        route("POST", "/v1/embeddings", inference.embeddings, is_cancellable=True),
        route("GET", "/v1/models", inference.models),
        route("GET", "/v1/models/{name:path}", inference.model),
        route("GET", "/health", _health, is_public=True),
        route("GET", "/metrics", metrics),
    ]
    if admin:
        changes = Admin(catalogue)
        routes += [
            route("POST", "/sleep", changes.sleep),
            route("POST", "/wake_up", changes.wake_up),
            route("GET", "/is_sleeping", changes.is_sleeping),
            route("POST", "/reset_prefix_cache", changes.reset_prefix_cache),
            route("POST", "/collective_rpc", changes.collective_rpc),
            route("POST", "/load_model", changes.load_model),
            route("POST", "/unload_model", changes.unload_model),
        ]
    return routes


def create_app(
    model: PathName,
    /,
    *,
    name: str | None = None,
    adapters: Mapping[str, PathName] | None = None,
    api_key: str | None = None,
    max_requests: int = MAX_REQUESTS,
    max_body_bytes: int = MAX_BODY_BYTES,
    admin_routes: bool = False,
    **options: Any,
) -> Starlette:
    """Loads the model, with the options of ferrule.load. The application's shutdown closes it."""
    api_key = chosen_api_key(api_key)
    max_requests = _arguments.integer("max_requests", max_requests, 1)
    max_body_bytes = _arguments.integer("max_body_bytes", max_body_bytes, 1)
    catalogue = Catalogue(ServedModel(model, name, adapters or {}, options), options)
    policy = Policy(api_key, max_body_bytes, Metrics(catalogue))

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        await catalogue.close()

    app = Starlette(
        routes=_routes(catalogue, policy, max_requests, admin_routes),
        exception_handlers={HTTPException: _no_route, Exception: _unexpected},
        lifespan=lifespan,
    )
    app.state.catalogue = catalogue
    return app
