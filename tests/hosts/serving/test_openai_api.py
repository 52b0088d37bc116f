"""The official client against `ferrule serve`, which must agree with the engine API."""

import shutil

import numpy as np
import openai
import pytest
import tokenizers

import ferrule
from server_process import GREEDY, WITH_IDS, following, serving

PROMPT = "The capital of France is"
MESSAGES = [{"role": "user", "content": "Name a colour."}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def complete(server, prompt=PROMPT, **settings):
    return server.openai.completions.create(model="m", prompt=prompt, **GREEDY | settings)


def chat(server, messages=MESSAGES, model="m", **settings):
    create = server.openai.chat.completions.create
    return create(model=model, messages=messages, **GREEDY | {"max_tokens": 8} | settings)


def test_completions_give_the_engines_tokens(server, model):
    prompts = [PROMPT, "Once upon a time"]
    expected = model.generate(prompts, **GREEDY)
    for given in (prompts, [*map(model.tokenize, prompts)]):
        reply = complete(server, given, **WITH_IDS)
        assert [(c.index, c.token_ids, c.text, c.finish_reason) for c in reply.choices] == [
            (index, each.token_ids, each.text, each.finish_reason)
            for index, each in enumerate(expected)
        ]
        assert reply.usage.prompt_tokens == sum(each.prompt_tokens for each in expected)
        assert reply.usage.completion_tokens == sum(len(each.token_ids) for each in expected)


def test_chat_gives_the_engines_tokens(server, model):
    expected = model.chat(MESSAGES, max_tokens=12, **GREEDY)
    reply = chat(server, max_tokens=12, **WITH_IDS)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.token_ids, choice.finish_reason) == (expected.token_ids, expected.finish_reason)

    parts = [{"role": "user", "content": [{"type": "text", "text": MESSAGES[0]["content"]}]}]
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = chat(server, parts, max_tokens=None, max_completion_tokens=12, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert chunks[0].choices[0].delta.role == "assistant"
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + [expected.finish_reason]
    assert last.usage.total_tokens == reply.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_a_developers_message_is_the_systems(server):
    first, second = (
        chat(server, [{"role": role, "content": "Be brief."}, *MESSAGES], max_tokens=1, **WITH_IDS)
        for role in ("system", "developer")
    )
    assert first.choices[0].prompt_token_ids == second.choices[0].prompt_token_ids


def test_each_choice_has_the_next_seed(server, model):
    settings = {"temperature": 1.3, "top_p": 0.95, "frequency_penalty": 0.5, "max_tokens": 6}
    more = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2}
    body = more | {"return_token_ids": True}
    reply = complete(server, n=3, seed=-1, logit_bias={"260": -100}, extra_body=body, **settings)
    seeds = [2**64 - 1, 0, 1]
    expected = model.generate([PROMPT] * 3, seed=seeds, logit_bias={260: -100}, **settings | more)
    assert [choice.token_ids for choice in reply.choices] == [each.token_ids for each in expected]
    assert len({choice.text for choice in reply.choices}) == 3
    assert reply.usage.prompt_tokens == expected[0].prompt_tokens


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        ("one, two, three,", {"stop": ["e, si"]}),  # it spans tokens
        ("one, two, three,", {"stop": ", five, nine", "max_tokens": 3}),  # and is left unfinished
        ("🙂🙂🙂🙂🙂🙂", {"echo": True, "logprobs": 2, "max_tokens": 7}),
        ([PROMPT, "Hello"], {"n": 2, "temperature": 1, "seed": 3, "max_tokens": 4}),
    ],
)
def test_streamed_and_unstreamed_are_equal(server, prompt, settings):
    whole = complete(server, prompt, **settings).choices
    pieces = [each for c in complete(server, prompt, stream=True, **settings) for each in c.choices]
    for choice in whole:
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text != ""
        assert [p.finish_reason for p in own if p.finish_reason] == [choice.finish_reason]
        for key, values in choice.logprobs or ():
            assert [value for piece in own for value in getattr(piece.logprobs, key)] == values


def test_echo_scores_the_prompt(server, model):
    expected = model.generate(PROMPT, 3, logprobs=2, prompt_logprobs=2, **GREEDY)
    ids, scores = model.tokenize(PROMPT), expected.prompt_logprobs + expected.logprobs
    (choice,) = complete(server, ids, max_tokens=3, echo=True, logprobs=2).choices
    scored = choice.logprobs
    assert choice.text == PROMPT + expected.text == "".join(scored.tokens)
    assert scored.token_logprobs == [
        each and each[token] for token, each in zip(ids + expected.token_ids, scores, strict=True)
    ]
    assert scored.top_logprobs == [
        each and {model.detokenize([token]): score for token, score in each.items()}
        for each in scores
    ]
    assert scored.text_offset == [len("".join(scored.tokens[:i])) for i in range(len(scores))]
    (alone,) = complete(server, max_tokens=0, echo=True, logprobs=0).choices
    assert (alone.text, alone.logprobs.token_logprobs) == (PROMPT, scored.token_logprobs[:-3])


