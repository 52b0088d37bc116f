"""Checkpoints that upstream composed, against its Hugging Face backend and the integer rule."""

import contextlib
import functools
import itertools
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import ferrule
import granite_models
import oracle
from edits import edit_json

ORDINARY = 200  # the ids below this are no control tokens
RESET, *CONTROLS = 250, 251, 252, 253
SUBSTITUTES = [7, 7, 30, 31]
NAMES = ["everywhere", "attention", "odd"]


def text(*parts):
    """Each number stands for that many ordinary tokens, and each list for itself."""
    runs = [oracle.random_ids(each, ORDINARY) if isinstance(each, int) else each for each in parts]
    return list(itertools.chain(*runs))


SWITCHING = text(9, [251], 14, [253], 21, [RESET], 6, [252, 251], 30, [252], 3)


@dataclass(frozen=True)
class Composed:
    base: Path
    folder: Path
    shadows: bool

    @functools.cache  # noqa: B019
    def upstream(self, dtype):
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=dtype).eval()

    def logits(self, ids, dtype=torch.float32):
        with torch.no_grad():
            return self.upstream(dtype)(torch.tensor([ids])).logits[0].float().numpy()


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    @functools.cache
    def composed(kind, shadows):
        root = tmp_path_factory.mktemp(kind)
        base = granite_models.random_base(kind)
        base.save_pretrained(root / "base")
        settings = [{"rank": 16}, {"rank": 8, "target_modules": ["q_proj", "o_proj"]}, {"rank": 3}]
        crosses = [8, 16, 5] if shadows else [None] * 3
        adapters = [
            granite_models.save_adapter(base, root / name, cross_rank=cross, **each)
            for name, each, cross in zip(NAMES, settings, crosses, strict=True)
        ]
        controls = [RESET, *CONTROLS]
        granite_models.compose_upstream(
            root / "base", adapters, root / "all", controls, SUBSTITUTES
        )
        return Composed(root / "base", root / "all", shadows)

    return composed


def over(*kinds):
    pairs = list(itertools.product(kinds, [False, True]))
    ids = [f"{kind}-{'shadow' if shadows else 'lora'}" for kind, shadows in pairs]
    return pytest.mark.parametrize("checkpoint", pairs, ids=ids, indirect=True)


@pytest.fixture
def checkpoint(request, compose):
    return compose(*request.param)


@pytest.fixture
def load(checkpoint, device, build_dir):
    def open_model(folder=None, **options):
        plugins = [build_dir / "lib" / "test-plugins" / "scripted.so"]
        defaults = {"device": device, "exact": True, "plugins": plugins, "cache_tokens": 8192}
        return stack.enter_context(ferrule.load(folder or checkpoint.folder, **defaults | options))

    with contextlib.ExitStack() as stack:
        yield open_model


@over("dense", "moe", "shared")
def test_parity(checkpoint, load):
    float32, bfloat16 = (checkpoint.logits(SWITCHING, t) for t in (torch.float32, torch.bfloat16))
    as_base = [SUBSTITUTES[token - RESET] if token >= RESET else token for token in SWITCHING]
    assert oracle.error(checkpoint.logits(as_base), float32) > 0.1
    for options in ({}, {"fuse": False}, {"max_batch_tokens": 5}):
        model = load(exact=False, **options)
        assert not model.description["warnings"]
        oracle.assert_float32_parity(model.logits(SWITCHING), float32)
    for rows in (1, 20, 512):
        model = load(exact=False, dtype="bfloat16", max_batch_tokens=rows, max_outputs=rows)
        oracle.assert_bfloat16_parity(model.logits(SWITCHING), float32, bfloat16)


@over("dense", "shared")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_until_a_control_token_it_is_the_base_model(checkpoint, load, dtype):
    expected = load(checkpoint.base, dtype=dtype).logits(SWITCHING)
    model = load(dtype=dtype)
    np.testing.assert_array_equal(model.logits(SWITCHING[:9]), expected[:9])
    np.testing.assert_array_equal(model.logits(SWITCHING)[:9], expected[:9])


