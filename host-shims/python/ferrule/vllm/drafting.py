"""Steps with speculation. vLLM schedules the drafts that the last step gave it, and takes back the
ones that do not come out as samples."""

from collections.abc import Iterator, Sequence
from ctypes import c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from ferrule._abi import FR_MAX_DRAFTS, FR_NO_TOKEN
from ferrule._steps import DRAFT_ROW, StepModel, address
from ferrule.vllm import logprobs
from ferrule.vllm.cache import Placement
from ferrule.vllm.request import Mask, Request
from ferrule.vllm.runner import Runner, index_of, nan_error


@dataclass
class _Sequence:
    id: str
    request: Request
    end: int  # of its tokens in the step, without the drafts
    drafts: list[int]
    rows: int  # of output; none in mid-prompt


class DraftingRunner(Runner):
    def __init__(self, model: StepModel, placed: Sequence[Placement], model_config: Any) -> None:
        super().__init__(model, placed, model_config)
        described = model.describe()
        self._max_length: int = model_config.max_model_len
        self._draft_groups = [
            (group, place.block_size)
            for group, place in enumerate(placed)
            if described["cache_groups"][group]["drafter"]
        ]
        self._handle: c_void_p | None = None
        self._sequences: list[_Sequence] = []
        self._scheduled: Any = None
        self._prompt_scores: dict[str, Any] = {}

    def _end_scoring_step(self, step: c_void_p, request: Request) -> None:
        self._model.draft(step, DRAFT_ROW.pack(address(request.tokens), request.computed + 1, 0, 0))
        super()._end_scoring_step(step, request)

    def forward(self, scheduled: Any) -> bool:
        self.take_drafts()
        self._update(scheduled)
        if not scheduled.total_num_scheduled_tokens:
            return False
        self._scheduled = scheduled
        counts, self._prompt_scores = self._counts_after_scoring(scheduled)
        self._sequences = []
        tokens: list[int] = []
        for request_id, count in counts.items():
            request = self._requests[request_id]
            offered = scheduled.scheduled_spec_decode_tokens.get(request_id, [])
            end = request.computed + count - len(offered)
            if end > len(request.tokens):
                raise RuntimeError(
                    "vLLM scheduled tokens that it has not given to Ferrule's worker"
                )
            drafts = offered[: offered.index(-1)] if -1 in offered else offered  # -1 is padding
            if count:
                rows = 1 + len(drafts) if end == len(request.tokens) else 0
                self._sequences.append(_Sequence(request_id, request, end, drafts, rows))
                request.tokens.extend(drafts)  # as history for the rows after them
                tokens += request.tokens[request.computed : end + len(drafts)]
        if tokens:
            sequences = self._sequences
            requests = [each.request for each in sequences]
            starts = [request.computed for request in requests]
            lengths = [each.end + len(each.drafts) - each.request.computed for each in sequences]
            self._handle = self._model.forward(
                tokens,
                starts,
                lengths,
                [each.rows for each in sequences],
                [request.table_row for request in requests],
                self._switches(requests, starts),
                self._snapshots(
                    requests, starts, lengths, [len(each.drafts) for each in sequences]
                ),
            )
        return True

    def _masks(self, grammar: Any) -> dict[str, Sequence[Mask]]:
        """A request has a row for each scheduled draft, or in later releases for the most."""
        if grammar is None:
            return {}
        ids = grammar.structured_output_request_ids
        bitmask = np.ascontiguousarray(grammar.grammar_bitmask).view(np.uint32)
        offered = self._scheduled.scheduled_spec_decode_tokens
        rows = [1 + len(offered.get(request_id, ())) for request_id in ids]
        if len(bitmask) == len(ids) * (1 + self._max_drafts):
            rows = [1 + self._max_drafts] * len(ids)
        if len(bitmask) != sum(rows):
            raise RuntimeError("vLLM's grammar rows match neither layout that Ferrule knows")
        return dict(zip(ids, map(list, np.split(bitmask, np.cumsum(rows[:-1]))), strict=False))

    def _rows(self, masks: dict[str, Sequence[Mask]]) -> Iterator[bytes]:
        for each in self._sequences:
            for i in range(each.rows):
                yield each.request.row(
                    each.end + i, masks[each.id][i] if each.id in masks else None
                )

    def _draft_row(self, each: _Sequence) -> bytes:
        request = each.request
        length = len(request.tokens) if each.rows else each.end + 1
        limits = [self._max_drafts, self._max_length - length] if each.rows else [0]
        # vLLM does not always reserve blocks ahead.
        for group, size in self._draft_groups:
            limits.append(self._model.tables.length(request.table_row, group) * size + 2 - length)
        return DRAFT_ROW.pack(
            address(request.tokens), length, len(each.drafts), max(min(limits), 0)
        )

    def _verify(self, step: c_void_p, new_tokens: dict[str, list[int]]) -> Any:
        """Keeps each request's samples up to the first that is not its draft, and returns their
        log-probabilities if any are wanted."""
        result = self._model.wait(step)
        first, tops, first_rows = 0, [], {}
        for each in self._sequences:
            samples = result.tokens[first : first + each.rows]
            kept = 1
            while kept < each.rows and samples[kept - 1] == each.drafts[kept - 1]:
                kept += 1
            new_tokens[each.id] = samples[:kept]
            if FR_NO_TOKEN in new_tokens[each.id]:
                raise nan_error(each.id)
            if each.rows:
                del each.request.tokens[each.end :]
                each.request.tokens.extend(new_tokens[each.id])
            tops += [each.request.params.logprobs] * each.rows
            first_rows[each.id] = first
            first += each.rows
        if tops.count(None) == len(tops):
            return None
        starts = [first_rows.get(request_id, 0) for request_id in new_tokens]
        return logprobs.of_samples(result, tops)._replace(cu_num_generated_tokens=starts)

    def sample(self, grammar: Any) -> Any:
        ids = list(self._scheduled.num_scheduled_tokens)
        new_tokens: dict[str, list[int]] = {request_id: [] for request_id in ids}
        scores = None
        if self._handle:
            self._model.sample(self._handle, b"".join(self._rows(self._masks(grammar))))
            scores = self._verify(self._handle, new_tokens)
            # The drafter runs while vLLM handles the output.
            self._model.draft(self._handle, b"".join(map(self._draft_row, self._sequences)))
        return ModelRunnerOutput(
            req_ids=ids,
            sampled_token_ids=list(new_tokens.values()),
            logprobs=scores,
            prompt_logprobs_dict=self._prompt_scores,
            **index_of(ids),
        )

    def take_drafts(self) -> Any:
        """Ends the step."""
        if not self._handle:
            return None
        result = self._model.wait(self._handle)
        drafts = [
            result.drafts[i * FR_MAX_DRAFTS : i * FR_MAX_DRAFTS + result.draft_counts[i]]
            for i in range(len(self._sequences))
        ]
        self._model.release(self._handle)
        self._handle = None
        return DraftTokenIds([each.id for each in self._sequences], drafts)
