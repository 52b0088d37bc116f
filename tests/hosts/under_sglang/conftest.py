"""Most tests here need SGLang, with Ferrule's entry points installed: see scripts/test-sglang."""

import contextlib
import functools
import importlib.util
import os
from pathlib import Path

import pytest

import ferrule
import host_models
import sglang_models
import sglang_server

HAS_SGLANG = importlib.util.find_spec("sglang") is not None
if HAS_SGLANG:
    # SGLang's defaults look for this machine's outward address, and ask the hub about each model.
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(HF_HUB_OFFLINE="1", DO_NOT_TRACK="1")
    os.environ.update(SGLANG_PLATFORM="ferrule", CUDA_VISIBLE_DEVICES="")


@pytest.fixture(scope="module")
def plugins(build_dir):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRULE_PLUGIN_PATH", host_models.plugin_path(build_dir))
        yield


@pytest.fixture(scope="module")
def sglang(plugins):
    """Every test that runs SGLang asks for this first."""
    if not HAS_SGLANG:
        pytest.skip("needs SGLang: run scripts/test-sglang")
    if Path("/proc/net/route").read_text().splitlines()[1:]:
        pytest.fail("SGLang listens on every interface: run scripts/test-sglang, which hides them")


@pytest.fixture(scope="session")
def folder_of(request, tmp_path_factory):
    """The folder of one of sglang_models.MODELS."""
    return functools.cache(
        lambda name: sglang_models.MODELS[name].make(request, tmp_path_factory.mktemp(name))
    )


@pytest.fixture
def serve(sglang, folder_of, tmp_path):
    """Starts a server, and Ferrule's engine for the same model."""

    def start(name, *flags, **options):
        folder = folder_of(name)
        engine = stack.enter_context(ferrule.load(folder, "cpu", threads=1, cache_tokens=4096))
        if not sglang_models.MODELS[name].downloads:
            flags += ("--skip-tokenizer-init",)
        server = sglang_server.forked(folder, engine, tmp_path / "log", flags, options)
        return stack.enter_context(server)

    with contextlib.ExitStack() as stack:
        yield start
