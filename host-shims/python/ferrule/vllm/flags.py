"""vLLM's start-up flags: those that become Ferrule's options, and those that are refused."""

import os
from collections.abc import Iterator
from typing import Any

from vllm import envs

from ferrule._abi import FR_MAX_DRAFTS, FR_MAX_TOP_LOGPROBS, Status
from ferrule._errors import Error
from ferrule.vllm import quantization

_LIMITED_IN_SPECULATION: dict[str, tuple[object, ...]] = {
    "method": ("eagle3", "ngram"),
    "num_speculative_tokens": tuple(range(FR_MAX_DRAFTS + 1)),
    "num_speculative_tokens_per_batch_size": (),
    "rejection_sample_method": ("standard", "strict"),
    "draft_sample_method": ("greedy",),
    "parallel_drafting": (),
    "enforce_eager": (),
    "enable_adaptive_verification": (),
    "quantization": (),
    "draft_lm_head_quantization": (),
    "kv_cache_dtype": ("auto",),
    "max_model_len": (),
    "subfolder": (),
    "draft_load_config": (),
}

# flag: (where its value may be in VllmConfig, the values that can be honoured besides "unset")
_LIMITED: dict[str, tuple[str, tuple[object, ...]]] = {
    "--tensor-parallel-size": ("parallel_config.tensor_parallel_size", (1,)),
    "--pipeline-parallel-size": ("parallel_config.pipeline_parallel_size", (1,)),
    "--data-parallel-size": ("parallel_config.data_parallel_size", (1,)),
    "--prefill-context-parallel-size": ("parallel_config.prefill_context_parallel_size", (1,)),
    "--decode-context-parallel-size": ("parallel_config.decode_context_parallel_size", (1,)),
    "--enable-expert-parallel": ("parallel_config.enable_expert_parallel", ()),
    "--enable-dbo": ("parallel_config.enable_dbo", ()),
    "--ubatch-size": ("parallel_config.ubatch_size", ()),
    "--distributed-executor-backend": ("parallel_config.distributed_executor_backend", ("uni",)),
    "--worker-cls": ("parallel_config.worker_cls", ("auto",)),
    "--device-ids": ("parallel_config.assigned_physical_gpu_ids", ()),
    "--numa-bind": ("parallel_config.numa_bind", ()),
    "--async-scheduling-depth": ("scheduler_config.async_scheduling_depth", (2,)),
    "--convert": ("model_config.convert_type", ("none",)),
    "--model-impl": ("model_config.model_impl", ("auto",)),
    "--model-class-overrides": ("model_config.model_class_overrides", ()),
    "--config-format": ("model_config.config_format", ("auto", "hf")),
    "--hf-config-path": ("model_config.hf_config_path", ()),
    "--hf-overrides": ("model_config.hf_overrides", ()),
    "--quantization-config": ("model_config.quantization_config", ()),
    "--disable-sliding-window": ("model_config.disable_sliding_window", ()),
    "--enable-prompt-embeds": ("model_config.enable_prompt_embeds", ()),
    "--logits-processors": ("model_config.logits_processors", ()),
    "--logprobs-mode": ("model_config.logprobs_mode", ("raw_logprobs",)),
    "--max-logprobs": ("model_config.max_logprobs", tuple(range(FR_MAX_TOP_LOGPROBS + 1))),
    "--mm-processor-kwargs": ("model_config.multimodal_config.mm_processor_kwargs", ()),
    "--enable-mm-embeds": ("model_config.multimodal_config.enable_mm_embeds", ()),
    "--masked-token-ids": ("model_config.masked_token_ids", ()),
    "--use-fp64-gumbel": ("model_config.use_fp64_gumbel", ()),
    "--return-sampling-mask": ("model_config.return_sampling_mask", ()),
    "--enable-trace-replay": ("model_config.enable_trace_replay", ()),
    "--enable-return-routed-experts": (
        "model_config.enable_return_routed_experts aux_output_config.enable_return_routed_experts",
        (),
    ),
    "--load-format": ("load_config.load_format", ("auto", "hf", "safetensors", "dummy")),
    "--model-loader-extra-config": ("load_config.model_loader_extra_config", ()),
    "--safetensors-load-strategy": ("load_config.safetensors_load_strategy", ("lazy",)),
    "--kv-cache-dtype": ("cache_config.cache_dtype", ("auto",)),
    "--calculate-kv-scales": ("cache_config.calculate_kv_scales", ()),
    "--kv-offloading-size": ("cache_config.kv_offloading_size", ()),
    "--mamba-cache-dtype": ("cache_config.mamba_cache_dtype", ("auto", "float32")),
    "--mamba-ssm-cache-dtype": ("cache_config.mamba_ssm_cache_dtype", ("auto", "float32")),
    "--mamba-cache-mode": ("cache_config.mamba_cache_mode", ("none", "align")),
    "--use-replayssm": ("cache_config.use_replayssm", ()),
    "--mamba-backend": ("mamba_config.backend.value", ("triton",)),  # its default
    "--mamba-prefill-backend": ("mamba_config.prefill_backend.value", ("triton",)),
    "--mamba-ssu-algorithm": ("mamba_config.ssu_algorithm", ()),
    "--enable-mamba-cache-stochastic-rounding": ("mamba_config.enable_stochastic_rounding", ()),
    "--mamba-cache-philox-rounds": ("mamba_config.stochastic_rounding_philox_rounds", ()),
    "--cpu-offload-gb": ("offload_config.uva.cpu_offload_gb", ()),
    "--offload-group-size": ("offload_config.prefetch.offload_group_size", ()),
    "--attention-backend": ("attention_config.backend", ()),
    "--attention-config.use_non_causal": ("attention_config.use_non_causal", ()),
    "--moe-backend": ("kernel_config.moe_backend", ("auto",)),
    "--linear-backend": ("kernel_config.linear_backend", ("auto",)),
    "--monokernel": ("kernel_config.monokernel", ()),
    "--compilation-config.mode": ("compilation_config.mode", ()),
    "--compilation-config.cudagraph_mode": ("compilation_config.cudagraph_mode.value", ()),
    "--cudagraph-capture-sizes": ("compilation_config.cudagraph_capture_sizes", ()),
    "--max-cudagraph-capture-size": ("compilation_config.max_cudagraph_capture_size", ()),
    "--enable-mfu-metrics": ("observability_config.enable_mfu_metrics", ()),
    "--cudagraph-metrics": ("observability_config.cudagraph_metrics", ()),
    "--profiler-config": ("profiler_config.profiler", ()),
    "--lora-target-modules": ("lora_config.target_modules", ()),
    "--default-mm-loras": ("lora_config.default_mm_loras", ()),
    "--enable-tower-connector-lora": ("lora_config.enable_tower_connector_lora", ()),
    "--enable-mixed-moe-lora-format": ("lora_config.enable_mixed_moe_lora_format", ()),
    "--enable-moe-shared-loras": ("lora_config.enable_moe_shared_loras", ()),
    **{
        f"--speculative-config.{name}": (f"speculative_config.{name}", honoured)
        for name, honoured in _LIMITED_IN_SPECULATION.items()
    },
    "--watermark-config": ("watermark_config", ()),
    "--diffusion-config": ("diffusion_config", ()),
    "--kv-transfer-config": ("kv_transfer_config", ()),
    "--ec-transfer-config": ("ec_transfer_config", ()),
    "--weight-transfer-config": ("weight_transfer_config", ()),
}

