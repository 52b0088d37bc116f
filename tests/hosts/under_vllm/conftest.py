"""These tests need a real vLLM with Ferrule's entry points installed: see scripts/test-vllm."""

import contextlib
import os

import pytest

import vllm_models

# vLLM's defaults report usage, and look for this machine's outward address.
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(FERRULE_VLLM="1", FERRULE_DEVICE="cpu")
# An engine in this process starts in a moment. The server's tests run it in its own.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


@pytest.fixture(autouse=True)
def find_plugins(build_dir, monkeypatch):
    monkeypatch.setenv("FERRULE_PLUGIN_PATH", vllm_models.plugin_path(build_dir))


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
        defaults = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 1 << 28, "block_size": 16}
        given = {key: value for key, value in (defaults | arguments).items() if value is not None}
        llm = vllm.LLM(str(folder), **given)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        return llm

    with contextlib.ExitStack() as stack:
        yield build
