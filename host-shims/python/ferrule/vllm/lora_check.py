"""Trying a request's adapter in vLLM's front end, which alone can tell a client what is wrong.

The scheduler does not rely on it, and fails such a request too.
"""

import weakref
from typing import Any

from vllm.exceptions import VLLMValidationError

from ferrule._errors import Error
from ferrule.vllm import model_files
from ferrule.vllm.adapters import Adapters

_LEAST_SPARE = 16  # the model is not loaded, so an adapter is only a mapping of its file
_adapters: "weakref.WeakKeyDictionary[Any, Adapters]" = weakref.WeakKeyDictionary()


def check(prompt: list[int], variables: dict[str, Any]) -> None:
    """The variables are those of vLLM's function that has the request checked."""
    if not (lora := variables.get("lora_request")):
        return
    processor = variables["self"]
    if processor not in _adapters:
        spare = max(processor.lora_config.max_cpu_loras, _LEAST_SPARE)
        _adapters[processor] = Adapters(model_files.open_unloaded(processor.model_config), spare)
    try:
        _adapters[processor].choose(lora, prompt)
    except Error as error:
        raise VLLMValidationError(str(error), parameter="model") from None
