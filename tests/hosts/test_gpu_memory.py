"""Running out of device memory. These fill the GPU, so nothing else may run on it."""

from pathlib import Path

import pytest

import ferrule

pytestmark = pytest.mark.cuda

SHAPE = Path(__file__).parent.parent / "bench" / "shapes" / "small-hybrid"
PAGE = 2 << 20


def reply(quantize):
    options = {"cache_tokens": 2048, "max_context": 1024, "max_sequences": 2}
    with ferrule.load(SHAPE, "cuda", dummy_weights=True, quantize=quantize, **options) as model:
        return model.generate([1] * 600, 3, temperature=0, ignore_eos=True).token_ids


@pytest.mark.parametrize("quantize", [None, "q4_0"])
def test_every_shortage_is_an_error_that_leaks_nothing(quantize):
    import torch

    def free():
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    expected, before = reply(quantize), free()
    refusals, left = [], 2 * PAGE
    while True:
        ballast = torch.empty((before - left) // PAGE * PAGE, dtype=torch.uint8, device="cuda")
        try:
            assert reply(quantize) == expected
            break
        except ferrule.Error as error:
            refusals.append(str(error))
        finally:
            del ballast
            torch.cuda.empty_cache()  # or torch keeps the whole GPU from later tests
        assert free() >= before
        left += max(PAGE, left // 4)
    assert len(refusals) > 3
    assert [each for each in refusals if "memory" not in each] == []
