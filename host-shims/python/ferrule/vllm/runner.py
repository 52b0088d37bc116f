"""Turning what vLLM's scheduler decided into steps.

vLLM may schedule a step while the one before still runs. The new step then names that one's sampled
tokens by row, on the device, and only a row that needs its whole history waits for them.
"""

import random
from array import array
from collections.abc import Sequence
from ctypes import c_void_p
from typing import Any

import numpy as np
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from ferrule._abi import FR_NO_TOKEN, FR_ROW_LOGPROBS, FR_ROW_SCORE
from ferrule._errors import Error
from ferrule._seam import has_field
from ferrule._steps import SAMPLE_ROW, Snapshots, StepModel, Switches
from ferrule.vllm import logprobs
from ferrule.vllm.adapters import Choice
from ferrule.vllm.cache import Placement
from ferrule.vllm.request import Request
from ferrule.vllm.state_table import StateTable

_WANTS_INDEX = has_field(ModelRunnerOutput, "req_id_to_index")
_FIRST_PREVIOUS_TOKEN = -2  # FR_PREVIOUS_TOKEN(0); later rows count down


def nan_error(request_id: str) -> Error:
    return Error(f"the model's logits for request {request_id} were NaN, or allowed no token")


def index_of(ids: list[str]) -> dict[str, Any]:
    """The argument of ModelRunnerOutput that older releases need."""
    return {"req_id_to_index": {id: i for i, id in enumerate(ids)}} if _WANTS_INDEX else {}


class Members:
    """The requests in a step. Those that get a token come first, in the order of their rows."""

    def __init__(self, ids: list[str], sampled: list[Request]) -> None:
        self.ids = ids
        self.sampled = sampled
        self.table_rows = [request.table_row for request in sampled]
        self.tops = [request.params.logprobs for request in sampled]
        self.has_logprobs = self.tops.count(None) < len(sampled)
        rows = [request.fixed_row for request in sampled]
        self.fixed_rows = b"".join(rows) if all(rows) else None
        self.index = index_of(ids)


class Step(AsyncModelRunnerOutput):
    def __init__(
        self,
        model: StepModel,
        handle: c_void_p | None,
        members: Members,
        positions: list[int],
        prompt_scores: dict[str, Any],
    ) -> None:
        self._model = model
        self.handle = handle
        self.members = members
        self.positions = positions  # of the tokens to be sampled
        self._prompt_scores = prompt_scores
        self._output: Any = None

    def get_output(self) -> Any:
        """Waits for the step, and gives its requests their tokens. May be called again."""
        if self._output is not None:
            return self._output
        members = self.members
        tokens: list[int] = []
        scores = None
        if self.handle:
            result = self._model.wait(self.handle)
            tokens = result.tokens[: result.row_count]
            if members.has_logprobs:
                scores = logprobs.of_samples(result, members.tops)
            self._model.release(self.handle)
        if FR_NO_TOKEN in tokens:
            raise nan_error(members.ids[tokens.index(FR_NO_TOKEN)])
        lists = []
        for request, token in zip(members.sampled, tokens, strict=True):
            request.tokens.append(token)
            lists.append([token])
        if len(lists) < len(members.ids):
            lists += [[] for _ in members.ids[len(lists) :]]
        self._output = ModelRunnerOutput(
            req_ids=members.ids,
            sampled_token_ids=lists,
            logprobs=scores,
            prompt_logprobs_dict=self._prompt_scores,
            **members.index,
        )
        return self._output

    def get_kv_connector_output(self) -> None:
        return None


