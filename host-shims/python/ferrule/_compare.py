"""Finding the first value at which a model departs from a torch module."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule import _arguments
from ferrule._arguments import Ids, PathName
from ferrule._dump import LOGITS, Rows, dump
from ferrule._errors import Error
from ferrule._reference import Reference


@dataclass(frozen=True, repr=False)
class Comparison:
    """`errors` has max|ours - theirs| / max|theirs| for each value, in the order of the pass.

    `skipped` says why each other value was not compared. It is true if none is over the tolerance.
    """

    errors: dict[str, float]
    skipped: dict[str, str]
    tolerance: float

    @property
    def first_wrong(self) -> str | None:
        return next((name for name, error in self.errors.items() if error > self.tolerance), None)

    def __bool__(self) -> bool:
        return self.first_wrong is None

    def __repr__(self) -> str:
        names = list(self.errors)
        if self.first_wrong is None:
            worst = max(names, key=self.errors.__getitem__)
            lines = [f"{len(names)} values agree; the worst is {self._entry(worst)}"]
        else:
            place = names.index(self.first_wrong)
            lines = [f"last right:  {self._entry(names[place - 1])}"] if place else []
            lines.append(f"first wrong: {self._entry(self.first_wrong)}")
        if self.skipped:
            name, reason = next(iter(self.skipped.items()))
            lines.append(f"{len(self.skipped)} not compared, such as {name}: {reason}")
        return "\n".join(lines)

    def _entry(self, name: str) -> str:
        return f"{name}, off by {self.errors[name]:.1e}"


def _check_map(names: object) -> None:
    if not isinstance(names, Mapping):
        raise _arguments.wrong_type("names", "a dict", names)
    for ours, theirs in names.items():
        if not isinstance(ours, str) or not isinstance(theirs, str | None):
            raise _arguments.wrong_type("an entry of names", "two strings", (ours, theirs))
        if theirs and theirs.count("*") > ours.count("*"):
            raise Error(f'names: "{theirs}" has more * than "{ours}"')


def _translate(name: str, names: Mapping[str, str | None]) -> tuple[str | None, str | None]:
    """The first key that matches, if any, and the reference's name for the value."""
    for ours, theirs in names.items():
        if match := re.fullmatch("(.*)".join(map(re.escape, ours.split("*"))), name):
            if theirs is None:
                return ours, None
            first, *rest = theirs.split("*")
            filled = zip(match.groups(), rest, strict=False)
            return ours, first + "".join(text + after for text, after in filled)
    return None, name


def _error(ours: Rows, theirs: Rows) -> float:
    differing = ours != theirs  # so that a logit may be -inf in both
    gap = float(np.abs(ours[differing] - theirs[differing]).max(initial=0))
    scale = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
    if gap == 0:
        return 0
    return gap / scale if scale and not math.isnan(gap) else math.inf


def _measure(ours: Rows, calls: list[Rows | None], name: str) -> float | str:
    """The error, or why there is none."""
    if len(calls) != 1:
        return f"the reference ran {name} {len(calls)} times"
    if (theirs := calls[0]) is None:
        return f"the reference's {name} is no tensor of floats"
    # The heads may come before the tokens, and be as many.
    axes = [axis for axis, size in enumerate(theirs.shape) if size == len(ours)]
    if theirs.size != ours.size or not axes:
        return f"it is {list(ours.shape)}, but the reference's {name} is {list(theirs.shape)}"
    return min(_error(ours, np.moveaxis(theirs, axis, 0).reshape(ours.shape)) for axis in axes)


def compare(
    model: PathName,
    reference: Any,
    ids: Ids,
    names: Mapping[str, str | None] | None = None,
    *,
    tolerance: float = 1e-4,
    forward: Callable[[Any], object] | None = None,
    **options: Any,
) -> Comparison:
    """Runs the tokens through the model and through a torch.nn.Module, and compares their values.

    A value goes with the output of the submodule of its name, and NAME.input with that one's input.
    `names` maps ours to theirs where they differ, with * for any text, or to None to leave one out.
    `forward` runs the reference on a tensor [1, len(ids)], if calling it does not. Further keywords
    are those of dump().
    """
    names = {} if names is None else names
    _check_map(names)
    if not 0 <= _arguments.real("tolerance", tolerance) < math.inf:
        raise Error(f"tolerance must be finite and at least 0, not {tolerance}")
    module = Reference(reference)
    tokens = list(_arguments.token_ids("ids", ids))
    values = dump(model, tokens, **options)
    pairs = {name: _translate(name, names) for name in values}
    wanted = {theirs for _, theirs in pairs.values() if theirs and theirs in module}
    recorded = module.record(wanted, tokens, forward)

    errors, skipped = {}, {}
    for name, (_, theirs) in pairs.items():
        if theirs is None:
            skipped[name] = "names leaves it out"
        elif theirs not in recorded:
            skipped[name] = f"the reference has no {theirs}"
        elif isinstance(result := _measure(values[name], recorded[theirs], theirs), str):
            skipped[name] = result
        else:
            errors[name] = result

    # Or a slip in the map, or logits of another shape, would pass for agreement.
    for key, target in names.items():
        covered = [name for name, (matched, _) in pairs.items() if matched == key]
        if not covered:
            raise Error(f'names: "{key}" applies to no value of the model')
        if target is not None and not errors.keys() & covered:
            raise Error(f'names: "{key}" compares nothing. For {covered[0]}, {skipped[covered[0]]}')
    if LOGITS in skipped and pairs[LOGITS][1] is not None:
        raise Error(f"cannot compare the logits: {skipped[LOGITS]}. Map them to None to go without")
    if not errors:
        raise Error(f"no value could be compared; the model's are {', '.join(list(values)[:4])}...")
    return Comparison(errors, skipped, tolerance)
