"""Reading a model's named values for one sequence."""

import contextlib
import fnmatch
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ferrule import _arguments, _hub
from ferrule._arguments import Ids, PathName
from ferrule._errors import Error
from ferrule._steps import OpenModel, StepModel

Rows: TypeAlias = npt.NDArray[np.float32]

LOGITS = "logits"
_OWN_OPTIONS = {"draft", "max_batch_tokens", "max_outputs", "max_sequences", "taps"}


def _value_names(described: Mapping[str, Any]) -> list[str]:
    ordered = sorted(described["values"], key=lambda value: value["order"])
    names = [value["name"] for value in ordered]
    if described["task"] != "generate":
        return names
    return [name for name in names if name != LOGITS] + [LOGITS]


def _select(names: list[str], only: object) -> list[str]:
    patterns = [only] if isinstance(only, str) else _arguments.items("only", "a list", only)
    chosen: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise _arguments.wrong_type("a pattern", "a string", pattern)
        if not (matches := fnmatch.filter(names, pattern)):
            raise Error(f'the model has no value that matches "{pattern}"')
        chosen.update(matches)
    return [name for name in names if name in chosen]


def _give_cache(model: StepModel, groups: Sequence[Mapping[str, Any]], length: int) -> int:
    """Allocates a cache for one sequence, and returns that sequence's row of the tables."""
    sizes = [group["block_size"] for group in groups]
    tables = [
        [1, 1] if group["state_bytes"] else list(range(1, 2 + (length - 1) // size))
        for group, size in zip(groups, sizes, strict=True)
    ]
    model.allocate_cache(1 + max(map(max, tables), default=1), range(len(groups)), sizes)
    row = model.tables.take_row()
    for group, blocks in enumerate(tables):
        model.tables.append(row, group, blocks)
    return row


def _run(model: StepModel, tokens: list[int], with_logits: bool) -> dict[str, Rows]:
    described, length = model.describe(), len(tokens)
    for warning in described["warnings"]:
        warnings.warn(warning, stacklevel=3)
    row = _give_cache(model, described["cache_groups"], length)
    step = model.forward(tokens, [0], [length], [length if with_logits else 1], [row])
    values = {}
    for index, tap in enumerate(described["taps"]):
        values[tap["name"]] = rows = np.empty((length, tap["width"]), np.float32)
        model.read_tap(step, index, rows.ctypes.data)
    if with_logits:
        values[LOGITS] = rows = np.empty((length, described["vocabulary"]), np.float32)
        model.read_logits(step, length, rows.ctypes.data)
    return values


def dump(
    model: PathName,
    ids: Ids,
    only: str | Iterable[str] = "*",
    *,
    plugins: Sequence[PathName] = (),
    dtype: str = "float32",
    **options: object,
) -> dict[str, Rows]:
    """Runs the tokens, and returns each named value as an array [len(ids), width].

    They come in the order of the pass, and "logits" last. `only` has shell patterns for the names
    to keep. Further keywords are model options.
    """
    tokens = list(_arguments.token_ids("ids", ids))
    if not tokens:
        raise Error("ids is empty")
    if taken := sorted(options.keys() & _OWN_OPTIONS):
        raise Error(f'the option "{taken[0]}" cannot be set for a dump')
    folder = os.fsdecode(_hub.resolve(model, weights=not options.get("dummy_weights")))
    options["dtype"] = dtype
    with contextlib.closing(OpenModel(folder, options, plugins)) as unloaded:
        described = unloaded.describe()
    if len(tokens) > described["max_context"]:
        raise Error(f"there are {len(tokens)} ids, but the context is {described['max_context']}")
    names = _select(_value_names(described), only)
    with_logits = LOGITS in names and described["task"] == "generate"
    options["taps"] = names[:-1] if with_logits else names
    # A model that takes sequences whole wants room for its longest.
    whole = described.get("embedding", {}).get("whole_sequences")
    rows = described["max_context"] if whole else len(tokens)
    options.update(max_batch_tokens=rows, max_outputs=len(tokens), max_sequences=1)
    with contextlib.closing(StepModel(folder, options, plugins)) as loaded:
        return _run(loaded, tokens, with_logits)
