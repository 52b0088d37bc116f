"""vLLM's scheduler and block ids give the tokens of Ferrule's own engine."""

import os
import random

import pytest

import ferrule
import vllm_models

vllm = pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")

GREEDY = {"temperature": 0, "ignore_eos": True}
TEXT = """Rivers carry sand from the mountains to the sea, and the sea gives it back as beaches. A
baker who rises at four has sold most of her bread by nine. The first trains frightened horses, but
within twenty years every town wanted a station. To find the area of a triangle, multiply its base
by its height and halve the result. My grandfather kept bees, and said that they knew his voice. In
winter the lake freezes so hard that trucks can cross it. She opened the letter twice before she
understood what it asked of her. Copper conducts heat well, which is why cooks still prize it."""


class Run:
    """One model under vLLM and in Ferrule's engine, and a record of what vLLM scheduled."""

    def __init__(self, llm, engine, scheduled, material):
        self.llm, self.engine, self.scheduled, self.material = llm, engine, scheduled, material

    def prompt(self, length, seed):
        first = random.Random(seed).randrange(len(self.material) - length)
        return self.material[first : first + length]

    def generate(self, prompts, max_tokens, **settings):
        """Checks every token, and the bits of its log-probability."""
        settings = GREEDY | {"logprobs": 0, "max_tokens": max_tokens} | settings
        self.scheduled.clear()
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = self.llm.generate(inputs, vllm.SamplingParams(**settings), use_tqdm=False)
        expected = self.engine.generate(prompts, top_k=0, top_p=1, **settings)
        for result, reference in zip(results, expected, strict=True):
            output = result.outputs[0]
            assert list(output.token_ids) == reference.token_ids
            logprobs = [{id: got.logprob for id, got in row.items()} for row in output.logprobs]
            assert logprobs == reference.logprobs
        return results

    def preemptions(self):
        metrics = self.llm.get_metrics()
        return sum(each.value for each in metrics if each.name == "vllm:num_preemptions")

    def dialects_of_resuming(self):
        admitted = [new.req_id for step in self.scheduled for new in step.scheduled_new_reqs]
        seen = {"as new"} if len(admitted) > len(set(admitted)) else set()
        for step in self.scheduled:
            if getattr(step.scheduled_cached_reqs, "resumed_req_ids", None):
                seen.add("as resumed")
        return seen


@pytest.fixture
def run(start, folder_of, monkeypatch):
    from ferrule.vllm.worker import FerruleWorker

    scheduled, engines = [], []
    execute = FerruleWorker.execute_model
    monkeypatch.setattr(
        FerruleWorker, "execute_model", lambda self, s: scheduled.append(s) or execute(self, s)
    )

    def begin(name, device, **arguments):
        monkeypatch.setenv("FERRULE_DEVICE", device)
        folder, model = folder_of(name), vllm_models.MODELS[name]
        arguments = {
            "max_model_len": 192,
            "max_num_seqs": 32,
            "max_num_batched_tokens": 100,
            "disable_log_stats": False,
            "additional_config": {"ferrule": {"exact": True}},
            **model.arguments,
            **arguments,
        }
        llm = start(folder, **arguments)
        described = vllm_models.described(llm)
        assert described["device"]["kind"] == device
        engine = ferrule.load(folder, device, described["dtype"], exact=True, cache_tokens=4096)
        engines.append(engine)
        drawn = random.Random(0).choices(range(described["vocabulary"]), k=500)
        return Run(llm, engine, scheduled, engine.tokenize(TEXT) if model.downloads else drawn)

    yield begin
    for engine in engines:
        engine.close()


def expected_dialect():
    return "as resumed" if os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "0" else "as new"


def blocks_for_a_tight_pool(name):
    """Room to admit all 32 requests, but not to finish them."""
    return {"windows": 130, "overridden-groups": 220}.get(name, 80)


@pytest.mark.parametrize(("name", "device"), [*vllm_models.on_each_device()])
def test_concurrency_preemption_and_prefix_hits(run, name, device):
    r = run(name, device, num_gpu_blocks_override=blocks_for_a_tight_pool(name))

    r.generate([r.prompt(5 + i % 9, seed=i) for i in range(32)], max_tokens=44)
    assert max(len(step.num_scheduled_tokens) for step in r.scheduled) == 32
    assert r.preemptions() > 0
    assert r.dialects_of_resuming() == {expected_dialect()}

    # Longer than a step, so it is chunked.
    trunk = r.prompt(105, seed=100)
    [first] = r.generate([trunk], max_tokens=40)

    turn = trunk + list(first.outputs[0].token_ids) + r.prompt(7, seed=101)
    [second] = r.generate([turn], max_tokens=8)
    # Later releases keep a window's blocks only where a prompt ends, or has been seen to fork.
    has_window = any(group["window"] for group in r.engine.description["cache_groups"])
    assert second.num_cached_tokens >= (96 if has_window else 128)
    if has_window:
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
    assert r.dialects_of_resuming() == {expected_dialect()}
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
