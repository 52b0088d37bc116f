"""Whatever SGLang's scheduler does, the tokens and log-probabilities are those of the engine."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import sglang_models
from sglang_server import GREEDY, assert_close, assert_same_logprobs, logprobs

# It then admits more requests than it has room to finish, unless they ignore the end token.
TIGHT = ["--schedule-conservativeness=0.01", "--decode-log-interval=1"]


def total(replies, field):
    return sum(reply["meta_info"][field] for reply in replies)


def exercise(s, page):
    replies = s.generate([s.prompt(5 + i % 9, seed=i) for i in range(16)], 36, ignore_eos=False)
    assert max(s.logged("running-req")) >= 12
    assert total(replies, "num_retractions") > 0

    trunk = s.prompt(105, seed=100)
    [first] = s.generate([trunk], 24)
    assert max(s.logged("new-token")) == 48  # so the trunk took three chunks

    [second] = s.generate([trunk + first["output_ids"] + s.prompt(7, seed=101)], 4)
    assert second["meta_info"]["cached_tokens"] == 128

    forks = s.generate([trunk[:70] + s.prompt(9, seed=102 + i) for i in range(3)], 4)
    assert [fork["meta_info"]["cached_tokens"] for fork in forks] == [70 // page * page] * 3

    s.generate([trunk, trunk[:60], trunk[:1]], 2, top=2, scores_prompt=True)


@pytest.mark.parametrize("name", sglang_models.RUNNING)
def test_batches_retraction_chunks_prefix_hits_and_prompt_logprobs(serve, name):
    s = serve(name, "--max-total-tokens=512", "--chunked-prefill-size=48", *TIGHT)
    exercise(s, page=8 if name == "fixed-pages" else 16)


def test_pages_of_one_token_and_batches_over_the_limits_of_a_step(serve):
    flags = ["--page-size=1", "--max-total-tokens=400", "--chunked-prefill-size=48", *TIGHT]
    exercise(serve("tiny", *flags, max_batch_tokens=20, max_sequences=5), page=1)


@pytest.mark.parametrize(
    "flags",
    [
        ["--enable-mixed-chunk", "--chunked-prefill-size=32", "--page-size=4"],
        ["--disable-radix-cache", "--chunked-prefill-size=-1", "--page-size=64"],
        ["--schedule-policy=lpm", "--max-running-requests=3", "--radix-eviction-policy=lfu"],
    ],
    ids=lambda flags: flags[0],
)
def test_mixed_arrivals(serve, flags):
    s = serve("tiny", "--max-total-tokens=640", *TIGHT, *flags)

    def client(number):
        for turn in range(4):
            prompt = s.prompt(17 * turn, seed=0) + s.prompt(1 + 11 * number, seed=number + turn)
            s.generate([prompt], 30 - turn, top=turn, scores_prompt=number % 2, ignore_eos=False)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(8)))


def test_prompt_logprobs_that_sglang_takes_in_parts(serve, monkeypatch):
    monkeypatch.setenv("SGLANG_LOGPROB_CHUNK_SIZE", "37")
    s = serve("tiny")
    prompts = [s.prompt(length, seed=length) for length in (300, 1, 2, 37, 90)]
    s.generate(prompts, 3, top=5, scores_prompt=True)

    # From the middle of a prompt whose start is cached, with chosen ids, and with no reply.
    meta = s.post(
        "/generate",
        input_ids=prompts[0],
        sampling_params={"max_new_tokens": 0},
        return_logprob=True,
        logprob_start_len=100,
        token_ids_logprob=[prompts[0][-1]],
    )["meta_info"]
    expected = s.engine.generate(prompts[0], 1, prompt_logprobs=0).prompt_logprobs
    assert meta["cached_tokens"] == 96
    assert_same_logprobs(logprobs(meta, "input")[1:], expected[101:])
    assert_close(meta["input_token_ids_logprobs"][-1][0][0], expected[-1][prompts[0][-1]])


def test_beams_that_share_slots(serve):
    s = serve("tiny", "--page-size=1")
    prompt = s.prompt(9, seed=0)
    settings = {"beam_width": 4, "n": 4, "max_new_tokens": 12, "ignore_eos": True}
    reply = s.post("/generate", input_ids=prompt, sampling_params=settings)
    beams = reply["meta_info"]["beam_results"]
    assert len({tuple(beam["output_ids"]) for beam in beams}) == 4
    for beam in beams:
        scored = s.engine.generate(prompt + beam["output_ids"], 1, prompt_logprobs=0)
        mean = sum(sum(row.values()) for row in scored.prompt_logprobs[9:]) / 12
        assert_close(beam["meta_info"]["sequence_score"], mean)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_session_goes_on_from_the_middle_of_a_page(serve, streaming):
    s = serve("tiny", "--enable-streaming-session")
    session = {"id": s.post("/open_session", capacity_of_str_len=1000, streaming=streaming)}
    history = []
    for turn in range(3):
        added = s.prompt(21, seed=turn)
        settings = GREEDY | {"max_new_tokens": 6}
        reply = s.post(
            "/generate", input_ids=added, sampling_params=settings, session_params=session
        )
        assert reply["output_ids"] == s.engine.generate(history + added, 6, **GREEDY).token_ids
        history += added + reply["output_ids"]
        session["rid"] = reply["meta_info"]["id"]
    assert reply["meta_info"]["cached_tokens"] == (53 if streaming else 48)


def test_a_sequence_that_fills_the_context(serve):
    s = serve("tiny", "--context-length=100", "--page-size=32")
    prompt = s.prompt(80, seed=0)
    reply = s.post("/generate", input_ids=prompt, sampling_params=GREEDY | {"max_new_tokens": None})
    count = len(reply["output_ids"])
    assert count >= 18  # SGLang keeps two positions back
    assert reply["output_ids"] == s.engine.generate(prompt, count, **GREEDY).token_ids