def test_a_checkpoint_of_no_adapters_is_the_base_model(compose, tmp_path):
    base = compose("dense", False).base
    granite_models.compose_upstream(base, [], tmp_path, [], [])
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "granite_switch"
    with ferrule.load(base, "cpu") as plain, ferrule.load(tmp_path, "cpu") as model:
        assert not model.description["routes"]
        np.testing.assert_array_equal(model.logits(SWITCHING), plain.logits(SWITCHING))


@over("dense")
def test_the_rule_holds_after_5000_control_tokens(checkpoint, load):
    """Upstream cannot count that far, so it is told each row's adapter and embedded token."""
    slots = np.random.default_rng(0).integers(4, size=5000)
    ids = [*(RESET + slots).tolist(), 251, 5, 6, 253, 8, RESET, 9, 252, 10]
    adapters = [*slots, 1, 1, 1, 3, 3, 0, 0, 2, 2]
    embedded = [SUBSTITUTES[token - RESET] if token >= RESET else token for token in ids]
    told = (torch.tensor([adapters]), torch.tensor([embedded]))
    switch = checkpoint.upstream(torch.float32).model.switch
    with switch.register_forward_hook(lambda *_: told):
        expected = checkpoint.logits(ids)
    oracle.assert_float32_parity(load().logits(ids), expected)


PROMPTS = [
    text([0], 40),
    text([251], 37),
    text([1], 35, [252], 5),
    text([2], 3, [253]),
    text([3], 20, [251], 20, [RESET], 2),
]
# A reply then has a control token in about every fourth place.
RESTLESS = {"logit_bias": dict.fromkeys([RESET, *CONTROLS], 3.0), "temperature": 1, "seed": 5}
RESTLESS |= {"ignore_eos": True, "logprobs": 20}


def outcomes(results):
    return [(each.token_ids, each.logprobs) for each in results]


def assert_follow_upstream(checkpoint, prompts, results):
    for prompt, result in zip(prompts, results, strict=True):
        logits = checkpoint.logits(prompt + result.token_ids)[len(prompt) - 1 : -1]
        expected = torch.from_numpy(logits).log_softmax(1).numpy()
        bound = 2 * oracle.FLOAT32_BOUND * np.abs(logits).max()
        for ours, theirs in zip(result.logprobs, expected, strict=True):
            np.testing.assert_allclose(list(ours.values()), theirs[list(ours)], rtol=0, atol=bound)


@over("dense", "shared")
def test_sampled_control_tokens_switch_however_the_steps_are_cut(checkpoint, load):
    settings = RESTLESS | {"seed": list(range(len(PROMPTS)))}
    results = load(overlap=False).generate(PROMPTS, 24, **settings)
    assert {RESET, *CONTROLS} <= {token for each in results for token in each.token_ids}
    assert_follow_upstream(checkpoint, PROMPTS, results)
    texts = [prompt + each.token_ids for prompt, each in zip(PROMPTS, results, strict=True)]
    drafts = {"draft": "scripted", "draft_config": {"texts": texts, "right": [0, 2, 4, 1, 3]}}
    for options, counted in [
        ({"overlap": True}, "repeated_steps"),
        ({"overlap": True, "cache_tokens": 112, "block_size": 4}, "preemptions"),
        ({"max_batch_tokens": 3}, "steps"),
        (drafts | {"draft_tokens": 4}, "accepted_drafts"),
        (drafts | {"draft_tokens": 4, "max_outputs": 7, "cache_tokens": 128}, "preemptions"),
    ]:
        model = load(**options)
        assert outcomes(model.generate(PROMPTS, 24, **settings)) == outcomes(results), options
        assert np.sum(model.statistics()[counted]) > 0
        # What those steps cached, the sampled control tokens included, serves the next turn.
        turn = model.generate(texts[-1], 3, **RESTLESS)
        assert turn.cached_tokens >= len(PROMPTS[-1]) or "cache_tokens" in options
        assert_follow_upstream(checkpoint, texts[-1:], [turn])


