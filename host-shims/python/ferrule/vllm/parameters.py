"""Refusing a request in vLLM's front end, since a failure in the worker would stop the server."""

import functools
import math
from typing import Any, NoReturn

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

# Any other field of SamplingParams must keep its default, so one that a later vLLM adds is refused.
_HONOURED_BY_FERRULE = """
    allowed_token_ids bad_words frequency_penalty logit_bias logprobs min_p min_tokens
    presence_penalty prompt_logprobs repetition_penalty seed structured_outputs temperature top_k
    top_p
"""
_HONOURED_BY_VLLM = """
    detokenize flat_logprobs ignore_eos include_stop_str_in_output max_tokens n output_kind
    output_text_buffer_length repetition_detection skip_clone skip_reading_prefix_cache
    skip_special_tokens spaces_between_special_tokens stop stop_token_ids stream_interval
"""
# The logits are float32, and must stay finite.
_REPETITION_PENALTIES = (1e-9, 1e9)
MOST_BIAS = 1e9


def _refuse(parameter: str, why: str) -> NoReturn:
    raise VLLMValidationError(f"Ferrule cannot honour {parameter}: {why}", parameter=parameter)


@functools.cache
def _unhonoured_defaults() -> dict[str, object]:
    honoured = (_HONOURED_BY_FERRULE + _HONOURED_BY_VLLM).split()
    defaults = SamplingParams()
    return {
        name: getattr(defaults, name)
        for name in SamplingParams.__struct_fields__
        if name not in honoured and not name.startswith("_")
    }


def _check_ids(parameter: str, ids: Any, vocabulary: int) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocabulary:
            _refuse(parameter, f"token id {token} is outside the vocabulary of {vocabulary}")


def _check_fields(params: Any) -> None:
    for name, default in _unhonoured_defaults().items():
        value = getattr(params, name)
        switched_off = value is None or value is False or (isinstance(value, dict) and not value)
        if not switched_off and (default is None or value != default):
            over_http = " (vllm_xargs or kv_transfer_params)" if name == "extra_args" else ""
            _refuse(name, f"it does not support this parameter{over_http}")


def _check_values(params: Any) -> None:
    least, most = _REPETITION_PENALTIES
    if not least <= params.repetition_penalty <= most:
        _refuse("repetition_penalty", f"it must be from {least:g} to {most:g}")
    if not 0 <= params.temperature <= most:
        _refuse("temperature", f"it must be from 0 to {most:g}")
    if any(math.isnan(bias) or bias > MOST_BIAS for bias in (params.logit_bias or {}).values()):
        _refuse("logit_bias", f"each value must be a number up to {MOST_BIAS:g}")
    if params.bad_words and params.allowed_token_ids:
        _refuse("bad_words", "together with allowed_token_ids it could leave no token")
    if params.prompt_logprobs is not None and params.skip_reading_prefix_cache is False:
        _refuse("skip_reading_prefix_cache", "prompt_logprobs needs the whole prompt computed")


def check_sampling(params: Any, vocabulary: int) -> None:
    if not isinstance(params, SamplingParams):
        _refuse("pooling", "this model generates text")
    _check_fields(params)
    _check_values(params)
    for name in ("logit_bias", "allowed_token_ids"):
        _check_ids(name, getattr(params, name), vocabulary)


def check_pooling(params: Any, embedding: dict[str, Any]) -> None:
    if isinstance(params, SamplingParams):
        _refuse("sampling", "this model only embeds")
    if params.use_activation is False and embedding["normalises"]:
        _refuse("use_activation", "this model's own last stage normalises")


def check_prompt(inputs: Any, vocabulary: int, refused: dict[int, str]) -> None:
    if inputs["type"] != "token":
        _refuse(f"{inputs['type']} input", "the prompt must be text or token ids")
    _check_ids("prompt", inputs["prompt_token_ids"], vocabulary)
    for token in refused.keys() & inputs["prompt_token_ids"] if refused else ():
        _refuse("prompt", f"it has token id {token}: {refused[token]}")
