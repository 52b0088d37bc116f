"""Checks that this SGLang offers all that the shim uses, so that a change stops start-up.

Without it, a hook or an override whose target a release has dropped would simply never be called.
"""

import sglang

from ferrule import _seam
from ferrule._abi import Status
from ferrule._errors import Error

_NEEDED = {
    "sglang.srt.arg_groups.arg_utils": {"namespace_of": ""},
    "sglang.srt.arg_groups.overrides": {"declare_resolution": ""},
    "sglang.srt.arg_groups.resolution_hooks": {"register_resolution_hook": ""},
    "sglang.srt.configs.model_config_parser_registry": {
        "ModelConfigParserBase": "parse",
        "register_model_config_parser": "",
    },
    "sglang.srt.layers.logits_processor": {"LogitsProcessor": "_get_logits"},
    "sglang.srt.managers.tokenizer_manager": {
        "TokenizerManager": """
            _validate_one_request check_weights release_memory_occupation resume_memory_occupation
        """
    },
    "sglang.srt.mem_cache.memory_pool": {"NoOpMHATokenToKVPool": ""},
    "sglang.srt.model_executor.forward_batch_info": {
        "ForwardBatch": "forward_mode req_pool_indices seq_lens extend_seq_lens_cpu"
    },
    "sglang.srt.model_executor.forward_context": {"get_req_to_token_pool": ""},
    "sglang.srt.model_executor.model_runner_components.weight_exporter": {
        "WeightExporter": "_weight_export_unsupported_reason"
    },
    "sglang.srt.model_executor.model_runner_components.weight_updater": {
        "_unsupported_derived_weight_cache_error": ""
    },
    "sglang.srt.platforms.interface": {
        "SRTPlatform": "apply_server_args_defaults get_compile_backend get_kv_pool_cls"
    },
    "sglang.srt.plugins.hook_registry": {"HookRegistry": "register"},
    "sglang.srt.runtime_context": {"get_context": "", "get_schedule": ""},
    "sglang.srt.sampling.sampling_params": {"SamplingParams": "verify sampling_seed"},
}


def check() -> None:
    if missing := _seam.missing(_NEEDED):
        raise Error(
            f"Ferrule cannot run under SGLang {sglang.__version__}, which lacks "
            f"{', '.join(missing)}. Use the release that Ferrule's SGLang page names, "
            "or unset SGLANG_PLATFORM",
            Status.UNSUPPORTED,
        )
