"""However the engine schedules a model with recurrent state, its bits stay the same."""

import contextlib
import json
import random

import numpy as np
import pytest

import eagle3_heads
import ferrule
import hybrid_models
import oracle
import qwen3_5_models

VOCABULARY, DRAFTS, SPACING = hybrid_models.VOCABULARY, 4, 32
PROMPTS = [[i, *oracle.random_ids(length, VOCABULARY)] for i, length in enumerate((0, 9, 40, 150))]
SEEDED = {"temperature": 0.9, "seed": 3, "ignore_eos": True, "logprobs": 2}
MODELS = {
    "nemotron": hybrid_models.random_nemotron,
    "no attention": lambda: hybrid_models.random_nemotron(hybrid_override_pattern="M-M"),
    "granite": hybrid_models.random_granite,
    "qwen3.5": lambda: qwen3_5_models.random_dense(vocab_size=VOCABULARY),
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    made = tmp_path_factory.mktemp("hybrid")
    MODELS[request.param]().bfloat16().save_pretrained(made)
    return made


@pytest.fixture
def load(folder, device, build_dir):
    def open_model(**options):
        plugins = [build_dir / "lib" / "test-plugins" / "scripted.so"]
        defaults = {"device": device, "exact": True, "plugins": plugins, "max_context": 500}
        defaults |= {"cache_tokens": 2048, "max_sequences": 8}
        return stack.enter_context(ferrule.load(folder, **defaults | options))

    with contextlib.ExitStack() as stack:
        yield open_model


def outcomes(results):
    return [(each.token_ids, each.logprobs, each.prompt_logprobs) for each in results]


def assert_nothing_is_held(model):
    statistics = model.statistics()
    assert (statistics["states_used"], statistics["blocks_used"]) == (0, 0)


def scripted(results, right):
    texts = [prompt + result.token_ids for prompt, result in zip(PROMPTS, results, strict=True)]
    config = {"texts": texts, "right": right}
    return {"draft": "scripted", "draft_config": config, "draft_tokens": DRAFTS}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_whole_chunked_and_batched(load, dtype):
    whole = load(dtype=dtype, max_outputs=256)
    logits = whole.logits(PROMPTS[3])
    alone = [whole.generate(prompt, 20, prompt_logprobs=1, **SEEDED) for prompt in PROMPTS]
    for tokens in (1, 2, 7, 64, 512):
        model = load(dtype=dtype, max_batch_tokens=tokens, max_sequences=min(tokens, 8))
        np.testing.assert_array_equal(model.logits(PROMPTS[3]), logits)
        assert outcomes(model.generate(PROMPTS, 20, prompt_logprobs=1, **SEEDED)) == outcomes(alone)
        assert_nothing_is_held(model)


@pytest.mark.parametrize("right", range(DRAFTS + 1))
def test_a_drafter_that_is_wrong_at_each_position(load, right):
    rounds = 40
    length = 1 + rounds * (right + 1)
    plain = load()
    expected = plain.generate(PROMPTS, length, **SEEDED)
    model = load(**scripted(expected, [right]))
    results = model.generate(PROMPTS, length, **SEEDED)
    assert outcomes(results) == outcomes(expected)
    assert [each.accepted_drafts for each in results] == [rounds * right] * len(PROMPTS)

    # The snapshots that accepted drafts left are right too.
    turns = [[*p, *each.token_ids, 5, 6] for p, each in zip(PROMPTS, results, strict=True)]
    warm = model.generate(turns, 5, **SEEDED)
    assert outcomes(warm) == outcomes(load(prefix_cache=False).generate(turns, 5, **SEEDED))
    assert all(
        len(turn) - w.cached_tokens <= SPACING + 3 for turn, w in zip(turns, warm, strict=True)
    )
    assert_nothing_is_held(model)


def test_an_eagle3_head(load, folder, tmp_path):
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    head = eagle3_heads.write_head(tmp_path, width, VOCABULARY, [40, 41], eagle_config=taps)
    settings = SEEDED | {"logit_bias": {40: 100, 41: 100}, "frequency_penalty": 0.1}
    plain, model = load(prefix_cache=False), load(draft=head, draft_tokens=3)
    results = model.generate(PROMPTS, 60, **settings)
    assert outcomes(results) == outcomes(plain.generate(PROMPTS, 60, **settings))
    statistics = model.statistics()
    assert 0 < statistics["accepted_drafts"][0] < statistics["verified_drafts"][0]
    turn = [*PROMPTS[3], *results[3].token_ids, 5]
    warm = model.generate(turn, 30, **settings)
    assert outcomes([warm]) == outcomes([plain.generate(turn, 30, **settings)])
    assert len(turn) - warm.cached_tokens <= 64


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("reply", [1, 9, 10, 11, 41, 42, 100])
def test_a_second_turn_resumes_from_a_snapshot(load, reply, overlap):
    model = load(overlap=overlap)
    first = PROMPTS[3] + model.generate(PROMPTS[3], reply, **SEEDED).token_ids
    warm = model.generate(first + PROMPTS[1], 12, **SEEDED)
    cold = load().generate(first + PROMPTS[1], 12, **SEEDED)
    assert outcomes([warm]) == outcomes([cold])
    assert cold.cached_tokens == 0
    assert len(first) - warm.cached_tokens <= SPACING

    # A template may drop the reply's reasoning, and then the prompt's snapshot serves.
    edited = model.generate(PROMPTS[3] + PROMPTS[2], 12, **SEEDED)
    assert outcomes([edited]) == outcomes([load().generate(PROMPTS[3] + PROMPTS[2], 12, **SEEDED)])
    assert len(PROMPTS[3]) - edited.cached_tokens <= SPACING


def test_the_same_prompt_many_times_at_once(load):
    model = load()
    results = model.generate([PROMPTS[3]] * 6, 10, **SEEDED)
    assert outcomes(results) == outcomes([load().generate(PROMPTS[3], 10, **SEEDED)]) * 6
    assert [each.cached_tokens for each in results] == [0] + [128] * 5


def test_requests_that_part_after_a_prefix_and_arrive_together(load):
    model = load(max_batch_tokens=2048)
    prompts = [PROMPTS[3][:100] + [i] * 40 for i in range(6)]
    results = model.generate(prompts, 4, **SEEDED)
    assert outcomes(results) == outcomes(load(prefix_cache=False).generate(prompts, 4, **SEEDED))
    shows_forks = model.description["cache_groups"][-1]["kind"] == "full"
    assert [each.cached_tokens for each in results] == [0, 0] + [96 * shows_forks] * 4


TIGHT = [
    {"cache_states": 1},
    {"cache_states": 3, "max_batch_tokens": 19},
    {"cache_tokens": 256, "block_size": 8, "cache_states": 12},
    {"cache_tokens": 256, "cache_states": 5, "overlap": False, "state_group_layers": 1},
    {"cache_tokens": 256, "cache_states": 7, "draft": "ngram", "draft_config": {"shortest": 1}},
    {"cache_tokens": 256, "cache_states": 4, "prefix_cache": False},
]


@pytest.mark.parametrize("options", TIGHT, ids=str)
def test_branching_conversations_in_a_tight_cache(load, options):
    """Blocks are taken back, evicted and used again all the time, and none may leak its past."""
    plain, model = load(prefix_cache=False), load(**options)
    choose = random.Random(1)
    texts = [list(prompt) for prompt in PROMPTS]
    for _ in range(6):
        prompts = [
            text[: choose.randint(1, 180)] + [7] * choose.randint(0, 9)
            for text in choose.choices(texts, k=7)
        ]
        lengths = [choose.randint(1, 60) for _ in prompts]
        results = model.generate(prompts, lengths, **SEEDED)
        assert outcomes(results) == outcomes(plain.generate(prompts, lengths, **SEEDED))
        texts += [prompt + each.token_ids for prompt, each in zip(prompts, results, strict=True)]
        assert_nothing_is_held(model)
    # A single state is the running sequence's, which leaves none for a snapshot.
    keeps_snapshots = options.get("prefix_cache", True) and options["cache_states"] > 1
    assert (model.statistics()["cached_tokens"] > 0) == keeps_snapshots
    if "cache_tokens" in options and model.description["cache_groups"][-1]["kind"] == "full":
        assert model.statistics()["preemptions"] > 0


def test_states_that_do_not_fit_are_refused(folder):
    with pytest.raises(ferrule.Error, match=r"recurrent states \(cache_states\) take"):
        ferrule.load(folder, "cpu", cache_states=2**20, memory_fraction=0.02)
