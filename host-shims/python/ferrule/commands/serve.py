"""`ferrule serve`."""

import argparse
import contextlib
import ipaddress
import resource
import socket
from collections.abc import Iterator, Sequence

from ferrule import _arguments
from ferrule._abi import Status
from ferrule._errors import Error
from ferrule.commands import flags as common

_APP_FLAGS = ("name", "api_key", "max_requests", "max_body_bytes", "admin_routes")


def _parser() -> argparse.ArgumentParser:
    parser = common.new_parser("serve", "Serve a model over an OpenAI-compatible HTTP API.")
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="The address to listen on (127.0.0.1)")
    add("--port", type=int, default=8000, metavar="N", help="0 takes any that is free (8000)")
    add("--api-key", metavar="KEY", help="What clients must send; the default is FERRULE_API_KEY")
    add("--name", help="What requests call the model; the default is MODEL")
    add(
        "--adapter",
        action="append",
        default=[],
        type=common.named_adapter,
        metavar="[NAME=]DIR",
        help="A PEFT adapter, which requests name as their model",
    )
    add("--max-requests", type=int, metavar="N", help="Sequences held at once; more get 429 (1024)")
    add("--max-body-bytes", type=int, metavar="N", help="A larger body gets 413 (32 MiB)")
    add(
        "--drain-seconds",
        type=int,
        metavar="N",
        help="How long requests may go on after SIGTERM or Ctrl-C (60)",
    )
    add("--admin-routes", action="store_true", help="Let clients sleep, reload and load models")
    add("--access-log", action="store_true", help="Print a line for each request")
    return parser


@contextlib.contextmanager
def _naming_the_address(flags: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        message = f"cannot listen on {flags.host} port {flags.port}: {error}"
        raise Error(message, Status.WRONG_STATE) from None


def _bind(host: str, port: int) -> socket.socket:
    """Comes before the load, to fail early. Connections are refused until it listens."""
    port = _arguments.integer("--port", port, 0, 65535)
    family, kind, protocol, _, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[0]
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(address)
    return listener


def _allow_many_connections() -> None:
    """The usual limit of 1,024 descriptors would be reached before max_requests is."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _serve(flags: argparse.Namespace) -> None:
    from ferrule.server import app, running

    drain_seconds = app.DRAIN_SECONDS
    if flags.drain_seconds is not None:
        drain_seconds = _arguments.integer("--drain-seconds", flags.drain_seconds, 0)
    if len(adapters := dict(flags.adapter)) < len(flags.adapter):
        raise Error("two adapters have one name; give each its own with --adapter NAME=DIR")
    settings = {name: value for name in _APP_FLAGS if (value := getattr(flags, name)) is not None}
    settings["adapters"] = adapters
    with _naming_the_address(flags):
        listener = _bind(flags.host, flags.port)
    host, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(host).is_loopback and app.chosen_api_key(flags.api_key) is None:
        common.notice(f"warning: there is no API key, so anyone who reaches {host} can use this")
    application = app.create_app(flags.model, **common.load_options(flags) | settings)
    server = running.Server(application, drain_seconds, flags.access_log)
    _allow_many_connections()
    with _naming_the_address(flags):
        listener.listen(server.config.backlog)
    common.notice(f"serving at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
    server.run([listener])


def main(words: Sequence[str] | None = None) -> None:
    common.run(_serve, _parser().parse_args(words))