# The model options that no flag of vLLM's stands for.
_OWN_OPTIONS = (
    "device",
    "exact",
    "threads",
    "cpu_isa",
    "cuda_isa",
    "fuse",
    "draft_adapts",
    "draft_config",
)

_DEFAULT_MEMORY_FRACTION = 0.92


def _look_up(value: object, path: str) -> object:
    """None where this release has no such setting."""
    for name in path.split("."):
        value = getattr(value, name, None)
    return value


def _dtype(config: Any) -> str:
    return str(config.model_config.dtype).removeprefix("torch.")


def _own_options(config: Any) -> dict[str, object]:
    extra = config.additional_config
    options = extra.get("ferrule", {}) if isinstance(extra, dict) else {}
    if not isinstance(options, dict) or options.keys() - set(_OWN_OPTIONS):
        raise Error(
            f'"ferrule" in --additional-config is {options!r}, '
            f"but must be an object with keys from {', '.join(_OWN_OPTIONS)}"
        )
    return options


def _refused_with_state(config: Any) -> Iterator[str]:
    cache, scheduler = config.cache_config, config.scheduler_config
    if scheduler.disable_hybrid_kv_cache_manager:
        yield "--disable-hybrid-kv-cache-manager for a model with recurrent state"
    if cache.enable_prefix_caching and not scheduler.enable_chunked_prefill:
        yield "--no-enable-chunked-prefill with prefix caching of recurrent states"
    if not cache.enable_prefix_caching and _look_up(cache, "mamba_cache_mode") == "align":
        yield "--mamba-cache-mode align without prefix caching"


