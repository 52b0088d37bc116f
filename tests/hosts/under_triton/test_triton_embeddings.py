"""An embedding model under Triton gives the vectors of ferrule's embed()."""

import json

import numpy as np
import pytest

import ferrule
from triton_server import PLAIN, Refusal, eventually, outputs_of, tensors

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SETTINGS = {"model": NAME, "device": "cpu", "threads": 1}
TEXTS = ["A ferrule binds two things.", "", "naïve\0 🦀", "long " * 400]


@pytest.fixture(scope="module")
def embedder():
    with ferrule.load(**SETTINGS) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def minilm(server):
    yield server.load("minilm", SETTINGS)
    server.remove("minilm")


def vectors(response):
    return np.array([json.loads(each) for each in response["text_output"]], np.float32)


def test_the_request_of_the_vllm_backend(server, minilm, embedder):
    counts = {"return_num_input_tokens": True, "return_num_output_tokens": True}
    for pooling, dimensions in [({}, None), ({"dimensions": [32]}, 32)]:
        request = {"input": TEXTS[0], "pooling_params": pooling}
        response = server.ask(minilm, text_input="", embedding_request=request, **counts)
        assert np.array_equal(vectors(response), embedder.embed(TEXTS[:1], dimensions=dimensions))
        assert response["num_input_tokens"] == [len(embedder.tokenize(TEXTS[0]))]
        assert response["num_output_tokens"] == [0]


def test_a_list_of_texts_with_a_prompt(server, minilm, embedder):
    response = server.ask(minilm, embedding_request={"input": TEXTS, "prompt": "query: "})
    assert np.array_equal(vectors(response), embedder.embed(TEXTS, prompt="query: "))


def test_text_input_over_http(server, minilm, embedder):
    _, reply = server.post(minilm, text_input=TEXTS[0], dimensions=8)
    assert np.array_equal(
        np.float32(json.loads(reply["text_output"])), embedder.embed(TEXTS[0], dimensions=8)
    )


def test_plain_calls(server, serve, embedder):
    result = server.client.infer(serve(SETTINGS, PLAIN), [*tensors(text_input=TEXTS[0])])
    assert np.array_equal(vectors(outputs_of(result)), embedder.embed(TEXTS[:1]))


def test_waiting_requests_run_together_and_a_bad_one_fails_alone(server, minilm, embedder):
    before = server.statistics(minilm)
    cases = [
        (f"text number {i}", [None, 16][i % 2], [None, "a: ", "b: "][i % 3]) for i in range(48)
    ]
    with server.stream() as stream:
        stream.send(minilm, "slow", embedding_request={"input": TEXTS[-1:] * 16})
        for index, (text, dimensions, prompt) in enumerate(cases):
            request = {"input": text, "dimensions": dimensions, "prompt": prompt}
            stream.send(minilm, str(index), embedding_request=request)
            if index == 20:
                stream.send(minilm, text_input=b"\xff")
        responses, failures = {}, []
        while stream.unfinished:
            try:
                request_id, responses[request_id], _ = stream.receive()
            except Refusal as failure:
                failures.append(str(failure))
    assert ["UTF-8" in each for each in failures] == [True]
    for index, (text, dimensions, prompt) in enumerate(cases):
        expected = embedder.embed([text], dimensions=dimensions, prompt=prompt)
        assert np.array_equal(vectors(responses[str(index)]), expected)
    after = server.statistics(minilm)
    assert after.inference_count - before.inference_count == len(cases) + 1
    assert after.execution_count - before.execution_count < len(cases) / 2


def test_waiting_requests_can_be_cancelled(server):
    name = server.load("abandoned", SETTINGS)  # which the server may never unload
    with server.stream() as stream:
        for _ in range(100):
            stream.send(name, embedding_request={"input": TEXTS[-1:] * 8})
        stream.receive()
    eventually(lambda: server.statistics(name).inference_stats.fail.count > 0)


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"embedding_request": {"input": [1, 2]}}, "token ids are not supported"),
        ({"embedding_request": {"input": []}}, "input must be a string or a list"),
        ({"embedding_request": {}}, "give either text_input"),
        ({"embedding_request": {"input": "a"}, "text_input": "b"}, "give either text_input"),
        ({"embedding_request": {"input": "a", "dimensions": 385}}, "from 1 to 384"),
        (
            {"embedding_request": {"input": "a", "pooling_params": {"normalize": False}}},
            "normalize",
        ),
        ({"embedding_request": {"input": "a", "prompt_name": "absent"}}, "absent"),
        ({"embedding_request": {"inputs": "a"}}, "unknown embedding setting inputs"),
        ({"embedding_request": "a"}, "embedding_request is not JSON"),
        ({"text_input": "a", "sampling_parameters": {}}, "only embeds, .* sampling_parameters"),
        ({"text_input": "a", "return_logprobs": True}, "only embeds, .* return_logprobs"),
    ],
)
def test_bad_requests(server, minilm, inputs, reason):
    with pytest.raises(Refusal, match=reason):
        server.ask(minilm, **inputs)


def test_the_engines_options_are_refused(serve):
    with pytest.raises(Refusal, match="cache_tokens is an option of the engine"):
        serve(SETTINGS | {"cache_tokens": 64})
