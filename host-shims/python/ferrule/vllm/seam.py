"""Checks that this vLLM offers all that the shim uses, so that a change stops start-up.

Without it, a hook that a release has dropped would simply never be called.
"""

import vllm

from ferrule import _seam
from ferrule._abi import Status
from ferrule._errors import Error

_NEEDED = {
    "vllm.engine.arg_utils": {"EngineArgs": "create_engine_config served_model_name download_dir"},
    "vllm.exceptions": {"VLLMValidationError": ""},
    "vllm.inputs": {"tokens_input": ""},
    "vllm.model_executor.models.config": {
        "MODELS_CONFIG_MAP": "",
        "VerifyAndUpdateConfig": "verify_and_update_model_config",
    },
    "vllm.model_executor.models.interfaces": {
        "SupportsLoRA": "",
        "SupportsMultiModal": "get_placeholder_str",
    },
    "vllm.multimodal.parse": {"AudioProcessorItems": "", "MultiModalDataParser": "parse_mm_data"},
    "vllm.multimodal.processing": {
        "BaseDummyInputsBuilder": "get_dummy_text get_dummy_mm_data",
        "BaseMultiModalProcessor": "apply",
        "BaseProcessingInfo": "get_data_parser get_mm_max_tokens_per_item get_supported_mm_limits",
    },
    "vllm.platforms.interface": {
        "Platform": "apply_config_platform_defaults check_and_update_config "
        "pre_register_and_update support_hybrid_kv_cache validate_request",
    },
    "vllm.transformers_utils.config": {"HFConfigParser": "parse", "register_config_parser": ""},
    "vllm.transformers_utils.config_parser_base": {"ConfigParserBase": "parse"},
    "vllm.v1.core.sched.output": {
        "CachedRequestData": "req_ids new_block_ids num_computed_tokens",
        "GrammarOutput": "structured_output_request_ids grammar_bitmask",
        "NewRequestData": "req_id prompt_token_ids prefill_token_ids sampling_params block_ids "
        "num_computed_tokens lora_request pooling_params",
        "SchedulerOutput": "scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens "
        "scheduled_spec_decode_tokens total_num_scheduled_tokens finished_req_ids "
        "kv_cache_block_copies",
    },
    "vllm.v1.kv_cache_interface": {"MambaSpec": "block_size shapes dtypes"},
    "vllm.v1.outputs": {
        "AsyncModelRunnerOutput": "get_output",
        "DraftTokenIds": "req_ids draft_token_ids",
        "LogprobsLists": "logprob_token_ids logprobs sampled_token_ranks",
        "LogprobsTensors": "logprob_token_ids logprobs selected_token_ranks",
        "ModelRunnerOutput": "req_ids sampled_token_ids logprobs prompt_logprobs_dict "
        "pooler_output",
    },
    "vllm.v1.worker.worker_base": {
        "CompilationTimes": "",
        "WorkerBase": "init_device load_model compile_or_warm_up_model execute_model sample_tokens "
        "get_kv_cache_spec|get_kv_cache_layer_configs",
    },
}
_NEEDED_FOR_LORA = {
    "vllm.lora.request": {"LoRARequest": "lora_name lora_int_id lora_path"},
    "vllm.v1.core.sched.async_scheduler": {
        "AsyncScheduler": "add_request finish_requests update_from_output"
    },
    "vllm.v1.engine": {"EngineCoreOutput": "finish_reason stop_reason", "FinishReason": "ERROR"},
    "vllm.v1.request": {"Request": "update_block_hashes", "RequestStatus": "FINISHED_ERROR"},
}


def _require(needed: dict[str, dict[str, str]]) -> None:
    if missing := _seam.missing(needed):
        raise Error(
            f"Ferrule cannot run under vLLM {vllm.__version__}, which lacks {', '.join(missing)}. "
            "Use a release that Ferrule's vLLM page lists, or unset FERRULE_VLLM",
            Status.UNSUPPORTED,
        )


def check_lora() -> None:
    _require(_NEEDED_FOR_LORA)


def check() -> None:
    _require(_NEEDED)

    from vllm.platforms import current_platform

    if current_platform.device_name != "ferrule":
        raise Error(
            f"FERRULE_VLLM is set, but vLLM chose {type(current_platform).__name__}. "
            "Unset VLLM_TARGET_DEVICE, and set FERRULE_VLLM before vllm is imported",
            Status.UNSUPPORTED,
        )
