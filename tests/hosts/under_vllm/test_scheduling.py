"""vLLM's scheduler and block ids give the tokens of Ferrule's own engine."""

import random

import pytest

import vllm_models
from vllm_run import GREEDY

vllm = pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")


def blocks_for_a_tight_pool(name):
    """Room to admit all 32 requests, but not to finish them."""
    blocks = {"windows": 130, "gemma-e2b": 130, "gemma-26b": 130, "overridden-groups": 220}
    blocks |= {"nemotron-h": 170, "qwen3.5": 170, "no-attention": 36}
    return blocks.get(name, 80)


@pytest.mark.parametrize(("name", "device"), [*vllm_models.on_each_device()])
def test_concurrency_preemption_and_prefix_hits(run, name, device):
    r = run(name, device, num_gpu_blocks_override=blocks_for_a_tight_pool(name))

    r.generate([r.prompt(5 + i % 9, seed=i) for i in range(32)], max_tokens=44)
    assert max(len(step.num_scheduled_tokens) for step in r.scheduled) == 32
    assert r.preemptions() > 0
    assert r.dialects_of_resuming() == {r.expected_dialect()}

    # Longer than a step, so it is chunked.
    trunk = r.prompt(105, seed=100)
    [first] = r.generate([trunk], max_tokens=40)

    turn = trunk + list(first.outputs[0].token_ids) + r.prompt(7, seed=101)
    [second] = r.generate([turn], max_tokens=8)
    # Later releases keep windows and states only where a prompt ends, or has been seen to fork.
    groups = r.engine.description["cache_groups"]
    is_sparse = any(group["kind"] in ("window", "recurrent") for group in groups)
    assert second.num_cached_tokens >= (96 if is_sparse else 128)
    if is_sparse:
        r.generate([trunk[:70] + r.prompt(9, seed=102)], max_tokens=1)

    forks = r.generate([trunk[:70] + r.prompt(9, seed=i) for i in range(3)], max_tokens=8)
    assert [fork.num_cached_tokens for fork in forks] == [64] * 3


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_sampling_survives_preemption(run, device, async_scheduling):
    r = run("windows", device, num_gpu_blocks_override=90, async_scheduling=async_scheduling)
    prompts = [r.prompt(10 + 3 * i, seed=i) for i in range(24)]
    penalties = {"frequency_penalty": 0.7, "presence_penalty": 0.3, "repetition_penalty": 1.3}
    r.generate(prompts, 60, temperature=0.9, seed=11, logprobs=3, **penalties)
    assert r.preemptions() > 0
    assert r.llm.llm_engine.vllm_config.scheduler_config.async_scheduling == async_scheduling


def test_prompt_logprobs_across_chunks_and_preemptions(run, device):
    r = run("windows", device, num_gpu_blocks_override=50)
    prompts = [
        r.prompt(length, seed=length) for length in (1, 2, 30, 99, 100, 101, 150, 65, 66, 40)
    ]
    results = r.generate(prompts, 40, prompt_logprobs=2)
    assert r.preemptions() > 0
    for result, prompt in zip(results, prompts, strict=True):
        expected = r.engine.generate(prompt, 1, prompt_logprobs=2).prompt_logprobs
        rows = result.prompt_logprobs
        assert [row and {id: got.logprob for id, got in row.items()} for row in rows] == expected


@pytest.mark.parametrize(
    "arguments",
    [
        {"block_size": 1},
        {"block_size": 40},
        {"enable_prefix_caching": False},
        {"disable_hybrid_kv_cache_manager": True},
        {"enable_chunked_prefill": False, "max_num_batched_tokens": 192},
        {"max_model_len": -1, "num_gpu_blocks_override": 24},
    ],
    ids=str,
)
def test_other_schedules(run, arguments):
    r = run("windows", "cpu", **arguments)
    r.generate([r.prompt(length, seed=0) for length in (3, 50, 120, 120)], max_tokens=30)


def test_a_reset_that_preempts_running_requests(run):
    r = run("windows", "cpu")
    prompts = [r.prompt(20, seed=i) for i in range(4)]
    engine = r.llm.llm_engine
    for i, prompt in enumerate(prompts):
        params = vllm.SamplingParams(max_tokens=30, **GREEDY)
        engine.add_request(str(i), {"prompt_token_ids": prompt}, params)
    outputs, steps = {}, 0
    while engine.has_unfinished_requests():
        outputs |= {each.request_id: list(each.outputs[0].token_ids) for each in engine.step()}
        if (steps := steps + 1) in (5, 12):
            assert r.llm.reset_prefix_cache(reset_running_requests=True)
    assert r.dialects_of_resuming() == {r.expected_dialect()}
    expected = r.engine.generate(prompts, 30, **GREEDY)
    assert [outputs[str(i)] for i in range(4)] == [each.token_ids for each in expected]


def test_arrivals_aborts_and_stops_under_priority_scheduling(run):
    """Each can befall a request while a token of its own is still being sampled."""
    r = run("windows", "cpu", num_gpu_blocks_override=22, scheduling_policy="priority")
    engine, chance = r.llm.llm_engine, random.Random(1)
    arrivals, expected, finished, aborted = list(range(60)), {}, 0, 0
    while arrivals or expected:
        if arrivals and chance.random() < 0.3:
            seed = arrivals.pop()
            prompt = r.prompt(120, seed % 3)[: chance.choice([1, 16, 17, 50, 120])]
            settings = {"temperature": 1, "seed": seed, "max_tokens": 70, "ignore_eos": True}
            settings["frequency_penalty"] = chance.choice([0, 0, 0.5])
            tokens = r.engine.generate(prompt, top_k=0, top_p=1, **settings).token_ids
            stop = chance.choice(tokens)
            expected[str(seed)] = tokens[: tokens.index(stop) + 1]
            params = vllm.SamplingParams(stop_token_ids=[stop], **settings)
            inputs = {"prompt_token_ids": prompt}
            engine.add_request(str(seed), inputs, params, priority=chance.randrange(4))
        if expected and chance.random() < 0.03:
            name = chance.choice(list(expected))
            engine.abort_request([name])
            del expected[name]
            aborted += 1
        for result in engine.step() if expected else ():
            if result.finished:
                assert list(result.outputs[0].token_ids) == expected.pop(result.request_id)
                finished += 1
    assert finished > aborted > 0
    assert r.preemptions() > 0
