"""The routes that change what is served: vLLM's for sleep and new weights, and ours for models."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.responses import Response

from ferrule import _arguments
from ferrule._abi import Status
from ferrule._errors import Error
from ferrule._model import Model
from ferrule.server.catalogue import Catalogue
from ferrule.server.endpoint import Call, json_response
from ferrule.server.fields import Fields
from ferrule.server.inference import model_card


def _one_of(fields: Fields, key: str, *allowed: str) -> str:
    """The first is the default."""
    value: str = fields.take(key, str, allowed[0])
    if value not in allowed:
        raise _arguments.wrong_type(key, " or ".join(allowed), value)
    return value


class Admin:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue

    async def _on_model(self, query: Fields, action: Callable[[Model], Any]) -> Any:
        name = query.take("model")
        query.finish()
        with self._catalogue.using(name) as (served, _):
            return await asyncio.to_thread(action, served.model)

    async def sleep(self, call: Call) -> Response:
        query = call.query()
        level = int(_one_of(query, "level", "1", "2"))
        abort = _one_of(query, "mode", "abort", "wait") == "abort"
        await self._on_model(query, lambda model: model.sleep(level, abort=abort))
        return Response()

    async def wake_up(self, call: Call) -> Response:
        query = call.query()
        tags = None if query.take("tags") is None else call.request.query_params.getlist("tags")
        await self._on_model(query, lambda model: model.wake(tags))
        return Response()

    async def is_sleeping(self, call: Call) -> Response:
        statistics = await self._on_model(call.query(), Model.statistics)
        asleep = statistics["weights_asleep"] or statistics["cache_asleep"]
        return json_response({"is_sleeping": bool(asleep)})

    async def reset_prefix_cache(self, call: Call) -> Response:
        query = call.query()
        query.allow_only("reset_running_requests", "false", "False")
        query.allow_only("reset_external", "false", "False")
        await self._on_model(query, Model.reset_prefix_cache)
        return json_response({"success": True})

    async def collective_rpc(self, call: Call) -> Response:
        body = call.body()
        if (method := body.need("method", str)) != "reload_weights":
            message = f"the only method is reload_weights, not {method[:200]!r}"
            raise Error(message, Status.UNSUPPORTED)
        body.allow_only("args", [])
        arguments = Fields("kwargs", body.take("kwargs", dict, {}))
        path = arguments.take("weights_path", str)
        arguments.allow_only("is_checkpoint_format", True)
        arguments.finish()
        body.finish()
        await self._on_model(call.query(), lambda model: model.reload(path))
        return json_response({"results": [None]})

    async def load_model(self, call: Call) -> Response:
        body = call.body()
        wanted = body.need("model", str), body.take("name", str), body.take("options", dict, {})
        body.finish()
        served = await self._catalogue.load(*wanted)
        return json_response(model_card(served.name, served))

    async def unload_model(self, call: Call) -> Response:
        body = call.body()
        name = body.need("model", str)
        body.finish()
        await self._catalogue.unload(name)
        return Response()
