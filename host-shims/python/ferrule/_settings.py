"""From the arguments of generate() to the engine's requests."""

import secrets
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_float, pointer
from typing import Any, TypedDict

import numpy as np

from ferrule import _abi, _arguments, _audio
from ferrule._abi import fr_request, fr_sampling
from ferrule._errors import Error


class ChatSettings(TypedDict, total=False):
    """The keywords of chat(). None means the model's default, or else off."""

    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | Sequence[int | None] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool
    logprobs: int | None
    prompt_logprobs: int | None


class Settings(ChatSettings, total=False):
    """The keywords of generate() and stream()."""

    adapter: str | Sequence[str | None] | None
    audio: _audio.Clips | Sequence[_audio.Clips | None] | None


_REAL_SETTINGS = ("temperature", "min_p", "frequency_penalty", "presence_penalty")
_POSITIVE_SETTINGS = ("top_p", "repetition_penalty")  # the ABI reads zero as "off"
_PER_PROMPT_SETTINGS = ("max_tokens", "seed", "adapter", "audio")
_POSITIONAL_SETTINGS = (
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "stop",
    "ignore_eos",
    "logprobs",
    "prompt_logprobs",
    "adapter",
)


def by_name(
    max_tokens: object, positional: Sequence[object], keywords: Mapping[str, object]
) -> dict[str, object]:
    """All the settings of one call."""
    if len(positional) > len(_POSITIONAL_SETTINGS):
        order = ", ".join(_POSITIONAL_SETTINGS)
        raise Error(f"too many arguments: after the prompt come max_tokens, {order}")
    settings = dict(zip(_POSITIONAL_SETTINGS, positional, strict=False), max_tokens=max_tokens)
    for name in keywords:
        if name in settings:
            raise Error(f"{name} is given both by position and by name")
        if name not in Settings.__annotations__:
            known = ", ".join(["max_tokens", *Settings.__annotations__])
            raise Error(f'unknown setting "{name}"; the settings are {known}')
    return {**settings, **keywords}


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )


def split_prompts(prompt: object) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a list of prompts."""
    if isinstance(prompt, str):
        return [prompt], False
    parts = _arguments.ordered_items("the prompt", "text, token ids or a list of those", prompt)
    if parts and (isinstance(parts[0], str) or _is_list(parts[0])):
        return parts, True
    return [parts], False


def split_settings(settings: Mapping[str, Any], count: int, is_list: bool) -> list[dict[str, Any]]:
    """The settings for each of `count` prompts."""
    if (audio := settings.get("audio")) is not None:
        if is_list and _audio.is_one_clip(audio):
            raise Error("with a list of prompts, audio must be a list with an entry for each")
        settings = {**settings, "audio": audio if is_list else [audio]}
    lists = {name: settings[name] for name in _PER_PROMPT_SETTINGS if _is_list(settings.get(name))}
    for name, values in lists.items():
        if len(values) != count:
            raise Error(f"{name} has {len(values)} values for {count} prompts")
    return [{**settings, **{name: lists[name][i] for name in lists}} for i in range(count)]


def _set_bias(sampling: fr_sampling, logit_bias: object) -> None:
    if not isinstance(logit_bias, Mapping):
        raise _arguments.wrong_type("logit_bias", "a dict from token id to number", logit_bias)
    bias = {sampling.bias_tokens[i]: sampling.bias_values[i] for i in range(sampling.bias_count)}
    for token, value in logit_bias.items():
        bias[_arguments.integer("logit_bias token", token)] = _arguments.real("logit_bias", value)
    sampling.bias_count = len(bias)
    sampling.bias_tokens = _arguments.token_ids("logit_bias", list(bias))
    sampling.bias_values = (c_float * len(bias))(*bias.values())


def _sampling(defaults: fr_sampling, given: Mapping[str, Any]) -> fr_sampling:
    sampling = fr_sampling.from_buffer_copy(defaults)
    for name in given.keys() & (_REAL_SETTINGS + _POSITIVE_SETTINGS):
        setattr(sampling, name, _arguments.real(name, given[name]))
        if name in _POSITIVE_SETTINGS and getattr(sampling, name) == 0:
            raise Error(f"{name} must be above 0; 1 turns it off")
    if "top_k" in given:
        sampling.top_k = _arguments.integer("top_k", given["top_k"])
    if "logit_bias" in given:
        _set_bias(sampling, given["logit_bias"])
    sampling.seed = _arguments.integer(
        "seed", given.get("seed", secrets.randbits(64)), 0, 2**64 - 1
    )
    return sampling


def _set_stops(request: fr_request, given: Mapping[str, Any]) -> None:
    stop = given.get("stop", ())
    stops = [stop] if isinstance(stop, str) else _arguments.items("stop", "a list of strings", stop)
    strings = [_arguments.c_string("a stop string", string) for string in stops]
    request.stop_strings = (c_char_p * len(strings))(*strings)
    request.stop_string_count = len(strings)
    ids = _arguments.items("stop_token_ids", "a list of token ids", given.get("stop_token_ids", ()))
    tokens = _arguments.token_ids("stop_token_ids", ids)
    request.stop_tokens = tokens
    request.stop_token_count = len(tokens)
    if given.get("ignore_eos"):
        request.flags |= _abi.FR_REQUEST_IGNORE_EOS


def _set_outputs(request: fr_request, given: Mapping[str, Any]) -> None:
    if "max_tokens" in given:
        request.max_tokens = _arguments.integer("max_tokens", given["max_tokens"], 0)
        if request.max_tokens == 0:
            request.flags |= _abi.FR_REQUEST_PROMPT_ONLY
    if "logprobs" in given:
        request.flags |= _abi.FR_REQUEST_LOGPROBS
        request.top_logprobs = _arguments.integer(
            "logprobs", given["logprobs"], 0, _abi.FR_MAX_TOP_LOGPROBS
        )
    if "prompt_logprobs" in given:
        request.flags |= _abi.FR_REQUEST_PROMPT_LOGPROBS
        request.prompt_top_logprobs = _arguments.integer(
            "prompt_logprobs", given["prompt_logprobs"], 0, _abi.FR_MAX_TOP_LOGPROBS
        )


def build_request(prompt: object, defaults: fr_sampling, settings: Mapping[str, Any]) -> fr_request:
    """A request that keeps alive all that it points to."""
    given = {name: value for name, value in settings.items() if value is not None}
    request = fr_request(sampling=pointer(_sampling(defaults, given)))
    if isinstance(prompt, str):
        text = _arguments.utf8("the prompt", prompt)
        request.text, request.text_size = text, len(text)
    else:
        tokens = _arguments.token_ids("the prompt", prompt)
        request.tokens, request.token_count = tokens, len(tokens)
    _set_stops(request, given)
    _set_outputs(request, given)
    return request
