"""`sglang serve` and the official OpenAI client."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
import sglang_server
from sglang_server import assert_close

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Photosynthesis is",
    "def fibonacci(n):",
    "In 1492,",
    "日本の首都は",
    "Tea, unlike coffee,",
]
QUESTION = [{"role": "user", "content": "Name a city and its population, as JSON."}]


def client_of(server):
    import openai

    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def complete(server, prompt, **settings):
    settings = {"max_tokens": 16, "temperature": 0} | settings
    return client_of(server).completions.create(model="default", prompt=prompt, **settings)


def chat(server, messages=QUESTION, **settings):
    settings = {"max_tokens": 24, "temperature": 0} | settings
    return client_of(server).chat.completions.create(model="default", messages=messages, **settings)


@pytest.fixture(scope="module")
def server(sglang, smollm2, tmp_path_factory):
    """By the hub's name. After each test it must still be right."""
    log_path = tmp_path_factory.mktemp("server") / "log"
    with (
        ferrule.load(smollm2, "cpu", threads=1, cache_tokens=4096) as engine,
        sglang_server.spawned(NAME, engine, log_path, ["--tool-call-parser=auto"]) as started,
    ):
        yield started


def assert_still_serves(server):
    server.generate([server.prompt(3, seed=0)], 2)


def test_the_log_names_the_plugin(server, build_dir):
    assert f"Ferrule runs llama from {build_dir}" in server.log_path.read_text()


def test_concurrent_requests(server):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        replies = list(pool.map(lambda prompt: complete(server, prompt), PROMPTS))
    expected = server.engine.generate(PROMPTS, 16, temperature=0)
    assert [reply.choices[0].text for reply in replies] == [each.text for each in expected]


def test_chat_ends_where_the_engine_does(server):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    [choice] = chat(server, question, max_tokens=60).choices
    expected = server.engine.chat(question, max_tokens=60, temperature=0)
    assert (choice.message.content, choice.finish_reason) == (expected.text, "stop")


@pytest.mark.parametrize("prompt", [PROMPTS[0], PROMPTS[3]])
def test_streamed_text_equals_unstreamed(server, prompt):
    pieces = [chunk.choices[0].text for chunk in complete(server, prompt, stream=True)]
    assert len(pieces) > 1
    assert "".join(pieces) == complete(server, prompt).choices[0].text


def test_streamed_chat_equals_unstreamed(server):
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(server, stream=True)]
    assert len(pieces) > 2
    assert "".join(pieces) == chat(server).choices[0].message.content


def test_a_dropped_stream(server):
    with complete(server, PROMPTS[1], max_tokens=2000, stream=True) as chunks:
        next(chunks)
    assert_still_serves(server)


def test_echoed_prompt_logprobs(server):
    text = "The first trains frightened horses, but soon every town wanted a station."
    given = complete(server, text, max_tokens=1, echo=True, logprobs=1).choices[0].logprobs
    rows = server.engine.generate(text, 1, prompt_logprobs=0).prompt_logprobs[1:]
    assert given.token_logprobs[0] is None
    assert_close(given.token_logprobs[1:-1], [sum(row.values()) for row in rows])


def test_json_schema_output(server):
    city = {"city": {"enum": ["Oslo", "Lima"]}, "big": {"type": "boolean"}}
    schema = {"type": "object", "properties": city, "required": [*city]}
    wanted = {"name": "city", "schema": schema | {"additionalProperties": False}}
    form = {"type": "json_schema", "json_schema": wanted}
    reply = chat(server, max_tokens=60, response_format=form).choices[0].message.content
    assert json.loads(reply).keys() == city.keys()


def test_sampling_keeps_to_the_top_tokens(server):
    reply = complete(server, PROMPTS[0], max_tokens=1, temperature=2, n=24, extra_body={"top_k": 3})
    [row] = server.engine.generate(PROMPTS[0], 1, temperature=0, logprobs=3).logprobs
    drawn = {choice.text for choice in reply.choices}
    assert len(drawn) > 1
    assert drawn <= {server.engine.detokenize([id]) for id in row}


