"""These tests need the server in nvidia-pytriton: see scripts/test-triton."""

import subprocess

import pytest

import ferrule

pytest.register_assert_rewrite("triton_server")

ON_CPU = {"device": "cpu", "threads": 1}


@pytest.fixture(scope="session")
def backends(build_dir):
    command = [build_dir / "bin" / "ferrule", "path", "triton-backends"]
    return subprocess.check_output(command, text=True).rstrip("\n")


@pytest.fixture(scope="session")
def server(backends, tmp_path_factory):
    """Shared by the tests, which load and unload its models."""
    from triton_server import Server

    flags = ["--model-control-mode=explicit"]
    with Server(tmp_path_factory.mktemp("triton")).running(backends, *flags) as running:
        yield running


@pytest.fixture
def serve(server):
    """Loads a model for this test alone, and returns its name."""
    yield lambda settings, config="": server.load("scratch", settings, config)
    server.remove("scratch")


@pytest.fixture(scope="session")
def qwen3_5(smollm2, tmp_path_factory):
    import triton_models

    return triton_models.save_qwen3_5(tmp_path_factory.mktemp("qwen"), smollm2 / "tokenizer.json")


@pytest.fixture(scope="session")
def tiny_settings(qwen3_5):
    return {"model": qwen3_5, **ON_CPU}


@pytest.fixture(scope="session")
def tiny(server, tiny_settings):
    return server.load("tiny", tiny_settings)


@pytest.fixture(scope="session")
def tiny_engine(tiny_settings):
    with ferrule.load(**tiny_settings) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def smol(server, smollm2):
    return server.load("smol", {"model": smollm2, **ON_CPU})
