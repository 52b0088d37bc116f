"""These tests need a real vLLM with Ferrule's entry points installed: see scripts/test-vllm."""

import contextlib
import os
import random

import pytest

import ferrule
import host_models
import vllm_models
from vllm_run import TEXT, Run

# vLLM's defaults report usage, and look for this machine's outward address.
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(FERRULE_VLLM="1", FERRULE_DEVICE="cpu")
# An engine in this process starts in a moment. The server's tests run it in its own.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


@pytest.fixture(autouse=True)
def find_plugins(build_dir, monkeypatch):
    monkeypatch.setenv("FERRULE_PLUGIN_PATH", host_models.plugin_path(build_dir))


@pytest.fixture(scope="session")
def folder_of(request, tmp_path_factory):
    """The folder of one of vllm_models.MODELS."""
    made = {}

    def find(name):
        if name not in made:
            made[name] = vllm_models.MODELS[name].make(request, tmp_path_factory.mktemp(name))
        return made[name]

    return find


@pytest.fixture
def start(monkeypatch):
    """Builds an LLM that takes token ids, and shuts it down after the test."""
    import vllm
    from vllm.platforms import current_platform

    # The platform would check token ids against the largest model of any earlier test.
    monkeypatch.setattr(type(current_platform), "_vocabulary", 0)

    def build(folder, **arguments):
        method = (arguments.get("speculative_config") or {}).get("method")
        if method == "ngram" and os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1":
            pytest.skip("vLLM itself refuses ngram with this runner; the other one's pass has it")
        defaults = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 1 << 28, "block_size": 16}
        given = {key: value for key, value in (defaults | arguments).items() if value is not None}
        llm = vllm.LLM(str(folder), **given)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        return llm

    with contextlib.ExitStack() as stack:
        yield build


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
            "additional_config": {"ferrule": {"exact": True, "draft_adapts": False}},
            **model.arguments,
            **arguments,
        }
        llm = start(folder, **arguments)
        described = vllm_models.described(llm)
        assert described["device"]["kind"] == device
        engine = ferrule.load(folder, device, described["dtype"], exact=True, cache_tokens=4096)
        engines.append(engine)
        allowed = {*range(described["vocabulary"])} - {
            each["id"] for each in described["refused_tokens"]
        }
        drawn = random.Random(0).choices(sorted(allowed), k=500)
        return Run(llm, engine, scheduled, engine.tokenize(TEXT) if model.downloads else drawn)

    yield begin
    for engine in engines:
        engine.close()
