"""SGLang's entry points. Without SGLANG_PLATFORM=ferrule they do nothing, and import no more."""

import os

NAME = "ferrule"  # of the entry points, the platform and the config parser


def _opted_in() -> bool:
    return os.environ.get("SGLANG_PLATFORM") == NAME


def platform() -> str | None:
    return "ferrule.sglang.platform.FerrulePlatform" if _opted_in() else None


def register() -> None:
    """Runs in each of SGLang's processes. SGLang only logs a failure; the platform then stops."""
    if not _opted_in():
        return
    # First, since SGLang reads it on importing its registry, and then skips its own models.
    os.environ["SGLANG_EXTERNAL_MODEL_PACKAGE"] = "ferrule.sglang.models"

    from ferrule.sglang import seam

    seam.check()

    from ferrule.sglang import controls, flags, model_config, requests

    model_config.register()
    requests.register()
    controls.register()
    flags.register()  # last, since the platform takes its effect as proof of the rest