@over("dense")
def test_a_step_is_repeated_only_after_a_control_token(load):
    model = load(overlap=True)
    quiet = RESTLESS | {"logit_bias": dict.fromkeys([RESET, *CONTROLS], -100)}
    model.generate(PROMPTS, 24, **quiet)
    assert model.statistics()["repeated_steps"] == 0


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["dense", "moe"])
@pytest.mark.parametrize("shadows", [False, True])
def test_graphs_and_the_prefix_cache_change_nothing(compose, kind, shadows):
    """Five sequences decode in a padded graph, and a prompt of five tokens is padded alike."""
    checkpoint = compose(kind, shadows)
    batches = [PROMPTS, [text(2, [252], 2)], [text([253], 7)], PROMPTS]
    in_exact_mode = []
    for graphs, prefix_cache in itertools.product([True, False], repeat=2):
        options = {"graphs": graphs, "prefix_cache": prefix_cache, "cache_tokens": 2048}
        with ferrule.load(checkpoint.folder, "cuda", **options) as model:
            for prompts in batches:
                assert_follow_upstream(checkpoint, prompts, model.generate(prompts, 8, **RESTLESS))
            assert bool(model.statistics()["graph_steps"]) == graphs
            assert bool(model.statistics()["cached_tokens"]) == prefix_cache
        with ferrule.load(checkpoint.folder, "cuda", "bfloat16", exact=True, **options) as model:
            in_exact_mode += [[outcomes(model.generate(each, 8, **RESTLESS)) for each in batches]]
    assert in_exact_mode == in_exact_mode[:1] * 4


@over("dense")
def test_what_adapters_share_of_the_cache(checkpoint, load):
    model, cold = load(block_size=4), load(prefix_cache=False)

    def cached(ids, **named):
        result = model.generate(ids, 2, **RESTLESS, **named)
        assert outcomes([result]) == outcomes([cold.generate(ids, 2, **RESTLESS, **named)])
        return result.cached_tokens

    assert cached(text(22, [7], 42)) == 0
    assert cached(text(22, [251], 42)) == (64 if checkpoint.shadows else 20)
    assert cached(text(22, [251], 42)) == 64
    assert cached(text(22, [252], 42)) == 20  # its substitute is another token
    assert cached(text([7], 64)) == 0
    assert cached(text([251], 64)) == (64 if checkpoint.shadows else 0)
    if checkpoint.shadows:
        assert cached(text([7], 64), adapter="odd") == 64


def test_twelve_shadows_of_one_conversation_prefill_it_once(device, tmp_path):
    base = granite_models.random_base("dense", num_hidden_layers=2)
    base.save_pretrained(tmp_path / "base")
    adapters = [
        granite_models.save_adapter(base, tmp_path / f"a{i}", cross_rank=4) for i in range(12)
    ]
    controls = range(ORDINARY, ORDINARY + 12)
    granite_models.compose_upstream(tmp_path / "base", adapters, tmp_path, controls, [7] * 12)
    # The control token comes first, where keys of raw ids would share nothing.
    prompts = [text([control], 4000) for control in controls]
    with ferrule.load(tmp_path, device, cache_tokens=8192) as model:
        results = model.generate(prompts, 1, temperature=0, logprobs=0)
        counts = model.statistics()
    assert [each.cached_tokens for each in results] == [0] + [4000] * 11
    assert (counts["rows"], counts["shadow_rows"]) == (4000 + 12, 12)
    assert len({str(each.logprobs) for each in results}) == 12


def test_naming_a_shadow_is_its_control_token_at_the_start(compose):
    with ferrule.load(compose("dense", True).folder, "cpu") as model:
        named = model.logits(text([31], 20), adapter="odd")
        np.testing.assert_array_equal(named, model.logits(text([253], 20)))
        with pytest.raises(ferrule.Error, match="switches to attention at position 3"):
            model.logits(text(3, [252]), adapter="odd")


