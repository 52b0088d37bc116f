"""The platform that puts Ferrule's worker under vLLM's scheduler."""

import inspect
import traceback
from typing import Any, ClassVar

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from ferrule.vllm import flags, gguf, seam

_WORKER = "ferrule.vllm.worker.FerruleWorker"


def _callers_variables() -> dict[str, Any]:
    """vLLM does not pass a platform the request's LoRA, whether it streams, or the config."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "process_inputs":
            return frame.f_locals
    return {}


def _mislabels_states_when_async(cache: Any) -> bool:
    """The releases that have cache modes then key a prompt's last state again, after the next step
    has overwritten it."""
    hits_within_blocks = cache.enable_prefix_caching and cache.prefix_match_unit
    return bool(hits_within_blocks) and hasattr(cache, "mamba_cache_mode")


def _align_state_cache(cache: Any) -> None:
    """vLLM does this only for its own classes. In the default mode, older releases take a running
    state for that of a prefix."""
    if cache.enable_prefix_caching and hasattr(cache, "mamba_cache_mode"):
        cache.mamba_cache_mode = "align"


class FerrulePlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "ferrule"
    device_type = "cpu"  # torch's, whichever device Ferrule uses
    dispatch_key = "CPU"

    # vLLM does not say which model a request is for. With several in one process, these are the
    # largest vocabulary and the latest model's refusals.
    _vocabulary = 0
    _refused_tokens: ClassVar[dict[int, str]] = {}

    @property
    def supported_dtypes(self) -> list[Any]:
        # With float32 first, --dtype auto keeps the type that Ferrule would choose.
        return [torch.float32, torch.bfloat16]

    @classmethod
    def pre_register_and_update(cls, parser: object = None) -> None:
        gguf.replace_with_folder()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        """Runs before vLLM fills in its defaults, so what is set here is what the user set."""
        from vllm.config import CompilationMode

        model = vllm_config.model_config
        if model is not None and vllm_config.parallel_config.worker_cls != _WORKER:
            flags.check(vllm_config)
            if model.hf_config.has_state and _mislabels_states_when_async(vllm_config.cache_config):
                vllm_config.scheduler_config.async_scheduling = False
            if embedding := model.hf_config.embedding:
                model.pooler_config.use_activation = embedding["normalises"]
            if model.original_max_model_len is None:
                model.max_model_len = min(model.max_model_len, model.hf_config.default_context)
            graph_mode = vllm_config.compilation_config.cudagraph_mode  # NONE, if it is set
            if graph_mode is not None or vllm_config.optimization_level == 0:
                model.enforce_eager = True
        if vllm_config.speculative_config is not None:
            vllm_config.scheduler_config.async_scheduling = False  # or vLLM never asks for drafts
        vllm_config.compilation_config.mode = CompilationMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.parallel_config.worker_cls = _WORKER
        if vllm_config.lora_config:
            seam.check_lora()
            scheduler = vllm_config.scheduler_config
            kind = "Async" if scheduler.async_scheduling else ""
            scheduler.scheduler_cls = f"ferrule.vllm.scheduler.{kind}AdapterScheduler"
        if vllm_config.model_config is not None:
            cls._vocabulary = max(cls._vocabulary, vllm_config.model_config.get_vocab_size())
            refused = vllm_config.model_config.hf_config.refused_tokens
            cls._refused_tokens = {each["id"]: each["reason"] for each in refused}
            if vllm_config.model_config.hf_config.has_state:
                _align_state_cache(vllm_config.cache_config)

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        # These need parts of vLLM that first need a platform.
        from vllm.exceptions import VLLMValidationError

        from ferrule.vllm import lora_check, parameters

        variables = _callers_variables()
        embedding = variables["self"].model_config.hf_config.embedding if variables else None
        if embedding:
            parameters.check_pooling(params, embedding)
        else:
            parameters.check_sampling(params, cls._vocabulary)
        parameters.check_prompt(processed_inputs, cls._vocabulary, cls._refused_tokens)
        if variables.get("resumable") and variables["self"].model_config.hf_config.has_state:
            # A turn can end before tokens that have already run, and a state cannot go back.
            raise VLLMValidationError("Ferrule cannot stream input to a model with recurrent state")
        lora_check.check(processed_inputs["prompt_token_ids"], variables)

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def is_sleep_mode_available(cls) -> bool:
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def import_kernels(cls) -> None:
        """None of vLLM's kernels runs."""

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Every block size suits Ferrule's attention."""
