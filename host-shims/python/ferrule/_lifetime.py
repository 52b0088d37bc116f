"""Closing C objects that other threads may be using."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ferrule._abi import Status
from ferrule._errors import Error


def when_collected(owner: object, action: Callable[..., None], *arguments: object) -> None:
    # Not at exit, when a daemon thread or an atexit function may still be using the owner.
    weakref.finalize(owner, action, *arguments).atexit = False


class Lifetime:
    """Runs `destroy` once, after close() and when no call is using the objects any more."""

    def __init__(self, subject: str, destroy: Callable[[], None]) -> None:
        self._subject = subject
        self._destroy = destroy
        self._process = os.getpid()
        self._changed = threading.Condition()  # reentrant: a finaliser can run at any point
        self._users: list[int] = []
        self._destroyed = False
        self.closed = False

    def check_open(self) -> None:
        if self.closed:
            raise Error(f"the {self._subject} is closed", Status.WRONG_STATE)

    @contextmanager
    def use(self) -> Iterator[None]:
        if os.getpid() != self._process:
            # The lock may have been forked while held, and nothing is destroyed here anyway.
            self.check_open()
            yield
            return
        thread = threading.get_ident()
        with self._changed:
            self._users.append(thread)
        try:
            self.check_open()
            yield
        finally:
            with self._changed:
                self._users.remove(thread)
                self._destroy_if_unused()

    def close(self) -> None:
        """Waits for other threads' calls, unless this thread is itself in the middle of one."""
        self.closed = True
        if os.getpid() != self._process:
            return  # the threads to wait for were not forked
        with self._changed:
            self._destroy_if_unused()
            if threading.get_ident() not in self._users:
                self._changed.wait_for(lambda: self._destroyed)

    def _destroy_if_unused(self) -> None:
        if self.closed and not self._users and not self._destroyed:
            self._destroyed = True
            self._changed.notify_all()  # they wake when the lock is released, after the next line
            self._destroy()
