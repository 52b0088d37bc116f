"""The whole Qwen3-8B shape on CUDA against transformers, with random weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ferrule
import oracle

pytestmark = pytest.mark.cuda

SHAPE = Path(__file__).parent.parent / "bench" / "shapes" / "qwen3-8b"
NEEDED_BYTES = 60e9
IDS = oracle.random_ids(600, 151936)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    if torch.cuda.mem_get_info()[1] < NEEDED_BYTES:
        pytest.skip("the float32 oracle needs a GPU of 60 GB")
    folder = tmp_path_factory.mktemp("full-size")
    settings = json.loads((SHAPE / "config.json").read_text())
    oracle.random_model(device="cuda", **settings).bfloat16().save_pretrained(folder)
    references = []
    for dtype in (torch.float32, torch.bfloat16):
        references += oracle.reference_logits(folder, [IDS], dtype, "cuda")
        torch.cuda.empty_cache()
    yield folder, *references
    shutil.rmtree(folder)


def logits(folder, **options):
    with ferrule.load(folder, device="cuda", cache_tokens=2048, **options) as model:
        return model.logits(IDS)


def test_float32(checkpoint):
    folder, float32, _ = checkpoint
    oracle.assert_float32_parity(logits(folder, dtype="float32"), float32)


@pytest.mark.parametrize("rows", [4, 32, 8192])
def test_bfloat16(checkpoint, rows):
    folder, float32, bfloat16 = checkpoint
    oracle.assert_bfloat16_parity(logits(folder, max_batch_tokens=rows), float32, bfloat16)


def test_exact_mode_gives_the_same_bits_whole_and_by_single_tokens(checkpoint):
    folder, float32, bfloat16 = checkpoint
    whole = logits(folder, exact=True)
    oracle.assert_bfloat16_parity(whole, float32, bfloat16)
    np.testing.assert_array_equal(logits(folder, exact=True, max_batch_tokens=1), whole)


def test_two_models_that_each_fill_the_gpu_open_one_after_the_other():
    free_before, total = torch.cuda.mem_get_info()
    for _ in range(2):
        with ferrule.load(SHAPE, device="cuda", dummy_weights=True, memory_fraction=0.85) as model:
            assert free_before - torch.cuda.mem_get_info()[0] > 0.84 * total
            assert len(model.generate(IDS, max_tokens=4, ignore_eos=True).token_ids) == 4
            with pytest.raises(ferrule.Error, match="GB"):
                ferrule.load(SHAPE, device="cuda", dummy_weights=True, memory_fraction=0.85)
    assert free_before - torch.cuda.mem_get_info()[0] < 0.01 * total
