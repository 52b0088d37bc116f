"""Adapters as models, and audio parts."""

import base64
import subprocess

import pytest

import ferrule
from server_process import GREEDY, WITH_IDS, serving

MESSAGES = [{"role": "user", "content": "Name a colour."}]
SETTINGS = GREEDY | {"max_tokens": 8}


def chat(server, model, messages=MESSAGES, **extra):
    body = {"extra_body": WITH_IDS["extra_body"] | extra}
    reply = server.openai.chat.completions.create(model=model, messages=messages, **SETTINGS | body)
    return reply.choices[0]


def test_a_loaded_adapter_is_a_model(switch_folder):
    base, folder = switch_folder.parent / "base", switch_folder.parent / "cite"
    flags = ["--adapter", folder, "--adapter", f"again={folder}"]
    with serving(base, *flags) as server, ferrule.load(base, "cpu") as model:
        model.load_adapter("cite", folder)
        adapted, plain = (model.chat(MESSAGES, name, **SETTINGS) for name in ("cite", None))
        assert chat(server, "cite").token_ids == adapted.token_ids != plain.token_ids
        assert chat(server, "again").token_ids == adapted.token_ids
        assert chat(server, "m").token_ids == plain.token_ids
        listed = {each.id: each.parent for each in server.openai.models.list()}
        assert listed == {"m": None, "cite": "m", "again": "m"}


@pytest.fixture(scope="module")
def switch(switch_folder):
    with serving(switch_folder) as server:
        yield server


def test_a_built_in_adapter_is_a_model_or_a_template_variable(switch, switch_folder):
    with ferrule.load(switch_folder, "cpu") as model:
        expected = model.chat(MESSAGES, "cite", **SETTINGS).token_ids
    assert chat(switch, "cite").token_ids == expected != chat(switch, "m").token_ids
    assert chat(switch, "m", chat_template_kwargs={"adapter_name": "cite"}).token_ids == expected
    assert "<guardian>" in switch.refusal("/v1/chat/completions", model="guard", messages=MESSAGES)


def sound(content):
    audio = {"data": base64.b64encode(content).decode(), "format": "wav"}
    return [{"role": "user", "content": [{"type": "input_audio", "input_audio": audio}]}]


@pytest.mark.slow
def test_speech_gives_what_its_text_does(switch, tmp_path):
    words, path = "What is the capital of France?", tmp_path / "question.wav"
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "130", "-w", path, words], check=True)
    heard = chat(switch, "m", sound(path.read_bytes()))
    typed = chat(switch, "m", [{"role": "user", "content": words}])
    assert (heard.prompt_token_ids, heard.token_ids) == (typed.prompt_token_ids, typed.token_ids)


def test_what_is_not_sound_is_refused(switch):
    assert "cannot decode" in switch.refusal("/v1/chat/completions", messages=sound(b"text"))