def test_logprobs_keep_the_bytes_of_split_characters(server, smollm2):
    oracle = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    settings = {"logprobs": True, "top_logprobs": 3, **following({"const": "🦩"})}
    (choice,) = chat(server, **settings, **WITH_IDS).choices
    *content, end = choice.logprobs.content
    assert b"".join(bytes(each.bytes) for each in content).decode() == '"🦩"'
    assert any(each.token.startswith("bytes:\\x") for each in content)
    assert end.token == oracle.id_to_token(choice.token_ids[-1])
    for each in content:
        scores = [other.logprob for other in each.top_logprobs]
        assert len(scores) == 3
        assert scores == sorted(scores, reverse=True)
        assert each.logprob <= scores[0]


def test_alternatives_that_are_parts_of_characters_stay_apart(server, model, smollm2):
    prompt = model.tokenize("🦩 🦩")[:-1]
    (expected,) = model.generate(prompt, 1, temperature=0, logprobs=5).logprobs
    tokens, _ = ferrule.Tokenizer(smollm2).list_tokens()
    (top,) = complete(server, prompt, max_tokens=1, logprobs=5).choices[0].logprobs.top_logprobs
    assert all(spelling.startswith("bytes:") for spelling in top)
    spelled = [bytes.fromhex(each.removeprefix("bytes:").replace("\\x", "")) for each in top]
    assert sorted(spelled) == sorted(tokens[token] for token in expected)


def test_models(server):
    (listed,) = server.openai.models.list()
    assert (listed.id, listed.max_model_len) == ("m", 8192)
    assert server.openai.models.retrieve("m") == listed
    with pytest.raises(openai.NotFoundError, match=r"no model .*a/b.*the models are .*m"):
        server.openai.models.retrieve("a/b")
    with pytest.raises(openai.NotFoundError):
        chat(server, model="other")


def test_tools_are_left_to_vllm(server):
    with pytest.raises(openai.BadRequestError, match=r"tool calls.*vLLM"):
        chat(server, tools=[{"type": "function", "function": {"name": "f"}}])
    assert chat(server, tools=[], tool_choice="none", max_tokens=1).choices


