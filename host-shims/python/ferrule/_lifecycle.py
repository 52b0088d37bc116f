"""What sleep, wake, reload and update_weights share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ferrule import _abi, _arguments
from ferrule._errors import Error

_TAGS = {"weights": _abi.FR_WAKE_WEIGHTS, "kv_cache": _abi.FR_WAKE_CACHE}


def wake_tags(tags: object) -> int:
    if tags is None:
        return sum(_TAGS.values())
    names = [tags] if isinstance(tags, str) else _arguments.items("tags", "a list of tags", tags)
    bits = 0
    for name in names:
        if not isinstance(name, str) or name not in _TAGS:
            raise Error(f"unknown tag {name!r}; the tags are {' and '.join(_TAGS)}")
        bits |= _TAGS[name]
    return bits


def unfinished(abort: object) -> int:
    if not isinstance(abort, bool):
        raise _arguments.wrong_type("abort", "True or False", abort)
    return _abi.FR_ABORT_REQUESTS if abort else _abi.FR_WAIT_FOR_REQUESTS


class Gate:
    """Keeps a change of the model apart from calls that consist of several of the library's."""

    def __init__(self) -> None:
        self._entry = threading.Lock()
        self._left = threading.Condition()
        self._users = 0

    @contextmanager
    def using(self) -> Iterator[None]:
        with self._entry, self._left:
            self._users += 1
        try:
            yield
        finally:
            with self._left:
                self._users -= 1
                self._left.notify_all()

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self._entry:
            with self._left:
                self._left.wait_for(lambda: self._users == 0)
            yield
