"""A request that cannot be served gets its reason, and takes no other with it."""

import math

import pytest

from triton_server import ENDLESS, GREEDY, PROMPT, Refusal, eventually, grpc, text_of


@pytest.mark.parametrize(
    ("sampling", "reason"),
    [
        ({"min_tokens": 2}, "cannot honour the sampling parameter min_tokens"),
        ({"best_of": 3}, "cannot honour .* best_of"),
        ({"prompt_logprobs": 0}, "cannot honour .* prompt_logprobs"),
        ({"bad_words": ["a"]}, "cannot honour .* bad_words"),
        ({"skip_special_tokens": False}, "cannot honour .* skip_special_tokens"),
        ({"structured_outputs": '{"regex": "a"}'}, "cannot honour .* structured_outputs"),
        ({"temprature": 0}, "unknown sampling parameter temprature; .* temperature, "),
        ({"é" * 99 + "🦀": 0}, "unknown sampling parameter é"),  # cut within a character
        (b'{"\xff": 0}', r"unknown sampling parameter \?"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 1e300}, "temperature"),
        ({"temperature": "warm"}, 'temperature must be a number, not "warm"'),
        ({"temperature": True}, "temperature must be a number"),
        ({"top_p": 0}, "top_p must be above 0"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": -2}, "top_k must be an integer from -1"),
        ({"max_tokens": 0}, "max_tokens must be an integer from 1"),
        ({"max_tokens": 1.5}, "max_tokens must be an integer"),
        ({"max_tokens": 2**40}, "max_tokens must be an integer"),
        ({"n": 129}, "n must be an integer from 1 to 128"),
        ({"seed": -2}, "seed must be an integer"),
        ({"seed": str(2**64)}, "seed must be an integer"),
        ({"logprobs": 33}, "logprobs must be an integer from 0 to 32"),
        ({"ignore_eos": "yes"}, "ignore_eos must be true or false"),
        ({"stop": [1]}, "stop must be a string"),
        ({"stop": [None]}, "stop must be a string"),
        ({"stop": "a\0b"}, "stop must be free of NUL"),
        ({"stop": [""]}, "stop string"),
        ({"stop_token_ids": [10**6]}, "stop token id 1000000 .* out of range"),
        ({"logit_bias": [1]}, "logit_bias must be a map"),
        ({"logit_bias": {"the": 1}}, "keys of logit_bias must be token ids"),
        ({"logit_bias": {10**6: 1}}, "1000000 in the logit bias"),
        ({"logit_bias": {1: math.nan}}, "logit_bias must be a number"),
        ({"lora_name": "absent"}, "absent"),
        ("", "sampling_parameters is not one whole JSON object"),
        ("[1]", "sampling_parameters is not one whole JSON object"),
        ("{} {}", "sampling_parameters is not"),
        ("{}\0{}", "sampling_parameters is not"),
        ("{temperature: 0}", "sampling_parameters is not JSON: .* at byte 1"),
        ("[" * 999, "sampling_parameters is not JSON: nesting too deep"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_sampling_parameters(server, tiny, sampling, reason):
    with pytest.raises(Refusal, match=reason):
        server.ask(tiny, text_input=PROMPT, sampling_parameters=sampling)


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"stream": True}, "text_input is missing"),
        ({"text_input": ""}, "the prompt is empty"),
        ({"text_input": b"\xc3("}, "text_input: .*UTF-8"),
        ({"text_input": PROMPT, "image": "aGk="}, "does not support the input image"),
        (
            {"text_input": PROMPT, "stream": True, "exclude_input_in_output": False},
            "cannot be false",
        ),
        ({"embedding_request": {"input": PROMPT}}, "this model generates"),
        (
            {"text_input": PROMPT, "options": {"parameters": {"colour": 1}}},
            "unknown sampling parameter colour",
        ),
    ],
)
def test_bad_inputs(server, tiny, inputs, reason):
    with pytest.raises(Refusal, match=reason):
        server.ask(tiny, **inputs)


def test_several_prompts_are_refused_even_if_the_config_allows_them(server, serve, tiny_settings):
    name = serve(tiny_settings, 'input { name: "text_input" data_type: TYPE_STRING dims: -1 }')
    with pytest.raises(Refusal, match="text_input: it must have one element"):
        server.ask(name, text_input=[PROMPT, PROMPT])


def test_a_failure_in_the_engine_ends_only_its_own_request(server, tiny, tiny_engine):
    forbidden = dict.fromkeys(range(tiny_engine.description["vocabulary"]), -math.inf)
    failures = server.statistics(tiny).inference_stats.fail.count
    with server.stream() as stream:
        sampling = {"logit_bias": forbidden, "n": 3}
        stream.send(tiny, text_input=PROMPT, stream=True, sampling_parameters=sampling)
        with pytest.raises(Refusal, match="no token"):
            stream.receive()
        stream.send(tiny, "next", text_input=PROMPT, stream=True, sampling_parameters=GREEDY)
        assert text_of(*stream.collect()["next"]) == tiny_engine.generate(PROMPT, **GREEDY).text
    assert server.statistics(tiny).inference_stats.fail.count == failures + 1


def test_a_long_prompt_and_a_full_queue(server, serve, tiny_settings):
    """Server 2.51 reads a freed error for the HTTP status, so any failing one will do."""
    name = serve(tiny_settings | {"max_sequences": 1, "max_queue": 1, "cache_tokens": 1 << 16})
    status, reply = server.post(name, text_input="a " * (1 << 17))
    assert status >= 400
    assert "the cache holds" in reply["error"]

    with server.stream() as stream:
        stream.send(name, text_input=PROMPT, stream=True, sampling_parameters=ENDLESS)
        stream.receive()
        stream.send(name, text_input=PROMPT)
        eventually(lambda: server.metrics(name)["ferrule_requests_waiting"] == 1)
        status, reply = server.post(name, text_input=PROMPT)
        assert status >= 400
        assert "the queue is full" in reply["error"]


@pytest.mark.parametrize("streams", [False, True])
def test_an_output_that_does_not_fit_the_clients_shared_memory(server, tiny, streams):
    from tritonclient.utils import shared_memory

    key = f"/ferrule-test-{server.process.pid}"
    region = shared_memory.create_shared_memory_region("small", key, 2)
    try:
        server.client.register_system_shared_memory("small", key, 2)
        output = grpc.InferRequestedOutput("text_output")
        output.set_shared_memory("small", 2)
        with pytest.raises(Refusal, match="shared memory size"):
            server.ask(tiny, text_input=PROMPT, stream=streams, options={"outputs": [output]})
        assert server.is_idle(tiny)
    finally:
        server.client.unregister_system_shared_memory("small")
        shared_memory.destroy_shared_memory_region(region)
