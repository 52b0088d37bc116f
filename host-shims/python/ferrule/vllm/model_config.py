"""What vLLM is told about any architecture: a neutral config, and a stub class."""

import contextlib
import traceback
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig
from vllm import ModelRegistry
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig
from vllm.model_executor.models.interfaces import SupportsLoRA, SupportsMultiModal
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.transformers_utils.config import HFConfigParser, register_config_parser
from vllm.transformers_utils.config_parser_base import ConfigParserBase

from ferrule import _host_files
from ferrule.vllm import audio, quantization


class FerruleConfig(PretrainedConfig):
    model_type = "ferrule"


class FerruleForCausalLM(torch.nn.Module, SupportsLoRA):
    """Never built. vLLM reads from its methods that the model generates text."""

    def __init__(self, vllm_config: object, prefix: str = "") -> None:
        raise NotImplementedError("the model runs in Ferrule's worker, and has no torch module")

    def embed_input_ids(self, input_ids: object) -> None: ...

    def forward(self, input_ids: object, positions: object) -> None: ...

    def compute_logits(self, hidden_states: object) -> None: ...


@MULTIMODAL_REGISTRY.register_processor(
    audio.Processor, info=audio.Info, dummy_inputs=audio.NoDummies
)
class FerruleWithAudioForCausalLM(FerruleForCausalLM, SupportsMultiModal):
    @classmethod
    def get_placeholder_str(cls, modality: str, i: int) -> str:
        return audio.Info.marker


class FerruleEmbeddingModel(torch.nn.Module):
    """Never built either."""

    is_pooling_model = True

    def __init__(self, vllm_config: object, prefix: str = "") -> None:
        raise NotImplementedError("the model runs in Ferrule's worker, and has no torch module")

    def embed_input_ids(self, input_ids: object) -> None: ...

    def forward(self, input_ids: object, positions: object) -> None: ...


def _embedding_fields(embedding: dict[str, Any]) -> dict[str, Any]:
    return {
        "architectures": [FerruleEmbeddingModel.__name__],
        "embedding": embedding,
        "embedding_size": embedding["dimensions"],
        "is_matryoshka": True,  # or vLLM refuses `dimensions`
        "is_causal": not embedding["whole_sequences"],  # which decides on chunks and prefix hits
    }


def _asked_by_tokenizer() -> bool:
    """vLLM also reads a config to choose a tokenizer's class, and passes nothing that says so."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith("vllm.tokenizers.") for module in modules)


def _config_as_published(
    model: str | Path, trust_remote_code: bool, revision: str | None, **options: Any
) -> tuple[dict[str, Any], PretrainedConfig]:
    """With the neutral config, the tokenizer could split text differently or lack its end token."""
    with contextlib.suppress(ValueError, RuntimeError):  # transformers does not know the type
        return tuple(HFConfigParser().parse(model, trust_remote_code, revision, **options))
    config = PretrainedConfig.from_pretrained(model, revision=revision, token=options.get("token"))
    return config.to_dict(), config


def _neutral_fields(**fields: Any) -> dict[str, Any]:
    # Nothing that runs depends on the sizes. vLLM divides the heads by a parallel size before
    # Ferrule can refuse that flag, so their number has many divisors.
    sizes = {"hidden_size": 6720, "num_attention_heads": 6720, "num_hidden_layers": 1}
    return {"architectures": [FerruleForCausalLM.__name__], "embedding": None, **sizes, **fields}


class FerruleConfigParser(ConfigParserBase):
    def parse(
        self,
        model: str | Path,
        trust_remote_code: bool,
        revision: str | None = None,
        code_revision: str | None = None,
        **options: Any,
    ) -> tuple[dict[str, Any], PretrainedConfig]:
        if _asked_by_tokenizer():
            options["code_revision"] = code_revision
            return _config_as_published(model, trust_remote_code, revision, **options)
        if callable(options.get("hf_overrides")):
            # Only --speculative-config reads a config this way. The worker checks the drafter.
            fields = _neutral_fields(vocab_size=1, max_position_embeddings=2**24, dtype="float32")
            return fields, FerruleConfig(**fields)
        token = options.get("token")
        described = _host_files.describe(str(model), revision=revision, token=token)
        # vLLM hides whether --dtype was named, and a named float32 rules out a narrower cache.
        narrows = any(group["dtype"] != "float32" for group in described["cache_groups"])
        fields = _neutral_fields(
            vocab_size=described["vocabulary"],
            max_position_embeddings=described["longest_context"],
            default_context=described["max_context"],
            refused_tokens=described["refused_tokens"],
            has_state=any(group["state_bytes"] for group in described["cache_groups"]),
            eos_token_id=described["end_tokens"] or None,
            dtype="bfloat16" if narrows else described["dtype"],
        )
        if "embedding" in described:
            fields |= _embedding_fields(described["embedding"])
        elif "audio" in described:
            stub = FerruleWithAudioForCausalLM.__name__
            fields |= {"audio": described["audio"], "architectures": [stub]}
        return fields, FerruleConfig(**fields)


class _ConfigHooks(VerifyAndUpdateConfig):
    verify_and_update_model_config = staticmethod(quantization.take_flag)


def register() -> None:
    stubs = (FerruleForCausalLM, FerruleWithAudioForCausalLM, FerruleEmbeddingModel)
    for stub in stubs:
        ModelRegistry.register_model(stub.__name__, stub)
        MODELS_CONFIG_MAP[stub.__name__] = _ConfigHooks
    # vLLM derives the name of a drafter's class.
    ModelRegistry.register_model(f"Eagle3{FerruleForCausalLM.__name__}", FerruleForCausalLM)
    for stock_format in ("hf", "mistral"):  # those that --config-format auto can choose
        register_config_parser(stock_format)(FerruleConfigParser)
