"""Tiny random models of each family, in GGUF as llama.cpp's converter lays them out."""

import fnmatch
import functools
import re
from typing import NamedTuple

import gguf
import numpy as np
import torch

import gemma_models
import gguf_files
import hybrid_models
import oracle

VOCABULARY = 312
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 0.01,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}  # for K blocks
GRANITE = {
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.6,
    "logits_scaling": 3.0,
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64}
MAMBA = hybrid_models.GRANITE | {"mamba_n_heads": 6, "num_hidden_layers": 3}


def rope(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


def longrope(pairs, trained, **settings):
    short, long = np.linspace(1, 2, pairs).tolist(), np.linspace(1.5, 9, pairs).tolist()
    return rope("longrope", short_factor=short, long_factor=long, **settings) | {
        "original_max_position_embeddings": trained
    }


def decoder(model_type, *settings, **more):
    merged = functools.reduce(dict.__or__, [TINY, rope(), *settings, more])
    return lambda: hybrid_models.randomise(oracle.random_model(model_type, **merged))


def gemma(variant, **changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 96, "intermediate_size": 128}
    if variant in ("gemma2", "gemma3"):  # GGUF keeps neither the scalar nor the period
        sizes |= {"query_pre_attn_scalar": 16, "sliding_window_pattern": 6}
    else:
        sizes |= {"vocab_size_per_layer_input": VOCABULARY}
    return lambda: gemma_models.random_model(gemma_models.settings_of(variant, **sizes | changes))


def nemotron(**changes):
    sizes = {"vocab_size": VOCABULARY, "intermediate_size": 160, "moe_intermediate_size": 64}
    return lambda: hybrid_models.random_nemotron(**sizes | changes)


class Family(NamedTuple):
    architecture: str
    make: object
    types: dict = {}  # noqa: RUF012  # by a pattern of the name in transformers; the first wins
    options: dict = {}  # noqa: RUF012


LLAMA3 = rope(
    "llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=128,
)
FAMILIES = {
    "llama3": Family("llama", decoder("llama", LLAMA3, head_dim=32), {"*": "BF16"}),
    "llama-biased": Family(
        "llama",
        decoder("llama", rope("linear", factor=3.0), attention_bias=True, mlp_bias=True),
        {"*": "F16"},
    ),
    "llama-every-type": Family(
        "llama",
        decoder("llama", WIDE),
        {"*.0.*q_proj*": "Q4_K", "*.0.*k_proj*": "Q5_0", "*q_proj*": "IQ4_XS", "*k_proj*": "Q4_1"}
        | {"*v_proj*": "Q6_K", "*o_proj*": "Q5_1", "*gate_proj*": "IQ4_NL", "*up_proj*": "Q4_0"}
        | {"*down_proj*": "Q5_K", "*": "Q8_0"},
    ),
    "qwen2": Family("qwen2", decoder("qwen2", tie_word_embeddings=True)),
    "qwen3-yarn": Family(
        "qwen3",
        decoder(
            "qwen3", rope("yarn", factor=4.0, original_max_position_embeddings=128), head_dim=32
        ),
    ),
    "phi3-short": Family("phi3", decoder("phi3", longrope(6, 320, partial_rotary_factor=0.75))),
    "phi3.5-Q5_K_M": Family(
        "phi3",
        decoder("phi3", WIDE, longrope(16, 32), sliding_window=262144),
        {"*qkv_proj*": "Q6_K", "*.1.*down_proj*": "Q6_K", "lm_head*": "Q6_K", "*": "Q5_K"},
        {"max_context": 512},
    ),
    "gemma2-tied-Q6_K": Family(
        "gemma2", gemma("gemma2", hidden_size=256), {"*embed_tokens*": "Q6_K"}
    ),
    "gemma3": Family("gemma3", gemma("gemma3", num_hidden_layers=7)),
    "gemma4-e2b": Family(
        "gemma4", gemma("e2b", hidden_size_per_layer_input=32), {"*embed_tokens*": "Q8_0"}
    ),
    "gemma4-gelu-experts": Family(
        "gemma4",
        gemma("26b", hidden_size=256, moe_intermediate_size=64),
        {"*experts.gate_up_proj": "Q4_K", "*experts.down_proj": "Q5_0"},
    ),
    "granite": Family("granite", decoder("granite", GRANITE, tie_word_embeddings=True)),
    "granite-moe": Family("granitemoe", decoder("granitemoe", GRANITE, EXPERTS)),
    "granite-hybrid": Family(
        "granitehybrid",
        decoder(
            "granitemoehybrid", GRANITE, MAMBA, num_local_experts=0, shared_intermediate_size=160
        ),
    ),
    "granite-hybrid-moe": Family(
        "granitehybrid",
        decoder("granitemoehybrid", GRANITE, MAMBA, EXPERTS, shared_intermediate_size=128),
        {"*experts*": "Q4_0", "*_linear*": "Q8_0", "*_proj*": "Q5_1"},
    ),
    "nemotron-h": Family("nemotron_h", nemotron(hybrid_override_pattern="M-M*-")),
    "nemotron-h-moe": Family(
        "nemotron_h_moe",
        nemotron(hybrid_override_pattern="ME*E", moe_latent_size=32),
        {"*experts.*_proj": "Q5_0", "*in_proj*": "Q8_0"},
    ),
}


def quantise(model, types):
    """Gives the model weights that these types hold, and returns each tensor as it is stored."""
    rng = np.random.default_rng(0)
    tensors = {}
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        is_matrix = weight.ndim > 1 and not re.search(r"conv1d|router|gate\.weight", name)
        chosen = [each for pattern, each in types.items() if fnmatch.fnmatch(name, pattern)]
        if is_matrix and chosen:
            spread = weight.shape[-1] ** -0.5
            tensors[name] = gguf_files.random_tensor(rng, weight.shape, chosen[0], spread)
            weight.copy_(torch.from_numpy(tensors[name].values()))
        else:
            tensors[name] = gguf_files.stored(weight.numpy())
    return tensors


# What the package's map of names lacks, since the converter renames it first.
SPECIAL_NAMES = {
    "dt_bias": "ssm_dt.bias",
    "e_score_correction_bias": "exp_probs_b.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "router.weight": "ffn_gate_inp.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.up_proj": "ffn_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "shared_mlp.input_linear.weight": "ffn_gate_up_shexp.weight",
}


@functools.cache
def name_map(architecture):
    member = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(member, 62)


def stored_name(name, architecture):
    for ending, special in SPECIAL_NAMES.items():
        if name.endswith("." + ending):
            return f"blk.{name.split('.')[2]}.{special}"
    if architecture.startswith("nemotron"):
        name = name.replace("model.", "backbone.")
    return name_map(architecture).get_name(name, try_suffixes=(".weight", ".bias"))


def interleave(tensor, heads, is_vector):
    def change(rows):
        shaped = rows.reshape(heads, 2, -1, 4 if is_vector else rows.shape[-1])
        return shaped.swapaxes(1, 2).reshape(rows.shape)

    return tensor.changed(change)


def convert_tensor(name, tensor, architecture, config):
    """Yields the tensors that one becomes."""
    kind = name.split(".")[2] if name.startswith("blk.") else name
    if kind in ("attn_q", "attn_k") and architecture.startswith(("llama", "granite", "nemotron")):
        heads = config.num_attention_heads if kind == "attn_q" else config.num_key_value_heads
        tensor = interleave(tensor, heads, name.endswith("bias"))
    elif name.endswith("norm.weight") and architecture in ("gemma2", "gemma3"):
        tensor = gguf_files.stored(tensor.values() + 1)
    elif kind in ("ssm_a", "ssm_d"):
        values = tensor.values()[:, None]
        tensor = gguf_files.stored(-np.exp(values) if kind == "ssm_a" else values)
    elif kind == "ssm_norm":
        groups = getattr(config, "n_groups", None) or config.mamba_n_groups
        tensor = gguf_files.stored(tensor.values().reshape(groups, -1))
    elif kind == "ssm_conv1d":
        tensor = gguf_files.stored(tensor.values().squeeze())
    if architecture.startswith("granite") and not getattr(config, "num_local_experts", 0):
        name = name.replace("_shexp", "")
    if "gate_up" in name and architecture.startswith("granite"):
        for half, rows in zip(("gate", "up"), np.split(tensor.rows, 2, axis=-2), strict=True):
            yield name.replace("gate_up", half), tensor.changed(lambda _, rows=rows: rows)
    else:
        yield name, tensor


def rope_parts(architecture, config, head_size):
    """The keys and tensors that describe RoPE."""
    every = config.get("rope_parameters") or {}
    settings = every.get("full_attention", every)
    kind = settings.get("rope_type")
    keys = {".rope.freq_base": settings.get("rope_theta")}
    keys[".rope.freq_base_swa"] = every.get("sliding_attention", {}).get("rope_theta")
    keys[".rope.dimension_count"] = head_size
    vectors = {}
    trained = settings.get("original_max_position_embeddings")
    if kind in ("linear", "yarn"):
        keys |= {".rope.scaling.type": kind, ".rope.scaling.factor": settings["factor"]}
        keys[".rope.scaling.original_context_length"] = trained
    elif kind == "llama3":
        turns = trained / (2 * np.pi) * settings["rope_theta"] ** -np.arange(0, 1, 2 / head_size)
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        vectors["rope_freqs"] = 1 / ((1 - kept) / settings["factor"] + kept)
    elif kind == "longrope":
        growth = np.log(config["max_position_embeddings"] / trained) / np.log(trained)
        keys[".rope.scaling.attn_factor"] = float(np.sqrt(1 + growth))
        keys[".rope.scaling.original_context_length"] = trained
        keys[".rope.dimension_count"] = 2 * len(settings["long_factor"])
        vectors = {f"rope_factors_{each}": settings[f"{each}_factor"] for each in ("long", "short")}
    elif kind == "proportional":
        turning = np.arange(head_size // 2) < settings["partial_rotary_factor"] * head_size / 2
        vectors["rope_freqs"] = np.where(turning, 1, 1e30)
    if architecture == "granitehybrid":
        keys[".rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
    return keys, {f"{name}.weight": gguf_files.stored(each) for name, each in vectors.items()}


KEYS = {
    "max_position_embeddings": ".context_length",
    "hidden_size": ".embedding_length",
    "intermediate_size": ".feed_forward_length",
    "num_attention_heads": ".attention.head_count",
    "num_key_value_heads": ".attention.head_count_kv",
    "rms_norm_eps": ".attention.layer_norm_rms_epsilon",
    "layer_norm_epsilon": ".attention.layer_norm_rms_epsilon",
    "sliding_window": ".attention.sliding_window",
    "attn_logit_softcapping": ".attn_logit_softcapping",
    "final_logit_softcapping": ".final_logit_softcapping",
    "num_kv_shared_layers": ".attention.shared_kv_layers",
    "hidden_size_per_layer_input": ".embedding_length_per_layer_input",
    "attention_multiplier": ".attention.scale",
    "embedding_multiplier": ".embedding_scale",
    "residual_multiplier": ".residual_scale",
    "logits_scaling": ".logit_scale",
    "conv_kernel": ".ssm.conv_kernel",
    "mamba_d_conv": ".ssm.conv_kernel",
    "ssm_state_size": ".ssm.state_size",
    "mamba_d_state": ".ssm.state_size",
    "n_groups": ".ssm.group_count",
    "mamba_n_groups": ".ssm.group_count",
    "mamba_num_heads": ".ssm.time_step_rank",
    "mamba_n_heads": ".ssm.time_step_rank",
}
EXPERT_KEYS = {
    "num_experts": ".expert_count",
    "num_local_experts": ".expert_count",
    "n_routed_experts": ".expert_count",
    "top_k_experts": ".expert_used_count",
    "num_experts_per_tok": ".expert_used_count",
    "moe_intermediate_size": ".expert_feed_forward_length",
    "shared_intermediate_size": ".expert_shared_feed_forward_length",
    "moe_shared_expert_intermediate_size": ".expert_shared_feed_forward_length",
    "norm_topk_prob": ".expert_weights_norm",
    "routed_scaling_factor": ".expert_weights_scale",
    "moe_latent_size": ".moe_latent_size",
}


def keys_by_layer(model, architecture, config):
    layers = model.model.layers
    if architecture == "gemma4":
        sizes = {each.self_attn.is_sliding: each.self_attn.head_dim for each in layers}
        heads = config["num_attention_heads"]
        return {
            ".attention.sliding_window_pattern": [each.self_attn.is_sliding for each in layers],
            ".attention.head_count_kv": [heads // x.self_attn.num_key_value_groups for x in layers],
            ".feed_forward_length": [each.mlp.up_proj.out_features for each in layers],
            ".attention.key_length": sizes[False],
            ".attention.key_length_swa": sizes[True],
            ".attention.value_length_swa": sizes[True],
            ".rope.dimension_count_swa": sizes[True],
        }
    kinds = config.get("layers_block_type") or config.get("layer_types") or []
    keys = {}
    if architecture == "granitehybrid" or architecture.startswith("nemotron"):
        attends = [kind in ("attention", "full_attention") for kind in kinds]
        keys[".attention.head_count_kv"] = [config["num_key_value_heads"] * x for x in attends]
        keys[".ssm.inner_size"] = next(
            weight.shape[1] for name, weight in model.named_parameters() if "out_proj" in name
        )
    if architecture.startswith("nemotron"):
        widths = {"mlp": config["intermediate_size"], "moe": config["moe_intermediate_size"]}
        keys[".feed_forward_length"] = [widths.get(kind, 0) for kind in kinds]
    return keys


def convert(model, architecture, types):
    """The keys and the tensors of the model, whose weights this changes to fit the types."""
    tensors = {}
    for name, tensor in quantise(model, types).items():
        stored = stored_name(name, architecture)
        tensors |= convert_tensor(stored, tensor, architecture, model.config)
    config = model.config.to_dict()
    known = KEYS | (EXPERT_KEYS if any("_exps" in name for name in tensors) else {})
    keys = {key: config[name] for name, key in known.items() if name in config}
    if not architecture.startswith(("gemma", "phi3")):
        keys.pop(".attention.sliding_window", None)
    keys[".block_count"] = len(model.model.layers)
    keys[".attention.key_length"] = (
        config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    )
    keys |= keys_by_layer(model, architecture, config)
    head_size = keys[".attention.value_length"] = keys[".attention.key_length"]
    rope_keys, rope_tensors = rope_parts(architecture, config, head_size)
    return keys | rope_keys | gguf_files.small_tokenizer(VOCABULARY), tensors | rope_tensors


def parts_of(name):
    """The transformers model, and the architecture, keys and tensors of its file."""
    family = FAMILIES[name]
    model = family.make()
    with torch.no_grad():
        return model, family.architecture, *convert(model, family.architecture, family.types)
