"""An OpenAI-compatible server over the engine, as an ASGI application.

app = ferrule.server.create_app("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
"""

from ferrule._errors import missing_extra

try:
    import uvicorn  # noqa: F401

    from ferrule.server.app import create_app
except ImportError as error:
    raise missing_extra("serve and chat need", "serve", error) from None

__all__ = ["create_app"]
