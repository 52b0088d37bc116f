"""The sampler against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import ferrule
import oracle

VOCABULARY = 120
PROMPT = oracle.random_ids(9, VOCABULARY)
DRAWS = 4000
CUTS = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}


@pytest.fixture(scope="module")
def reference():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    return oracle.random_model(
        "llama", vocab_size=VOCABULARY, num_hidden_layers=2, eos_token_id=None, **sizes
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.3},
        {"temperature": 0.7, "top_k": 11},
        {"temperature": 0.9, "top_p": 0.6},
        {"temperature": 1.1, "min_p": 0.2},
        {"temperature": 0.6, "top_k": 30, "top_p": 0.85, "min_p": 0.08},
    ],
    ids=str,
)
def test_draws_follow_the_published_settings(reference, device, settings, tmp_path):
    reference.save_pretrained(tmp_path)
    transformers.GenerationConfig(do_sample=True, **settings).save_pretrained(tmp_path)
    with torch.no_grad():
        scores = reference(torch.tensor([PROMPT])).logits[:, -1] / settings["temperature"]
    for name, cut in CUTS.items():
        scores = cut(settings[name])(None, scores) if name in settings else scores
    expected = DRAWS * scores[0].softmax(0).numpy()

    with ferrule.load(tmp_path, device=device, cache_tokens=8192) as model:
        results = model.generate([PROMPT] * DRAWS, max_tokens=1, seed=list(range(DRAWS)))
    counts = np.bincount([result.token_ids[0] for result in results], minlength=VOCABULARY)

    kept = expected > 0
    assert counts[~kept].sum() == 0
    assert counts[expected > 15].min() > 0
    chi_squared = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_squared < kept.sum() + 4 * np.sqrt(2 * kept.sum())


def test_repetition_penalty_and_suppressed_tokens(reference, device, tmp_path):
    def generate(**settings):
        config = transformers.GenerationConfig(max_new_tokens=60, **settings)
        return config, reference.generate(torch.tensor([PROMPT]), config)[0, len(PROMPT) :].tolist()

    _, plain = generate()
    config, expected = generate(repetition_penalty=1.4, suppress_tokens=plain[:2])
    assert expected != generate(suppress_tokens=plain[:2])[1]
    reference.save_pretrained(tmp_path)
    config.save_pretrained(tmp_path)
    with ferrule.load(tmp_path, device=device, cache_tokens=256) as model:
        assert model.generate(PROMPT, max_tokens=60).token_ids == expected
