"""The server as a Ray Serve application, with one engine in each replica.

serve run ferrule.ray:build_app model=HuggingFaceTB/SmolLM2-135M-Instruct replicas=2
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ray import serve

from ferrule import _arguments
from ferrule._errors import Error
from ferrule.commands.flags import json_or_text
from ferrule.server import app

_TEXTS = ("model", "name", "api_key")


def build_app(arguments: Mapping[str, Any]) -> Any:
    """Takes `model`, `replicas`, and the keywords of ferrule.server.create_app.

    Each replica reserves `threads` CPUs, and with device="cuda" one GPU.
    """
    # Ray's command line gives every value as text.
    settings: dict[str, Any] = {"device": "cpu", "threads": 1, "max_requests": app.MAX_REQUESTS}
    settings |= {
        key: json_or_text(value) if isinstance(value, str) and key not in _TEXTS else value
        for key, value in arguments.items()
    }
    if (model := settings.pop("model", None)) is None:
        raise Error("the application needs the argument model")
    if settings["device"] not in ("cpu", "cuda"):
        expected = "cpu or cuda, since Ray chooses each replica's GPU"
        raise _arguments.wrong_type("device", expected, settings["device"])
    if settings.get("admin_routes"):
        raise Error("admin_routes cannot go with Ray: each call would reach only one replica")
    settings["api_key"] = app.chosen_api_key(settings.get("api_key"))
    replicas = _arguments.integer("replicas", settings.pop("replicas", 1), 1)
    max_requests = _arguments.integer("max_requests", settings["max_requests"], 1)
    replica = {
        "num_cpus": _arguments.integer("threads", settings["threads"], 1),
        "num_gpus": int(settings["device"] == "cuda"),
        "runtime_env": {"env_vars": {"RAY_worker_niceness": "0"}},
    }
    deployment = serve.deployment(
        serve.ingress(lambda: app.create_app(model, **settings))(),  # it runs in the replica
        name="ferrule",
        num_replicas=replicas,
        ray_actor_options=replica,
        max_ongoing_requests=max_requests,
        max_queued_requests=max_requests,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        graceful_shutdown_timeout_s=app.DRAIN_SECONDS,
    )
    return deployment.bind()
