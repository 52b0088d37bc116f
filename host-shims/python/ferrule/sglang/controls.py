"""Refusing the calls that act on a model's tensors. SGLang would find none, and report success."""

from typing import Any, NoReturn

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

_FRONT_END = "sglang.srt.managers.tokenizer_manager.TokenizerManager"


def refusal(action: str) -> str:
    return f"Ferrule cannot {action} under SGLang"


def _move_memory(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(refusal("release or resume memory"))


async def _check_weights(*_: Any, **__: Any) -> tuple[bool, str, None, None]:
    return False, refusal("check weights"), None, None


def register() -> None:
    replacements: dict[str, Any] = {
        "release_memory_occupation": _move_memory,
        "resume_memory_occupation": _move_memory,
        "check_weights": _check_weights,
    }
    for name, replacement in replacements.items():
        HookRegistry.register(f"{_FRONT_END}.{name}", replacement, HookType.REPLACE)
