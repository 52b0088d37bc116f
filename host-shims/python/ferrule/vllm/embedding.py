"""Turning what vLLM's scheduler decided into steps of an embedding model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from ferrule._steps import StepModel
from ferrule.vllm.cache import Placement
from ferrule.vllm.runner import index_of


@dataclass
class _Text:
    tokens: list[int]
    params: Any
    table_row: int
    computed: int = 0


class EmbeddingRunner:
    """Each step is over when its call returns, as vLLM expects of a pooling model."""

    def __init__(self, model: StepModel, placed: Sequence[Placement]) -> None:
        embedding = model.describe()["embedding"]
        self._model = model
        self._placed = placed
        self._width: int = embedding["dimensions"]
        self._normalises: bool = embedding["normalises"]
        self._texts: dict[str, _Text] = {}

    def finish(self) -> None:
        """No step is ever left running."""

    def _forget(self, request_id: str) -> None:
        if text := self._texts.pop(request_id, None):
            self._model.tables.release_row(text.table_row)

    def _admit(self, request_id: str, tokens: list[int], params: Any) -> None:
        self._forget(request_id)
        self._texts[request_id] = _Text(tokens, params, self._model.tables.take_row())

    def _advance(self, request_id: str, computed: int, blocks: Any) -> None:
        text = self._texts[request_id]
        text.computed = computed
        for group, place in enumerate(self._placed if blocks else ()):
            self._model.tables.append(text.table_row, group, blocks[place.table])

    def _update(self, scheduled: Any) -> None:
        for request_id in scheduled.finished_req_ids:
            self._forget(request_id)
        for new in scheduled.scheduled_new_reqs:
            self._admit(new.req_id, new.prompt_token_ids, new.pooling_params)
            self._advance(new.req_id, new.num_computed_tokens, new.block_ids)
        cached = scheduled.scheduled_cached_reqs
        for request_id in getattr(cached, "resumed_req_ids", ()):
            old = self._texts[request_id]
            self._admit(request_id, old.tokens, old.params)
        for each in zip(
            cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True
        ):
            self._advance(*each)
        if scheduled.kv_cache_block_copies:
            self._model.copy_blocks(scheduled.kv_cache_block_copies)

    def _shaped(self, vector: Any, params: Any) -> Any:
        """vLLM's use_activation stands for unit length."""
        vector = vector[: params.dimensions].astype(np.float64)
        if params.use_activation and (params.dimensions or not self._normalises):
            vector /= max(np.linalg.norm(vector), 1e-12)
        return torch.from_numpy(vector.astype(np.float32))

    def run(self, scheduled: Any) -> Any:
        self._update(scheduled)
        ids = list(scheduled.num_scheduled_tokens)
        if not ids:
            return EMPTY_MODEL_RUNNER_OUTPUT
        counts = list(scheduled.num_scheduled_tokens.values())
        texts = [self._texts[each] for each in ids]
        tokens: list[int] = []
        ends: list[int] = []
        for text, count in zip(texts, counts, strict=True):
            tokens += text.tokens[text.computed : text.computed + count]
            ends.append(text.computed + count == len(text.tokens))
        starts = [text.computed for text in texts]
        step = self._model.forward(tokens, starts, counts, ends, [each.table_row for each in texts])
        try:
            result = self._model.wait(step)
            vectors = iter(np.ctypeslib.as_array(result.embeddings, (sum(ends), self._width)))
            pooled = [
                self._shaped(next(vectors), text.params) if is_last else None
                for text, is_last in zip(texts, ends, strict=True)
            ]
        finally:
            self._model.release(step)
        return ModelRunnerOutput(
            req_ids=ids,
            sampled_token_ids=[[] for _ in ids],
            logprobs=None,
            prompt_logprobs_dict={},
            pooler_output=pooled,
            **index_of(ids),
        )
