"""The models that a server holds, by name."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ferrule._errors import Error
from ferrule.server.errors import HttpError
from ferrule.server.served import ServedModel


class Catalogue:
    """`options` are the server's own, from which those of a later load start."""

    def __init__(self, first: ServedModel, options: Mapping[str, Any]) -> None:
        self._models = {first.name: first}
        self._unloading: set[ServedModel] = set()
        self._options = options
        self._loading = asyncio.Lock()

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(list(self._models.values()))

    def names(self) -> dict[str, tuple[ServedModel, str | None]]:
        """The models and their adapters. Of two with one name, the earlier keeps it."""
        names: dict[str, tuple[ServedModel, str | None]] = {}
        for served in self:
            names[served.name] = served, None
            for adapter in served.adapters:
                names.setdefault(adapter, (served, adapter))
        return names

    def find(self, name: str | None) -> tuple[ServedModel, str | None]:
        """The model and the adapter. With one model, no name is needed."""
        if name is None and len(self._models) == 1:
            return next(iter(self)), None
        names = self.names()
        if name is not None and name in names:
            return names[name]
        known = f"the models are {', '.join(map(repr, names))}" if names else "none is loaded"
        if name is None:
            raise HttpError(400 if names else 503, f"the request names no model; {known}")
        raise HttpError(404, f"there is no model {name[:200]!r}; {known}")

    @contextlib.contextmanager
    def using(self, name: str | None) -> Iterator[tuple[ServedModel, str | None]]:
        served, adapter = self.find(name)
        with served.in_use():
            yield served, adapter

    async def load(self, model: str, name: str | None, options: Mapping[str, Any]) -> ServedModel:
        """Each load has a runtime of its own, and so searches the plugin folders again."""
        if "plugins" in options:
            raise Error("a request cannot name plugins; put the file in one of the plugin folders")
        name = model if name is None else name
        async with self._loading:
            if name in self.names():
                raise HttpError(409, f"{name!r} is loaded; unload it, or give another name")
            served = await asyncio.to_thread(
                ServedModel, model, name, {}, {**self._options, **options}
            )
            self._models[name] = served
        return served

    async def unload(self, name: str) -> None:
        """New requests are refused at once, and those that have begun are awaited."""
        served, adapter = self.find(name)
        if adapter is not None:
            raise Error(f"{name!r} is an adapter of {served.name!r}, and not a model")
        del self._models[name]
        self._unloading.add(served)
        await served.until_unused()
        await served.abort_and_close()
        self._unloading.remove(served)

    async def close(self) -> None:
        await asyncio.gather(*(served.abort_and_close() for served in [*self, *self._unloading]))
