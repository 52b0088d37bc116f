"""The binding of the step API that host shims share."""

import pytest

import ferrule
from ferrule._abi import FR_ROW_LOGPROBS
from ferrule._steps import SAMPLE_ROW, StepModel

IDS = list(range(30, 42))


@pytest.fixture
def stepper(config_only, device):
    model = StepModel(str(config_only), {"device": device, "dummy_weights": True, "exact": True})
    model.allocate_cache(8, arenas=[0], block_sizes=[8])
    yield model
    model.close()


def last_logprob(model, blocks, start):
    row = model.tables.take_row()
    model.tables.append(row, 0, blocks)
    step = model.forward(IDS[start:], [start], [len(IDS) - start], [1], [row])
    model.sample(step, SAMPLE_ROW.pack(0, 0, 0, 0, 0, FR_ROW_LOGPROBS, 0, 0))
    logprob = model.wait(step).logprobs[0]
    model.release(step)
    return logprob


def test_a_copied_block_continues_its_sequence(stepper):
    whole = last_logprob(stepper, [3, 5], start=0)
    assert last_logprob(stepper, [3, 6], start=11) != whole
    stepper.copy_blocks([(5, 6)])
    assert last_logprob(stepper, [3, 6], start=11) == whole


def test_bad_blocks_are_errors(stepper):
    with pytest.raises(ferrule.Error, match="block id 8"):
        last_logprob(stepper, [1, 8], start=0)
    with pytest.raises(RuntimeError, match="more blocks"):
        last_logprob(stepper, [1] * 200, start=0)
