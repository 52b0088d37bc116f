"""Refusing a request in SGLang's front end, since a failure in the model would stop the server."""

from collections.abc import Sequence
from typing import Any, NoReturn

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

_REQUEST_CHECK = "sglang.srt.managers.tokenizer_manager.TokenizerManager._validate_one_request"
_SAMPLING_CHECK = "sglang.srt.sampling.sampling_params.SamplingParams.verify"

_UNSUPPORTED = (
    "input_embeds",
    "positional_embed_overrides",
    "multi_item_delimiter_indices",
    "token_indices_to_pool",
    "return_routed_experts",
    "return_indexer_topk",
)


def _refuse(parameter: str, why: str) -> NoReturn:
    raise ValueError(f"Ferrule cannot honour {parameter}: {why}")  # which SGLang makes a 400


def _check_prompt(ids: Sequence[int] | None, config: Any) -> None:
    if not ids:
        _refuse("the prompt", "it is empty")
    for token in min(ids), max(ids):
        if not 0 <= token < config.vocab_size:
            _refuse(
                "the prompt", f"token id {token} is outside the vocabulary of {config.vocab_size}"
            )
    refused = {each["id"]: each["reason"] for each in config.refused_tokens}
    for token in refused.keys() & ids if refused else ():
        _refuse("the prompt", f"it has token id {token}: {refused[token]}")


def _check_request(manager: Any, request: Any, input_ids: Sequence[int] | None) -> None:
    for name in _UNSUPPORTED:
        if getattr(request, name, None) not in (None, False):
            _refuse(name, "it does not support this parameter")
    if request.contains_mm_input():
        _refuse("image_data, video_data or audio_data", "the prompt must be text or token ids")
    config = manager.model_config.hf_config
    if (getattr(request, "top_logprobs_num", None) or 0) > config.vocab_size:
        _refuse("top_logprobs_num", f"the vocabulary has only {config.vocab_size} tokens")
    _check_prompt(input_ids, config)


def _check_sampling(params: Any, *_: Any, **__: Any) -> None:
    is_greedy = params.top_k == 1  # which SGLang has made of a temperature of 0
    if params.sampling_seed is not None and not is_greedy:
        _refuse("a seed", "SGLang heeds one only in its deterministic mode, which cannot run here")


def register() -> None:
    HookRegistry.register(_REQUEST_CHECK, _check_request, HookType.BEFORE)
    HookRegistry.register(_SAMPLING_CHECK, _check_sampling, HookType.BEFORE)
