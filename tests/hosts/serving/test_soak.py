"""Many streams at once, of which some leave at random.

FERRULE_SOAK_SECONDS=120 makes it a real soak, and FERRULE_SOAK_MODEL names a model with weights.
"""

import asyncio
import collections
import json
import os
import random
import time

import aiohttp

import ferrule
from server_process import GREEDY, serving

STREAMS = 256
SECONDS = float(os.environ.get("FERRULE_SOAK_SECONDS", "4"))
MODEL = os.environ.get("FERRULE_SOAK_MODEL")
# A log-probability changes with any token before it, even where the likeliest token does not.
SETTINGS = GREEDY | {"max_tokens": 32, "ignore_eos": True, "logprobs": 0}
CACHE_TOKENS = 4096  # too few for all, so that they preempt each other


def make_cases(model):
    """Prompts that share their starts, with the engine API's tokens and log-probabilities."""
    rng = random.Random(0)
    starts = [rng.choices(range(100, 5000), k=rng.randrange(40)) for _ in range(4)]
    prompts = [rng.choice(starts) + rng.choices(range(100, 5000), k=5) for _ in range(48)]
    return [
        (prompt, [(t, each[t]) for t, each in zip(r.token_ids, r.logprobs, strict=True)])
        for prompt, r in zip(prompts, model.generate(prompts, **SETTINGS), strict=True)
    ]


async def read_stream(session, prompt, expected, wanted, counts, all_open):
    body = SETTINGS | {"prompt": prompt, "stream": True, "return_token_ids": True}
    read = []
    async with session.post("/v1/completions", json=body) as response:
        assert response.status == 200
        counts["open"] += 1
        if counts["open"] == STREAMS:
            all_open.set()
        try:
            await all_open.wait()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    (choice,) = json.loads(line[6:])["choices"]
                    scores = choice["logprobs"]["token_logprobs"]
                    read += zip(choice["token_ids"], scores, strict=True)
                    assert read == expected[: len(read)]
                if len(read) >= wanted:
                    response.close()
                    return "left midway"
        finally:
            counts["open"] -= 1
            counts["tokens"] += len(read)
    assert read == expected
    return "finished"


async def client(session, cases, rng, deadline, counts, all_open):
    while time.monotonic() < deadline or not counts["left early"]:
        prompt, expected = rng.choice(cases)
        wanted = rng.choice([rng.randrange(1, len(expected)), len(expected) + 1])
        patience = rng.choice([None, None, None, rng.expovariate(50)])  # so some leave while queued
        try:
            reading = read_stream(session, prompt, expected, wanted, counts, all_open)
            outcome = await asyncio.wait_for(reading, patience if all_open.is_set() else None)
        except asyncio.TimeoutError:
            outcome = "left early"
        counts[outcome] += 1


async def count_open(counts, deadline, all_open):
    """A client is between two streams for a moment, so fewer than all are open on average."""
    await all_open.wait()
    samples = [counts["open"]]
    while time.monotonic() < deadline:
        await asyncio.sleep(0.1)
        samples.append(counts["open"])
    counts["open on average"] = sum(samples) // len(samples)


async def soak(url, cases):
    counts, deadline = collections.Counter(), time.monotonic() + SECONDS
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=900)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        all_open, generators = asyncio.Event(), map(random.Random, range(STREAMS))
        await asyncio.gather(
            count_open(counts, deadline, all_open),
            *(client(session, cases, rng, deadline, counts, all_open) for rng in generators),
        )
    return counts


def test_no_token_is_wrong_and_every_block_returns(quick):
    with ferrule.load(MODEL or quick, "cpu", dummy_weights=not MODEL) as model:
        cases = make_cases(model)
    flags = ["--option", f"cache_tokens={CACHE_TOKENS}", *([] if MODEL else ["--dummy-weights"])]
    with serving(MODEL or quick, *flags) as server:
        counts = asyncio.run(soak(server.url, cases))
        server.wait_until_idle()
        counts["preemptions"] = int(server.metric("preemptions_total"))
    print(dict(counts))
    assert all(counts[key] for key in ("finished", "left midway", "left early", "preemptions"))
