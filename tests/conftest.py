"""Points the tests at a build: FERRULE_BUILD_DIR, or else build/dev."""

import ctypes
import functools
import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
BUILD_DIR = Path(os.environ.get("FERRULE_BUILD_DIR", ROOT / "build" / "dev")).resolve()
PACKAGE_PARENT = str(ROOT / "host-shims" / "python")

# Through the environment too, for the programs that tests start.
sys.path.insert(0, PACKAGE_PARENT)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [PACKAGE_PARENT, os.getenv("PYTHONPATH")]))
os.environ["FERRULE_LIBRARY"] = str(BUILD_DIR / "lib" / "libferrule.so")
os.environ.pop("FERRULE_PLUGIN_PATH", None)


@functools.cache
def why_no_cuda():
    """Asks the driver and not Ferrule, so that a broken backend fails instead of skipping."""
    if not (BUILD_DIR / "lib" / "libferrule-cuda.so").exists():
        return "the CUDA backend was not built"
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no CUDA driver"
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return "no CUDA device" if failed or count.value == 0 else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and why_no_cuda():
        pytest.skip(why_no_cuda())


def set_cuda_isa(isa):
    """For every model that this process opens."""
    from ferrule import _library, _model, _steps

    def open_model(folder, plugins, options, model):
        _library.open_model(folder, plugins, {"cuda_isa": isa, **options}, model)

    _model.open_model = _steps.open_model = open_model


def pytest_configure():
    if os.getenv("FERRULE_TEST_DEVICE") == "cuda" and why_no_cuda():
        raise pytest.UsageError(f"FERRULE_TEST_DEVICE is cuda, but: {why_no_cuda()}")
    if isa := os.getenv("FERRULE_TEST_CUDA_ISA"):
        set_cuda_isa(isa)


@pytest.fixture(scope="session")
def build_dir():
    return BUILD_DIR


def published(name):
    """The folder of a small published model, downloaded if need be."""
    import huggingface_hub

    files = ["config.json", "generation_config.json", "tokenizer*", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))


@pytest.fixture(scope="session")
def smollm2():
    return published("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2():
    return published("openai-community/gpt2")


@pytest.fixture(scope="session")
def distilgpt2():
    return published("distilbert/distilgpt2")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param
