"""An operator's requests to `vllm serve` on Granite Switch, with and without upstream's plugin."""

import base64
import importlib.metadata
import json
import random
import string
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

import ferrule
from test_server import by_id, serve
from vllm_adapters import INVOCATION, SHADOWS, save_adapter

pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")
openai = pytest.importorskip("openai")


@dataclass
class Served:
    client: openai.OpenAI
    engine: ferrule.Model
    base: Path

    def chat(self, content, adapter_name=None, model="model", extra=None, **settings):
        extra = {"return_token_ids": True, "return_tokens_as_token_ids": True} | (extra or {})
        if adapter_name:
            extra["chat_template_kwargs"] = {"adapter_name": adapter_name}
        settings = {"max_tokens": 8, "temperature": 0, "logprobs": True} | settings
        return self.client.chat.completions.create(
            model=model, messages=said(content), extra_body=extra, **settings
        )

    def expect(self, reply, content, adapter=None):
        """Checks the bits of the reply's log-probabilities, and returns them."""
        expected = self.engine.chat(said(content), adapter, None, 8, temperature=0, logprobs=0)
        rows = [by_id({each.token: each.logprob}) for each in reply.choices[0].logprobs.content]
        assert rows == expected.logprobs
        return rows

    def post(self, route, **body):
        return self.client.post(route, body=body, cast_to=str)


def said(content):
    return [{"role": "user", "content": content}]


# vLLM imports only the plugins that VLLM_PLUGINS lists, so to the second the package is absent.
@pytest.fixture(scope="module", params=["switch", "shadow-residual"])
def served(request, folder_of, build_dir, tmp_path_factory):
    plugins = importlib.metadata.entry_points(group="vllm.general_plugins")
    assert "register_granite_switch" in plugins.names, "run scripts/test-vllm"
    environment = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    if request.param == "shadow-residual":
        environment["VLLM_PLUGINS"] = "ferrule"
    folder, root = folder_of(request.param), tmp_path_factory.mktemp("server")
    base = folder.with_name("base")
    with ferrule.load(folder, "cpu", cache_tokens=8192) as engine:
        invocation = engine.tokenize(INVOCATION)
        engine.load_adapter("plain", save_adapter(base, root / "plain"))
        activated = save_adapter(base, root / "activated", alora_invocation_tokens=invocation)
        engine.load_adapter("activated", activated)
        flags = ["--max-model-len=4200", "--max-num-seqs=16", "--enable-prompt-tokens-details"]
        flags += [
            "--block-size=16",
            "--enable-lora",
            "--lora-modules",
            f"plain={root}/plain",
            f"activated={activated}",
        ]
        with serve(folder, build_dir, root / "log", *flags, **environment) as client:
            yield Served(client, engine, base)


def test_adapter_name_with_a_schema_and_logprobs(served):
    question = f"Is this safe? {INVOCATION}"
    schema = {"type": "object", "properties": {"score": {"enum": ["yes", "no"]}}}
    schema |= {"required": ["score"], "additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": schema}}
    no_padding = {"logit_bias": dict.fromkeys(map(str, served.engine.tokenize(" \t\n\r")), -100)}
    seen = set()
    for name in [None, *(each["name"] for each in served.engine.description["adapters"][:2])]:
        seen.add(str(served.expect(served.chat(question, name), question, name)))
        reply = served.chat(
            question, name, response_format=shape, top_logprobs=3, max_tokens=60, **no_padding
        )
        [choice] = reply.choices
        assert json.loads(choice.message.content) in ({"score": "yes"}, {"score": "no"})
        whole = reply.prompt_token_ids + choice.token_ids
        forced = served.engine.generate(whole, 1, prompt_logprobs=3).prompt_logprobs
        for got, row in zip(choice.logprobs.content, forced[-len(choice.token_ids) :], strict=True):
            assert (
                by_id({e.token: e.logprob for e in [got, *got.top_logprobs]}).items() <= row.items()
            )
    assert len(seen) == 3
    with pytest.raises(openai.BadRequestError, match="nonesuch"):
        served.chat(question, "nonesuch")


def test_lora_modules(served):
    question = f"Is this safe? {INVOCATION}"
    rows = [
        served.expect(served.chat(question, model=name or "model"), question, name)
        for name in (None, "plain", "activated")
    ]
    assert rows[0] != rows[1] != rows[2] != rows[0]
    with pytest.raises(openai.BadRequestError, match="'activated' starts at its invocation"):
        served.chat("Is this safe?", model="activated")
    with pytest.raises(openai.BadRequestError, match="the prompt switches to"):
        served.chat(question, served.engine.description["adapters"][0]["name"], model="plain")


def test_other_weights_under_an_old_name(served, tmp_path):
    question = "A question that is long enough to fill several blocks of the cache."

    def load(seed, **more):
        save_adapter(served.base, tmp_path, seed)
        served.post("/load_lora_adapter", lora_name="live", lora_path=str(tmp_path), **more)
        served.engine.load_adapter("live", tmp_path)
        return served.expect(served.chat(question, model="live"), question, "live")

    first, second = load(1), load(2, load_inplace=True)
    served.post("/unload_lora_adapter", lora_name="live")
    with pytest.raises(openai.NotFoundError):
        served.chat(question, model="live")
    save_adapter(served.base, tmp_path, use_dora=True)
    with pytest.raises(openai.APIStatusError, match="use_dora"):
        served.post("/load_lora_adapter", lora_name="live", lora_path=str(tmp_path))
    assert first != second != load(3)


def test_input_audio(served, tmp_path):
    path, words = tmp_path / "question.wav", "What is the capital of France?"
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "130", "-w", path, words], check=True)
    data = base64.b64encode(path.read_bytes()).decode()
    clip = {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    name = served.engine.description["adapters"][0]["name"]
    heard = served.chat([clip], name)
    transcript = served.engine.detokenize(heard.prompt_token_ids)
    transcript = transcript.removeprefix("user").removesuffix("assistant")
    assert "capital of france" in transcript.lower()
    assert heard.prompt_token_ids == served.chat(transcript, name).prompt_token_ids
    served.expect(heard, transcript, name)

    for content, extra, named in [
        ("<|audio|>", {}, "marks an audio clip"),
        ([clip, {"type": "text", "text": "<|audio|>"}], {}, "has 2 for 1"),
        ([clip], {"mm_processor_kwargs": {"language": "fr"}}, "mm_processor_kwargs"),
        ([clip] * 33, {}, "At most 32"),
    ]:
        with pytest.raises(openai.BadRequestError, match=named):
            served.chat(content, extra=extra)


def test_what_adapters_share_of_a_long_conversation(served):
    conversation = "".join(random.Random(0).choices(string.ascii_letters, k=4000)) + INVOCATION
    is_shadow = served.engine.description["streams"] == 2
    names = SHADOWS if is_shadow else [None, "guard", "cite"]
    with ThreadPoolExecutor(len(names)) as pool:
        replies = list(pool.map(lambda name: served.chat(conversation, name), names))
    cached = sorted(getattr(r.usage.prompt_tokens_details, "cached_tokens", 0) for r in replies)
    # Whole blocks, up to the control token: one of twelve prefills, and a LoRA shares nothing.
    assert cached == ([0] + [4016] * 11 if is_shadow else [0, 0, 4000])
    rows = [served.expect(r, conversation, name) for r, name in zip(replies, names, strict=True)]
    assert len({*map(str, rows)}) == len(names)
