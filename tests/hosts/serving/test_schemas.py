"""response_format, judged by the jsonschema package."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pydantic
import pytest

import tokenizer_files
from server_process import GREEDY, following, serving

MESSAGES = [{"role": "user", "content": "Describe a city."}]
SCHEMA = {
    "type": "object",
    "properties": {
        "naïve 🦩 <|im_end|> </s>": {"enum": ["Ünï", "東京", 7]},
        "name": {"type": "string", "maxLength": 12},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 3, "maximum": 90}},
    },
    "additionalProperties": False,
}
SCHEMA["required"] = list(SCHEMA["properties"])
SCHEMA["properties"]["sizes"]["maxItems"] = 4


def test_the_clients_parser_gets_its_class(server):
    class City(pydantic.BaseModel):
        country: Literal["France", "Japan"]
        is_capital: bool

    parse = server.openai.chat.completions.parse
    (choice,) = parse(model="m", messages=MESSAGES, response_format=City, **GREEDY).choices
    assert isinstance(choice.message.parsed, City)
    assert choice.finish_reason == "stop"


def test_json_object(server, model):
    bias = {
        str(*model.tokenize(text)): value for text, value in {"[": 90, "{": 50, "}": 70}.items()
    }
    body = {"prompt": "a", "logit_bias": bias, "response_format": {"type": "json_object"}}
    assert server.post("/v1/completions", **body)["choices"][0]["text"] == "{}"


def check_random_replies(server):
    """Random weights know no JSON, so only the masks can keep these valid."""
    body = {"prompt": "the", "max_tokens": 300, "temperature": 1, "seed": 1, "n": 8}
    body |= following(SCHEMA)
    plain = server.tokens("the word", max_tokens=100, ignore_eos=True)
    with ThreadPoolExecutor(1) as pool, server.stream(**body) as chunks:
        beside = pool.submit(server.tokens, "the word", max_tokens=100, ignore_eos=True)
        pieces = [chunk["choices"][0] for chunk in chunks]
    assert beside.result() == plain
    choices = server.post("/v1/completions", **body)["choices"]
    assert len({choice["text"] for choice in choices}) > 4
    for choice in choices:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["text"]), SCHEMA)
        assert choice["text"] == "".join(p["text"] for p in pieces if p["index"] == choice["index"])
    server.wait_until_idle()


@pytest.mark.parametrize(
    "flags",
    [["--option", "cache_tokens=256", "--option", "overlap=true"], ["--draft", "ngram"]],
    ids=["preempted", "drafting"],
)
def test_random_weights_follow_a_schema(quick, flags):
    with serving(quick, "--dummy-weights", "--threads", 1, *flags) as server:
        check_random_replies(server)
        assert (server.metric("preemptions_total") > 0) == ("--option" in flags)


def test_a_tokenizer_that_adds_a_space_and_a_padded_vocabulary(quick, tmp_path):
    tokenizer_files.write(tokenizer_files.llama2(), tmp_path)
    config = json.loads((quick / "config.json").read_text()) | {"vocab_size": 3333}
    (tmp_path / "config.json").write_text(json.dumps(config | {"eos_token_id": [2, 1]}))
    with serving(tmp_path, "--dummy-weights", "--threads", 1) as server:
        check_random_replies(server)
        body = {"prompt": "the word", "echo": True, "logprobs": 0, "max_tokens": 0}
        scored = server.post("/v1/completions", **body)["choices"][0]["logprobs"]
        assert scored["tokens"][0] == "<s>"
        for token, offset in list(zip(scored["tokens"], scored["text_offset"], strict=True))[2:]:
            assert "the word".startswith(token, offset)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (following({"type": "thing"}), "thing"),
        (following({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (following({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (following({"$ref": "#/nowhere"}), "nowhere"),
        (following({}) | {"ignore_eos": True}, "cannot go with ignore_eos"),
        (following(None), "lacks schema"),
        ({"response_format": {"type": "regex"}}, "json_object or json_schema"),
    ],
)
def test_a_schema_that_cannot_be_followed_is_refused(server, body, words):
    assert words in server.refusal("/v1/chat/completions", messages=MESSAGES, **body)


def test_a_request_that_fails_midway_says_so(server, model):
    """The engine finds no token when the schema needs one that is forbidden."""
    end = str(model.description["end_tokens"][0])
    content = json.dumps({"prompt": "a", "logit_bias": {end: 0.5}, **following({"const": 1})})
    content = content.replace("0.5", "-1e999")
    whole = server.http.post("/v1/completions", content=content)
    assert whole.status_code == 500
    assert "allow no token" in whole.json()["error"]["message"]
    streamed = server.http.post("/v1/completions", content='{"stream": true, ' + content[1:])
    assert "allow no token" in streamed.text.split("\n\n")[-3]
    server.wait_until_idle()
