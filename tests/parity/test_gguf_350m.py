"""The published Granite 4.0 350M, through llama.cpp's own converter and quantiser."""

import re
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import transformers

import ferrule
import llama_tools
import oracle
from random_text import random_texts

pytestmark = pytest.mark.slow

CONTEXT, CHUNKS = 256, 8
TEXT_FILE = llama_tools.ROOT / "LICENSE"
QUESTION = [{"role": "user", "content": "Name a river that flows through Vienna."}]


@pytest.fixture(scope="module")
def folder():
    llama_tools.path("source")
    files = ["*.json", "*.jinja", "*.txt", "model.safetensors"]
    name = "ibm-granite/granite-4.0-350m"
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))


@pytest.fixture(scope="module")
def converted(folder, tmp_path_factory):
    file = llama_tools.convert(folder, tmp_path_factory.mktemp("gguf") / "350m.gguf", "bf16")
    yield file
    file.unlink()


@pytest.fixture(scope="module", params=["Q8_0", "Q4_K_M"])
def quantised(request, converted):
    file = llama_tools.quantise(converted, request.param)
    yield file
    file.unlink()


def test_the_converted_file_chats_as_its_folder_does(folder, converted, device):
    template = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template
    ids = template(QUESTION, add_generation_prompt=True, return_dict=False)
    with ferrule.load(folder, device, "float32", max_context=256) as model:
        logits, reply = model.logits(ids), model.chat(QUESTION, max_tokens=30)
    with ferrule.load(converted, device, "float32", max_context=256) as model:
        assert model.description["warnings"] == []
        assert oracle.error(model.logits(ids), logits) < 1e-5
        assert model.chat(QUESTION, max_tokens=30).token_ids == reply.token_ids
    assert reply.finish_reason == "stop"


def test_tokens_are_llama_cpps(quantised, tmp_path):
    noise = "".join(random_texts(0, 1000, ["<|end_of_text|>", "<|start_of_role|>", "<tool_call>"]))
    text = TEXT_FILE.read_text() + re.sub("[\0\x1c-\x1f]", "", noise)
    ids = ferrule.Tokenizer(quantised).encode(text)
    print(f"{len(ids)} tokens")
    assert ids == llama_tools.tokenize(quantised, text, tmp_path)


def test_perplexity_is_within_a_hundredth_of_llama_cpps(quantised, device):
    """It scores the second half of each chunk."""
    flags = ["-c", CONTEXT, "-b", CONTEXT, "--chunks", CHUNKS, "-t", 2]
    printed = "".join(llama_tools.run("perplexity", "-m", quantised, "-f", TEXT_FILE, *flags))
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", printed)[1])
    with ferrule.load(quantised, device, max_context=2 * CONTEXT) as model:
        ids = model.tokenize(TEXT_FILE.read_text())
        chunks = np.reshape(ids[: CONTEXT * CHUNKS], (CHUNKS, CONTEXT)).tolist()
        scored = [
            entry[token]
            for chunk, reply in zip(
                chunks, model.generate(chunks, 1, prompt_logprobs=0), strict=True
            )
            for token, entry in [*zip(chunk, reply.prompt_logprobs, strict=True)][
                CONTEXT // 2 + 1 :
            ]
        ]
    ours = np.exp(-np.mean(scored))
    print(f"perplexity {ours:.4f}, and llama.cpp's {theirs:.4f}")
    assert abs(ours / theirs - 1) < 0.01
