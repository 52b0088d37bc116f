"""A GGUF file in the place of a folder: in Python, and on the command line."""

import contextlib
import json
import os

import numpy as np
import pytest

import ferrule
import gguf_files
import gguf_models
from ferrule._library import read_gguf

GREEDY = {"temperature": 0, "ignore_eos": True}
HELLO = [{"role": "user", "content": "the"}]


@pytest.fixture(scope="module")
def parts():
    return gguf_models.parts_of("llama-every-type")[1:]


@pytest.fixture
def file(parts, tmp_path):
    return gguf_files.write(tmp_path / "tiny.gguf", *parts)


def with_keys(parts, folder, keys):
    return gguf_files.write(folder / "changed.gguf", parts[0], parts[1] | keys, parts[2])


def test_the_command_runs_what_python_does(cli, file):
    with ferrule.load(file, "cpu") as model:
        expected = model.generate("in the", 8, temperature=0)
    reply = cli.json("run", file, "in the", "--max-tokens", 8, "--device", "cpu")
    assert (reply["token_ids"], reply["text"]) == (expected.token_ids, expected.text)
    assert "q4_k" in cli.output("inspect", file)
    assert "from GGUF     llama, qwen2, qwen3, phi3" in cli.output("plugins")


def test_its_folder_is_refused_with_the_files_name(cli, file):
    assert "name one of its GGUF files instead: tiny.gguf" in cli.failure("inspect", file.parent)


def test_validate_takes_the_file(cli, file, build_dir):
    report = cli.output("validate", build_dir / "lib/ferrule/plugins/llama.so", file)
    assert "sleep" in report


def test_chat_uses_the_files_template_with_one_start_token(file):
    with ferrule.load(file, "cpu") as model:
        ids = model.tokenize("<|user|>the<|im_end|>")
        assert ids.count(1) == 1
        reply = model.chat(HELLO, max_tokens=4, prompt_logprobs=0, **GREEDY)
        assert reply == model.generate(ids, 4, prompt_logprobs=0, **GREEDY)


def test_named_templates_and_special_tokens_are_exported(parts, tmp_path):
    keys = {"tokenizer.chat_template.tool_use": "é", "tokenizer.ggml.padding_token_id": 2**32 - 1}
    file = os.fsencode(with_keys(parts, tmp_path, keys))
    assert json.loads(read_gguf(file, "tokenizer_config.json")) == {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": [
            {"name": "default", "template": parts[1]["tokenizer.chat_template"]},
            {"name": "tool_use", "template": "é"},
        ],
    }
    with pytest.raises(ferrule.Error, match=r"does not stand for a README\.md"):
        read_gguf(file, "README.md")


def test_the_exported_config_is_a_folders(file, tmp_path):
    for name in ("config.json", "generation_config.json"):
        (tmp_path / name).write_bytes(read_gguf(os.fsencode(file), name))
    of_folder, of_file = ferrule.inspect(tmp_path), ferrule.inspect(file)
    for key in ("parameters", "max_context", "end_tokens", "sampling"):
        assert of_folder[key] == of_file[key]


def test_a_file_without_a_template_or_a_tokenizer_still_runs_ids(parts, tmp_path):
    lacking = {"tokenizer.chat_template": None, "tokenizer.ggml.model": "none"}
    with ferrule.load(with_keys(parts, tmp_path, lacking), "cpu") as model:
        assert len(model.generate([5, 6], 3, **GREEDY).token_ids) == 3
        with pytest.raises(ferrule.Error, match="holds no tokenizer"):
            model.generate("the")
        with pytest.raises(ferrule.Error, match="no default chat template"):
            model.chat(HELLO)


def test_the_model_outlives_its_file_and_the_working_folder(file):
    with contextlib.chdir(file.parent):
        model = ferrule.load(file.name, "cpu")
    with model:
        model.reload()
        file.unlink()
        late = model.generate([1, 280, 281], 6, **GREEDY)
        expected = model.generate([1, 280, 281], 6, stop=["never"], **GREEDY).text
        with pytest.raises(ferrule.Error, match=r"tiny\.gguf is not a folder or a GGUF file"):
            model.reload()
    assert late.text == expected


def test_a_reload_in_other_types_is_refused_and_loses_nothing(parts, file, tmp_path):
    name = "blk.1.ffn_down.weight"
    tensors = parts[2] | {name: gguf_files.stored(parts[2][name].values(), "Q8_0")}
    with ferrule.load(file, "cpu") as model:
        before = model.logits([1, 2, 3])
        with pytest.raises(ferrule.Error, match=r"down_proj\.weight is q8_0, but .* q5_k"):
            model.reload(gguf_files.write(tmp_path / "other.gguf", *parts[:2], tensors))
        assert np.array_equal(model.logits([1, 2, 3]), before)
