"""A published checkpoint against transformers: text in, the same tokens out."""

import numpy as np
import pytest
import torch
import transformers

import ferrule
import oracle

NEW_TOKENS = 64
PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a village at the edge of a salt marsh,",
    "def fibonacci(n):\n    ",
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
    "1, 1, 2, 3, 5, 8, 13,",
    "Il était une fois un petit chat qui",
    "Der schnellste Weg von Hamburg nach München führt",
    "机器学习是一种",
    "Привет! Сегодня мы поговорим о",
    "SELECT name, COUNT(*) FROM orders",
    '{"city": "Lisbon", "population":',
    "Dear hiring committee,\n\nI am writing to",
    "🎉🎂 Happy birthday! 🎈",
    "A",
    "   \n\n\tindented    text   with   gaps",
    "Q: What is 17 times 23?\nA: Let us work it out step by step.",
    "#include <stdio.h>\n\nint main(void) {",
    "Ingredients:\n- 2 eggs\n- 100 g flour\n-",
    "The mitochondrion is an organelle. " * 12 + "In short,",
    "Theorem. Let $G$ be a finite group and $H$ a subgroup. Then",
]


@pytest.fixture(scope="module")
def greedy_sequences(smollm2):
    """Each prompt's ids and transformers' continuation of them, made in one left-padded batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    output = model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False)
    return [
        (tokenizer.encode(prompt), row[-NEW_TOKENS:].tolist())
        for prompt, row in zip(PROMPTS, output, strict=True)
    ]


@pytest.fixture(scope="module")
def long_text(smollm2, greedy_sequences):
    """Ids of ordinary text, with the oracle's logits in float32 and in bfloat16."""
    ids = [token for prompt, reply in greedy_sequences[:5] for token in prompt + reply]
    references = (
        oracle.reference_logits(smollm2, [ids], dtype)[0]
        for dtype in (torch.float32, torch.bfloat16)
    )
    return ids, *references


def test_greedy_tokens(smollm2, device, greedy_sequences):
    with ferrule.load(smollm2, device=device, dtype="float32") as model:
        results = model.generate(PROMPTS, max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)
        assert [model.tokenize(prompt) for prompt in PROMPTS] == [p for p, _ in greedy_sequences]
    assert [result.token_ids for result in results] == [reply for _, reply in greedy_sequences]


def test_float32_logits(smollm2, device, long_text):
    ids, float32, _ = long_text
    with ferrule.load(smollm2, device=device, dtype="float32") as model:
        oracle.assert_float32_parity(model.logits(ids), float32)


def test_bfloat16_logits(smollm2, device, long_text):
    ids, float32, bfloat16 = long_text
    with ferrule.load(smollm2, device=device) as model:
        oracle.assert_bfloat16_parity(model.logits(ids), float32, bfloat16)


def test_prompt_logprobs(smollm2, device, long_text):
    ids, float32, _ = long_text
    expected = torch.tensor(float32).log_softmax(-1).numpy()
    with ferrule.load(smollm2, device=device, dtype="float32") as model:
        entries = model.generate(ids, max_tokens=1, prompt_logprobs=3).prompt_logprobs
    assert entries[0] is None
    for token, entry, row in zip(ids[1:], entries[1:], expected[:-1], strict=True):
        assert set(entry) == {token, *np.argsort(row)[-3:].tolist()}
        np.testing.assert_allclose(list(entry.values()), row[list(entry)], atol=1e-3)
