"""The project that `ferrule new` writes, with its own tokenizer and no weights."""

from pathlib import Path

import pytest

import ferrule

vllm = pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")

MODEL = Path(__file__).parents[3] / "examples" / "starter" / "model"


def test_it_gives_the_engines_text(start):
    llm = start(MODEL, load_format="dummy", skip_tokenizer_init=False)
    settings = {"max_tokens": 20, "temperature": 1, "seed": 1, "ignore_eos": True}
    (reply,) = llm.generate("Hello", vllm.SamplingParams(**settings))
    with ferrule.load(MODEL, "cpu", dummy_weights=True) as engine:
        assert reply.prompt_token_ids == engine.tokenize("Hello")
        assert reply.outputs[0].text == engine.generate("Hello", top_k=0, **settings).text
