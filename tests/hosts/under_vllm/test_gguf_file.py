"""A GGUF file as vLLM's model. Its vocabulary is SentencePiece's, and so has no merges."""

import contextlib
import json

import pytest

import fake_hub
import ferrule
from ferrule import _host_files

vllm = pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")

import gguf_files  # noqa: E402
import gguf_models  # noqa: E402
from test_server import serve  # noqa: E402

QUESTION = [{"role": "user", "content": "in the"}]
ANSWER = {"type": "object", "additionalProperties": False, "required": ["kind", "sure"]}
ANSWER["properties"] = {"kind": {"enum": ["the one", "anöther"]}, "sure": {"type": "boolean"}}


def write(family, folder, **options):
    return gguf_files.write(folder / "m-Q4.gguf", *gguf_models.parts_of(family)[1:], **options)


def assert_answers(text):
    reply = json.loads(text)
    assert [*reply] == ["kind", "sure"]
    assert reply["kind"] in ANSWER["properties"]["kind"]["enum"]
    assert isinstance(reply["sure"], bool)


def test_tokens_chat_reloading_and_a_schema(start, tmp_path):
    from vllm.sampling_params import StructuredOutputsParams

    file = write("gemma2-tied-Q6_K", tmp_path)
    grammars = {"backend": "guidance", "disable_any_whitespace": True}
    llm = start(file, skip_tokenizer_init=False, structured_outputs_config=grammars)
    assert llm.model_config.served_model_name == str(file)
    greedy = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    reply = llm.chat(QUESTION, greedy)[0]
    with ferrule.load(file, "cpu") as engine:
        assert reply.prompt_token_ids == engine.tokenize("<|user|>in the<|im_end|>")
        expected = engine.chat(QUESTION, max_tokens=8, ignore_eos=True)
        assert reply.outputs[0].token_ids == expected.token_ids
        end_tokens = llm.model_config.try_get_generation_config()["eos_token_id"]
        assert end_tokens == engine.description["end_tokens"]
    llm.sleep(2)
    llm.wake_up()
    llm.collective_rpc("reload_weights")
    assert llm.chat(QUESTION, greedy)[0].outputs[0].token_ids == reply.outputs[0].token_ids
    schema = StructuredOutputsParams(json=ANSWER)
    settings = vllm.SamplingParams(max_tokens=200, seed=0, structured_outputs=schema)
    assert_answers(llm.chat(QUESTION, settings)[0].outputs[0].text)


def test_the_server_follows_a_schema(build_dir, tmp_path):
    file = write("phi3.5-Q5_K_M", tmp_path, split_max_tensors=10)
    compact = '--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}'
    with serve(file, build_dir, tmp_path / "log", compact) as client:
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": ANSWER}}
        reply = client.chat.completions.create(
            model="model", messages=QUESTION, response_format=form, max_tokens=200, n=4, seed=0
        )
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        assert_answers(choice.message.content)


def test_a_tag_picks_a_file_of_the_hub(start, tmp_path, monkeypatch):
    file = write("qwen2", tmp_path)
    with contextlib.closing(fake_hub.FakeHub({file.name: file.read_bytes()})) as hub:
        hub.token = "secret"
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        llm = start(f"{hub.name}:Q4", hf_token=hub.token, download_dir=str(tmp_path / "cache"))
    assert _host_files.fetch(llm.model_config.model, weights=True).startswith(f"{tmp_path}/cache/")
    reply = llm.generate({"prompt_token_ids": [5, 6]}, vllm.SamplingParams(temperature=0))[0]
    with ferrule.load(file, "cpu") as engine:
        assert reply.outputs[0].token_ids == engine.generate([5, 6], 16).token_ids
