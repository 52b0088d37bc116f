"""`vllm serve`, through the official openai package."""

import contextlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ferrule
import host_models
import host_process

pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")
openai = pytest.importorskip("openai")

HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The three primary colours are"
QUESTION = [{"role": "user", "content": "Name a city and its population, as JSON."}]


@contextlib.contextmanager
def serve(model, build_dir, log_path, *flags, **variables):
    port = host_process.free_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--max-model-len=512"]
    command += ["--host=127.0.0.1", f"--port={port}", "--served-model-name=model", *flags]
    environment = os.environ | {"FERRULE_PLUGIN_PATH": host_models.plugin_path(build_dir)}
    environment |= variables
    del environment["VLLM_ENABLE_V1_MULTIPROCESSING"]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with host_process.running(command, environment, log_path, lambda: is_up(client)):
        yield client


def is_up(client):
    try:
        return bool(client.models.list())
    except openai.APIConnectionError:
        return False


@pytest.fixture(scope="module")
def client(build_dir, tmp_path_factory):
    log_path = tmp_path_factory.mktemp("server") / "log"
    with serve(HUB_NAME, build_dir, log_path, VLLM_SERVER_DEV_MODE="1") as connected:
        yield connected


@pytest.fixture(scope="module")
def engine(smollm2):
    with ferrule.load(smollm2, "cpu") as loaded:
        yield loaded


def complete(client, prompt=PROMPT, max_tokens=20, temperature=0, extra=None, **settings):
    extra = {"return_token_ids": True, "return_tokens_as_token_ids": True} | (extra or {})
    reply = client.completions.create(
        model="model",
        prompt=prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        extra_body=extra,
        **settings,
    )
    return reply.choices[0]


def by_id(row):
    return {int(name.removeprefix("token_id:")): value for name, value in row.items()}


def test_concurrent_requests(client, engine):
    prompts = [f"Fact number {i} about the ocean:" for i in range(32)]
    with ThreadPoolExecutor(32) as pool:
        choices = list(pool.map(lambda prompt: complete(client, prompt), prompts))
    expected = engine.generate(prompts, 20, temperature=0)
    assert [choice.token_ids for choice in choices] == [each.token_ids for each in expected]


def test_the_routes_for_sleep_and_reload(client):
    def post(route, **body):
        client.post(str(client.base_url.join(route)), body=body, cast_to=bytes)

    def is_sleeping():
        return client.get(str(client.base_url.join("/is_sleeping")), cast_to=object)["is_sleeping"]

    before = complete(client).token_ids
    post("/sleep?level=2")
    post("/wake_up?tags=weights")
    post("/collective_rpc", method="reload_weights")
    assert is_sleeping()
    post("/wake_up")
    assert not is_sleeping()
    assert complete(client).token_ids == before


def test_logprobs(client, engine):
    logprobs = complete(client, logprobs=5).logprobs
    expected = engine.generate(PROMPT, 20, temperature=0, logprobs=5)
    assert [by_id(row) for row in logprobs.top_logprobs] == expected.logprobs
    assert logprobs.token_logprobs == [max(row.values()) for row in expected.logprobs]


def test_prompt_logprobs(client, engine):
    rows = complete(client, max_tokens=1, extra={"prompt_logprobs": 3}).prompt_logprobs
    expected = engine.generate(PROMPT, 1, prompt_logprobs=3).prompt_logprobs
    assert [
        row and {int(id): got["logprob"] for id, got in row.items()} for row in rows
    ] == expected
    ids = engine.tokenize(PROMPT)
    logits = engine.logits(ids)
    ranks = [1 + (logits[i] > logits[i][token]).sum() for i, token in enumerate(ids[1:])]
    assert [row[str(token)]["rank"] for row, token in zip(rows[1:], ids[1:], strict=True)] == ranks
    # How lm-eval asks for them.
    echoed = complete(client, max_tokens=0, echo=True, logprobs=1).logprobs.token_logprobs
    assert echoed == [row and row[token] for row, token in zip(expected, ids, strict=True)]


