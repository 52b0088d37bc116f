"""The examples, built against an installation."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ferrule
import follow_tutorial
import oracle
from edits import edit_config

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPT = "The capital of France is"
SIZES = {"vocab_size": 32, "hidden_size": 96, "intermediate_size": 200, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "pad_token_id": None}
SIZES |= {"bos_token_id": None, "eos_token_id": 0}
IDS = oracle.random_ids(150, SIZES["vocab_size"])


def output(*command):
    return subprocess.check_output(command, text=True)


def failure(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    return done.stderr


@pytest.fixture(scope="module")
def built(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    source = shutil.copytree(EXAMPLES, folder / "source")
    output("cmake", "-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}", "-GNinja")
    output("cmake", "--build", folder)
    return folder


def save(model, folder):
    """With a tokenizer that has a token for each letter."""
    model.save_pretrained(folder)
    shutil.copy(EXAMPLES / "starter" / "model" / "tokenizer.json", folder)
    return folder


def test_generate_and_raw_ctypes_give_the_engines_text(built, prefix, smollm2):
    with ferrule.load(smollm2) as model:
        expected = model.generate(PROMPT, 32, temperature=0).text + "\n"
    assert expected.startswith(" Paris")
    assert output(built / "generate", smollm2, PROMPT) == expected
    # Without site-packages or PYTHONPATH, so there is no package to import.
    host = [sys.executable, "-I", "-S", EXAMPLES / "raw_ctypes.py", prefix / "lib/libferrule.so"]
    assert output(*host, smollm2, PROMPT) == expected
    assert "config.json" in failure(*host, built, PROMPT)


def test_the_scheduler_gives_transformers_text(built, tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 2}
    reference = oracle.random_model("qwen2", **SIZES, **windows)
    tokenizer = ferrule.Tokenizer(save(reference, tmp_path))
    letters = [token for token in IDS if token]
    # More than can run at once: some wait for a place, and some for blocks.
    prompts = [letters[n : 2 * n] for n in (1, 5, 16, 3, 60, 25, 2)] + [letters[:112]]
    replies = [
        reference.generate(torch.tensor([ids]), max_new_tokens=16, do_sample=False)[0].tolist()
        for ids in prompts
    ]
    assert {reply[-1] == 0 for reply in replies} == {True, False}  # both ways to finish
    expected = "".join(f"[{i}] {tokenizer.decode(reply)}\n" for i, reply in enumerate(replies))
    assert output(built / "scheduler", tmp_path, *map(tokenizer.decode, prompts)) == expected
    for prompt in ("", "a" * 113):
        assert "1 to 112 tokens" in failure(built / "scheduler", tmp_path, prompt)


def test_the_custom_layer(built, cli, tmp_path):
    reference = oracle.random_model("apertus", **SIZES)
    folder, plugin = save(reference, tmp_path), built / "lib" / "examples" / "apertus.so"
    result = ferrule.compare(folder, reference, IDS, plugins=[plugin], device="cpu")
    assert result, result
    assert not result.skipped
    assert "model.layers.3.mlp.act_fn" in result.errors
    assert cli.json("validate", plugin, folder, "--device", "cpu")["passed"]

    refusal = "the layer example.xielu has no function for CUDA"
    with pytest.raises(ferrule.Error, match=re.escape(refusal)):
        ferrule.load(folder, "cuda", plugins=[plugin])
    with pytest.warns(match=re.escape(refusal)), ferrule.load(folder, plugins=[plugin]) as model:
        assert model.description["device"]["kind"] == "cpu"


def test_the_general_layers(built, cli, device, tmp_path):
    sizes = SIZES | {"num_attention_heads": 12, "num_key_value_heads": 4, "attention_bias": True}
    reference = oracle.random_model("diffllama", **sizes)
    folder, plugin = save(reference, tmp_path), built / "lib" / "examples" / "diffllama.so"
    result = ferrule.compare(folder, reference, IDS, plugins=[plugin], device=device)
    assert result, result
    assert not result.skipped
    assert cli.json("validate", plugin, folder, "--device", device)["passed"]

    edit_config(folder, num_key_value_heads=3)
    assert "must be even" in cli.failure("inspect", folder, "--plugin", plugin)


def test_the_allowed_dtypes(built, device, tmp_path):
    reference = oracle.random_model("gpt_neox", **SIZES)
    folder, plugin = save(reference.bfloat16(), tmp_path), built / "lib/examples/gpt_neox.so"
    (expected,) = oracle.reference_logits(folder, [IDS], torch.float32)
    with ferrule.load(folder, device, plugins=[plugin]) as model:
        assert model.description["dtype"] == "float32"
        oracle.assert_float32_parity(model.logits(IDS), expected)
    with pytest.raises(ferrule.Error, match="gpt_neox does not allow dtype bfloat16"):
        ferrule.load(folder, device, "bfloat16", plugins=[plugin])


def test_the_tutorial_ends_with_that_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edits = {"c": follow_tutorial.write_file, "diff": follow_tutorial.apply_diff}
    for language, block in follow_tutorial.BLOCKS:
        if language in edits:
            edits[language](block)
    written, example = (each / "gpt_neox.c" for each in (tmp_path, EXAMPLES / "allowed-dtypes"))
    assert written.read_text().split("*/", 1)[1] == example.read_text().split("*/", 1)[1]


def test_the_metadata_override(built, cli, device, tmp_path):
    reference = oracle.random_model("smollm3", **SIZES, no_rope_layers=[1, 0, 1, 1])
    folder, plugin = save(reference, tmp_path), built / "lib" / "examples" / "smollm3.so"
    with ferrule.load(folder, device, plugins=[plugin]) as model, torch.no_grad():
        expected = reference(torch.tensor([IDS])).logits[0].numpy()
        oracle.assert_float32_parity(model.logits(IDS), expected)
    with ferrule.load(folder, device, "bfloat16", plugins=[plugin]) as model:
        keys = ("label", "layers", "block_size", "dtype", "overrides")
        changed = ["block_size", "dtype", "split_tokens", "heads_per_task", "graph_capture"]
        assert [[group[key] for key in keys] for group in model.description["cache_groups"]] == [
            ["", 3, 16, "bfloat16", []],
            ["unrotated", 1, 64, "float32", changed],
        ]
        assert model.description["graph_capture"] == "uniform_decode"
    assert cli.json("validate", plugin, folder, "--device", device, "--dtype", "bfloat16")["passed"]

    edit_config(folder, use_sliding_window=True)
    assert "use_sliding_window" in cli.failure("inspect", folder, "--plugin", plugin)
