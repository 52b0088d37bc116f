"""Speculation under vLLM's scheduler changes no token."""

import json

import pytest

import eagle3_heads
import ferrule

vllm = pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")

# A random head that has only these tokens to choose from is often right, and often wrong.
FEW = [40, 41]
CORNERED = {"temperature": 0.9, "seed": 3, "allowed_token_ids": FEW, "logprobs": 2}
CORNERED |= {"frequency_penalty": 0.05}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
NGRAM |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}


def eagle3(target, folder, tokens=FEW):
    config = json.loads((target / "config.json").read_text())
    head = eagle3_heads.write_head(folder, config["hidden_size"], config["vocab_size"], tokens)
    return {"method": "eagle3", "model": str(head), "num_speculative_tokens": 3}


def assert_some_accepted_and_some_not(r):
    assert (
        0 < r.metric("spec_decode_num_accepted_tokens") < r.metric("spec_decode_num_draft_tokens")
    )


@pytest.mark.parametrize("method", ["eagle3", "ngram"])
@pytest.mark.parametrize(
    ("name", "blocks"),
    [("gemma-e2b", 70), ("nemotron-h", 110), ("qwen3.5", 110), ("deepseek-v3", 40)],
)
def test_preemption_chunks_and_a_second_turn(
    run, folder_of, tmp_path, device, name, blocks, method
):
    drafter = eagle3(folder_of(name), tmp_path) if method == "eagle3" else NGRAM
    r = run(name, device, speculative_config=drafter, num_gpu_blocks_override=blocks)
    r.generate([r.prompt(5 + 5 * i, seed=i) for i in range(16)], 70, **CORNERED)
    assert r.dialects_of_resuming() == {r.expected_dialect()}
    assert_some_accepted_and_some_not(r)

    trunk = r.prompt(140, seed=100)
    [first] = r.generate([trunk], 10, prompt_logprobs=1, **CORNERED)
    turn = trunk + list(first.outputs[0].token_ids) + r.prompt(7, seed=101)
    [second] = r.generate([turn], 192 - len(turn), **CORNERED)
    assert second.num_cached_tokens >= 64


def test_the_drafts_are_those_of_the_step_api(run, folder_of, tmp_path):
    """Right tokens say nothing about the head's cache, which vLLM's block ids address too."""
    target = folder_of("gemma-e2b")
    drafter = eagle3(target, tmp_path, tokens=[*range(30, 50)])
    r = run("gemma-e2b", "cpu", speculative_config=drafter, dtype="float32")
    prompt = r.prompt(120, seed=1)
    [result] = r.generate([prompt], 30, prompt_logprobs=0, **CORNERED)
    text = prompt + list(result.outputs[0].token_ids)
    rounds = [step for step in r.scheduled if step.scheduled_spec_decode_tokens]
    assert len(rounds) > 10
    with eagle3_heads.Drafting(target, drafter["model"]) as direct:
        for step in rounds:
            [length] = step.scheduled_cached_reqs.num_computed_tokens
            [drafts] = step.scheduled_spec_decode_tokens.values()
            assert drafts == direct.run(text[:length], 0, text[: length + 1])[0][: len(drafts)]


@pytest.mark.parametrize("method", ["eagle3", "ngram"])
def test_drafts_and_a_json_schema(start, smollm2, tmp_path, method):
    from vllm.sampling_params import StructuredOutputsParams

    def ask(llm):
        def params(count):
            numbers = {"type": "array", "items": {"const": 7}, "minItems": count, "maxItems": count}
            schema = {"type": "object", "properties": {"n": numbers}, "required": ["n"]}
            grammar = StructuredOutputsParams(json=schema | {"additionalProperties": False})
            return vllm.SamplingParams(seed=count, max_tokens=90, structured_outputs=grammar)

        free = vllm.SamplingParams(temperature=0, max_tokens=40, bad_words=[", 7,"])
        results = llm.generate(["7, 7, 7 as JSON:"] * 4, [params(5), free, params(12), params(9)])
        return [result.outputs[0].text for result in results]

    arguments = {"skip_tokenizer_init": False, "max_model_len": 256, "disable_log_stats": False}
    arguments["structured_outputs_config"] = {"backend": "xgrammar", "disable_any_whitespace": True}
    expected = ask(start(smollm2, **arguments))
    tokens = sorted(set(ferrule.Tokenizer(smollm2).encode(", 7")))
    drafter = eagle3(smollm2, tmp_path, tokens) if method == "eagle3" else NGRAM
    own = {"ferrule": {"draft_adapts": False}}
    llm = start(smollm2, speculative_config=drafter, additional_config=own, **arguments)
    assert ask(llm) == expected
    assert json.loads(expected[2]) == {"n": [7] * 12}
    [accepted] = [each for each in llm.get_metrics() if each.name.endswith("num_accepted_tokens")]
    assert accepted.value > 0


def test_a_head_that_does_not_fit(start, folder_of, tmp_path):
    with pytest.raises(ferrule.Error, match="width 96, but this one's is 88"):
        start(folder_of("gemma-e2b"), speculative_config=eagle3(folder_of("tiny"), tmp_path))
