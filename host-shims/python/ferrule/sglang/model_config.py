"""What SGLang is told about any architecture, and which models it cannot run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sglang.srt.configs.model_config_parser_registry import (
    ModelConfigParserBase,
    register_model_config_parser,
)
from transformers import PretrainedConfig

from ferrule import _host_files
from ferrule._abi import Status
from ferrule._errors import Error
from ferrule.sglang import NAME


class FerruleConfig(PretrainedConfig):
    model_type = NAME


def _obstacles(described: dict[str, Any]) -> Iterator[str]:
    kinds = {group["kind"] for group in described["cache_groups"]}
    if "embedding" in described:
        yield "is an embedding model"
    elif not kinds:
        yield "has no cache"
    if "window" in kinds:
        yield "has sliding-window attention"
    if "recurrent" in kinds:
        yield "has recurrent state"
    if described["routes"]:
        yield "switches adapters by token"


def describe(model: str, revision: str | None) -> dict[str, Any]:
    if model.lower().endswith(".gguf") or _host_files.names_tagged_file(model):
        raise Error(
            f"Ferrule cannot run {model} under SGLang, which lets no plugin describe a GGUF file",
            Status.UNSUPPORTED,
        )
    described = _host_files.describe(model, revision=revision)
    if obstacles := list(_obstacles(described)):
        raise Error(
            f"Ferrule cannot run {model} under SGLang: this {described['model_type']} model "
            f"{' and '.join(obstacles)}. Only models that generate with full attention run here; "
            "use vLLM or Ferrule's own engine",
            Status.UNSUPPORTED,
        )
    return described


class FerruleConfigParser(ModelConfigParserBase):
    def parse(
        self, model: str | Path, trust_remote_code: bool, revision: str | None = None, **_: Any
    ) -> PretrainedConfig:
        described = describe(str(model), revision)
        return FerruleConfig(
            architectures=["FerruleForCausalLM"],
            vocab_size=described["vocabulary"],
            max_position_embeddings=described["longest_context"],
            eos_token_id=described["end_tokens"] or None,
            refused_tokens=described["refused_tokens"],
            dtype=described["dtype"],
            # The smallest, so that SGLang's own reckoning of memory does not limit the cache.
            hidden_size=1,
            num_attention_heads=1,
            num_hidden_layers=1,
        )


def register() -> None:
    register_model_config_parser(NAME)(FerruleConfigParser)
