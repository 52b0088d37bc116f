"""Published Nemotron-H shapes against transformers, with few layers and a smaller vocabulary."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ferrule
import hybrid_models
import oracle

pytestmark = pytest.mark.cuda

SHAPES = Path(__file__).parent.parent / "bench" / "shapes"
# With the experts last, a near tie among them changes its own row and no other.
PATTERNS = {"nemotron-nano-9b-v2": "M-*M-", "nemotron-3-nano-30b-a3b": "M*ME"}
IDS = oracle.random_ids(333, 16384)


def logits_and_clear_rows(model):
    clear = torch.ones(len(IDS), dtype=torch.bool)

    def note_ties(gate, inputs):
        scores = inputs[0].flatten(0, -2).float() @ gate.weight.float().T
        best = (scores.sigmoid() + gate.e_score_correction_bias).sort(descending=True).values
        chosen = model.config.num_experts_per_tok
        clear.logical_and_((best[:, chosen - 1] - best[:, chosen] > 1e-4).cpu())

    gates = [module for name, module in model.named_modules() if name.endswith(".gate")]
    hooks = [gate.register_forward_pre_hook(note_ties) for gate in gates]
    with torch.no_grad():
        logits = model(torch.tensor([IDS], device=model.device), use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return logits.float().cpu().numpy(), clear.numpy()


@pytest.fixture(scope="module", params=PATTERNS)
def checkpoint(request, tmp_path_factory):
    settings = json.loads((SHAPES / request.param / "config.json").read_text())
    del settings["dtype"], settings["model_type"]
    settings |= {"vocab_size": 16384, "hybrid_override_pattern": PATTERNS[request.param]}
    model = hybrid_models.random_nemotron("cuda", **settings)
    float32, clear = logits_and_clear_rows(model)
    assert clear.mean() > 0.9
    bfloat16, _ = logits_and_clear_rows(model.bfloat16())
    folder = tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()
    yield folder, float32, bfloat16, clear
    shutil.rmtree(folder)


def logits_of(folder, **options):
    with ferrule.load(folder, "cuda", cache_tokens=1024, max_context=1024, **options) as model:
        return model.logits(IDS)


def test_float32(checkpoint):
    folder, float32, _, clear = checkpoint
    oracle.assert_float32_parity(logits_of(folder, dtype="float32")[clear], float32[clear])


@pytest.mark.parametrize("rows", [1, 24, 1024])
def test_bfloat16(checkpoint, rows):
    folder, float32, bfloat16, _ = checkpoint
    ours = logits_of(folder, max_batch_tokens=rows, max_outputs=rows)
    oracle.assert_bfloat16_parity(ours, float32, bfloat16)
