"""--quantization, which is taken from vLLM before it checks the name against its own kernels."""

from typing import Any

from ferrule._abi import Status
from ferrule._errors import Error

_AT_LOAD = ("fp8", "q8_0", "q4_0")
_OF_CHECKPOINTS = ("modelopt", "modelopt_fp4", "modelopt_mixed", "compressed-tensors", "gguf")
_PLAIN_FORMATS = {"float32", "float16", "bfloat16"}


def take_flag(model_config: Any) -> None:
    method = model_config.quantization
    if method not in (None, *_AT_LOAD, *_OF_CHECKPOINTS):
        raise Error(
            f"Ferrule cannot honour --quantization {method}. It quantises to "
            f"{', '.join(_AT_LOAD)}, and needs no flag for a quantised checkpoint",
            Status.UNSUPPORTED,
        )
    model_config.hf_config.quantization_flag = method
    model_config.quantization = None


def format_at_load(model_config: Any) -> str | None:
    method: str | None = model_config.hf_config.quantization_flag
    return method if method in _AT_LOAD else None


def check_checkpoint(model_config: Any, described: dict[str, Any]) -> None:
    method = model_config.hf_config.quantization_flag
    if method and described["weight_formats"].keys() <= _PLAIN_FORMATS:
        raise Error(f"--quantization {method} names a quantised checkpoint, but this one is plain")