@over("dense")
def test_a_folder_loads_beside_the_built_in_adapters(checkpoint, load, tmp_path):
    folder = granite_models.save_adapter(granite_models.random_base("dense"), tmp_path / "later")
    plain, model = load(checkpoint.base), load()
    for each in (plain, model):
        each.load_adapter("later", folder)
    np.testing.assert_array_equal(model.logits(text(30), "later"), plain.logits(text(30), "later"))
    with pytest.raises(ferrule.Error, match="built into the checkpoint"):
        model.load_adapter("odd", folder)


@over("dense")
def test_a_reset_does_not_end_a_named_adapter(load, tmp_path):
    model = load(prefix_cache=False)
    model.load_adapter(
        "later", granite_models.save_adapter(granite_models.random_base("dense"), tmp_path)
    )
    with pytest.raises(ferrule.Error, match=f"control token {RESET} at position 3"):
        model.logits(text(3, [RESET], 2), adapter="later")
    forced = RESTLESS | {"logit_bias": {RESET: 100}, "adapter": "later"}
    result = model.generate(text(5), 2, **forced)
    assert result.token_ids == [RESET, RESET]
    assert result.logprobs[1] == model.generate(text(5, [7]), 1, **forced).logprobs[0]


@over("dense")
def test_a_sampled_control_token_overrides_a_folder_only_in_its_stream(checkpoint, load, tmp_path):
    """The folder changes only the last MLP, which no cache depends on."""
    last = {"target_modules": ["down_proj"], "layers_to_transform": 2}
    folder = granite_models.save_adapter(granite_models.random_base("dense"), tmp_path, **last)
    model = load(prefix_cache=False)
    model.load_adapter("later", folder)
    forced = RESTLESS | {"logit_bias": {251: 100}}
    named, plain = (model.generate(text(5), 2, adapter=a, **forced) for a in ("later", None))
    assert named.logprobs[0] != plain.logprobs[0]
    assert (named.logprobs[1] != plain.logprobs[1]) == checkpoint.shadows


HOW_TO_GET_F2 = "format F2 .*latest revision.*ferrule compose"
REFUSALS = [
    ({"adapter_substitute_token_ids": None, "control_dims": 8}, f"format F0.*{HOW_TO_GET_F2}"),
    ({"switch_type": "single"}, f"format F1.*{HOW_TO_GET_F2}"),
    ({"ms_code_m": None}, f"format F1.*{HOW_TO_GET_F2}"),
    ({"unfused_qkv": True}, f"unfused Shadow Residual.*{HOW_TO_GET_F2}"),
    ({"architectures": ["SRSwitchForCausalLM"]}, "unfused Shadow Residual"),
    ({"streams": [{"type": "lora"}, {"type": "probe"}]}, 'streams.1.type is "probe"'),
    ({"adapter_kinds": ["classifier"]}, 'adapter_kinds.0 is "classifier"'),
    ({"qk_norm": True}, "qk_norm"),
    ({"sliding_window": 16}, "sliding_window"),
    ({"num_hidden_layers": 4}, "implies 2 layers, but the checkpoint has model.layers.2"),
    ({"adapter_token_ids": [250, 251, 251, 253]}, "has 251 twice"),
    ({"adapter_token_ids": [250, 251]}, "must both have 3 entries, or both 4"),
    ({"adapter_substitute_token_ids": [7, 7, 7, 9999]}, "adapter_substitute_token_ids.3"),
    ({"adapter_names": ["a", "b", "a"]}, "two adapters are named a"),
    ({"adapter_ranks": [16, 8, 17]}, "adapter_ranks.2 must be an integer from 1 to 16"),
    ({"max_lora_rank": 32}, "lora_A.* has shape"),
    ({"cross_stream_rank": 4}, "no dual_stream"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSALS, ids=[str(each) for each, _ in REFUSALS])
def test_refusals(compose, tmp_path, changes, message):
    shutil.copytree(compose("dense", False).folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ferrule.Error, match=message):
        ferrule.inspect(tmp_path)


def test_a_tap_that_would_miss_its_deltas_is_refused(compose):
    with pytest.raises(ferrule.Error, match="tapped, whole"):
        ferrule.inspect(compose("dense", False).folder, taps=["model.layers.0.self_attn.qkv_proj"])
