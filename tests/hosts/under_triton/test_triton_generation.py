"""Triton's clients get what the engine API gives."""

import json
import math
import random

import numpy as np
import pytest

import ferrule
from triton_server import (
    FACTS,
    GREEDY,
    PLAIN,
    PROMPT,
    Refusal,
    assert_same,
    outputs_of,
    tensors,
    text_of,
    token_ids,
)

PROMPTS = [PROMPT, "def fibonacci(n):", "日本語のテキスト 🦀\0 and more", "one, two, three, " * 15]


@pytest.mark.parametrize("name", ["smollm2", "gpt2", "qwen3_5"])
def test_greedy_tokens_are_the_engines_whether_streamed_or_not(
    request, server, serve, build_dir, name
):
    plugins = [build_dir / "lib" / "examples" / "gpt2.so"] if name == "gpt2" else []
    settings = {"model": request.getfixturevalue(name), "device": "cpu", "plugins": plugins}
    sampling = GREEDY | {"logprobs": 2}
    with ferrule.load(**settings) as engine:
        expected = engine.generate(PROMPTS, **sampling)
    assert len({tuple(each.token_ids) for each in expected}) == len(PROMPTS)

    model = serve(settings)
    with server.stream() as stream:
        for index, prompt in enumerate(PROMPTS):
            for streams in (False, True):
                inputs = {"text_input": prompt, "sampling_parameters": sampling, "stream": streams}
                stream.send(model, f"{index} {streams}", **inputs, **FACTS)
        responses = stream.collect()
    for index, result in enumerate(expected):
        (whole,), pieces = responses[f"{index} False"], responses[f"{index} True"]
        assert_same(whole, result)
        assert (text_of(*pieces), token_ids(*pieces)) == (result.text, result.token_ids)
        assert sum(each["num_output_tokens"][0] for each in pieces) == len(result.token_ids)
        reasons = [each["finish_reason"][0] for each in pieces]
        assert reasons == ["None"] * (len(pieces) - 1) + [result.finish_reason]


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0.8},
        {"temperature": 1.5, "top_k": 5},
        {"temperature": 1.0, "top_p": 0.01},
        {"temperature": 1.0, "min_p": 0.5},
        {"temperature": 1.0, "seed": 2**64 - 1},
        {"repetition_penalty": 0.2},
        {"frequency_penalty": -1.5},
        {"presence_penalty": -1.5},
        {"logit_bias": {300: 3.5, 301: 3.6}},
        {"logit_bias": {2: 100}},
        {"logit_bias": {2: 100}, "ignore_eos": True},
        {"max_tokens": 3},
        {"logprobs": 32},
    ],
    ids=str,
)
def test_each_parameter_acts_as_in_the_engine(server, tiny, tiny_engine, sampling):
    base = GREEDY | {"seed": 7, "logprobs": 0}
    result = tiny_engine.generate(PROMPT, **base | sampling)
    usual = tiny_engine.generate(PROMPT, **base)
    assert result.logprobs != usual.logprobs
    assert_same(server.generate(tiny, **base | sampling), result)


def test_stops_and_forbidden_tokens(server, tiny, tiny_engine):
    ids = tiny_engine.generate(PROMPT, **GREEDY).token_ids
    across_two = tiny_engine.detokenize(ids[5:7])[1:-1]
    cases = [{"stop": across_two}, {"stop": ["never said", across_two]}]
    cases += [{"stop_token_ids": [9, ids[4]]}, {"logit_bias": {ids[0]: -math.inf}}]
    for case in cases:
        result = tiny_engine.generate(PROMPT, logprobs=0, **GREEDY, **case)
        assert result.token_ids != ids
        assert_same(server.generate(tiny, **GREEDY, **case), result)
        inputs = {"text_input": PROMPT, "sampling_parameters": GREEDY | case}
        assert text_of(*server.responses(tiny, stream=True, **inputs)) == result.text


def test_a_stream_never_splits_a_character(server, tiny, tiny_engine):
    parts = tiny_engine.tokenize("𓀀")
    assert len(parts) > 1
    sampling = {
        "temperature": 1,
        "seed": 1,
        "max_tokens": 300,
        "logit_bias": dict.fromkeys(parts, 30),
    }
    expected = tiny_engine.generate(PROMPT, **sampling).text
    assert any(ord(each) > 0xFFFF for each in expected)
    pieces = server.responses(tiny, text_input=PROMPT, stream=True, sampling_parameters=sampling)
    assert text_of(*pieces) == expected


