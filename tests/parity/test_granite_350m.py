"""The published Granite 4.0 350M: plain, and with random adapters from either composer."""

import gc
import itertools
import shutil
import subprocess
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import ferrule
import granite_models
import oracle

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "Name a river that flows through Vienna.\n<check>"}]


@pytest.fixture(scope="module")
def published():
    files = ["*.json", "*.jinja", "*.txt", "model.safetensors"]
    name = "ibm-granite/granite-4.0-350m"
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))


@pytest.fixture(scope="module")
def adapters(published, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    base = transformers.AutoModelForCausalLM.from_pretrained(published, dtype=torch.bfloat16)
    invocation = transformers.AutoTokenizer.from_pretrained(published).encode("<check>")
    settings = {
        "lora": {"rank": 16},
        "alora": {"rank": 8, "alora_invocation_tokens": invocation},
        "shadow": {"rank": 16, "cross_rank": 8},
    }
    return {
        name: granite_models.save_adapter(base, root / name, lora_alpha=4, **each)
        for name, each in settings.items()
    }


def chat_ids(folder, **arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"add_generation_prompt": True, "tokenize": False}
    return tokenizer.encode(tokenizer.apply_chat_template(QUESTION, **options, **arguments))


def assert_parity(folder, ids):
    (float32,), (bfloat16,) = (
        oracle.reference_logits(folder, [ids], dtype) for dtype in (torch.float32, torch.bfloat16)
    )
    gc.collect()
    with ferrule.load(folder, "cpu", "float32", cache_tokens=256) as model:
        logits = model.logits(ids)
        assert not model.description["warnings"]
    oracle.assert_float32_parity(logits, float32)
    with ferrule.load(folder, "cpu", cache_tokens=256) as model:
        oracle.assert_bfloat16_parity(model.logits(ids), float32, bfloat16)
    return logits


def test_plain(published):
    assert_parity(published, chat_ids(published))
    with ferrule.load(published, "cpu") as model:
        assert "Paris" in model.generate("The capital of France is", 4, temperature=0).text


@pytest.mark.parametrize("composer", ["upstream", "ours"])
@pytest.mark.parametrize("names", [["lora", "alora"], ["shadow"]], ids="+".join)
def test_composed(published, adapters, build_dir, tmp_path, composer, names):
    folders, output = [adapters[name] for name in names], tmp_path / "composed"
    if composer == "ours":
        words = ["compose", published, *folders, "--output", output, "--base-reset-token"]
        subprocess.run([build_dir / "bin" / "ferrule", *words], check=True)
    else:
        flag = "--base-reset-token"
        granite_models.compose_upstream_with_tokenizer(published, folders, output, flag)
    plain = chat_ids(published)
    reset = transformers.AutoTokenizer.from_pretrained(output).encode("<|base_reset|>")
    turns = [chat_ids(output, adapter_name=name) for name in names]
    assert plain not in turns
    logits = assert_parity(output, [*plain, *itertools.chain(*turns), *reset, *plain[1:]])
    with ferrule.load(published, "cpu", "float32", cache_tokens=256) as model:
        expected = model.logits(plain)
    np.testing.assert_array_equal(logits[: len(plain), : expected.shape[1]], expected)
    shutil.rmtree(output)
