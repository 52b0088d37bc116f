"""Models with recurrent state, which vLLM's scheduler cannot cut short or look into."""

import dataclasses
import random
from pathlib import Path

import pytest

import ferrule
from test_drafting import CORNERED, FEW, NGRAM, assert_some_accepted_and_some_not, eagle3
from vllm_models import described
from vllm_run import assert_same

vllm = pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")

SHAPES = Path(__file__).parents[2] / "bench" / "shapes"
HYBRID = "nemotron-h"


def known(**arguments):
    """Those that this release has."""
    names = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
    return {name: value for name, value in arguments.items() if name in names}


def block_sizes(llm):
    groups = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config.kv_cache_groups
    return {getattr(each, "block_size", None) or each.kv_cache_spec.block_size for each in groups}


def test_a_prompt_leaves_states_only_where_its_chunks_end(run):
    """In older releases' default cache mode, vLLM takes a state for every block of a prompt, though
    it has sized the cache for one, and caches them all."""
    r = run(HYBRID, "cpu", max_model_len=512, max_num_batched_tokens=512)
    r.generate([r.prompt(400, seed=0)], 1)
    [admitted] = r.scheduled[0].scheduled_new_reqs
    assert sorted(sum(map(bool, blocks)) for blocks in admitted.block_ids)[:3] == [1] * 3

    trunk = r.prompt(90, seed=1)
    r.generate([trunk], 30)
    prompts = [trunk[:length] + r.prompt(5, seed=2) for length in (85, 50, 50, 20, 20)]
    hits = [r.generate([prompt], 4)[0].num_cached_tokens for prompt in prompts]
    assert hits[::2] == [80, 48, 16]


def test_attention_blocks_are_as_long_as_the_states(run):
    """Given shorter ones, 0.26 does not start, and 0.30 caches states where no chunk ended."""
    r = run(HYBRID, "cpu", block_size=16, mamba_block_size=None, max_num_batched_tokens=90)
    trunk = r.prompt(150, seed=1)
    r.generate([trunk], 4)
    prompts = [trunk[:length] + r.prompt(5, seed=2) for length in (140, 100, 100, 70)]
    hits = [r.generate([prompt], 4)[0].num_cached_tokens for prompt in prompts]
    assert hits[::2] == [128, 64]
    assert block_sizes(r.llm) == {64}


def test_a_boundary_that_accepted_drafts_reach(run, folder_of, tmp_path, device):
    """With one token allowed, every draft is right, so the prompts' lengths put each position of a
    round on the boundary. The second turn starts from the state that was left there."""
    drafter = eagle3(folder_of(HYBRID), tmp_path, FEW[:1])
    r = run(HYBRID, device, speculative_config=drafter, **known(prefix_cache_retention_interval=16))
    hits = []
    for length in range(20, 24):
        prompt = r.prompt(length, seed=length)
        [first] = r.generate([prompt], 70 - length, allowed_token_ids=FEW[:1])
        turn = prompt + list(first.outputs[0].token_ids) + r.prompt(20, seed=1)
        hits.append(r.generate([turn], 4)[0].num_cached_tokens)
    # Older releases cache a reply's state only where a round ends on the boundary.
    assert max(hits) >= 48
    assert r.metric("spec_decode_num_accepted_tokens") > 100


