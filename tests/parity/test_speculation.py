"""A drafter changes the number of steps, and nothing else."""

import contextlib

import numpy as np
import pytest

import eagle3_heads
import ferrule
import oracle

VOCABULARY, WIDTH, WINDOW, DRAFTS = 311, 96, 21, 4
PROMPTS = [[i, *oracle.random_ids(length, VOCABULARY)] for i, length in enumerate((0, 9, 40, 75))]
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 2}
SEEDED = GREEDY | {"temperature": 0.9, "seed": 3, "top_p": 0.9}
SEEDED |= {"frequency_penalty": 0.6, "repetition_penalty": 1.2}
# A random head that has only these tokens to choose from is often right, and often wrong.
FEW = [40, 41]
CORNERED = SEEDED | {"logit_bias": dict.fromkeys(FEW, 100), "frequency_penalty": 0.1}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 200}
    sizes |= {"num_hidden_layers": 5, "num_attention_heads": 6, "num_key_value_heads": 2}
    windows = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2}
    model = oracle.random_model("qwen2", **sizes, **windows, max_position_embeddings=256)
    model.bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return eagle3_heads.write_head(tmp_path_factory.mktemp("head"), WIDTH, VOCABULARY, FEW)


@pytest.fixture
def load(target, device, build_dir):
    def open_model(**options):
        plugins = [build_dir / "lib" / "test-plugins" / "scripted.so"]
        defaults = {"device": device, "exact": True, "plugins": plugins, "cache_tokens": 2048}
        return stack.enter_context(ferrule.load(target, **defaults | options))

    with contextlib.ExitStack() as stack:
        yield open_model


def scripted(results, right, prompts=PROMPTS, **more):
    texts = [prompt + result.token_ids for prompt, result in zip(prompts, results, strict=True)]
    return {"draft": "scripted", "draft_config": {"texts": texts, "right": right, **more}}


def outcomes(results):
    return [(each.token_ids, each.logprobs, each.finish_reason) for each in results]


@pytest.mark.parametrize("settings", [GREEDY, SEEDED], ids=["greedy", "seeded"])
@pytest.mark.parametrize("right", range(DRAFTS + 1))
def test_a_drafter_that_is_right_for_so_many_tokens(load, settings, right):
    rounds = 12
    length = 1 + rounds * (right + 1)
    expected = load().generate(PROMPTS, length, **settings)
    model = load(**scripted(expected, [right]), draft_tokens=DRAFTS)
    results = model.generate(PROMPTS, length, **settings)
    assert outcomes(results) == outcomes(expected)
    assert [each.accepted_drafts for each in results] == [rounds * right] * len(PROMPTS)
    statistics = model.statistics()
    assert statistics["steps"] == 1 + rounds
    assert statistics["accepted_drafts"] == [
        len(PROMPTS) * rounds * (i < right) for i in range(DRAFTS)
    ]


def test_stops_and_limits_inside_an_accepted_run(load):
    plain = load(max_context=100)
    full = plain.generate(PROMPTS, 40, **SEEDED)
    model = load(**scripted(full, [DRAFTS]), draft_tokens=DRAFTS, max_context=100)
    assert len(full[3].token_ids) == 100 - len(PROMPTS[3])
    assert outcomes(model.generate(PROMPTS, 40, **SEEDED)) == outcomes(full)
    for count in range(1, 12):
        assert outcomes(model.generate(PROMPTS, count, **SEEDED)) == outcomes(
            plain.generate(PROMPTS, count, **SEEDED)
        )
        settings = SEEDED | {"stop_token_ids": [full[1].token_ids[count]]}
        stopped = model.generate(PROMPTS, 40, **settings)
        assert stopped[1].finish_reason == "stop"
        assert outcomes(stopped) == outcomes(plain.generate(PROMPTS, 40, **settings))