@pytest.mark.parametrize("penalty", [{"frequency_penalty": 1.5}, {"repetition_penalty": 2}])
def test_a_penalty_breaks_a_loop(server, penalty):
    prompt = "one two one two one two one"
    plain = complete(server, prompt).choices[0].text
    assert complete(server, prompt, extra_body=penalty).choices[0].text != plain


def test_a_seed_is_refused_only_where_it_would_matter(server):
    import openai

    assert complete(server, PROMPTS[0], seed=1, max_tokens=1).choices[0].text
    with pytest.raises(openai.BadRequestError, match="cannot honour a seed"):
        complete(server, PROMPTS[0], seed=1, temperature=0.7)


def test_an_image_in_a_chat(server):
    import openai

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(openai.BadRequestError, match=r"image|multimodal"):
        chat(server, [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}])


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"input_ids": [1, 49152]}, "token id 49152 is outside the vocabulary"),
        ({"input_ids": [-1, 1]}, "token id -1 is outside the vocabulary"),
        ({"input_ids": [[1], [49152]]}, "token id 49152 is outside the vocabulary"),
        ({"input_ids": []}, "empty"),
        ({"text": ""}, "empty"),
        ({"input_ids": [1] * 8192}, "context length"),
        ({"text": "a", "image_data": "data:image/png;base64,AAAA"}, "image_data"),
        ({"text": "a", "return_hidden_states": True}, "hidden states"),
        ({"text": "a", "return_routed_experts": True}, "return_routed_experts"),
        ({"text": "a b", "token_indices_to_pool": [0]}, "token_indices_to_pool"),
        ({"text": "a b", "multi_item_delimiter_indices": [0]}, "multi_item_delimiter_indices"),
        ({"text": "a", "return_logprob": True, "top_logprobs_num": 49153}, "top_logprobs_num"),
        ({"text": "a", "lora_path": "adapter"}, "LoRA"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_request_is_a_400(server, body, named):
    status, text = server.request("/generate", body)
    assert (status, named in text) == (400, True), text
    assert_still_serves(server)


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("/update_weights_from_disk", {"model_path": NAME}, "cannot take new weights"),
        ("/release_memory_occupation", {}, "cannot release or resume memory"),
        ("/resume_memory_occupation", {}, "cannot release or resume memory"),
        ("/weights_checker", {"action": "checksum"}, "cannot check weights"),
        ("/v1/embeddings", {"input": "a", "model": NAME}, "embedding model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_call(server, route, body, named):
    status, text = server.request(route, body)
    assert (status, named in text) == (400, True), text
    assert_still_serves(server)


@pytest.mark.parametrize("route", ["init_weights_send_group_for", "send_weights_to"])
def test_weights_are_not_exported(server, route):
    with socket.create_server(("127.0.0.1", 0)) as peer:
        host, port = peer.getsockname()
        body = {"master_address": host, "ports": str(port), "group_rank": 1, "world_size": 2}
        status, text = server.request(f"/{route}_remote_instance", body)
    assert (status, "cannot export weights" in text) == (400, True), text
    assert_still_serves(server)


def test_an_architecture_that_sglang_and_transformers_do_not_know(serve):
    s = serve("renamed-gpt2")
    assert re.search(
        r"Ferrule runs quillon from \S+/examples/renamed-gpt2.so", s.log_path.read_text()
    )
    expected = s.engine.generate(PROMPTS[:3], 16, temperature=0)
    assert [each.text for each in complete(s, PROMPTS[:3]).choices] == [e.text for e in expected]


def test_a_token_that_the_plugin_refuses(serve):
    s = serve("placeholders")
    [refused, *_] = s.engine.description["refused_tokens"]
    status, text = s.request("/generate", {"input_ids": [1, refused["id"]]})
    assert (status, refused["reason"] in text) == (400, True), text


def test_the_flags_that_change_the_numbers(serve, config_only):
    flags = [f"--model-path={config_only}", "--load-format=dummy", "--dtype=float32"]
    s = serve("tiny", *flags, quantize="q8_0")
    options = {"dummy_weights": True, "quantize": "q8_0"}
    with ferrule.load(config_only, "cpu", "float32", **options) as s.engine:
        s.generate([s.prompt(20, seed=0)], 8)
