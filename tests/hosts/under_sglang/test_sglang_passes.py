"""A host's batch, cut into steps, gives the engine's logits. This needs no SGLang."""

import itertools
import random

import numpy as np
import pytest

import ferrule
from ferrule._steps import StepModel
from ferrule.sglang import cache
from ferrule.sglang.passes import Pass

PAGE, PAGES_EACH = 4, 16


@pytest.fixture(scope="module")
def engine(folder_of):
    with ferrule.load(folder_of("tiny"), "cpu", cache_tokens=512) as loaded:
        yield loaded


@pytest.fixture
def model(folder_of):
    limits = {"max_batch_tokens": 12, "max_sequences": 3, "max_outputs": 5}
    loaded = StepModel(str(folder_of("tiny")), {"device": "cpu", "poison_cache": True} | limits)
    yield loaded
    loaded.close()


def start_pass(model, sequences, starts, ends, pages):
    described = model.describe()
    sizes = described["limits"] | {"vocabulary": described["vocabulary"]}
    spans = list(zip(sequences, starts, ends, strict=True))
    tokens = [token for ids, start, end in spans for token in ids[start:end]]
    return Pass(model, sizes, tokens, [end - start for _, start, end in spans], ends, pages)


@pytest.mark.parametrize("share", [0, 0.1, 0.6, 1])
def test_any_rows_asked_for_in_any_parts(model, engine, share):
    draw = random.Random(0)
    assert cache.allocate(model, PAGE, 7 * PAGES_EACH * PAGE + 3, 7) == 7 * PAGES_EACH * PAGE
    pages = np.random.default_rng(0).permutation(7 * PAGES_EACH).reshape(7, -1) + 1
    sequences = [draw.choices(range(311), k=PAGES_EACH * PAGE) for _ in pages]
    references = [engine.logits(ids) for ids in sequences]

    starts = [0] * 7
    for turn in range(4):
        ends = [start + draw.choice([1, 1, 2, 7, 16]) for start in starts]
        spans = zip(references, starts, ends, strict=True)
        expected = np.concatenate([logits[start:end] for logits, start, end in spans])
        # The last turn reads all that the others have left in the cache.
        rows = [row for row in range(len(expected)) if turn == 3 or draw.random() < share]
        cuts = sorted([0, len(rows), *draw.choices(range(len(rows) + 1), k=2)])

        batch = start_pass(model, sequences, starts, ends, pages)
        parts = [batch.logits(rows[first:end]) for first, end in itertools.pairwise(cuts)]
        batch.finish()
        assert np.array_equal(np.concatenate(parts), expected[rows])
        starts = ends
    assert model.statistics()["rows"] == sum(starts)


def test_rows_out_of_order(model):
    cache.allocate(model, PAGE, 64, 1)
    batch = start_pass(model, [[5, 6, 7]], [0], [3], np.array([[1]]))
    batch.logits([1])
    with pytest.raises(RuntimeError, match="out of order"):
        batch.logits([1, 2])


def test_the_default_cache_is_what_the_running_requests_can_fill(model):
    assert cache.allocate(model, 16, None, 3) == 3 * (512 + 16)


def test_a_cache_of_less_than_a_page(model):
    with pytest.raises(ferrule.Error, match="--max-total-tokens 15 is less than a page of 16"):
        cache.allocate(model, 16, 15, 3)


def test_a_memory_fraction_bounds_the_cache(folder_of, caplog):
    model = StepModel(str(folder_of("tiny")), {"device": "cpu", "memory_fraction": 0.002})
    tokens = cache.allocate(model, 16, 10**9, 3)
    described = model.describe()
    model.close()
    assert f"only {tokens} fit" in caplog.text
    assert 0.0018 < sum(described["memory"].values()) / described["device"]["total_bytes"] <= 0.002
