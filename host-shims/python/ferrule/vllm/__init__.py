"""vLLM's entry points. Without FERRULE_VLLM=1 they do nothing, and import nothing more."""

import os

from ferrule._errors import Error

_PLATFORM = "ferrule.vllm.platform.FerrulePlatform"


def _opted_in() -> bool:
    return os.environ.get("FERRULE_VLLM", "") not in ("", "0")


def platform() -> str | None:
    # vLLM would swallow an exception here and run on its own kernels, so the checks come later.
    return _PLATFORM if _opted_in() else None


def register() -> None:
    """Runs in each of vLLM's processes, before it reads a model's config."""
    if not _opted_in():
        return
    if (value := os.environ["FERRULE_VLLM"]) != "1":
        raise Error(f"FERRULE_VLLM must be 1 or 0, not {value!r}")

    from ferrule.vllm import seam

    seam.check()

    from ferrule.vllm import model_config

    model_config.register()
