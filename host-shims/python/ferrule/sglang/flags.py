"""SGLang's start-up flags: those that become Ferrule's options, and those that are refused."""

import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.environ import envs

from ferrule._abi import Status
from ferrule._errors import Error
from ferrule.sglang import NAME, model_config

# A flag that is not let through below must keep its default, so a new one is refused too.
_HONOURED_GROUPS = ("serving", "observability")
# These bypass the check of requests, or look into the model or its cache.
_REFUSED_IN_THOSE = """
    debug_tensor_dump_input_file debug_tensor_dump_layers debug_tensor_dump_output_folder
    enable_mfu_metrics forward_hooks grpc_mode grpc_port kv_canary kv_canary_real_data
    kv_canary_sweep_interval msprobe_dump_config sidecar sidecar_args smg_grpc_mode
    tokenizer_worker_num
"""
_HONOURED_BY_FERRULE = """
    context_length download_dir max_total_tokens mem_fraction_static model_loader_extra_config
    model_path page_size revision
"""
_HONOURED_BY_SGLANG = """
    abort_on_priority_when_disabled chunked_prefill_size custom_sigquit_handler
    default_priority_value disable_cuda_graph disable_decode_cuda_graph disable_outlines_disk_cache
    disable_overlap_schedule disable_prefill_cuda_graph disable_priority_preemption
    disable_radix_cache dist_init_addr dist_timeout enable_custom_logit_processor enable_mixed_chunk
    enable_priority_scheduling enable_session_radix_cache gc_threshold grammar_backend
    max_prefill_tokens max_queued_requests max_running_requests min_free_slots_delay nccl_port
    num_continuous_decode_steps prefill_decode_interval prefill_decode_interval_min_bs
    prefill_max_requests priority_scheduling_preemption_threshold radix_eviction_policy
    radix_eviction_policy_config random_seed retraction_policy schedule_conservativeness
    schedule_low_priority_values_first schedule_policy scheduler_recv_interval sleep_on_idle
    soft_watchdog_timeout trust_remote_code watchdog_timeout
"""
_DTYPES = {"auto": None, "bfloat16": "bfloat16", "float": "float32", "float32": "float32"}
_LIMITED = {
    "device": ("cpu",),
    "dtype": tuple(_DTYPES),
    "load_format": ("safetensors", "dummy"),
    "model_config_parser": (NAME,),
    "sampling_backend": ("pytorch",),
}

# The model options that no flag of SGLang's stands for.
_OWN_OPTIONS = "threads quantize cpu_isa fuse poison_cache max_batch_tokens max_sequences"

_DEFAULT_RUNNING_REQUESTS = 256  # SGLang would keep a slot table for thousands


def _own_options(given: Any) -> dict[str, object]:
    extra = given.model_loader_extra_config
    try:
        whole = json.loads(extra) if isinstance(extra, str) else extra
    except ValueError:
        whole = None
    options = whole.get(NAME, {}) if isinstance(whole, dict) and whole.keys() <= {NAME} else None
    if not isinstance(options, dict) or options.keys() - set(_OWN_OPTIONS.split()):
        raise Error(
            f"--model-loader-extra-config is {extra!r}, but may only hold "
            f'"{NAME}", an object with keys from {", ".join(_OWN_OPTIONS.split())}'
        )
    return options


def _refused(given: Any) -> Iterator[str]:
    defaults = type(given)(model_path=given.model_path)
    honoured = (_HONOURED_BY_FERRULE + _HONOURED_BY_SGLANG).split()
    for name, group in namespace_of(type(given)).items():
        value = getattr(given, name)
        if name.startswith("_") or name in honoured or value == getattr(defaults, name):
            continue
        if group in _HONOURED_GROUPS and name not in _REFUSED_IN_THOSE.split():
            continue
        flag = "--" + name.replace("_", "-")
        if name not in _LIMITED:
            yield flag  # without its value, which may be a secret
        elif value not in _LIMITED[name]:
            yield f"{flag} {value} (use {' or '.join(_LIMITED[name])})"
    if envs.SGLANG_RUST_SERVER.get():
        yield "SGLANG_RUST_SERVER (that front end does not let Ferrule check a request)"
    if (device := os.environ.get("FERRULE_DEVICE") or "auto") not in ("auto", "cpu"):
        yield f"FERRULE_DEVICE={device} (use cpu)"


def _page_size(given: Any, groups: list[dict[str, Any]]) -> int:
    """SGLang has one size for all groups."""
    fixed = [group["block_size"] for group in groups if "block_size" in group["overrides"]]
    size: int = given.page_size or (*fixed, groups[0]["block_size"])[0]
    for other in set(fixed) - {size}:
        raise Error(
            f"--page-size {size} cannot be honoured: the plugin fixes it at {other}",
            Status.UNSUPPORTED,
        )
    return size


def _resolve(given: Any, next_step: Callable[[Any], None]) -> None:
    """What is declared here is what SGLang goes by. `given` keeps what the user set."""
    if refused := list(_refused(given)):
        raise Error(
            f"Ferrule cannot honour {', '.join(refused)}. "
            "Leave that out, or unset SGLANG_PLATFORM to use SGLang's own models",
            Status.UNSUPPORTED,
        )
    if torch.cuda.is_available():  # many of SGLang's modules then choose its GPU kernels
        raise Error(
            "Under SGLang, Ferrule runs only on the CPU. Hide the GPUs with CUDA_VISIBLE_DEVICES= "
            "(empty), or use vLLM or Ferrule's own engine",
            Status.UNSUPPORTED,
        )
    _own_options(given)
    described = model_config.describe(given.model_path, given.revision)
    declare_resolution(
        given,
        NAME,
        model_config_parser=NAME,
        model_loader_extra_config="{}",
        device="cpu",
        dtype=_DTYPES[given.dtype] or described["dtype"],
        attention_backend="torch_native",  # never called; with it, SGLang captures no graphs
        disable_overlap_schedule=True,
        mem_fraction_static=1.0,
        context_length=given.context_length or described["max_context"],
        max_running_requests=given.max_running_requests or _DEFAULT_RUNNING_REQUESTS,
        page_size=_page_size(given, described["cache_groups"]),
    )
    next_step(given)


def register() -> None:
    register_resolution_hook("handle_deprecated_dp_attention")(_resolve)  # the first step


def model_options(given: Any) -> dict[str, object]:
    return {
        "device": "cpu",
        "dtype": _DTYPES[given.dtype],
        "dummy_weights": given.load_format == "dummy",
        "memory_fraction": given.mem_fraction_static,
        "max_context": given.context_length,
        **_own_options(given),
    }