def _refused_in_embedding(config: Any) -> Iterator[str]:
    model = config.model_config
    for name, source in model._pooler_config_sources.items():
        if source == "user":
            yield f"--pooler-config.{name} (the folder's modules decide)"
    if model.hf_config.embedding["whole_sequences"]:
        if config.scheduler_config.enable_chunked_prefill:
            yield "--enable-chunked-prefill for a model that takes each text whole"
        if config.cache_config.enable_prefix_caching:
            yield "--enable-prefix-caching for a model that takes each text whole"
    if config.lora_config:
        yield "--enable-lora for an embedding model"
    if model.hf_config.has_state:
        yield "an embedding model with recurrent state"


def _refused(config: Any) -> Iterator[str]:
    for flag, (paths, honoured) in _LIMITED.items():
        for value in (_look_up(config, path) for path in paths.split()):
            if value and value not in honoured:
                is_plain = isinstance(value, str | int | float) and value is not True
                yield f"{flag} {value}" if is_plain else flag
    if _dtype(config) not in ("float32", "bfloat16"):
        yield f"--dtype {_dtype(config)} (use bfloat16 or float32)"
    if lora := config.lora_config:
        if (dtype := str(lora.lora_dtype).removeprefix("torch.")) not in ("auto", _dtype(config)):
            yield f"--lora-dtype {dtype} (adapters compute in the model's type)"
        if config.scheduler_config.scheduler_cls:
            yield "--scheduler-cls with --enable-lora"
    embeds = bool(config.model_config.hf_config.embedding)
    if (runner := config.model_config.runner_type) != ("pooling" if embeds else "generate"):
        yield f"--runner {runner}"
    elif embeds:
        yield from _refused_in_embedding(config)
    if config.model_config.hf_config.has_state:
        yield from _refused_with_state(config)
    if getattr(envs, "VLLM_USE_RUST_FRONTEND", False):
        yield "VLLM_USE_RUST_FRONTEND (that front end does not let Ferrule check a request)"


def check(config: Any) -> None:
    if refused := list(_refused(config)):
        raise Error(
            f"Ferrule cannot honour {', '.join(refused)}. "
            "Leave that out, or unset FERRULE_VLLM to use vLLM's own worker",
            Status.UNSUPPORTED,
        )
    _own_options(config)


def memory_is_defaulted(config: Any) -> bool:
    """True also if the user named the default, where vLLM does not keep that fact."""
    default = type(config.cache_config)().gpu_memory_utilization
    return bool(config.cache_config.gpu_memory_utilization == default)


def _draft_options(config: Any) -> dict[str, object]:
    """All but the folder of a head, which the worker has to fetch."""
    given = config.speculative_config
    if given is None:
        return {}
    options = {
        "draft_tokens": given.num_speculative_tokens,
        "draft_adapts": True,
        "max_outputs": config.scheduler_config.max_num_seqs * (1 + given.num_speculative_tokens),
    }
    if given.method == "ngram":
        lengths = {"shortest": given.prompt_lookup_min, "longest": given.prompt_lookup_max}
        return options | {"draft": "ngram", "draft_config": lengths}
    return options


def model_options(config: Any) -> dict[str, object]:
    cache = config.cache_config
    fraction = cache.gpu_memory_utilization or _DEFAULT_MEMORY_FRACTION
    return {
        "device": os.environ.get("FERRULE_DEVICE") or None,
        "dtype": _dtype(config),
        "quantize": quantization.format_at_load(config.model_config),
        "exact": envs.VLLM_BATCH_INVARIANT,
        "dummy_weights": config.load_config.load_format == "dummy",
        "graphs": not config.model_config.enforce_eager,
        "memory_fraction": None if cache.kv_cache_memory_bytes else fraction,
        "max_context": config.model_config.max_model_len,
        "max_batch_tokens": config.scheduler_config.max_num_batched_tokens,
        "max_sequences": config.scheduler_config.max_num_seqs,
        **_draft_options(config),
        **_own_options(config),
    }
