"""A host's server, or a script that uses it, as a child process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time


def python(source, *arguments, **changes):
    """The changes are to the environment, and None unsets a variable."""
    environment = {key: value for key, value in (os.environ | changes).items() if value is not None}
    command = [sys.executable, "-c", source, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def watching(group, is_alive, log_path, is_up):
    """Waits until the leader of a process group is up, and at the end kills the group."""
    try:
        deadline = time.monotonic() + 600
        while not is_up():
            assert is_alive(), log_path.read_text()
            assert time.monotonic() < deadline, log_path.read_text()
            time.sleep(0.5)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


@contextlib.contextmanager
def running(command, environment, log_path, is_up):
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        ) as server,
        watching(server.pid, lambda: server.poll() is None, log_path, is_up),
    ):
        yield server
