"""One of SGLang's batches as Ferrule's steps.

A batch may be over a step's limits, and SGLang asks for its logits a few rows at a time. So the
batch runs only as far as it has been asked, and a long prompt's logits are never all in memory.
"""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule._steps import StepModel


class Piece(NamedTuple):
    """Consecutive tokens of one sequence. A row is an index into the batch's tokens."""

    sequence: int
    first_row: int
    rows: int
    outputs: int  # how many of its last rows need logits


class Pass:
    def __init__(
        self,
        model: StepModel,
        described: Mapping[str, int],
        tokens: list[int],
        counts: Sequence[int],
        lengths: Sequence[int],
        pages: NDArray[np.int32],
    ) -> None:
        """`described` has the model's limits and vocabulary. The rest have an entry or a row for
        each sequence: its new tokens' count, its length with them, and its block ids."""
        self._model = model
        self._described = described
        self._tokens = tokens
        self._ends = list(itertools.accumulate(counts))
        self._lengths = lengths
        self._pages = np.ascontiguousarray(pages, np.int32)
        self._next_row = 0

    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        """The rows must rise, also from one call to the next."""
        if any(a >= b for a, b in itertools.pairwise([self._next_row - 1, *rows])):
            raise RuntimeError("SGLang asked for logits out of order")
        logits = np.empty((len(rows), self._described["vocabulary"]), np.float32)
        if rows:
            self._run(rows[-1] + 1, rows, logits)
        return logits

    def finish(self) -> None:
        """Fills the cache for the tokens after the last that was asked for."""
        self._run(len(self._tokens), (), np.empty(0, np.float32))

    def _steps(self, end: int, wanted: Sequence[int]) -> Iterator[list[Piece]]:
        """Advances to the row `end`."""
        given = 0  # of the wanted rows
        while self._next_row < end:
            pieces: list[Piece] = []
            last = min(end, self._next_row + self._described["max_batch_tokens"])
            most = min(len(wanted), given + self._described["max_outputs"])
            if most < len(wanted):
                last = min(last, wanted[most - 1] + 1)
            while self._next_row < last and len(pieces) < self._described["max_sequences"]:
                sequence = bisect.bisect_right(self._ends, self._next_row)
                stop = min(last, self._ends[sequence])
                outputs = 0
                while given < most and wanted[given] < stop:
                    given, outputs = given + 1, outputs + 1
                    if given == most or wanted[given] != wanted[given - 1] + 1:
                        stop = wanted[given - 1] + 1  # a piece's outputs are its last rows
                pieces.append(Piece(sequence, self._next_row, stop - self._next_row, outputs))
                self._next_row = stop
            yield pieces

    def _position(self, piece: Piece) -> int:
        return self._lengths[piece.sequence] - (self._ends[piece.sequence] - piece.first_row)

    def _run(self, end: int, wanted: Sequence[int], logits: NDArray[np.float32]) -> None:
        model = self._model
        model.tables.borrow(self._pages.ctypes.data, self._pages.shape[1])
        for pieces in self._steps(end, wanted):
            outputs = [piece.outputs for piece in pieces]
            step = model.forward(
                self._tokens[pieces[0].first_row : self._next_row],
                [self._position(piece) for piece in pieces],
                [piece.rows for piece in pieces],
                outputs,
                [piece.sequence for piece in pieces],
            )
            try:
                if count := sum(outputs):
                    model.read_logits(step, count, logits.ctypes.data)
                    logits = logits[count:]
                else:
                    model.wait(step)
            finally:
                model.release(step)
