"""The step API, for the shims of hosts that have their own scheduler."""

import functools
import os
import struct
from array import array
from collections.abc import Mapping, Sequence
from ctypes import c_int32, c_uint64, c_void_p, pointer
from typing import Any, NamedTuple

from ferrule import _arguments, _audio
from ferrule._abi import (
    FR_FIND_START,
    FR_MAX_DRAFTS,
    fr_adapter_choice,
    fr_batch,
    fr_cache_layout,
    fr_error,
    fr_step_result,
)
from ferrule._library import bind, call, call_for_map, destroy, open_model, to_exception
from ferrule._lifecycle import wake_tags
from ferrule._lifetime import when_collected
from ferrule._tensors import Tensors, Weights

# An fr_sample_row, without the cost of a ctypes object: the addresses of the settings, the bitmask
# and the history; the lengths of the history and the prompt; flags, token and top_logprobs.
SAMPLE_ROW = struct.Struct("PPPiiIii4x")
# Likewise an fr_draft_row: the history's address and length, verified and wanted.
DRAFT_ROW = struct.Struct("Piii4x")
# A source, and snapshots after a token, after each of its drafts, and at two earlier lengths.
_STATE_COLUMNS = 4 + FR_MAX_DRAFTS
PAGE_ALIGNMENT = 256


def address(numbers: "array[int]") -> int:
    return numbers.buffer_info()[0]


def summary(described: Mapping[str, Any]) -> str:
    """Of a loaded model, for the host's log."""
    return "Ferrule runs {model_type} from {plugin_path}, in {dtype} on {device[name]}".format_map(
        described
    )


def _int32s(values: Sequence[int]) -> Any:
    return (c_int32 * len(values))(*values)


class Switches(NamedTuple):
    """The arrays of an fr_batch that say which adapter each row uses."""

    carries: "array[int] | None" = None  # of type "Q"
    adapters: "array[int] | None" = None
    adapter_starts: "array[int] | None" = None


class Snapshots(NamedTuple):
    """The arrays of an fr_batch that say when recurrent states are written."""

    counts: "array[int]"
    ends: "array[int]"


class BlockTables:
    """A matrix of block ids for each cache group, with a row for each live sequence."""

    def __init__(self, widths: Sequence[int]) -> None:
        self.widths = _int32s(widths)
        self.addresses = (c_void_p * len(widths))()
        self._matrices = [array("i") for _ in widths]
        self._ends: list[list[int]] = []  # [row][group]: the first unused index in the matrix
        self._free_rows: list[int] = []

    def take_row(self) -> int:
        if not self._free_rows:
            self._free_rows.append(len(self._ends))
            self._ends.append([])
            for group, matrix in enumerate(self._matrices):
                matrix.frombytes(bytes(self.widths[group] * matrix.itemsize))
                self.addresses[group] = address(matrix)
        row = self._free_rows.pop()
        self._ends[row] = [row * width for width in self.widths]
        return row

    def release_row(self, row: int) -> None:
        self._free_rows.append(row)

    def borrow(self, matrix: int, width: int) -> None:
        """For a host that keeps the rows itself: every group reads the matrix at this address."""
        for group in range(len(self.widths)):
            self.addresses[group], self.widths[group] = matrix, width

    def length(self, row: int, group: int) -> int:
        return self._ends[row][group] - row * int(self.widths[group])

    def replace(self, row: int, group: int, blocks: Sequence[int]) -> None:
        self._ends[row][group] = row * self.widths[group]
        self.append(row, group, blocks)

    def append(self, row: int, group: int, blocks: Sequence[int]) -> None:
        first = self._ends[row][group]
        end = self._ends[row][group] = first + len(blocks)
        if end > (row + 1) * self.widths[group]:
            raise RuntimeError("a sequence was given more blocks than its context can use")
        self._matrices[group][first:end] = array("i", blocks)


def _close(model: c_void_p) -> None:
    destroy("fr_model_close", model)
    model.value = None


class OpenModel:
    """A model whose weights are not loaded. One thread at a time may use it."""

    def __init__(self, folder: str, options: Mapping[str, object], plugins: object = ()) -> None:
        self.folder = folder
        self._handle = c_void_p()
        open_model(os.fsencode(folder), plugins, options, self._handle)
        when_collected(self, _close, self._handle)

    def close(self) -> None:
        _close(self._handle)

    def describe(self) -> dict[str, Any]:
        return call_for_map("fr_model_describe", self._handle)

    def load_adapter(self, name: str, folder: str) -> None:
        path = _arguments.file_path("an adapter's folder", folder)
        call("fr_model_load_adapter", self._handle, name.encode(), path)

    def unload_adapter(self, name: str) -> None:
        call("fr_model_unload_adapter", self._handle, name.encode())

    def choose_adapter(self, name: str, prompt: Sequence[int]) -> fr_adapter_choice:
        choice = fr_adapter_choice()
        place = _int32s(prompt), len(prompt), FR_FIND_START
        call("fr_model_choose_adapter", self._handle, name.encode(), *place, choice)
        return choice

    def rewrite_prompt(
        self, ids: list[int], clips: object, recogniser: _audio.Recogniser
    ) -> list[int]:
        return _audio.rewrite_prompt(self._handle, ids, clips, recogniser)

    def route(self, carry: int, tokens: "array[int]") -> int:
        """The carry after these tokens."""
        moved = c_uint64(carry)
        ids = (c_int32 * len(tokens)).from_buffer(tokens)
        call("fr_model_route_tokens", self._handle, moved, ids, len(tokens), None)
        return moved.value


