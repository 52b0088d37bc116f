"""Tiny random Gemma models of each generation and variant, and their reference logits."""

import json

import torch
import transformers

import oracle

VOCABULARY = 311
WINDOW = 24
PLACEHOLDERS = {"image_token_id": 300, "audio_token_id": 301, "video_token_id": 302}

# The other attention paths drop the cap on Gemma 2's scores.
PLAIN_CODE = {"attn_implementation": "eager", "experts_implementation": "eager"}


def layer_types(letters):
    return [{"s": "sliding_attention", "f": "full_attention"}[letter] for letter in letters]


TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 88,  # bfloat16 does not hold its root
    "intermediate_size": 120,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": WINDOW,
    "max_position_embeddings": 512,
    "rms_norm_eps": 0.01,
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 6,
    "layer_types": layer_types("ssfssf"),
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 3.0,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
VARIANTS = {
    "gemma2": {
        "model_type": "gemma2",
        "num_hidden_layers": 4,
        "query_pre_attn_scalar": 9,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "sliding_window_pattern": 3,
        "query_pre_attn_scalar": 24,
        "rope_theta": 50000.0,
        "rope_local_base_freq": 700.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "e2b": GEMMA4
    | {
        "num_hidden_layers": 12,  # so that per_layer_config pads its keys
        "layer_types": layer_types("ssfssfssfssf"),
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 6,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 24,
    },
    "e4b": GEMMA4
    | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8, "attention_bias": True},
    "12b": GEMMA4
    | KEYS_AS_VALUES
    | {
        "model_type": "gemma4_unified_text",
        "num_hidden_layers": 4,
        "layer_types": layer_types("sfsf"),
        "hidden_size": 96,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "global_head_dim": 512,
    },
    "26b": GEMMA4
    | KEYS_AS_VALUES
    | {
        "num_hidden_layers": 4,
        "layer_types": layer_types("sfsf"),
        "enable_moe_block": True,
        "num_experts": 12,
        "top_k_experts": 3,
        "moe_intermediate_size": 40,
    },
    "31b": GEMMA4
    | KEYS_AS_VALUES
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "num_global_key_value_heads": 2},
}


def settings_of(variant, **changes):
    """The variant's config.json, as Google spells it."""
    return json.loads(json.dumps(TINY | VARIANTS[variant] | changes))


def randomise(model):
    """Makes every gain and scalar matter, with values that bfloat16 holds."""
    is_gemma4 = model.config.model_type.startswith("gemma4")
    for name, weight in model.state_dict().items():
        size = weight.shape[-1]
        if weight.ndim > 1:
            weight.normal_(0, size**-0.5)
        elif name.endswith("layer_scalar"):
            weight.uniform_(0.5, 0.9)
        else:
            weight.normal_(int(is_gemma4 and not name.endswith("bias")), 0.3)
        if is_gemma4 and name.endswith("q_norm.weight"):
            weight.mul_(size**-0.5)  # scores are not scaled, and would make attention one-hot
        elif name.endswith("router.scale"):
            weight.mul_(size**0.5)  # or else all experts nearly tie
        elif is_gemma4 and name.endswith("model.norm.weight"):
            weight.mul_(torch.randn_like(weight).sign())  # or else the tied head repeats a token
        weight.copy_(weight.bfloat16())
    return model.eval()


def text_config(settings):
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))


def random_model(settings, seed=0, device="cpu"):
    """A float32 ForCausalLM model."""
    torch.manual_seed(seed)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            text_config(settings), dtype=torch.float32, **PLAIN_CODE
        )
    return randomise(model)


def random_model_with_towers(settings, seed=0):
    """A float32 ForConditionalGeneration model. Only Gemma 3 really has a tower."""
    model_type = settings["model_type"].removesuffix("_text")
    outer = PLACEHOLDERS
    if model_type == "gemma3":
        tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        tower |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
        outer = {"vision_config": tower, "mm_tokens_per_image": 4, "image_token_index": 300}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text_config(settings), **outer
    )
    torch.manual_seed(seed)
    maker = transformers.AutoModelForImageTextToText
    return randomise(maker.from_config(config, dtype=torch.float32))


def save(variant, folder, towers=False, seed=0, **changes):
    """Writes a bfloat16 checkpoint of the variant, and returns the folder."""
    make = random_model_with_towers if towers else random_model
    make(settings_of(variant, **changes), seed).bfloat16().save_pretrained(folder)
    return folder


def load_reference(folder, dtype=torch.float32, device="cpu"):
    config = json.loads((folder / "config.json").read_text())
    maker = getattr(transformers, config["architectures"][0])
    return maker.from_pretrained(folder, dtype=dtype, **PLAIN_CODE).to(device)


def router_margins(model, ids):
    """For each token, the least gap in any layer between a chosen expert's score and another's."""
    gaps = []

    def record(_module, _inputs, scores):
        best = scores.topk(model.config.top_k_experts + 1).values
        gaps.append(best[:, -2] - best[:, -1])

    hooks = [layer.router.proj.register_forward_hook(record) for layer in model.model.layers]
    with torch.no_grad():
        model.model(torch.tensor([ids], device=model.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(gaps).amin(0).cpu()


def without_router_ties(model, ids):
    return oracle.without_router_ties(model, ids, router_margins, 3e-4)


def reference_logits(folder, ids, dtype=torch.float32):
    return oracle.logits_of(load_reference(folder, dtype), ids)