class Runner:
    def __init__(self, model: StepModel, placed: Sequence[Placement], model_config: Any) -> None:
        described = model.describe()
        self._model = model
        states = sum(group["state_bytes"] > 0 for group in described["cache_groups"])
        self._state_places = placed[:states]
        self._tables = [(group, place.table) for group, place in enumerate(placed)][states:]
        self._max_drafts: int = described["drafter"]["max_drafts"] if "drafter" in described else 0
        self._vocabulary: int = described["vocabulary"]
        self._max_outputs: int = described["limits"]["max_outputs"]
        self._routes: bool = described["routes"]
        self._has_switches = self._routes  # or a request has named an adapter
        self._seeds = random.Random(model_config.seed)
        self._requests: dict[str, Request] = {}
        self._scoring = 0  # an upper bound on the requests that have a prompt to score
        self._previous = self._latest = Step(model, None, Members([], []), [], {})

    def finish(self) -> None:
        """Waits for every step. The latest must have been sampled."""
        self._previous.get_output()
        self._latest.get_output()

    def _forget(self, request_id: str) -> None:
        if request := self._requests.pop(request_id, None):
            self._model.tables.release_row(request.table_row)

    def _add_blocks(self, request: Request, blocks: Sequence[Sequence[int]]) -> None:
        for group, table in self._tables:
            self._model.tables.append(request.table_row, group, blocks[table])
        if request.states:
            request.states.extend([blocks[place.table] for place in self._state_places])

    def _admit(
        self,
        request_id: str,
        params: Any,
        tokens: list[int],
        prompt_length: int,
        choice: Choice | None,
    ) -> Request:
        """Always makes a new object, so a token that vLLM has discarded goes to the old one."""
        self._forget(request_id)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        request = Request(params, tokens, prompt_length, seed, self._vocabulary)
        request.table_row = self._model.tables.take_row()
        request.choice = choice
        if self._state_places:
            request.states = StateTable(self._state_places[0].block_size, self._max_drafts)
        self._has_switches |= choice is not None
        self._requests[request_id] = request
        self._scoring += request.scores is not None
        return request

    def _update(self, scheduled: Any) -> None:
        """A preempted request comes back either as new or, in older releases, as resumed."""
        for request_id in scheduled.finished_req_ids:
            self._forget(request_id)
        for new in scheduled.scheduled_new_reqs:
            tokens = new.prefill_token_ids or new.prompt_token_ids
            choice = new.lora_request and new.lora_request.choice
            request = self._admit(
                new.req_id, new.sampling_params, tokens, len(new.prompt_token_ids), choice
            )
            request.computed = new.num_computed_tokens
            self._add_blocks(request, new.block_ids)
        cached = scheduled.scheduled_cached_reqs
        for request_id in getattr(cached, "resumed_req_ids", ()):
            old = self._requests[request_id]
            tokens = cached.all_token_ids[request_id]
            self._admit(request_id, old.params, tokens, old.prompt_length, old.choice)
        if any(cached.new_block_ids):
            for request_id, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
                if blocks:
                    self._add_blocks(self._requests[request_id], blocks)
        if scheduled.kv_cache_block_copies:
            self._model.copy_blocks(scheduled.kv_cache_block_copies)

    def _switches(self, requests: list[Request], starts: list[int]) -> Switches | None:
        if not self._has_switches:
            return None
        carries = None
        if self._routes:
            pairs = zip(requests, starts, strict=True)
            carries = array("Q", [each.carry_before(start, self._model) for each, start in pairs])
        choices = [request.choice for request in requests]
        if not any(choices):
            return Switches(carries)
        adapters = array("i", [each.adapter if each else 0 for each in choices])
        return Switches(
            carries, adapters, array("i", [each.start if each else 0 for each in choices])
        )

    def _snapshots(
        self, requests: list[Request], starts: list[int], counts: list[int], drafts: Sequence[int]
    ) -> Snapshots | None:
        """Also fills the recurrent groups' rows. The counts include any drafts."""
        if not self._state_places:
            return None
        made = Snapshots(array("i"), array("i"))
        for i, request in enumerate(requests):
            assert request.states
            guessed = drafts[i] if drafts else 0
            end = starts[i] + counts[i] - guessed
            source, targets = request.states.plan(starts[i], end, guessed)
            made.counts.append(len(targets))
            made.ends.extend(targets)
            row = [source, *targets.values()]
            if row != request.state_row:
                request.state_row = row
                for group, blocks in enumerate(zip(*row, strict=True)):
                    self._model.tables.replace(request.table_row, group, blocks)
        return made

    def _score(self, request_id: str, scores: logprobs.PromptScores, end: int) -> None:
        """Runs the prompt up to `end` in steps of its own, as many rows as have room for logits."""
        request = self._requests[request_id]
        flags = FR_ROW_SCORE | FR_ROW_LOGPROBS
        while (start := request.computed) < end:
            count = min(end - start, self._max_outputs)
            tokens = request.tokens[start : start + count + 1].tolist()
            switches = self._switches([request], [start])
            snapshots = self._snapshots([request], [start], [count], ())
            step = self._model.forward(
                tokens[:-1], [start], [count], [count], [request.table_row], switches, snapshots
            )
            rows = (SAMPLE_ROW.pack(0, 0, 0, 0, 0, flags, each, scores.top) for each in tokens[1:])
            self._model.sample(step, b"".join(rows))
            result = self._model.wait(step)
            if FR_NO_TOKEN in result.tokens[:count]:
                raise nan_error(request_id)
            scores.store(start, result)
            request.computed += count
            self._end_scoring_step(step, request)

    def _end_scoring_step(self, step: c_void_p, request: Request) -> None:
        self._model.release(step)

    def _score_prompts(self, counts: dict[str, int], finished: dict[str, Any]) -> dict[str, int]:
        """Adds the prompts that end here to `finished`, and returns what is left to run."""
        counts = dict(counts)
        for request_id, count in counts.items():
            request = self._requests[request_id]
            if request.scores is not None:
                self.finish()
                end = request.computed + count
                self._score(request_id, request.scores, min(end, request.prompt_length - 1))
                counts[request_id] = end - request.computed
                if end == request.prompt_length:
                    finished[request_id] = request.scores.tensors
                    request.scores = None
        self._scoring = sum(request.scores is not None for request in self._requests.values())
        return counts

    def _counts_after_scoring(self, scheduled: Any) -> tuple[dict[str, int], dict[str, Any]]:
        """The tokens left to run for each request, and the scores of the prompts that end."""
        requests, cached = self._requests, scheduled.scheduled_cached_reqs
        for request_id, computed in zip(cached.req_ids, cached.num_computed_tokens, strict=True):
            requests[request_id].computed = computed
        scheduled_counts = scheduled.num_scheduled_tokens
        prompt_scores: dict[str, Any] = {}
        if self._scoring:
            scheduled_counts = self._score_prompts(scheduled_counts, prompt_scores)
        return scheduled_counts, prompt_scores

    def _submit_any(self, scheduled: Any) -> Step:
        requests = self._requests
        scheduled_counts, prompt_scores = self._counts_after_scoring(scheduled)
        tokens: list[int] = []
        ids: list[str] = []
        outputs: list[int] = []
        starts, counts, table_rows = [], [], []
        sampled, positions, unsampled_ids = [], [], []
        for request_id, count in scheduled_counts.items():
            request = requests[request_id]
            start = request.computed
            end = start + count
            known = len(request.tokens)
            if start < known:
                tokens += request.tokens[start:end]
            if end > known:
                tokens.append(_FIRST_PREVIOUS_TOKEN - request.output_row)
            if end >= known:
                request.output_row = len(ids)
                ids.append(request_id)
                sampled.append(request)
                positions.append(end)
            else:
                unsampled_ids.append(request_id)
            if count:
                starts.append(start)
                counts.append(count)
                outputs.append(end >= known)
                table_rows.append(request.table_row)
        if len(tokens) != sum(counts):
            raise RuntimeError("vLLM scheduled tokens that it has not given to Ferrule's worker")
        handle = None
        if tokens:
            running = [requests[id] for id, count in scheduled_counts.items() if count]
            switches = self._switches(running, starts)
            snapshots = self._snapshots(running, starts, counts, ())
            handle = self._model.forward(
                tokens, starts, counts, outputs, table_rows, switches, snapshots
            )
        members = Members(ids + unsampled_ids, sampled)
        return Step(self._model, handle, members, positions, prompt_scores)

    def _only_continues(self, scheduled: Any) -> bool:
        """Whether the step feeds the latest one's requests their sampled tokens, and no more."""
        cached = scheduled.scheduled_cached_reqs
        return bool(
            cached.req_ids == self._latest.members.ids
            and cached.num_computed_tokens == self._latest.positions
            and scheduled.total_num_scheduled_tokens == len(cached.req_ids)
            and not getattr(cached, "resumed_req_ids", None)
        )

    def _submit_continuation(self) -> Step:
        """The usual decode step, without a look at each request."""
        members, starts = self._latest.members, self._latest.positions
        ones = [1] * len(starts)
        tokens = [*range(_FIRST_PREVIOUS_TOKEN, _FIRST_PREVIOUS_TOKEN - len(starts), -1)]
        switches = self._switches(members.sampled, starts)
        snapshots = self._snapshots(members.sampled, starts, ones, ())
        handle = self._model.forward(
            tokens, starts, ones, ones, members.table_rows, switches, snapshots
        )
        return Step(self._model, handle, members, [start + 1 for start in starts], {})

    def forward(self, scheduled: Any) -> bool:
        """Returns whether there is a step to sample."""
        self._update(scheduled)
        if not scheduled.total_num_scheduled_tokens:
            return False
        self._previous.get_output()  # Ferrule holds two steps at most
        if self._only_continues(scheduled):
            step = self._submit_continuation()
        else:
            step = self._submit_any(scheduled)
        self._previous, self._latest = self._latest, step
        return True

    def _sample_rows(self, step: Step, grammar: Any) -> bytes:
        masks = {}
        if grammar is not None:
            bitmask = np.ascontiguousarray(grammar.grammar_bitmask).view(np.uint32)
            masks = dict(zip(grammar.structured_output_request_ids, bitmask, strict=True))
        rows = []
        for i, request in enumerate(step.members.sampled):
            mask = masks.get(step.members.ids[i])
            if request.reads_history:
                self._previous.get_output()
            is_fixed = request.fixed_row and mask is None
            rows.append(request.fixed_row if is_fixed else request.row(step.positions[i], mask))
        return b"".join(rows)

    def sample(self, grammar: Any) -> Any:
        step = self._latest
        if step.handle:
            rows = step.members.fixed_rows
            if rows is None or grammar is not None:
                rows = self._sample_rows(step, grammar)
            self._model.sample(step.handle, rows)
        return step