class StepModel(OpenModel):
    """A loaded model with no engine."""

    def __init__(self, folder: str, options: Mapping[str, object], plugins: object = ()) -> None:
        super().__init__(folder, options, plugins)
        self._arena_count = 0
        self._batch = fr_batch()
        self._numbers = array("i")  # that the batch points into
        self._switches: Switches | None = None  # likewise
        self._snapshots: Snapshots | None = None
        self._result = fr_step_result()
        self._error = fr_error()
        self._error_pointer = pointer(self._error)
        self._forward = bind("fr_step_forward")
        self._sample = bind("fr_step_sample")
        self._wait = bind("fr_step_wait")
        self.release = bind("fr_step_release")
        self.tables = BlockTables([])
        self.route_token = functools.lru_cache(1 << 16)(
            lambda carry, token: self.route(carry, array("i", [token]))
        )
        try:
            call("fr_model_load", self._handle)
        except BaseException:
            self.close()
            raise

    def statistics(self) -> dict[str, Any]:
        return call_for_map("fr_model_statistics", self._handle)

    def cache_budget(self) -> int:
        budget = c_uint64()
        call("fr_model_cache_budget", self._handle, budget)
        return budget.value

    def allocate_cache(
        self, block_count: int, arenas: Sequence[int], block_sizes: Sequence[int]
    ) -> None:
        """Gives every arena the same number of blocks. The lists have an entry for each group."""
        self._arena_count = max(arenas, default=-1) + 1
        layout = fr_cache_layout(
            arena_count=self._arena_count,
            block_counts=_int32s([block_count] * self._arena_count),
            arenas=_int32s(arenas),
            block_sizes=_int32s(block_sizes),
        )
        call("fr_model_allocate_cache", self._handle, layout)
        described = self.describe()
        widths = [
            _STATE_COLUMNS if group["state_bytes"] else described["max_context"] // size + 1
            for group, size in zip(described["cache_groups"], block_sizes, strict=True)
        ]
        self.tables = BlockTables(widths)
        self._batch.block_tables = self.tables.addresses
        self._batch.table_widths = self.tables.widths

    def warm_up(self) -> None:
        call("fr_model_warm_up", self._handle)

    def sleep(self, level: int = 1) -> None:
        call("fr_model_sleep", self._handle, level)

    def wake(self, tags: Sequence[str] | None = None) -> None:
        call("fr_model_wake", self._handle, wake_tags(tags))

    def reload(self, folder: str | None = None) -> None:
        call("fr_model_reload", self._handle, None if folder is None else os.fsencode(folder))

    def update_weights(self, weights: Weights) -> None:
        tensors = Tensors(weights)
        call("fr_model_update_weights", self._handle, *tensors.arguments)

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copies each source to its destination, in every arena."""
        sources, destinations = map(_int32s, zip(*pairs, strict=True))
        for arena in range(self._arena_count):
            call("fr_cache_copy_blocks", self._handle, arena, sources, destinations, len(pairs))

    def forward(
        self,
        tokens: list[int],
        starts: list[int],
        counts: list[int],
        outputs: list[int],
        table_rows: list[int],
        switches: Switches | None = None,
        snapshots: Snapshots | None = None,
    ) -> c_void_p:
        """Submits a pass, and returns its step. The arguments are fr_batch's."""
        numbers = self._numbers = array("i", starts + counts + outputs + table_rows + tokens)
        first = address(numbers)
        stride = len(starts) * numbers.itemsize
        batch = self._batch
        batch.sequence_count = len(starts)
        batch.starts = first
        batch.counts = first + stride
        batch.outputs = first + 2 * stride
        batch.table_rows = first + 3 * stride
        batch.tokens = first + 4 * stride
        if switches is not self._switches:
            self._switches = switches
            batch.carries, batch.adapters, batch.adapter_starts = (
                address(each) if each else None for each in switches or (None,) * 3
            )
        if snapshots is not self._snapshots:
            self._snapshots = snapshots
            batch.snapshot_counts, batch.snapshot_ends = (
                map(address, snapshots) if snapshots else (None, None)
            )
        step = c_void_p()
        if self._forward(self._handle, batch, step, self._error_pointer):
            raise to_exception(self._error)
        return step

    def sample(self, step: c_void_p, rows: bytes) -> None:
        """`rows` holds a SAMPLE_ROW for each output row."""
        if self._sample(step, rows, SAMPLE_ROW.size, self._error_pointer):
            raise to_exception(self._error)

    def draft(self, step: c_void_p, rows: bytes) -> None:
        """For the latest step. `rows` holds a DRAFT_ROW for each of its sequences."""
        call("fr_step_draft", step, self._batch, rows, DRAFT_ROW.size)

    def read_logits(self, step: c_void_p, rows: int, destination: int) -> None:
        """Waits, and copies the first rows to that address as float32."""
        call("fr_step_read_logits", step, 0, rows, destination)

    def read_tap(self, step: c_void_p, index: int, destination: int) -> None:
        """Waits, and copies a row for each token to that address as float32."""
        call("fr_step_read_tap", step, index, destination)

    def wait(self, step: c_void_p) -> fr_step_result:
        """The result holds until the next wait, or the step's release."""
        if self._wait(step, self._result, self._error_pointer):
            raise to_exception(self._error)
        return self._result
