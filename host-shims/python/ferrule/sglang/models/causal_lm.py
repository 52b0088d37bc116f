"""The model class that SGLang runs for every architecture. It has no tensors of its own."""

import logging
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.model_executor.forward_context import get_req_to_token_pool
from sglang.srt.runtime_context import get_context, get_schedule

from ferrule import _host_files
from ferrule._steps import StepModel, summary
from ferrule.sglang import NAME, cache, controls, flags
from ferrule.sglang.passes import Pass

_logger = logging.getLogger(__name__)


class _RowLogits(LogitsProcessor):
    """SGLang picks the rows that need logits from the hidden states, and applies the head to them.
    Here a row's state is its number, and the head is the pass."""

    def _get_logits(self, hidden_states: Any, lm_head: Pass, *_: Any, **__: Any) -> Any:
        return torch.from_numpy(lm_head.logits(hidden_states.flatten().tolist()))


def _load(given: Any) -> StepModel:
    options = flags.model_options(given)
    folder = _host_files.fetch(
        given.model_path,
        weights=not options["dummy_weights"],
        revision=given.revision,
        cache_dir=given.download_dir,
    )
    return StepModel(folder, options)


class FerruleForCausalLM(torch.nn.Module):
    # SGLang refuses every kind of update and export with these.
    _derived_weight_cache_error = controls.refusal("take new weights")
    _weight_export_error = controls.refusal("export weights")

    def __init__(self, config: Any, quant_config: object = None, prefix: str = "") -> None:
        super().__init__()
        given, schedule = get_context().server_args, get_schedule()
        self._model = _load(given)
        self._page_size: int = schedule.page_size
        tokens = cache.allocate(
            self._model, self._page_size, given.max_total_tokens, schedule.max_running_requests
        )
        get_context().override(NAME, max_total_tokens=tokens)  # SGLang sizes its pool next
        self._model.warm_up()
        self._row_logits = _RowLogits(config)

        described = self._model.describe()
        self._sizes = described["limits"] | {"vocabulary": described["vocabulary"]}
        _logger.info("%s, with a cache of %d tokens", summary(described), tokens)
        for warning in described["warnings"]:
            _logger.warning("Ferrule: %s", warning)

    def load_weights(self, weights: object) -> None:
        """Ferrule has read the files itself. Left unread, SGLang's iterator opens none."""

    def forward(self, input_ids: Any, positions: Any, forward_batch: Any) -> Any:
        lengths = forward_batch.seq_lens.tolist()
        decodes = forward_batch.forward_mode.is_decode()
        counts = [1] * len(lengths) if decodes else forward_batch.extend_seq_lens_cpu
        slots = get_req_to_token_pool().req_to_token.numpy()
        requests = forward_batch.req_pool_indices.numpy()
        pages = slots[requests, : max(lengths) : self._page_size] // self._page_size
        batch = Pass(self._model, self._sizes, input_ids.tolist(), counts, lengths, pages)
        output = self._row_logits(
            input_ids, torch.arange(len(input_ids))[:, None], batch, forward_batch
        )
        batch.finish()
        return output


EntryClass = FerruleForCausalLM
