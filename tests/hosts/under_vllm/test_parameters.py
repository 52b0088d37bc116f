"""Each sampling parameter takes effect, or is refused by name and leaves the engine running."""

import math
from importlib import resources

import pytest

import ferrule
import gemma_models
import vllm_models

vllm = pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")

PROMPT = list(range(5, 25))


@pytest.fixture
def generate(start, folder_of):
    llm = start(folder_of("tiny"))

    def run(*settings, prompt=PROMPT):
        defaults = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
        params = [vllm.SamplingParams(**defaults | each) for each in settings]
        results = llm.generate([{"prompt_token_ids": prompt}] * len(params), params, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    return run


def test_a_batch_of_different_settings(generate, folder_of):
    drawn = {"temperature": 1.0, "seed": 5}
    settings = [
        {},
        drawn,
        drawn | {"seed": 6, "logprobs": 4},
        drawn | {"temperature": 0.4},
        drawn | {"top_k": 3},
        drawn | {"top_p": 0.3},
        drawn | {"min_p": 0.5},
        {"repetition_penalty": 0.2},
        {"frequency_penalty": -0.4},
        {"presence_penalty": -2.0},
        {"logit_bias": {7: 2.5, 9: -math.inf}},
    ]
    with ferrule.load(folder_of("tiny"), "cpu") as engine:
        defaults = {"temperature": 0, "top_k": 0, "ignore_eos": True}
        expected = [engine.generate(PROMPT, 24, **defaults | each).token_ids for each in settings]
    assert generate(*settings) == expected
    assert len(set(map(tuple, expected))) == len(settings)


def test_min_p_comes_before_top_p(start, folder_of, device, monkeypatch):
    import torch
    from transformers import MinPLogitsWarper, TopPLogitsWarper

    monkeypatch.setenv("FERRULE_DEVICE", device)
    with ferrule.load(folder_of("tiny"), device, "float32", cache_tokens=64) as engine:
        logits = torch.from_numpy(engine.logits(PROMPT)[-1:])
    min_p, top_p = MinPLogitsWarper(0.3), TopPLogitsWarper(0.5)
    kept = top_p(None, min_p(None, logits)).isfinite()
    assert 1 < kept.sum() < min_p(None, top_p(None, logits)).isfinite().sum()

    params = vllm.SamplingParams(n=300, seed=1, min_p=0.3, top_p=0.5, max_tokens=1)
    llm = start(folder_of("tiny"), dtype="float32")
    [result] = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
    assert {each.token_ids[0] for each in result.outputs} == {*kept[0].nonzero()[:, 0].tolist()}


def test_requests_without_a_seed_differ(generate):
    first, second = generate({"temperature": 1.0}, {"temperature": 1.0})
    assert first != second


def test_extreme_values(generate):
    greedy, *others = generate(
        {},
        {"temperature": 1.0, "top_p": 1e-60},
        {"temperature": 1.0, "top_k": 1, "seed": -(2**63)},
        {"temperature": 1.0, "top_k": 2**40, "min_p": 1.0},
    )
    assert others == [greedy] * 3
    favoured = {"temperature": 0.01, "repetition_penalty": 1e-9, "logit_bias": {5: 1e9}}
    cornered = {"allowed_token_ids": [8], "logit_bias": {8: -math.inf}, "repetition_penalty": 1e9}
    assert generate(favoured, cornered) == [[5] * 24, [8] * 24]


def test_allowed_token_ids(generate):
    [tokens] = generate({"temperature": 2.0, "seed": 1, "allowed_token_ids": [0, 33, 310]})
    assert set(tokens) == {0, 33, 310}


def test_min_tokens(generate):
    eager = {"ignore_eos": False, "stop_token_ids": [40], "logit_bias": {40: 100, 2: 99}}
    at_once, later = generate(eager, eager | {"min_tokens": 7})
    assert at_once == [40]
    assert len(later) == 8
    assert later[-1] == 40
    assert not {40, 2} & set(later[:-1])


def test_a_grammar_over_fewer_tokens_than_the_model_has(start, tmp_path):
    """Older releases size the mask by a Mistral tokenizer, and not by the model."""
    folder = vllm_models.tiny("llama", vocab_size=32768 + 64).make(None, tmp_path)
    tokenizer = (
        resources.files("mistral_common") / "data/mistral_instruct_tokenizer_240323.model.v3"
    )
    (folder / "tokenizer.model.v3").write_bytes(tokenizer.read_bytes())
    llm = start(folder, skip_tokenizer_init=False, tokenizer_mode="mistral")
    grammar = vllm.sampling_params.StructuredOutputsParams(choice=["yes", "no"])
    params = vllm.SamplingParams(structured_outputs=grammar, logit_bias={32800: 100})
    [result] = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
    assert result.outputs[0].text in ("yes", "no")


def test_a_placeholder_for_an_image_is_refused(start, folder_of, tmp_path):
    llm = start(gemma_models.save("e4b", tmp_path, towers=True))
    with pytest.raises(vllm.exceptions.VLLMValidationError, match=r"token id 300: .*image"):
        llm.generate({"prompt_token_ids": [2, 300, 5]})


@pytest.mark.parametrize(
    ("settings", "prompt", "named"),
    [
        ({"logprob_token_ids": [3, 4]}, PROMPT, "logprob_token_ids"),
        ({"extra_args": {"anything": 1}}, PROMPT, "extra_args"),
        ({"repetition_penalty": 1e-50}, PROMPT, "repetition_penalty"),
        ({"logit_bias": {3: math.nan}}, PROMPT, "logit_bias"),
        ({"logit_bias": {311: 1.0}}, PROMPT, "logit_bias"),
        ({"allowed_token_ids": [311]}, PROMPT, "allowed_token_ids"),
        ({"allowed_token_ids": [3], "bad_words": ["a"]}, PROMPT, "bad_words"),
        ({"prompt_logprobs": 1, "skip_reading_prefix_cache": False}, PROMPT, "skip_reading"),
        ({}, [3, -2], "-2"),
        ({}, [3, 311], "311"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_request(generate, settings, prompt, named):
    with pytest.raises(vllm.exceptions.VLLMValidationError, match=named):
        generate(settings, prompt=prompt)
    assert len(generate({})[0]) == 24
