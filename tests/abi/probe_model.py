"""The model of plugins/probe.c, in torch."""

import torch
from torch.nn import functional

VOCABULARY, CONTEXT, WIDTH, HEAD, HALF = 97, 256, 64, 16, 32
FREQUENCIES = torch.tensor([1.0, 0.3, 0.05, 0.0, 0.01])


def random_weights():
    shapes = {
        "tokens": (VOCABULARY, WIDTH),
        "positions": (CONTEXT, WIDTH),
        "left.weight": (HALF, WIDTH),
        "left.bias": (HALF,),
        "twist": (HALF,),
        "scalar": (),
        "head.weight": (VOCABULARY, WIDTH),
    }
    for block in ("plain", "tuned"):
        shapes |= {f"{block}.{name}": (WIDTH,) for name in ("gain", "bias", "q.bias", "o.bias")}
        shapes |= {f"{block}.{name}.weight": (WIDTH, WIDTH) for name in "qo"}
        shapes[f"{block}.kv.weight"] = (HEAD, WIDTH)
    torch.manual_seed(1)
    return {
        name: torch.randn(shape) * (0.15 if name.endswith("weight") else 0.5)
        for name, shape in shapes.items()
    }


def rotate(heads):
    pairs = torch.view_as_complex(heads[..., :10].unflatten(-1, (5, 2)).contiguous())
    angles = torch.arange(len(heads))[:, None, None] * FREQUENCIES
    turned = torch.view_as_real(pairs * torch.polar(torch.ones(()), angles)).flatten(-2)
    return torch.cat([turned, heads[..., 10:]], -1)


def attend(w, x, block, cache_dtype):
    h = functional.layer_norm(x, [WIDTH], 1 + w[f"{block}.gain"], w[f"{block}.bias"], 1e-3)
    q = functional.linear(h, w[f"{block}.q.weight"], w[f"{block}.q.bias"])
    kv = functional.linear(h, w[f"{block}.kv.weight"])
    keys = rotate(kv[:, None])[:, 0].to(cache_dtype).float()
    values = functional.rms_norm(kv, [HEAD], eps=1e-3).to(cache_dtype).float()
    scores = torch.einsum("qhd,kd->hqk", rotate(q.unflatten(-1, (-1, HEAD))), keys)
    scores = 3 * torch.tanh(0.4 * scores / 3) + torch.full([len(x)] * 2, -torch.inf).triu(1)
    mixed = torch.einsum("hqk,kd->qhd", scores.softmax(-1), values).flatten(1)
    return x + 0.7 * functional.linear(mixed, w[f"{block}.o.weight"], w[f"{block}.o.bias"])


def logits(w, ids, shift, tuned_cache_dtype=torch.float32):
    x = w["tokens"][ids] + w["positions"][: len(ids)]
    x = attend(w, attend(w, x, "plain", torch.float32), "tuned", tuned_cache_dtype)
    left = functional.linear(x, w["left.weight"], w["left.bias"])
    right = x[:, 3 : 3 + HALF].roll(-shift, -1) * w["twist"] + 0.01 * torch.arange(len(x))[:, None]
    x = torch.cat([functional.gelu(left, approximate="tanh"), right], -1)
    x = (x - x.amax(-1, keepdim=True)) * w["scalar"]
    return (8 * torch.tanh(functional.linear(x, w["head.weight"]) / 8)).numpy()