def test_top_p_is_a_share_of_what_min_p_leaves_as_in_vllm(server, tiny, tiny_engine):
    logits = tiny_engine.logits(tiny_engine.tokenize(PROMPT))[-1]
    shares = {300: 0.5, 301: 0.3, 302: 0.2}
    bias = {token: 50 + math.log(share) - float(logits[token]) for token, share in shares.items()}
    sampling = {"temperature": 1, "max_tokens": 1, "n": 64, "seed": 0, "logit_bias": bias}

    def drawn(**cuts):
        response = server.generate(tiny, **sampling, **cuts)
        return {token_ids(response, choice=index)[0] for index in range(64)}

    assert drawn(top_p=0.6) == drawn(min_p=0.5) == {300, 301}
    assert drawn(top_p=0.6, min_p=0.5) == {300}


def test_defaults(server, smol, model):
    """The prompt and 16 tokens, sampled as generation_config.json says, and no other output."""
    expected = model.generate(PROMPT, 16).text
    assert server.ask(smol, text_input=PROMPT) == {"text_output": [PROMPT + expected]}


def test_a_seed_is_random_unless_given(server, tiny):
    seeds = [{}, {}, {"seed": -1}, {"seed": -1}, {"seed": None}]
    texts = {text_of(server.generate(tiny, temperature=1, **seed)) for seed in seeds}
    assert len(texts) == len(seeds)


def test_null_max_tokens_fills_the_context(server, serve, tiny_settings):
    response = server.generate(serve(tiny_settings | {"max_context": 40}), max_tokens=None)
    assert response["num_input_tokens"][0] + response["num_output_tokens"][0] == 40


def test_several_choices(server, tiny, tiny_engine):
    sampling = {"temperature": 1, "max_tokens": 30, "logit_bias": {2: 9}, "logprobs": 0}
    expected = tiny_engine.generate([PROMPT] * 4, seed=[5, 6, 7, 8], **sampling)
    assert len({len(each.token_ids) for each in expected}) > 1
    inputs = {"text_input": PROMPT, "sampling_parameters": sampling | {"n": 4, "seed": 5}}
    assert server.ask(tiny, **inputs) == {"text_output": [PROMPT + each.text for each in expected]}
    pieces = server.responses(tiny, stream=True, **inputs, **FACTS)
    assert pieces[-1]["finish_reason"] == [each.finish_reason for each in expected]
    for index, result in enumerate(expected):
        assert text_of(*pieces, choice=index) == result.text
        assert token_ids(*pieces, choice=index) == result.token_ids


def test_ranks_texts_and_sums_of_logprobs(server, smol, model):
    sampling = {"temperature": 2, "seed": 3, "max_tokens": 8}
    result = model.generate(PROMPT, logprobs=3, **sampling)
    logits = model.logits(model.tokenize(PROMPT) + result.token_ids[:-1])[-8:]
    maps = json.loads(server.generate(smol, logprobs=3, **sampling)["logprobs"][0])
    assert max(map(len, maps)) == 4
    for row, entries in zip(logits, maps, strict=True):
        for token, entry in entries.items():
            assert entry["rank"] == 1 + np.count_nonzero(row > row[int(token)])
            assert entry["decoded_token"] == model.detokenize([int(token)], False)

    total = sum(each[token] for each, token in zip(result.logprobs, result.token_ids, strict=True))
    inputs = {"text_input": PROMPT, "sampling_parameters": sampling}
    inputs |= {"return_cumulative_logprob": True, "return_logprobs": True}
    for streams in (False, True):
        last = server.responses(smol, stream=streams, **inputs)[-1]
        assert (last["cumulative_logprob"], last["logprobs"]) == ([np.float32(total)], ["null"])


def test_only_the_outputs_that_a_client_names_are_sent(server, tiny):
    response = server.ask(tiny, text_input=PROMPT, outputs=["finish_reason"], **FACTS)
    assert response == {"finish_reason": ["length"]}


