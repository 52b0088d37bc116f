"""New weights under vLLM, whose scheduler must then forget what the old ones computed."""

import inspect
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ferrule._abi import Status
from ferrule._errors import Error
from ferrule._steps import StepModel
from ferrule._tensors import Weights


def _calling_engine() -> Callable[[], Any]:
    """vLLM gives a worker no way to its scheduler, but with one device it starts both in a call."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_initialize_kv_caches":
            return weakref.ref(frame.f_locals["self"])
    return lambda: None


class WeightLoader:
    """Stands in for the torch module that vLLM hands out. Create it as the cache is allocated."""

    def __init__(self, model: StepModel, finish_steps: Callable[[], None]) -> None:
        self._model = model
        self._finish_steps = finish_steps
        self._engine = _calling_engine()
        self._steps_at_reset = 0

    def _forget_prefixes(self) -> None:
        """Running requests are preempted. Resetting is slow, and tensors may come one a call."""
        self._finish_steps()
        steps = self._model.statistics()["steps"]
        if steps != self._steps_at_reset:
            engine = self._engine()
            if engine is None or not engine.reset_prefix_cache(reset_running_requests=True):
                message = "the weights stay as they are, since vLLM's prefix cache cannot be reset"
                raise Error(message, Status.WRONG_STATE)
            self._steps_at_reset = steps

    def reload(self, folder: str) -> None:
        self._forget_prefixes()
        self._model.reload(folder)

    def load_weights(self, weights: Weights) -> None:
        self._forget_prefixes()
        if isinstance(weights, Mapping | Sequence):
            self._model.update_weights(weights)
        else:
            for pair in weights:  # an iterator may reuse one buffer
                self._model.update_weights([pair])
