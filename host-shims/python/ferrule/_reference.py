"""Recording what goes into and comes out of a torch module's parts."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ferrule import _arguments
from ferrule._dump import LOGITS, Rows

_INPUT = ".input"


def _first_tensor(result: object) -> Rows | None:
    """A copy, since a later module may work in place."""
    import torch

    if isinstance(result, torch.Tensor):
        if not result.is_floating_point():
            return None
        rows: Rows = result.detach().to("cpu", torch.float32, copy=True).numpy()
        return rows
    parts = list(result.values()) if isinstance(result, Mapping) else result
    if not isinstance(parts, tuple | list):
        return None
    return next((found for found in map(_first_tensor, parts) if found is not None), None)


class Reference:
    """Its values are named PART for a part's output, PART.input, and "logits" for the result."""

    def __init__(self, module: Any) -> None:
        if not hasattr(module, "named_modules"):
            raise _arguments.wrong_type("the reference", "a torch.nn.Module", module)
        self._module = module
        self._parts = dict(module.named_modules(remove_duplicate=False))

    def __contains__(self, name: str) -> bool:
        return name == LOGITS or name in self._parts or name.removesuffix(_INPUT) in self._parts

    def _watch(self, name: str, calls: list[Rows | None]) -> Any:
        if name in self._parts:
            return self._parts[name].register_forward_hook(
                lambda _, __, output: calls.append(_first_tensor(output))
            )
        return self._parts[name.removesuffix(_INPUT)].register_forward_pre_hook(
            lambda _, *given: calls.append(_first_tensor(given)), with_kwargs=True
        )

    def record(
        self, names: Iterable[str], tokens: list[int], forward: Callable[[Any], object] | None
    ) -> dict[str, list[Rows | None]]:
        """For each name, its tensor in each call of that part. Leaves the module as it was."""
        import torch

        recorded: dict[str, list[Rows | None]] = {name: [] for name in names}
        device = next((weight.device for weight in self._module.parameters()), "cpu")
        with contextlib.ExitStack() as stack, torch.no_grad():
            for part in self._module.modules():
                stack.callback(functools.partial(setattr, part, "training", part.training))
            self._module.eval()
            for name in recorded.keys() - {LOGITS}:
                stack.enter_context(self._watch(name, recorded[name]))
            result = (forward or self._module)(torch.tensor([tokens], device=device))
        if LOGITS in recorded:
            named = result.get(LOGITS, result) if isinstance(result, Mapping) else result
            recorded[LOGITS].append(_first_tensor(named))
        return recorded