def test_prompt_logprobs_of_a_single_token(client):
    """There is no row to score, and vLLM must still be able to send that between its processes."""
    choice = complete(client, [5], max_tokens=1, extra={"prompt_logprobs": 2}, timeout=60)
    assert choice.prompt_logprobs == [None]


def test_seeds(client, engine):
    first, again, other = (complete(client, temperature=1, seed=s).token_ids for s in (1, 1, 2))
    assert first == again == engine.generate(PROMPT, 20, temperature=1, top_k=0, seed=1).token_ids
    assert first != other


@pytest.mark.parametrize(
    ("name", "value"),
    [("frequency_penalty", 1.5), ("presence_penalty", 1.5), ("repetition_penalty", 1.8)],
)
def test_penalties(client, engine, name, value):
    prompt = "one two one two one two"
    tokens = complete(client, prompt, 40, extra={name: value}).token_ids
    assert tokens == engine.generate(prompt, 40, temperature=0, **{name: value}).token_ids
    assert tokens != complete(client, prompt, 40).token_ids


def test_json_schema_output_beside_free_requests(client, engine):
    def ask(seed):
        city = {"enum": [f"Zzyzx {seed}", f"Qaanaaq {seed}"]}
        properties = {"city": city, "people": {"type": "integer", "minimum": 1, "maximum": 999}}
        schema = {"type": "object", "properties": properties, "required": [*properties]}
        schema["additionalProperties"] = False
        reply = client.chat.completions.create(
            model="model",
            messages=QUESTION,
            max_tokens=200,
            temperature=0.7,
            seed=seed,
            response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": schema}},
        )
        answer = json.loads(reply.choices[0].message.content)
        assert answer.keys() == properties.keys()
        assert answer["city"] in city["enum"]
        assert 1 <= answer["people"] <= 999

    with ThreadPoolExecutor(8) as pool:
        free = pool.submit(complete, client, max_tokens=60)
        list(pool.map(ask, range(6)))
    assert free.result().token_ids == engine.generate(PROMPT, 60, temperature=0).token_ids


def test_a_grammar_that_leaves_no_token_fails_only_its_request(client, engine):
    extra = {"structured_outputs": {"choice": ["yes"]}, "allowed_token_ids": engine.tokenize("7")}
    with pytest.raises(openai.InternalServerError):
        complete(client, extra=extra)
    assert complete(client).text


def test_bad_words(client):
    prompt = "The largest city in the United States is"
    assert " New York" in complete(client, prompt).text
    text = complete(client, prompt, extra={"bad_words": ["New York"]}).text
    assert " New" in text
    assert "New York" not in text


def test_streaming_and_stop_strings(client, engine):
    stop = [engine.generate(PROMPT, 30, temperature=0).text[40:52]]
    expected = engine.generate(PROMPT, 30, temperature=0, stop=stop)
    assert expected.finish_reason == "stop"
    chunks = client.completions.create(
        model="model", prompt=PROMPT, max_tokens=30, temperature=0, stop=stop, stream=True
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"extra_body": {"vllm_xargs": {"anything": 1}}}, "vllm_xargs"),
        ({"extra_body": {"thinking_token_budget": 5}}, "thinking_token_budget"),
        ({"extra_body": {"repetition_penalty": 1e-50}}, "repetition_penalty"),
        ({"logprobs": True, "top_logprobs": 33}, "logprobs"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "multimodal"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_a_400(client, arguments, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.chat.completions.create(**{"model": "model", "messages": QUESTION} | arguments)
    assert complete(client).text


def test_an_architecture_that_vllm_and_transformers_do_not_know(folder_of, build_dir, tmp_path):
    folder = folder_of("renamed-gpt2")
    with serve(folder, build_dir, tmp_path / "log") as renamed, ferrule.load(folder, "cpu") as own:
        assert complete(renamed).text == own.generate(PROMPT, 20, temperature=0).text
