"""The adapters that vLLM's LoRA requests name.

vLLM knows an adapter by a name and a number, under which other weights can appear. Here it is
whatever its folder holds when a request arrives, and that request keeps it to its end.
"""

import itertools
import os
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from ferrule._errors import Error
from ferrule._steps import OpenModel
from ferrule.vllm import model_files


@dataclass(eq=False)
class Choice:
    """How one request uses an adapter, which stays loaded for as long as this lives."""

    adapter: int
    start: int
    cache_key: str


@dataclass
class _Loaded:
    name: str  # in the model
    users: "weakref.WeakSet[Choice]" = field(default_factory=weakref.WeakSet)


def _state_of(folder: str) -> tuple[object, ...]:
    """Changes whenever one of the folder's files does."""
    try:
        with os.scandir(folder) as entries:
            files = [(entry.name, entry.stat()) for entry in entries if entry.is_file()]
    except (OSError, ValueError):
        return (folder,)  # loading says what is wrong
    return folder, *sorted((name, f.st_ino, f.st_size, f.st_ctime_ns) for name, f in files)


class Adapters:
    """Keeps those in use, the pinned ones, and the `spare` others that were used last."""

    def __init__(self, model: OpenModel, spare: int) -> None:
        self._model = model
        self._spare = spare
        self._loaded: dict[object, _Loaded] = {}  # by state, the latest used last
        self._states: dict[int, object] = {}  # by vLLM's number
        self._pinned: set[int] = set()
        self._names = (f"<adapter {i}>" for i in itertools.count())
        self._lock = threading.Lock()  # the front end has several threads

    def _evict(self) -> None:
        pinned = {self._states[number] for number in self._pinned}
        idle = [key for key, each in self._loaded.items() if not each.users and key not in pinned]
        for state in idle[: -self._spare]:
            self._unload(state)

    def _unload(self, state: object) -> None:
        self._model.unload_adapter(self._loaded.pop(state).name)
        self._states = {number: each for number, each in self._states.items() if each != state}

    def _find(self, lora: Any) -> _Loaded:
        folder = model_files.fetch_adapter(lora.lora_path)
        state = _state_of(folder)
        is_new = state not in self._loaded
        loaded = _Loaded(next(self._names)) if is_new else self._loaded.pop(state)
        if is_new:
            self._model.load_adapter(loaded.name, folder)
        self._loaded[state] = loaded
        self._states[lora.lora_int_id] = state
        if is_new:
            self._evict()
        return loaded

    def choose(self, lora: Any, prompt: list[int]) -> Choice:
        with self._lock:
            loaded = self._find(lora)
            try:
                found = self._model.choose_adapter(loaded.name, prompt)
            except Error as error:
                message = str(error).replace(loaded.name, repr(lora.lora_name))
                raise Error(message, error.status) from None
            key = f"{found.cache_key[0]:016x}{found.cache_key[1]:016x} from {found.start}"
            choice = Choice(found.adapter, found.start, key)
            loaded.users.add(choice)
            return choice

    def add(self, lora: Any) -> None:
        self._find(lora)

    def remove(self, number: int) -> bool:
        self._pinned.discard(number)
        state = self._states.pop(number, None)
        if state and state not in self._states.values() and not self._loaded[state].users:
            self._unload(state)
        return state is not None

    def pin(self, number: int) -> bool:
        if number in self._states:
            self._pinned.add(number)
        return number in self._pinned

    def numbers(self) -> set[int]:
        return set(self._states)


# Each worker's, by its config's instance_id, for the scheduler that shares its process.
OF_ENGINE: "weakref.WeakValueDictionary[str, Adapters]" = weakref.WeakValueDictionary()
