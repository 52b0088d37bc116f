"""vLLM's LoRA requests give what Ferrule's engine gives with the same folders."""

import shutil

import pytest

import ferrule
from test_drafting import CORNERED, NGRAM
from vllm_adapters import save_adapter
from vllm_models import described
from vllm_run import GREEDY

vllm = pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")

INVOCATION = [300, 301, 302]
ALORA = {"alora_invocation_tokens": INVOCATION}


@pytest.fixture
def lora(folder_of, tmp_path):
    """Writes an adapter for the model "windows", and returns a request for it."""
    from vllm.lora.request import LoRARequest

    def write(name, number, folder=None, **options):
        path = save_adapter(folder_of("windows"), tmp_path / (folder or name), **options)
        return LoRARequest(name, number, str(path))

    return write


def loaded_count(llm):
    return len(described(llm)["adapters"])


@pytest.mark.parametrize("drafter", [None, NGRAM], ids=["async", "drafting"])
def test_mixed_batches_under_preemption(run, lora, device, drafter):
    arguments = {"max_loras": 2, "max_lora_rank": 8, "num_gpu_blocks_override": 50}
    arguments["max_num_seqs"] = 24  # with LoRA, vLLM wants room in a step for all their drafts
    r = run("windows", device, enable_lora=True, speculative_config=drafter, **arguments)
    kinds = [None, lora("plain", 1), lora("activated", 2, **ALORA), lora("wide", 3, rank=24)]
    prompts = [r.prompt(9 + 20 * i, i) + INVOCATION + [5] for i in range(6) for _ in kinds]
    results = r.generate(prompts, 40, kinds * 6, **CORNERED)
    assert len({each.outputs[0].cumulative_logprob for each in results}) == len(prompts)
    assert r.dialects_of_resuming() == {r.expected_dialect()}
    r.generate(prompts[-4:], 2, kinds, prompt_logprobs=1)


def test_no_stale_weights_or_blocks(run, lora):
    r = run("windows", "cpu", enable_lora=True)
    prompt = r.prompt(70, seed=0)

    def cached(request, ids=prompt):
        return r.generate([ids], 4, [request])[0].num_cached_tokens

    first = lora("tuned", 1)
    assert [cached(None), cached(first), cached(first)] == [0, 0, 64]
    assert cached(lora("tuned", 1, seed="written over")) == 0
    assert cached(lora("tuned", 1, seed="written over", lora_alpha=3)) == 0
    assert cached(lora("tuned", 2, folder="elsewhere")) == 0
    assert cached(lora("tuned", 1)) == 64  # the first weights again

    # In the second turn, the first invocation and what follows it are the base model's.
    activated = lora("activated", 3, **ALORA)
    turn = prompt[:10] + INVOCATION + prompt
    assert [cached(activated, turn), cached(activated, turn)] == [0, 64]
    assert cached(activated, turn + INVOCATION) == 0


def test_a_request_keeps_the_weights_that_it_arrived_with(run, lora):
    r = run("windows", "cpu", enable_lora=True)
    engine, prompt, expected = r.llm.llm_engine, r.prompt(40, seed=0), {}
    for name in ("old", "newer", "newest"):
        request = lora("tuned", 1, seed=name)
        r.engine.load_adapter(name, request.lora_path)
        expected[name] = r.engine.generate(prompt, 20, adapter=name, **GREEDY).token_ids
        params = vllm.SamplingParams(max_tokens=20, **GREEDY)
        engine.add_request(name, {"prompt_token_ids": prompt}, params, lora_request=request)
        engine.step()
    shutil.rmtree(request.lora_path)
    assert engine.remove_lora(1)
    assert r.llm.reset_prefix_cache(reset_running_requests=True)
    assert {name: list(each.token_ids) for name, each in finish(engine).items()} == expected
    assert len({*map(tuple, expected.values())}) == 3


def finish(engine):
    outputs = {}
    while engine.has_unfinished_requests():
        outputs |= {each.request_id: each.outputs[0] for each in engine.step()}
    return outputs


def test_max_cpu_loras_and_the_engines_calls(run, lora):
    r = run("windows", "cpu", enable_lora=True, max_cpu_loras=2)
    engine = r.llm.llm_engine
    assert engine.add_lora(lora("kept", 1))
    assert [engine.pin_lora(1), engine.pin_lora(9)] == [True, False]
    for number in range(2, 7):
        engine.add_lora(lora(f"passing-{number}", number))
    assert (engine.list_loras(), loaded_count(r.llm)) == ({1, 5, 6}, 3)
    assert [engine.remove_lora(1), engine.remove_lora(1)] == [True, False]
    assert (engine.list_loras(), loaded_count(r.llm)) == ({5, 6}, 2)
    for number in range(2, 7):
        r.generate([[4, 5, 6]], 3, [lora(f"passing-{number}", number)])
    assert loaded_count(r.llm) <= 3  # the last request may still hold its own


def test_a_bad_request_fails_alone(run, lora):
    from vllm.exceptions import VLLMValidationError

    r = run("windows", "cpu", enable_lora=True)
    engine, gone = r.llm.llm_engine, lora("gone", 1)
    shutil.rmtree(gone.lora_path)
    for request, named in [
        (gone, "gone: it is not a folder"),
        (lora("dora", 2, use_dora=True), "use_dora"),
        (lora("activated", 3, **ALORA), "'activated' starts at its invocation"),
    ]:
        with pytest.raises(VLLMValidationError, match=named):
            r.llm.generate({"prompt_token_ids": [4, 5]}, lora_request=request)
    with pytest.raises(ferrule.Error, match="use_dora"):
        engine.add_lora(lora("dora", 2, use_dora=True))

    # One that goes bad after the front end has passed it.
    params = vllm.SamplingParams(max_tokens=5, **GREEDY)
    passed = engine.input_processor.process_inputs(
        "late", {"prompt_token_ids": [4, 5]}, params, ("generate",), lora_request=lora("late", 4)
    )
    lora("late", 4, use_dora=True)
    engine.add_request("late", passed, params)
    failed = finish(engine)["late"]
    assert (failed.finish_reason, list(failed.token_ids)) == ("error", [])
    assert "use_dora" in failed.stop_reason
    r.generate([[4, 5]], 5, [lora("late", 4)])
