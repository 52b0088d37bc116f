"""Running the application under uvicorn, until a signal has drained it."""

import asyncio
import signal
import socket

import uvicorn
from starlette.applications import Starlette

# Longer than clients keep an idle connection, or one could send a request into its closing.
_KEEP_ALIVE_SECONDS = 75
_FAREWELL_SECONDS = 5  # after the drain, for clients to read why their requests ended


class Server(uvicorn.Server):
    """From its creation on, SIGTERM and SIGINT stop it, and do not end the process."""

    def __init__(self, app: Starlette, drain_seconds: int, access_log: bool) -> None:
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="on",
            log_level="info" if access_log else "warning",
            access_log=access_log,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds + _FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._catalogue = app.state.catalogue
        self._drain_seconds = drain_seconds
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises them again as it ends
            signal.signal(number, lambda *_: setattr(self, "should_exit", True))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.create_task(self._close_after_drain())
        await super().shutdown(sockets)
        closing.cancel()

    async def _close_after_drain(self) -> None:
        """Unfinished requests then get an error, where uvicorn would only cut them off."""
        await asyncio.sleep(self._drain_seconds)
        await self._catalogue.close()
