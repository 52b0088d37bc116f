"""The throughput of `ferrule serve`, as a share of the engine API's.

    python tests/bench/server.py MODEL [DEVICE [ROUNDS [STREAMS,...]]]

The engine API is given all the prompts in one call, and returns only whole results. The server gets
each as a stream of its own, from a client on the same machine. The two take turns, and the figure
is the median of the rounds' ratios. There is no prefix cache.
"""

import asyncio
import json
import random
import statistics
import sys
import time
from pathlib import Path

import aiohttp

import ferrule

sys.path.append(str(Path(__file__).parents[1] / "hosts" / "serving"))

from server_process import serving

PROMPT_TOKENS = 16
OUTPUT_TOKENS = 64
SETTINGS = {"max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}


async def read_stream(session, prompt):
    body = SETTINGS | {"prompt": prompt, "stream": True}
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        lines = [line async for line in response.content if line.startswith(b"data: {")]
    return "".join(json.loads(line[6:])["choices"][0]["text"] for line in lines)


async def read_streams(url, prompts):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        return await asyncio.gather(*(read_stream(session, prompt) for prompt in prompts))


def compare(model, server, streams, rounds):
    rng = random.Random(0)
    prompts = [rng.choices(range(100, 5000), k=PROMPT_TOKENS) for _ in range(streams)]
    ways = {
        "engine": lambda: [result.text for result in model.generate(prompts, **SETTINGS)],
        "server": lambda: asyncio.run(read_streams(server.url, prompts)),
    }
    first, second = (way() for way in ways.values())  # which also warms up
    assert first == second
    rates = {name: [] for name in ways}
    for turn in range(rounds):
        for name in sorted(ways, reverse=turn % 2 == 1):
            started = time.perf_counter()
            ways[name]()
            rates[name].append(streams * OUTPUT_TOKENS / (time.perf_counter() - started))
    ratios = [ours / theirs for theirs, ours in zip(*rates.values(), strict=True)]
    medians = ", ".join(f"{name} {statistics.median(each):.0f}" for name, each in rates.items())
    print(
        f"{streams} streams, tokens a second: {medians}; "
        f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def main(name, device="cpu", rounds="5", streams="1,32,256"):
    with (
        ferrule.load(name, device, exact=True, prefix_cache=False) as model,
        serving(name, "--device", device, "--exact", "--option", "prefix_cache=false") as server,
    ):
        for count in streams.split(","):
            compare(model, server, int(count), int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
