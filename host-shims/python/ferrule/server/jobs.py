"""From the body of a chat or completion request to what is to be generated."""

import dataclasses
import re
from typing import Any

from ferrule import _abi, _arguments, _settings
from ferrule._abi import Status
from ferrule._errors import Error
from ferrule.server.fields import Fields

_MAX_CHOICES = 128
_MAX_STOP_CHARACTERS = 4096  # the engine's thread matches them all against each token
_SAME_SETTINGS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)
_ONLY_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")


@dataclasses.dataclass
class Job:
    """`prompts` holds texts or lists of ids, or for a chat one list of messages."""

    prompts: list[Any]
    settings: dict[str, Any]  # as for Model.generate
    choices: int  # for each prompt
    schema: dict[str, Any] | None
    stream: bool
    include_usage: bool
    return_token_ids: bool
    is_chat: bool = False
    template_variables: dict[str, Any] | None = None
    add_special_tokens: bool = True
    echo: bool = False

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.choices


def _logit_bias(given: dict[str, Any]) -> dict[int, Any]:
    for key in given:
        if not re.fullmatch(r"[0-9]{1,10}", key):
            raise _arguments.wrong_type("a key of logit_bias", "a token id", key)
    return {int(key): value for key, value in given.items()}


def _stop_strings(given: object) -> list[str]:
    stops = [given] if isinstance(given, str) else given
    if not isinstance(stops, list) or not all(isinstance(stop, str) for stop in stops):
        raise _arguments.wrong_type("stop", "a string or a list of strings", given)
    if sum(map(len, stops)) > _MAX_STOP_CHARACTERS:
        raise Error(f"the stop strings have more than {_MAX_STOP_CHARACTERS} characters in all")
    return stops


def _sampling(body: Fields) -> dict[str, Any]:
    settings = {name: body.take(name) for name in _SAME_SETTINGS}
    settings["ignore_eos"] = body.take("ignore_eos", bool)
    settings["stop"] = _stop_strings(body.take("stop", default=[]))
    settings["stop_token_ids"] = body.take("stop_token_ids", list)
    settings["logit_bias"] = _logit_bias(body.take("logit_bias", dict, {}))
    if (top_k := body.integer("top_k", -1)) is not None:
        settings["top_k"] = max(top_k, 0)  # vLLM's clients turn it off with -1
    if (seed := body.integer("seed", -(2**63), 2**64 - 1)) is not None:
        settings["seed"] = seed % 2**64
    return settings


def _schema(body: Fields) -> dict[str, Any] | None:
    response_format = Fields(
        "response_format", body.take("response_format", dict, {"type": "text"})
    )
    kind = response_format.need("type", str)
    schema = None
    if kind == "json_schema":
        named = Fields("json_schema", response_format.need("json_schema"))
        schema = named.need("schema", dict)
        named.take("name", str)
        named.take("description", str)
        named.take("strict", bool)  # it always is
        named.finish()
    elif kind == "json_object":
        schema = {"type": "object"}
    elif kind != "text":
        expected = "text, json_object or json_schema"
        raise _arguments.wrong_type("the type of response_format", expected, kind)
    response_format.finish()
    return schema


def _refuse_tools(body: Fields) -> None:
    body.take("parallel_tool_calls", bool)
    offered = [body.take(key, list) for key in ("tools", "functions")]
    chosen = [body.take(key, default="none") for key in ("tool_choice", "function_call")]
    if any(offered) or any(choice not in ("none", "auto") for choice in chosen):
        raise Error(
            "this server does not make tool calls; for tools, run the model under vLLM with "
            "`FERRULE_VLLM=1 vllm serve MODEL`",
            Status.UNSUPPORTED,
        )


def _job(body: Fields, prompts: list[Any]) -> Job:
    _refuse_tools(body)
    for key in _ONLY_LABELS:
        body.take(key)
    body.allow_only("store", False)
    stream_options = Fields("stream_options", body.take("stream_options", dict, {}))
    stream_options.allow_only("include_obfuscation", False)
    job = Job(
        prompts=prompts,
        settings=_sampling(body),
        choices=body.integer("n", 1, _MAX_CHOICES) or 1,
        schema=_schema(body),
        stream=body.take("stream", bool, False),
        include_usage=stream_options.take("include_usage", bool, False),
        return_token_ids=body.take("return_token_ids", bool, False),
    )
    stream_options.finish()
    if job.settings["top_p"] == 0:  # the engine takes none, and OpenAI keeps the likeliest token
        job.settings |= {"top_p": 1, "top_k": 1}
    if job.schema is not None and job.settings["ignore_eos"]:
        raise Error("response_format needs the model's end token, so it cannot go with ignore_eos")
    return job


def _for_template(message: object) -> object:
    """Templates know the developer's role by its older name."""
    if isinstance(message, dict) and message.get("role") == "developer":
        return message | {"role": "system"}
    return message


def chat_job(body: Fields) -> Job:
    job = _job(body, [list(map(_for_template, body.need("messages", list)))])
    job.is_chat = True
    job.template_variables = body.take("chat_template_kwargs", dict)
    limits = {body.integer(key, 1) for key in ("max_tokens", "max_completion_tokens")} - {None}
    if len(limits) > 1:
        raise Error("max_tokens and max_completion_tokens differ; give one of them")
    job.settings["max_tokens"] = next(iter(limits), None)
    top = body.integer("top_logprobs", 0, _abi.FR_MAX_TOP_LOGPROBS)
    if body.take("logprobs", bool):
        job.settings["logprobs"] = top or 0
    elif top:
        raise Error("top_logprobs needs logprobs to be true")
    body.allow_only("modalities", ["text"])
    body.finish()
    return job


def completion_job(body: Fields) -> Job:
    job = _job(body, _settings.split_prompts(body.need("prompt"))[0])
    job.add_special_tokens = body.take("add_special_tokens", bool, True)
    job.echo = body.take("echo", bool, False)
    job.settings["max_tokens"] = body.take("max_tokens", default=16)
    job.settings["logprobs"] = body.integer("logprobs", 0, _abi.FR_MAX_TOP_LOGPROBS)
    if job.echo:
        job.settings["prompt_logprobs"] = job.settings["logprobs"]
    body.allow_only("best_of", 1, job.choices)
    body.allow_only("suffix", "")
    body.finish()
    return job