def test_the_spellings_of_nvidias_clients(server, tiny, tiny_engine):
    expected = tiny_engine.generate(PROMPT, 9, temperature=0.1, top_p=0.95, seed=4).text
    spelled = {"temperature": "0.1", "top_p": "0.95", "max_tokens": "9", "seed": "4", "top_k": -1}
    from_openai = {"n": 1, "best_of": 1, "logprobs": False, "min_tokens": 0, "ignore_eos": "False"}
    from_openai |= {
        "frequency_penalty": 0.0,
        "stop": None,
        "bad_words": [],
        "prompt_logprobs": None,
    }
    assert text_of(server.generate(tiny, **spelled, **from_openai)) == expected


def test_request_parameters(server, tiny, tiny_engine):
    sampling = {"temperature": 0.7, "seed": 4, "max_tokens": 9, "ignore_eos": True, "stop": "zzz"}
    expected = PROMPT + tiny_engine.generate(PROMPT, **sampling).text
    assert (
        text_of(server.ask(tiny, text_input=PROMPT, options={"parameters": sampling})) == expected
    )

    rest = {"temperature": sampling.pop("temperature")}
    inputs = {"text_input": PROMPT, "sampling_parameters": sampling}
    assert (
        text_of(server.ask(tiny, options={"parameters": rest | {"x-tenant": "a"}}, **inputs))
        == expected
    )
    with pytest.raises(Refusal, match="seed is given twice"):
        server.ask(tiny, options={"parameters": {"seed": 5}}, **inputs)

    servers_own = {"enable_empty_final_response": True, "priority": 1, "timeout": 10**8}
    assert text_of(server.ask(tiny, text_input=PROMPT, options=servers_own)).startswith(PROMPT)


def test_http(server, smol, model):
    expected = model.generate(PROMPT, **GREEDY).text
    for body in (
        GREEDY,
        {"parameters": GREEDY | {"stream": False}},
        {"sampling_parameters": json.dumps(GREEDY)},
    ):
        status, reply = server.post(smol, text_input=PROMPT, **body)
        assert (status, reply["text_output"]) == (200, PROMPT + expected)

    body = {"text_input": PROMPT, "stream": True, **GREEDY}
    with server.open("http", f"v2/models/{smol}/generate_stream", body) as reply:
        events = [json.loads(line.removeprefix(b"data: ")) for line in reply if line.strip()]
    assert len(events) > 1
    assert "".join(each["text_output"] for each in events) == expected


def test_a_model_that_is_not_decoupled_takes_plain_calls(server, serve, tiny_settings, tiny_engine):
    name = serve(tiny_settings, PLAIN)
    result = server.client.infer(name, [*tensors(text_input=PROMPT, sampling_parameters=GREEDY)])
    assert text_of(outputs_of(result)) == PROMPT + tiny_engine.generate(PROMPT, **GREEDY).text
    with pytest.raises(Refusal, match="stream needs a decoupled model"):
        server.client.infer(name, [*tensors(text_input=PROMPT, stream=True)])


def test_many_requests_in_a_small_cache(server, serve, tiny_settings, tiny_engine):
    name = serve(tiny_settings | {"cache_tokens": 256})
    draw = random.Random(0)
    prompts = [
        " ".join(map(str, draw.choices(range(99), k=draw.randint(1, 12)))) for _ in range(32)
    ]
    sampling = {"temperature": 1, "max_tokens": 50, "ignore_eos": True}
    expected = tiny_engine.generate(prompts, seed=range(32), **sampling)
    with server.stream() as stream:
        for index, prompt in enumerate(prompts):
            inputs = {"text_input": prompt, "sampling_parameters": sampling | {"seed": index}}
            stream.send(name, str(index), stream=True, **inputs)
        responses = stream.collect()
    assert [text_of(*responses[str(index)]) for index in range(32)] == [e.text for e in expected]

    assert server.is_idle(name)
    counts = server.metrics(name)
    assert counts["ferrule_preemptions_total"] > 0
    assert counts["ferrule_generated_tokens_total"] == 32 * 50
    assert counts["ferrule_prompt_tokens_total"] == sum(each.prompt_tokens for each in expected)
    assert counts["ferrule_cache_blocks"] > 0
    assert counts["nv_inference_request_success"] == counts["nv_inference_exec_count"] == 32


def test_requests_share_the_prefix_cache(server, serve, tiny_settings):
    name = serve(tiny_settings)
    first, second = (server.generate(name, PROMPTS[-1], **GREEDY) for _ in range(2))
    assert first == second
    assert server.metrics(name)["ferrule_cached_tokens_total"] > first["num_input_tokens"][0] / 2