def test_a_stop_string_inside_an_accepted_run(smollm2):
    prompt = "Copy this list.\nred, green, blue, black, white, brown, pink\nred, green,"
    with ferrule.load(smollm2, "cpu") as plain:
        expected = plain.generate(prompt, 30, temperature=0, stop="ck, wh")
    with ferrule.load(smollm2, "cpu", draft="ngram", draft_tokens=8) as model:
        result = model.generate(prompt, 30, temperature=0, stop="ck, wh")
        assert model.statistics()["steps"] == 2
    assert (result.text, result.token_ids) == (" blue, bla", expected.token_ids)


TIGHT = [
    {},
    {"max_batch_tokens": 9},
    {"max_outputs": 6},
    {"cache_tokens": 168, "block_size": [4, 8, 3]},
    {"cache_tokens": 160, "block_size": 1, "prefix_cache": False},
]


@pytest.mark.parametrize("options", TIGHT, ids=str)
def test_eagle3_in_chunks_and_under_preemption(load, head, options):
    expected = load().generate(PROMPTS, 80, prompt_logprobs=1, **CORNERED)
    model = load(draft=head, draft_tokens=3, **options)
    results = model.generate(PROMPTS, 80, prompt_logprobs=1, **CORNERED)
    assert outcomes(results) == outcomes(expected)
    assert [each.prompt_logprobs for each in results] == [each.prompt_logprobs for each in expected]
    statistics = model.statistics()
    assert 0 < statistics["accepted_drafts"][2] < statistics["verified_drafts"][2]
    assert (statistics["preemptions"] > 0) == ("cache_tokens" in options)
    assert statistics["blocks_used"] == 0


def test_a_heads_drafts_do_not_depend_on_the_batch_or_the_chunks(load, head, device):
    alone = load(draft=head, draft_tokens=3, max_batch_tokens=7, graphs=False)
    together = load(draft=head, draft_tokens=3)
    expected = [alone.generate(prompt, 80, **CORNERED).accepted_drafts for prompt in PROMPTS]
    assert [each.accepted_drafts for each in together.generate(PROMPTS, 80, **CORNERED)] == expected
    assert (together.statistics()["draft_graph_steps"] > 0) == (device == "cuda")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dtype", "bound"), [("float32", oracle.FLOAT32_BOUND), ("bfloat16", 0.05)]
)
def test_draft_logits_on_cuda_are_the_cpus(target, tmp_path, dtype, bound):
    head = eagle3_heads.write_head(tmp_path, WIDTH, VOCABULARY, list(range(5, 300, 2)))
    ids, found = PROMPTS[3], []
    for device in ("cpu", "cuda"):
        with eagle3_heads.Drafting(target, head, device, dtype=dtype) as drafting:
            drafting.run(ids[:60], 0, ids[:61])
            found.append(drafting.run([*ids[60:62], 7, 9], 60, ids[:63]))
    assert oracle.error(found[1][1][0], found[0][1][0]) <= bound
    if dtype == "float32":  # otherwise a near tie could send the later steps apart
        assert found[1][0] == found[0][0]
        oracle.assert_float32_parity(found[1][1], found[0][1])


def test_a_second_turn_reuses_the_first(load, head):
    """Full blocks of 16, window blocks of 8, and the head's of 4."""
    options = {"draft": head, "draft_tokens": 3, "block_size": [16, 8, 4]}
    model = load(**options)
    assert [group["window"] for group in model.description["cache_groups"]] == [0, WINDOW, 0]
    first = model.generate(PROMPTS[3], 53, **CORNERED)
    turn = PROMPTS[3] + first.token_ids + PROMPTS[1]
    warm = model.generate(turn, 60, **CORNERED)
    cold = load(**options).generate(turn, 60, **CORNERED)
    assert (warm.cached_tokens, cold.cached_tokens) == (128, 0)
    assert outcomes([warm]) == outcomes([cold])
    assert warm.accepted_drafts == cold.accepted_drafts > 0


