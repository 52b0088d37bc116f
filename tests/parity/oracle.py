"""Random transformers models, and how far Ferrule's logits are from theirs."""

import numpy as np
import torch
import transformers

FLOAT32_BOUND = 1e-4
BFLOAT16_FACTOR = 1.5


def random_model(model_type, device="cpu", **settings):
    """A float32 model in which every gain and bias matters, with weights that bfloat16 holds."""
    config = transformers.AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 2:
                weight.normal_(0, weight.shape[1] ** -0.5)
            else:
                weight.normal_(1 if name.endswith("weight") else 0, 0.3)
            weight.copy_(weight.bfloat16())
    return model.eval()


def logits_of(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids], device=model.device)).logits[0].float().cpu().numpy()


def reference_logits(folder, prompts, dtype, device="cpu"):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    with torch.no_grad():
        return [
            model(torch.tensor([ids], device=device), use_cache=False)
            .logits[0]
            .float()
            .cpu()
            .numpy()
            for ids in prompts
        ]


def random_ids(count, vocabulary):
    return np.random.default_rng(count).integers(vocabulary, size=count).tolist()


def without_router_ties(model, ids, router_margins, margin):
    """Changes tokens until rounding cannot decide any routing. A change leaves earlier ones be."""
    ids = list(ids)
    for _ in range(200):
        ties = (router_margins(model, ids) < margin).nonzero()
        if len(ties) == 0:
            return ids
        first = int(ties[0])
        ids[first] = (ids[first] + 1) % model.config.vocab_size
    raise AssertionError("the router's scores keep tying")


def error(ours, reference):
    return np.abs(ours - reference).max() / np.abs(reference).max()


def median_row_error(ours, reference):
    return np.median(np.abs(ours - reference).max(axis=1) / np.abs(reference).max(axis=1))


def assert_float32_parity(ours, reference):
    print(f"float32 error {error(ours, reference):.1e}")
    assert ours.shape == reference.shape
    assert error(ours, reference) <= FLOAT32_BOUND


def assert_bfloat16_parity(ours, reference, reference_in_bfloat16):
    our_error = median_row_error(ours, reference)
    their_error = median_row_error(reference_in_bfloat16, reference)
    print(f"bfloat16 error {our_error:.1e}, {our_error / their_error:.2f} times the oracle's own")
    assert np.isfinite(ours).all()
    assert our_error <= BFLOAT16_FACTOR * their_error
