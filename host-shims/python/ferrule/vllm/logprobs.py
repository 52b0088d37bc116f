"""Log-probabilities in vLLM's layout: a row for each token, which precedes the top ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from ferrule._abi import FR_MAX_TOP_LOGPROBS, fr_step_result


def _read(result: fr_step_result, top: int) -> tuple[Any, Any, Any]:
    def joined(chosen: Any, likeliest: Any) -> Any:
        first = np.ctypeslib.as_array(chosen, (result.row_count, 1))
        rest = np.ctypeslib.as_array(likeliest, (result.row_count, FR_MAX_TOP_LOGPROBS))
        return np.hstack([first, rest[:, :top]])

    return (
        joined(result.tokens, result.top_tokens),
        joined(result.logprobs, result.top_logprobs),
        np.ctypeslib.as_array(result.ranks, (result.row_count,)).copy(),
    )


def of_samples(result: fr_step_result, tops: Sequence[int | None]) -> Any:
    """`tops` says how many each row asked for. What a row did not ask for reads as token 0."""
    wanted = np.array([top or 0 for top in tops])
    tokens, logprobs, ranks = _read(result, wanted.max())
    unset = np.arange(tokens.shape[1]) > wanted[:, None]
    tokens[unset] = 0
    logprobs[unset] = -np.inf
    return LogprobsLists(tokens, logprobs, ranks)


class PromptScores:
    """Collects a prompt's rows, which vLLM wants all at once with the first output token."""

    def __init__(self, rows: int, top: int) -> None:
        self.top = top
        # Made by torch, since vLLM cannot send an empty tensor that has numpy's strides.
        self.tensors = LogprobsTensors(
            torch.zeros(rows, top + 1, dtype=torch.int32),
            torch.zeros(rows, top + 1, dtype=torch.float32),
            torch.zeros(rows, dtype=torch.int32),
        )

    def store(self, first_row: int, result: fr_step_result) -> None:
        for whole, part in zip(self.tensors[:3], _read(result, self.top), strict=True):
            whole.numpy()[first_row : first_row + result.row_count] = part