SCHEDULES = {
    "plain": {},
    "synchronous": {"async_scheduling": False},
    "eagle3": {"speculative_config": "eagle3"},
    "ngram": {"speculative_config": NGRAM},
    "no prefix caching": {"enable_prefix_caching": False, "mamba_block_size": None},
    "no prefix caching, eagle3": {"enable_prefix_caching": False, "mamba_block_size": None}
    | {"speculative_config": "eagle3"},
    "hits within a block": {"mamba_block_size": 32, "prefix_match_unit": 8},
    "hits within a block, ngram": {"mamba_block_size": 32, "prefix_match_unit": 8}
    | {"speculative_config": NGRAM},
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_conversations_that_fork_stop_and_are_preempted(run, folder_of, tmp_path, schedule):
    arguments = {"max_num_batched_tokens": 53, "num_gpu_blocks_override": 75, **SCHEDULES[schedule]}
    if arguments.get("speculative_config") == "eagle3":
        arguments["speculative_config"] = eagle3(folder_of(HYBRID), tmp_path)
    if "speculative_config" not in arguments:
        arguments["num_gpu_blocks_override"] = 36
    r = run(HYBRID, "cpu", scheduling_policy="priority", **arguments)
    engine, chance = r.llm.llm_engine, random.Random(1)
    arrivals, texts, expected, hits = list(range(150)), [r.prompt(110, seed=0)], {}, 0
    while arrivals or expected:
        if arrivals and chance.random() < 0.6:
            seed = arrivals.pop()
            text = chance.choice(texts[-4:])
            cut = chance.choice([len(text), len(text), 16, 32, 33, chance.randrange(1, 120)])
            prompt = text[: min(cut, 90)] + r.prompt(chance.choice([0, 0, 1, 7, 40]), seed)
            settings = CORNERED | {"seed": seed, "max_tokens": chance.randrange(1, 60)}
            settings |= {"ignore_eos": True, "logprobs": 0}
            expected[str(seed)] = r.reference([prompt], **settings)[0]
            scores = {"prompt_logprobs": 0} if chance.random() < 0.15 else {}
            params = vllm.SamplingParams(**settings, **scores)
            inputs = {"prompt_token_ids": prompt}
            engine.add_request(str(seed), inputs, params, priority=chance.randrange(4))
        if expected and chance.random() < 0.02:
            engine.abort_request([name := chance.choice(list(expected))])
            del expected[name]
        for result in engine.step() if expected else ():
            if result.finished:
                assert_same(result, expected.pop(result.request_id))
                texts.append(result.prompt_token_ids + list(result.outputs[0].token_ids))
                hits += result.num_cached_tokens > 0
    assert r.preemptions() > 0
    assert (hits > 5) == arguments.get("enable_prefix_caching", True)
    if "speculative_config" in arguments:
        assert_some_accepted_and_some_not(r)


@pytest.mark.parametrize("caches_prefixes", [True, False])
@pytest.mark.parametrize(
    ("shape", "groups", "block_size"),
    [("nemotron-nano-9b-v2", 9, 992), ("nemotron-3-nano-30b-a3b", 12, 720), ("qwen3.5-9b", 2, 816)],
)
def test_published_shapes_fill_their_pages(shape, groups, block_size, caches_prefixes):
    from ferrule.vllm import cache, state_pages

    config = vllm.EngineArgs(
        str(SHAPES / shape),
        skip_tokenizer_init=True,
        enable_prefix_caching=caches_prefixes,
        max_num_batched_tokens=2048,
    ).create_engine_config()
    # vLLM's hooks for the architecture would have set these.
    assert not config.model_config.is_hybrid
    assert config.cache_config.block_size == config.cache_config.DEFAULT_BLOCK_SIZE
    assert config.cache_config.mamba_page_size_padded is None

    *whole, attention = ferrule.inspect(SHAPES / shape)["cache_groups"]
    layers = state_pages.layers_per_group([*whole, attention], config)
    split = ferrule.inspect(SHAPES / shape, state_group_layers=layers)["cache_groups"]
    plan = cache.CachePlan(split, config)
    if hasattr(cache.managers.MambaManager, "layer_config"):
        specs = [each.spec for each in plan.layer_configs().values()]
    else:
        specs = list(plan.specs().values())
    [page] = {spec.page_size_bytes for spec in specs}
    assert (len(specs) - 1, specs[-1].block_size) == (groups, block_size)
    assert 0.93 < sum(group["state_bytes"] for group in whole) / (groups * page) <= 1
    assert 0.99 < attention["bytes_per_token"] * block_size / page <= 1


@pytest.mark.parametrize(
    ("arguments", "sizes", "groups"),
    [
        ({"block_size": None}, {192}, 1),
        ({"block_size": None, "max_num_batched_tokens": 40, "max_num_seqs": 4}, {32}, 3),
        ({"block_size": 128}, {128}, 2),
        ({"block_size": None, "mamba_block_size": 24, "mamba_ssm_cache_dtype": "float32"}, {24}, 3),
    ],
    ids=str,
)
def test_flags_that_size_the_pages(run, arguments, sizes, groups):
    arguments = {
        "max_num_batched_tokens": 512,
        "max_model_len": 512,
        "mamba_block_size": None,
    } | arguments
    r = run(HYBRID, "cpu", kv_cache_memory_bytes=3_000_000, **arguments)
    model = described(r.llm)
    assert block_sizes(r.llm) == sizes
    assert [group["kind"] for group in model["cache_groups"]] == ["recurrent"] * groups + ["full"]
    assert 2_900_000 < model["memory"]["cache"] <= 3_000_000
    prompt = r.prompt(200, seed=1)
    r.generate([prompt], 3)
    assert r.generate([prompt], 3)[0].num_cached_tokens >= 128


REFUSED = [
    ({"mamba_cache_mode": "all"}, "--mamba-cache-mode all"),
    ({"mamba_cache_mode": "align", "enable_prefix_caching": False}, "align without prefix"),
    ({"mamba_ssm_cache_dtype": "float16"}, "--mamba-ssm-cache-dtype float16"),
    ({"mamba_cache_dtype": "bfloat16"}, "--mamba-cache-dtype bfloat16"),
    ({"mamba_backend": "flashinfer"}, "--mamba-backend flashinfer"),
    ({"use_replayssm": True}, "--use-replayssm"),
    ({"mamba_block_size": 24}, "--mamba-block-size 24 must be a multiple of --block-size"),
    ({"mamba_block_size": 64, "long_prefill_token_threshold": 40}, "64 tokens.* allows 40"),
    ({"mamba_block_size": 3, "block_size": 1, "speculative_config": NGRAM}, "num_speculative"),
    ({"disable_hybrid_kv_cache_manager": True}, "--disable-hybrid-kv-cache-manager"),
    ({"enable_chunked_prefill": False}, "--no-enable-chunked-prefill"),
]


@pytest.mark.parametrize(("arguments", "named"), REFUSED, ids=[named for _, named in REFUSED])
def test_a_flag_that_cannot_be_honoured(start, folder_of, arguments, named):
    if known(**arguments) != arguments:
        pytest.skip("this release has no such flag")
    with pytest.raises(ferrule.Error, match=named):
        start(folder_of(HYBRID), **arguments)


def test_streaming_input_is_refused(start, folder_of):
    from vllm.exceptions import VLLMValidationError

    def open_session(name):
        processor = start(folder_of(name)).llm_engine.input_processor
        prompt = {"type": "token", "prompt_token_ids": [5, 6]}
        params = vllm.SamplingParams()
        return processor.process_inputs("0", prompt, params, ("generate",), resumable=True)

    assert open_session("tiny").resumable
    with pytest.raises(VLLMValidationError, match=r"stream input .* recurrent state"):
        open_session(HYBRID)
