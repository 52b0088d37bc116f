"""Sleep, wake and new weights through vLLM's own calls, against Ferrule's engine."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import ferrule
from vllm_run import GREEDY

vllm = pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")


@pytest.fixture
def altered(folder_of, tmp_path):
    def copy_of(name):
        folder = shutil.copytree(folder_of(name), tmp_path / "altered")
        torch.manual_seed(1)
        tensors = {
            key: (old * (1 + 0.3 * torch.randn(old.shape))).to(old.dtype)
            for key, old in load_file(folder_of(name) / "model.safetensors").items()
        }
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return folder, tensors

    return copy_of


@pytest.mark.parametrize("name", ["tiny", "nemotron-h"])
def test_no_block_outlives_a_change(run, altered, folder_of, device, name):
    both = run(name, device, enable_sleep_mode=True, enable_prefix_caching=True)
    llm, prompt = both.llm, both.prompt(150, 0)
    folder, tensors = altered(name)

    def sleep():
        llm.sleep(level=1)
        llm.wake_up()

    def sleep_deeply():
        llm.sleep(level=2)
        llm.wake_up(["weights"])
        llm.collective_rpc("reload_weights")
        llm.wake_up(["kv_cache"])

    def reload(**arguments):
        return lambda: llm.collective_rpc("reload_weights", kwargs=arguments)

    def send_singly():
        for pair in tensors.items():
            llm.apply_model(lambda model, pair=pair: model.load_weights([pair]))

    original = load_file(folder_of(name) / "model.safetensors")
    changes = [
        (sleep, None),
        (reload(weights_path=str(folder)), folder),
        (reload(weights_iterator=iter(original.items())), None),
        (send_singly, folder),
        (sleep_deeply, None),
    ]
    both.generate([prompt], 4)
    for change, weights in changes:
        assert both.generate([prompt], 4)[0].num_cached_tokens > 0
        change()
        both.engine.reload(weights)
        assert both.generate([prompt], 4)[0].num_cached_tokens == 0


def test_a_running_request_is_computed_again(run, altered, device):
    both = run("tiny", device, enable_prefix_caching=True)
    folder, _ = altered("tiny")
    engine, prompt = both.llm.llm_engine, both.prompt(70, 0)
    params = vllm.SamplingParams(max_tokens=40, **GREEDY)
    engine.add_request("running", {"prompt_token_ids": prompt}, params)
    for _ in range(5):
        engine.step()
    both.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    tokens = list(outputs[-1].outputs[0].token_ids)
    both.engine.reload(folder)
    assert tokens[10:] == both.reference(prompt + tokens[:10], max_tokens=30, **GREEDY).token_ids
    both.generate([prompt], 4)


def test_an_engine_in_a_process_of_its_own(start, altered, folder_of, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    folder, _ = altered("tiny")
    llm = start(folder_of("tiny"), max_model_len=128, enable_prefix_caching=True)
    prompt, params = [*range(70)], vllm.SamplingParams(max_tokens=12, **GREEDY)

    def generate():
        (result,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        return list(result.outputs[0].token_ids), result.num_cached_tokens

    before = generate()
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    with ferrule.load(folder, "cpu") as model:
        assert generate() == (model.generate(prompt, 12, **GREEDY).token_ids, 0) != before
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("reload_weights")
    assert generate() == before


def test_refusals(run, device):
    both = run("tiny", device)
    with pytest.raises(ferrule.Error, match="only in a checkpoint's format"):
        both.llm.collective_rpc("reload_weights", args=([], None, False))
    with pytest.raises(ferrule.Error, match="no weight named nothing"):
        both.llm.collective_rpc("reload_weights", args=([("nothing", torch.ones(1))],))
    both.generate([both.prompt(20, 0)], 2)
    both.llm.sleep(level=2)
    both.llm.wake_up()
    with pytest.raises(ferrule.Error, match=r"missing \d+ weights.*embed_tokens"):
        both.generate([both.prompt(20, 0)], 2)