def test_a_hit_needs_the_token_after_it_and_the_first_one(load, head):
    """The head's row at a position depends on the next token, and on every earlier one."""
    model, trunk = load(draft=head, draft_tokens=3), PROMPTS[3]
    model.generate(trunk, 1)
    assert model.generate([*trunk[:49], 0, 0], 1).cached_tokens == 48
    assert model.generate([*trunk[:48], 0, 0], 1).cached_tokens == 32
    other = [9, *trunk[1:]]
    cold = load(draft=head, draft_tokens=3).generate(other, 80, **CORNERED)
    model.generate(other, 1)
    warm = model.generate(other, 80, **CORNERED)
    assert (warm.cached_tokens, warm.accepted_drafts) == (64, cold.accepted_drafts)
    assert model.statistics()["blocks_cached"] >= 3 * 2 * (len(trunk) // 16)


def test_the_draft_length_follows_acceptance(load):
    [expected] = load().generate(PROMPTS[:1], 240, **GREEDY)

    def verified_for_each_token(right):
        model = load(**scripted([expected], right, PROMPTS[:1]))
        assert model.generate(PROMPTS[0], 240, **GREEDY).token_ids == expected.token_ids
        return np.array(model.statistics()["verified_drafts"]) / model.statistics()["steps"]

    assert verified_for_each_token([DRAFTS])[-1] > 0.9
    assert verified_for_each_token([0])[-1] < 0.2
    # Having stopped, it notices when the drafter becomes right.
    assert verified_for_each_token([0] * 60 + [DRAFTS] * 300)[-1] > 0.15


def test_a_large_batch_is_not_drafted_for(load, head):
    model = load(
        draft=head, max_sequences=600, max_batch_tokens=4096, max_outputs=4096, cache_tokens=20000
    )
    model.generate([PROMPTS[0]] * 600, 12, **CORNERED)
    assert sum(model.statistics()["verified_drafts"]) == 0
    model.generate(PROMPTS[0], 12, **CORNERED)
    assert sum(model.statistics()["verified_drafts"]) > 0


def test_ngram_drafts_follow_the_latest_longest_match(load):
    model = load(draft="ngram", draft_tokens=3, draft_config={"shortest": 1})
    repeating = {"temperature": 0, "logit_bias": {7: 1000}}
    assert model.generate([7, 7], 9, **repeating).accepted_drafts == 6
    assert model.generate([7, 7, 7, 7, 7, 1, 7, 2, 7, 7], 5, **repeating).accepted_drafts == 1
    assert "1 to 4 tokens" in model.description["drafter"]["summary"]


@pytest.mark.parametrize("fault", ["token", "count"])
def test_a_drafter_that_breaks_the_rules_fails_its_requests(load, fault):
    model = load(**scripted(load().generate(PROMPTS, 9), [1], fault=fault))
    with pytest.raises(ferrule.Error, match="the drafter scripted gave"):
        model.generate(PROMPTS[1], 9, ignore_eos=True)
    assert len(model.generate([200], 9, ignore_eos=True).token_ids) == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "ngarm"}, "neither a folder nor a drafter's name.*ngram"),
        ({"draft_tokens": 3}, "need draft"),
        ({"draft": "ngram", "draft_tokens": 17}, "draft_tokens"),
        ({"draft": "ngram", "draft_config": {"shortest": 5, "longest": 3}}, "longest"),
        ({"draft": "ngram", "draft_config": {"shortst": 1, "longest": 3}}, 'not read .*"shortst"'),
        ({"draft": "ngram", "overlap": True}, "overlap"),
        ({"block_size": [4]}, "each of 2 groups"),
    ],
)
def test_refused_options(target, options, message):
    with pytest.raises(ferrule.Error, match=message):
        ferrule.load(target, "cpu", **options)


def test_a_drafters_name_wins_over_a_folder(target, tmp_path, monkeypatch):
    (tmp_path / "ngram").mkdir()
    monkeypatch.chdir(tmp_path)
    assert ferrule.inspect(target, draft="ngram")["drafter"]["max_drafts"] == 4