SOUND = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": ""}}]}]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (COMPLETIONS, {"prompt": None}, "lacks prompt"),
        (COMPLETIONS, {"prompt": ""}, "the prompt is empty"),
        (COMPLETIONS, {"prompt": []}, "the prompt is empty"),
        (COMPLETIONS, {"prompt": 5}, "the prompt must be"),
        (COMPLETIONS, {"prompt": ["a", {}]}, "the prompt must be"),
        (COMPLETIONS, {"prompt": [1, 10**6], "echo": True}, "out of range"),
        (COMPLETIONS, {"prompt": [1] * 9000}, "over the context of 8192"),
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "max_requests is 1024"),
        (COMPLETIONS, {"max_tokens": -1}, "max_tokens -1 is out of range"),
        (COMPLETIONS, {"max_tokens": [1]}, "max_tokens must be an integer"),
        (COMPLETIONS, {"temperature": "hot"}, "temperature must be a number"),
        (COMPLETIONS, {"temperature": -1}, "temperature"),
        (COMPLETIONS, {"stream": "yes"}, "stream must be true or false"),
        (COMPLETIONS, {"stop": {"a": 1}}, "stop must be"),
        (COMPLETIONS, {"stop": "a" * 5000}, "stop strings have more than"),
        (COMPLETIONS, {"logit_bias": {"the": 1}}, "a key of logit_bias"),
        (COMPLETIONS, {"logprobs": 33}, "at most 32"),
        (COMPLETIONS, {"n": 0}, "n 0 is out of range"),
        (COMPLETIONS, {"best_of": 3}, "best_of 3 is not supported"),
        (COMPLETIONS, {"suffix": "end"}, "suffix 'end' is not supported"),
        (COMPLETIONS, {"temprature": 0}, "not supported: 'temprature'"),
        (COMPLETIONS, {"stream_options": {"more": 1}}, "stream_options has fields"),
        (CHAT, {"messages": []}, "there are no messages"),
        (CHAT, {"messages": [MESSAGES]}, "a message must be"),
        (CHAT, {"messages": IMAGE}, "no URL is fetched"),
        (CHAT, {"messages": SOUND}, "audio"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        (CHAT, {"tool_choice": "required"}, "vLLM"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        ("/v1/embeddings", {"input": "a"}, "this model generates"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_told_why(server, path, body, words, stream):
    good = {COMPLETIONS: {"prompt": "a", "stream": stream}, CHAT: {"messages": MESSAGES}}
    assert words in server.refusal(path, **good.get(path, {}) | body)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not JSON"),
        (b'{"prompt": "a"', "not JSON"),
        (b'{"prompt": "\xff"}', "not JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN is not a number"),
        (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        (b"[" * 100_000, "not JSON"),
        (b"[]", "must be an object"),
        (rb'{"prompt": "\ud800"}', "lone surrogate"),
        (rb'{"prompt": "a", "\ud800": 1}', "not supported"),
    ],
    ids=range(9),
)
def test_bad_json_gets_400(server, content, words):
    response = server.http.post(COMPLETIONS, content=content)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_templates_take_variables_in_a_sandbox(quick, tmp_path):
    for file in quick.iterdir():
        shutil.copy(file, tmp_path)
    template = "{{ greeting }} {{ messages[0].content }}{% if pry %}{{ ''.__class__() }}{% endif %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    with serving(tmp_path, "--dummy-weights") as server:
        body = {"chat_template_kwargs": {"greeting": "Hi"}, "return_token_ids": True}
        reply = chat(server, [{"role": "user", "content": "{{ 7 * 7 }}"}], extra_body=body)
        prompt = ferrule.Tokenizer(quick).decode(reply.choices[0].prompt_token_ids)
        assert prompt == "Hi {{ 7 * 7 }}"
        assert "unsafe" in server.refusal(CHAT, messages=MESSAGES, chat_template_kwargs={"pry": 1})


def test_the_clients_stream_helper_adds_up_each_choice(server):
    settings = {"n": 2, "logprobs": True, "max_tokens": 4, **GREEDY}
    with server.openai.chat.completions.stream(model="m", messages=MESSAGES, **settings) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot.choices
    whole = chat(server, **settings).choices
    assert [each.logprobs.content for each in streamed] == [each.logprobs.content for each in whole]


def test_neutral_values_that_clients_send(server):
    greedy = server.tokens(PROMPT)
    assert server.tokens(PROMPT, temperature=5, top_p=0, n=2, best_of=1) == greedy
    empty, null = ([*MESSAGES, {"role": "assistant", "content": c}, *MESSAGES] for c in ("", None))
    assert chat(server, null).choices == chat(server, empty).choices


def test_a_model_that_is_quantised_as_it_loads(smollm2, model):
    with ferrule.load(smollm2, "cpu", quantize="q4_0", threads=1) as quantised:
        expected = quantised.generate(PROMPT, 4, logprobs=0, **GREEDY)
    assert expected.logprobs != model.generate(PROMPT, 4, logprobs=0, **GREEDY).logprobs
    with serving(smollm2, "--quantize", "q4_0", "--threads", 1) as server:
        scored = complete(server, max_tokens=4, logprobs=0).choices[0].logprobs
    assert scored.token_logprobs == [max(row.values()) for row in expected.logprobs]


def test_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["The first.", "Où est 東京?", "Far too long. " * 200]
    with serving(name, "--threads", 1) as server, ferrule.load(name, "cpu", threads=1) as model:
        create = server.openai.embeddings.create
        for encoding in ({}, {"encoding_format": "float"}):  # the client's default is base64
            reply = create(model="m", input=texts, dimensions=32, **encoding)
            vectors = np.float32([each.embedding for each in reply.data])
            assert np.array_equal(vectors, model.embed(texts, dimensions=32))
        assert [each.truncated for each in reply.data] == [False, False, True]
        counts = [min(len(model.tokenize(t)), model.description["max_context"]) for t in texts]
        assert reply.usage.prompt_tokens == sum(counts)
        (one,) = create(model="m", input=texts[0], extra_body={"prompt": "Q: "}).data
        assert np.array_equal(np.float32(one.embedding), model.embed("Q: " + texts[0]))
        assert server.metric("embedded_texts_total") == 7
        with pytest.raises(openai.APITimeoutError):
            create(model="m", input=["word " * 200] * 5000, timeout=1)
        create(model="m", input="Its turn comes once the others have stopped.")
        assert server.metric("embedded_texts_total") < 5000
        assert "not ids" in server.refusal("/v1/embeddings", input=[[1, 2]])
        assert "dimensions" in server.refusal("/v1/embeddings", input="a", dimensions=999)
        assert "can only embed" in server.refusal(COMPLETIONS, prompt="a")
