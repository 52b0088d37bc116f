"""An OpenAI-compatible server over the engine, as an ASGI application.

app = ferrule.server.create_app("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
"""

from ferrule._abi import Status
from ferrule._errors import Error

try:
    import uvicorn  # noqa: F401

    from ferrule.server.app import create_app
except ImportError as error:
    message = f"serve and chat need `pip install 'ferrule[serve]'`: {error}"
    raise Error(message, Status.UNSUPPORTED) from None

__all__ = ["create_app"]
