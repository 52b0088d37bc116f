"""Control tokens switch adapters as in Ferrule's engine, however vLLM schedules a request."""

import pytest

from test_drafting import NGRAM, assert_some_accepted_and_some_not

pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")


@pytest.mark.parametrize("name", ["switch", "shadow-residual"])
@pytest.mark.parametrize("mode", ["async", "sync", "drafting"])
def test_sampled_control_tokens(run, device, name, mode):
    arguments = {"async_scheduling": mode == "async", "num_gpu_blocks_override": 60}
    r = run(name, device, speculative_config=NGRAM if mode == "drafting" else None, **arguments)
    controls = [each["control_token"] for each in r.engine.description["adapters"][:2]]
    controls += r.engine.tokenize("<|base_reset|>")
    settings = {"temperature": 2, "seed": 1, "allowed_token_ids": [40, 41, *controls]}

    def prompt(length):
        ids = r.prompt(length, seed=length)
        ids[length // 3] = controls[length % 2]
        return ids

    results = r.generate([prompt(5 + 7 * i) for i in range(16)], 50, **settings)
    assert all({*controls} & {*each.outputs[0].token_ids} for each in results)
    assert r.dialects_of_resuming() == {r.expected_dialect()}
    if mode == "drafting":
        assert_some_accepted_and_some_not(r)

    # The only control token is in a chunk that is over, and then in a block that is not computed.
    trunk = [controls[0], *range(130)]
    [scored] = r.generate([trunk], 5, prompt_logprobs=0)
    rows = [row and {id: got.logprob for id, got in row.items()} for row in scored.prompt_logprobs]
    assert rows == r.engine.generate(trunk, 1, prompt_logprobs=0).prompt_logprobs
    [hit] = r.generate([[*trunk, 7]], 5)
    assert hit.num_cached_tokens == 128
