"""What the worker keeps for one request: its tokens, and how the next one is sampled."""

import ctypes
from array import array
from collections import deque
from typing import Any

import numpy as np
import numpy.typing as npt

from ferrule._abi import FR_MAX_DRAFTS, FR_MIN_P_FIRST, FR_ROW_LOGPROBS, fr_sampling
from ferrule._steps import SAMPLE_ROW, StepModel, address
from ferrule.vllm.adapters import Choice
from ferrule.vllm.logprobs import PromptScores
from ferrule.vllm.parameters import MOST_BIAS
from ferrule.vllm.state_table import Blocks, StateTable

Mask = npt.NDArray[np.uint32]

_LEAST_TOP_P = float(np.finfo(np.float32).tiny)  # what rounds to zero would keep every token


def _settings(params: Any, seed: int, vocabulary: int) -> fr_sampling:
    bias = params.logit_bias or {}
    return fr_sampling(
        temperature=params.temperature,
        seed=seed % 2**64,
        top_k=min(max(params.top_k, 0), vocabulary),
        top_p=max(params.top_p, _LEAST_TOP_P),
        min_p=params.min_p,
        flags=FR_MIN_P_FIRST,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        bias_count=len(bias),
        bias_tokens=(ctypes.c_int32 * len(bias))(*bias),
        # Finite, so that a bias alone never leaves a row without a token.
        bias_values=(ctypes.c_float * len(bias))(*(max(v, -MOST_BIAS) for v in bias.values())),
    )


def _mask_of(tokens: Any, vocabulary: int) -> Mask:
    bits = np.zeros(-(-vocabulary // 32) * 32, np.bool_)
    bits[tokens] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


def _fitted(grammar: Mask, words: int) -> Mask:
    """Some grammars span the tokenizer's vocabulary, which may be above or below the model's."""
    return grammar[:words] if len(grammar) >= words else np.pad(grammar, (0, words - len(grammar)))


def _without(mask: Mask, tokens: Any) -> Mask:
    mask = mask.copy()
    for token in tokens:
        if 0 <= token < 32 * len(mask):
            mask[token // 32] &= ~np.uint32(1 << token % 32)
    return mask


class Request:
    def __init__(
        self, params: Any, tokens: list[int], prompt_length: int, seed: int, vocabulary: int
    ) -> None:
        self.params = params
        self.tokens = array("i", tokens)  # without one that a running step is sampling
        self.prompt_length = prompt_length
        self.computed = 0
        self.table_row = -1
        self.states: StateTable | None = None
        self.state_row: list[Blocks] = []  # what its row of the recurrent groups holds
        self.output_row = -1  # in the last step that sampled for it
        self.choice: Choice | None = None
        self._routed = self._carry = 0  # a count of tokens, and the carry after them
        self.scores: PromptScores | None = None
        if params.prompt_logprobs is not None and len(tokens) == prompt_length:
            self.scores = PromptScores(prompt_length - 1, params.prompt_logprobs)

        self._settings = _settings(params, seed, vocabulary)
        self._vocabulary = vocabulary
        # Those of its rows in one step, which must outlive the call that reads them.
        self._masks: deque[Mask | None] = deque(maxlen=1 + FR_MAX_DRAFTS)
        self._allowed: Mask | None = None
        self._bad_words: list[list[int]] = params.bad_words_token_ids or []
        has_penalty = params.repetition_penalty != 1 or params.frequency_penalty
        self.reads_history = bool(has_penalty or params.presence_penalty or self._bad_words)
        if params.allowed_token_ids:
            self._allowed = _mask_of(params.allowed_token_ids, vocabulary)
        # Empty if it changes from step to step.
        varies = self.reads_history or params.min_tokens
        self.fixed_row = b"" if varies else self._pack(self._allowed, 0)

    def carry_before(self, position: int, model: StepModel) -> int:
        """Drafts come after a step's start, so no token that was routed is ever taken back."""
        if position < self._routed:
            self._routed = self._carry = 0
        if position == self._routed + 1:
            self._carry = model.route_token(self._carry, self.tokens[self._routed])
        elif position > self._routed:
            self._carry = model.route(self._carry, self.tokens[self._routed : position])
        self._routed = position
        return self._carry

    def _pack(self, mask: Mask | None, position: int) -> bytes:
        self._masks.append(mask)
        return SAMPLE_ROW.pack(
            ctypes.addressof(self._settings),
            0 if mask is None else mask.ctypes.data,
            *(
                (address(self.tokens), position, self.prompt_length)
                if self.reads_history
                else (0, 0, 0)
            ),
            0 if self.params.logprobs is None else FR_ROW_LOGPROBS,
            0,
            self.params.logprobs or 0,
        )

    def _would_finish_bad_words(self, position: int) -> list[int]:
        return [
            last
            for *start, last in self._bad_words
            if len(start) <= position - self.prompt_length
            and self.tokens[position - len(start) : position].tolist() == start
        ]

    def row(self, position: int, grammar: Mask | None) -> bytes:
        """The row that samples the token at this position."""
        too_short = position - self.prompt_length < self.params.min_tokens
        if grammar is None and not too_short and not self._bad_words:
            return self._pack(self._allowed, position)
        if self._allowed is None:
            self._allowed = _mask_of(slice(self._vocabulary), self._vocabulary)
        mask = self._allowed
        if grammar is not None:
            grammar = _fitted(grammar, len(mask))
            mask = mask & grammar
        if self._bad_words:
            mask = _without(mask, self._would_finish_bad_words(position))
        if too_short:
            # As in vLLM's own sampler, min_tokens gives way when nothing but the end is left.
            going_on = _without(mask, self.params.all_stop_token_ids)
            mask = going_on if going_on.any() else mask
        if grammar is not None and not mask.any():
            # A token that the grammar rejects is the only way to have vLLM fail just this request.
            mask = ~grammar
        return self._pack(mask, position)
