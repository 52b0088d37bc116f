"""Which of vLLM's blocks a request's recurrent states are read from and written to.

vLLM gives a request a column for each block of tokens, mostly null, and one more for each draft.
It never asks what a block holds. Once the request has passed the end of column i, it offers that
block to others as the state after exactly (i + 1) * block_size tokens.
"""

from collections.abc import Sequence

Blocks = tuple[int, ...]  # one for each recurrent group


class StateTable:
    def __init__(self, block_size: int, spare_columns: int) -> None:
        self._block_size = block_size
        self._spare_columns = spare_columns
        self._columns: list[Blocks | None] = []
        self._written: dict[int, Blocks] = {}  # by length, in the latest step

    def extend(self, blocks_of_groups: Sequence[Sequence[int]]) -> None:
        columns = self._columns
        spare = range(max(len(columns) - self._spare_columns, 0), len(columns))
        added = [each if each[0] else None for each in zip(*blocks_of_groups, strict=True)]
        # vLLM moves the drafts' blocks past a long chunk, and reports only their new place.
        for column in spare:
            if columns[column] in added:
                columns[column] = None
        columns += added

    def _source(self, start: int) -> Blocks | None:
        if self._written:
            return self._written.get(start)
        return self._columns[(start - 1) // self._block_size]

    def _boundaries(self, start: int, last: int) -> dict[int, Blocks]:
        """The states that vLLM may offer to others, wherever in the step they fall."""
        size = self._block_size
        return {
            (column + 1) * size: blocks
            for column in range(start // size, last // size)
            if (blocks := self._columns[column])
        }

    def plan(self, start: int, end: int, drafts: int) -> tuple[Blocks, dict[int, Blocks]]:
        """For a step from `start` to `end` that drafts follow, returns where its state comes from,
        and where each snapshot goes, by rising length."""
        targets = self._boundaries(start, end + drafts)
        # vLLM holds these columns for as long as any of those lengths can be the request's.
        ahead = self._columns[(end - 1) // self._block_size :]
        free = [blocks for blocks in ahead if blocks and blocks not in targets.values()]
        lengths = [length for length in range(end, end + drafts + 1) if length not in targets]
        if len(free) < len(lengths):
            raise RuntimeError("vLLM gave Ferrule's worker too few blocks for a recurrent state")
        targets.update(zip(lengths, free, strict=False))
        source = self._source(start) if start else targets[end]  # not read at position 0
        if source is None:
            raise RuntimeError(f"vLLM resumed a request at {start} tokens, where it has no state")
        self._written = dict(sorted(targets.items())) if len(targets) > 1 else targets
        return source, self._written
