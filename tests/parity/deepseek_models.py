"""Random DeepSeek-V3 models, and prompts whose routing no rounding can decide."""

import torch

import oracle

VOCABULARY = 256

TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "intermediate_size": 136,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "q_lora_rank": 40,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 32,
    "rms_norm_eps": 0.01,  # large enough to show which norms take it
    "max_position_embeddings": 4096,
}

MOONLIGHT_LIKE = {"q_lora_rank": None, "n_group": 1, "topk_group": 1}


def random_model(device="cpu", **changes):
    model = oracle.random_model("deepseek_v3", device, **TINY | changes)
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if name.endswith("e_score_correction_bias"):
                weight.normal_(0, 0.1)
            elif weight.ndim == 3:
                weight.normal_(0, weight.shape[2] ** -0.5)
            weight.copy_(weight.bfloat16())
    return model


def gap_after(scores, count):
    if count == scores.shape[-1]:
        return torch.full_like(scores[:, 0], torch.inf)
    best = scores.topk(count + 1).values
    return best[:, -2] - best[:, -1]


def router_margins(model, ids):
    """For each token, the least gap in any layer between a chosen group or expert and another."""
    gaps = [torch.full([len(ids)], torch.inf)]

    def record(router, _inputs, outputs):
        scores = outputs[0].sigmoid() + router.e_score_correction_bias
        grouped = scores.view(len(ids), router.num_group, -1)
        of_groups = grouped.topk(2).values.sum(-1)
        kept = of_groups >= of_groups.topk(router.topk_group).values[:, -1:]
        candidates = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
        gaps.append(gap_after(of_groups, router.topk_group).cpu())
        gaps.append(gap_after(candidates, router.top_k).cpu())

    routers = [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")]
    hooks = [router.register_forward_hook(record) for router in routers]
    with torch.no_grad():
        model.model(torch.tensor([ids], device=model.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(gaps).amin(0)


def prompt_without_ties(model, count):
    ids = oracle.random_ids(count, model.config.vocab_size)
    return oracle.without_router_ties(model, ids, router_margins, 2e-5)
