"""What the Python package returns, and what it refuses."""

import json
import math
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tokenizers

import ferrule

PROMPT = "The capital of France is"
TEXT = "<|im_start|>naïve café 日本語 🙂\0 end<|im_end|>"


def greedy(model, prompt=PROMPT, max_tokens=6, **settings):
    return model.generate(prompt, max_tokens, temperature=0, **settings)


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def variant_of(smollm2, folder, files):
    """The same model with some files replaced, or left out where their content is None."""
    for file in smollm2.iterdir():
        if file.name not in files:
            (folder / file.name).symlink_to(file)
        elif files[file.name] is not None:
            (folder / file.name).write_text(files[file.name])
    return folder


def test_a_hub_name_generates_without_torch(smollm2, device):
    program = f"""
import sys, ferrule
with ferrule.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="{device}") as m:
    print(m.description["device"]["kind"], m.generate("{PROMPT}", 1, temperature=0).text)
assert "torch" not in sys.modules
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == [device, "Paris"]


def test_tokenizers_agree_with_the_reference(model, smollm2):
    reference = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    tokenizer = ferrule.Tokenizer(smollm2)
    ids = reference.encode(TEXT).ids
    assert model.tokenize(TEXT) == tokenizer.encode(TEXT) == ids
    assert model.detokenize(np.array(ids)) == tokenizer.decode(ids) == reference.decode(ids)
    assert model.detokenize(ids, skip_special_tokens=False) == TEXT
    assert (model.tokenize(""), model.detokenize([])) == ([], "")
    decoder = tokenizer.stream_decoder(ids[:1], skip_special_tokens=False)
    del tokenizer
    assert "".join(map(decoder.push, ids[1:])) + decoder.finish() == TEXT.removeprefix(
        "<|im_start|>"
    )


def test_greedy_tokens_and_logprobs_follow_the_logits(model):
    prompt = model.tokenize(PROMPT)
    result = greedy(model, logprobs=3, prompt_logprobs=2)
    ids = prompt + result.token_ids
    logits = model.logits(ids)
    assert (logits.dtype, logits.shape) == (np.float32, (len(ids), 49152))
    assert result.token_ids == logits[len(prompt) - 1 : -1].argmax(-1).tolist()
    assert (result.finish_reason, result.prompt_tokens) == ("length", len(prompt))
    assert (result.accepted_drafts, result.preemptions) == (0, 0)
    assert result.prompt_logprobs[0] is None
    entries = result.prompt_logprobs[1:] + result.logprobs
    rows = zip(entries, ids[1:], log_softmax(logits[:-1]), strict=True)
    for position, (entry, token, row) in enumerate(rows, 1):
        top = np.argsort(-row)[: 2 if position < len(prompt) else 3].tolist()
        assert entry == pytest.approx({each: row[each] for each in [token, *top]}, abs=1e-4)


def test_scoring_a_prompt_generates_nothing(model):
    result = greedy(model, max_tokens=0, prompt_logprobs=0)
    assert (result.text, result.token_ids, result.logprobs) == ("", [], None)
    assert [list(entry) for entry in result.prompt_logprobs[1:]] == [
        [token] for token in model.tokenize(PROMPT)[1:]
    ]


def test_a_list_equals_its_prompts_one_by_one(model):
    prompts = ["Once upon a time", model.tokenize("def main("), list(np.array([504, 2365]))]
    seeds, lengths = [1, 2**64 - 1, 0], [3, 5, 4]
    settings = {"temperature": 1.5, "ignore_eos": True}
    together = model.generate(prompts, lengths, seed=seeds, **settings)
    assert [len(result.token_ids) for result in together] == lengths
    for prompt, seed, length, result in zip(prompts, seeds, lengths, together, strict=True):
        assert model.generate(prompt, length, seed=seed, **settings) == result


def test_without_a_seed_each_prompt_draws_its_own(model):
    results = model.generate([PROMPT] * 3, 4, temperature=50)
    assert len({tuple(result.token_ids) for result in results}) == 3


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_the_tightest_cut_is_greedy(model, cut):
    assert model.generate(PROMPT, 6, temperature=50, **cut).token_ids == greedy(model).token_ids


@pytest.mark.parametrize("penalty", ["repetition_penalty", "frequency_penalty", "presence_penalty"])
def test_penalties_end_a_loop(model, penalty):
    looping = "one two " * 6 + "one"
    assert len(set(greedy(model, looping).token_ids)) == 2
    assert len(set(greedy(model, looping, **{penalty: 100}).token_ids)) == 6


def test_logit_bias(model):
    first = greedy(model).token_ids[0]
    assert greedy(model, logit_bias={first: -math.inf}).token_ids[0] != first
    assert greedy(model, logit_bias={np.int64(777): 1000}).token_ids == [777] * 6


def test_stops(model):
    whole = greedy(model)
    by_text = greedy(model, stop=["never", "ris"])
    assert (by_text.text, by_text.finish_reason) == (" Pa", "stop")
    assert greedy(model, stop="ris") == by_text
    for prompt in (PROMPT, model.tokenize(PROMPT)):
        by_token = greedy(model, prompt, stop_token_ids=[whole.token_ids[1]])
        assert (by_token.text, by_token.token_ids) == (" Paris", whole.token_ids[:2])
    assert greedy(model, stop_token_ids={whole.token_ids[1]}) == by_token
    end = model.description["end_tokens"][0]
    ended = greedy(model, logit_bias={end: 1000})
    assert (ended.text, ended.token_ids, ended.finish_reason) == ("", [end], "stop")
    assert greedy(model, logit_bias={end: 1000}, ignore_eos=True).token_ids == [end] * 6


def test_a_stream_adds_up_to_the_result(model):
    prompt = "日本語で書いてください。日本語で"
    whole = greedy(model, prompt, 12, logprobs=1)
    stream = model.stream(prompt, 12, temperature=0, logprobs=1)
    pieces = list(stream)
    assert all(pieces)
    assert "".join(pieces) == whole.text == greedy(model, model.tokenize(prompt), 12).text
    assert (stream.result.token_ids, stream.result.logprobs) == (whole.token_ids, whole.logprobs)


def test_the_prefix_cache_and_its_statistics(model):
    prompt = list(range(1000, 1070))
    before = model.statistics()
    cold, warm = greedy(model, prompt, 2), greedy(model, prompt, 2)
    after = model.statistics()
    assert cold.cached_tokens == 0 < warm.cached_tokens
    assert after["cached_tokens"] - before["cached_tokens"] == warm.cached_tokens
    assert after["rows"] - before["rows"] == 2 * 71 - warm.cached_tokens
    model.reset_prefix_cache()
    assert greedy(model, prompt, 1).cached_tokens == 0


def test_defaults_come_from_generation_config(model, smollm2, tmp_path):
    paris = greedy(model).token_ids[0]
    config = {"do_sample": True, "temperature": 50.0, "top_k": 1, "suppress_tokens": [paris]}
    folder = variant_of(smollm2, tmp_path, {"generation_config.json": json.dumps(config)})
    expected = greedy(model, logit_bias={paris: -math.inf}).token_ids
    with ferrule.load(folder, device="cpu") as other:
        assert other.generate(PROMPT, 6).token_ids == expected
        assert other.generate(PROMPT, 6, logit_bias={7: -1}).token_ids == expected
        assert other.generate(PROMPT, 6, top_k=0).token_ids != expected


def test_ids_need_no_tokenizer(config_only):
    with ferrule.load(config_only, dummy_weights=True, max_context=20) as tiny:
        result = tiny.generate([1, 2, 3], max_tokens=None, ignore_eos=True)
        assert (result.text, len(result.token_ids)) == ("", 17)
        assert list(tiny.stream([1, 2, 3])) == []
        for call in (lambda: tiny.generate("text"), lambda: tiny.generate([1], stop="a")):
            with pytest.raises(ferrule.Error, match=r"tokenizer\.json"):
                call()


def test_with_ids_the_tokenizer_is_read_when_text_is(model, smollm2, tmp_path):
    folder = variant_of(smollm2, tmp_path, {"tokenizer.json": "{"})
    with ferrule.load(folder, device="cpu") as other:
        result = greedy(other, model.tokenize(PROMPT))
    with pytest.raises(ferrule.Error, match=r"tokenizer\.json"):
        _ = result.text
    assert repr(result).startswith(f"Result(text=<unreadable: {folder}/tokenizer.json")
    assert f"token_ids={result.token_ids}" in repr(result)
    (folder / "tokenizer.json").write_bytes((smollm2 / "tokenizer.json").read_bytes())
    assert pickle.loads(pickle.dumps(result)) == greedy(model)


def files_open_in(folder):
    links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    return [link for link in links if link.startswith(str(folder))]


@pytest.mark.parametrize("closed", [True, False])
def test_text_outlives_the_models_folder(model, smollm2, tmp_path, closed):
    content = (smollm2 / "tokenizer.json").read_text()
    with ferrule.load(variant_of(smollm2, tmp_path, {"tokenizer.json": content}), "cpu") as other:
        result = greedy(other, model.tokenize(PROMPT))
        shutil.rmtree(tmp_path)
        if closed:
            other.close()
        assert files_open_in(tmp_path)
        assert repr(result) == repr(greedy(model))
    assert not files_open_in(tmp_path)


@pytest.mark.parametrize("use", ["tokenize", "generate", "stream"])
def test_a_loaded_tokenizer_decodes_at_once(model, smollm2, use):
    with ferrule.load(smollm2, "cpu") as other:
        getattr(other, use)("a")
        assert vars(greedy(other, model.tokenize(PROMPT)))["text"] == greedy(model).text


def test_settings_by_position(model):
    settings = {
        "temperature": 3,
        "top_p": 0.9,
        "top_k": 40,
        "seed": 7,
        "stop": ["never"],
        "ignore_eos": True,
        "logprobs": 1,
        "prompt_logprobs": 2,
        "adapter": None,
    }
    expected = model.generate(PROMPT, 6, **settings)
    assert model.generate(PROMPT, 6, *settings.values()) == expected
    assert "".join(model.stream(PROMPT, 6, *settings.values())) == expected.text
    assert model.generate(PROMPT, 6, 0) == greedy(model) != expected
    with pytest.raises(ferrule.Error, match="temperature is given both"):
        model.generate(PROMPT, 6, 0, temperature=1)
    with pytest.raises(ferrule.Error, match="too many arguments"):
        model.generate(PROMPT, 6, *settings.values(), 0)


def test_options_by_position(config_only):
    options = ("cpu", "float32", True, 1, [], None, True, 0.5, None, None, 96, 64, 32, False)
    with ferrule.load(config_only, *options) as tiny:
        expected = {"dtype": "float32", "exact": True, "weights": "dummy", "max_context": 96}
        assert tiny.description.items() >= expected.items()
        limits = {"memory_fraction": 0.5, "max_batch_tokens": 32}
        assert tiny.description["limits"].items() >= limits.items()
        assert (tiny.description["device"]["threads"], tiny.statistics()["cache_tokens"]) == (1, 64)
        assert [tiny.generate([5] * 40, 1).cached_tokens for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("options", [{}, {"cache_tokens": 2048}, {"memory_fraction": 0.25}])
def test_unused_prefixes_fill_only_a_cache_that_was_asked_for(config_only, options):
    file = config_only / "config.json"
    wide = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256}
    file.write_text(json.dumps(json.loads(file.read_text()) | wide))
    with ferrule.load(
        config_only, "cpu", "float32", dummy_weights=True, block_size=16, **options
    ) as tiny:
        for token in range(30):
            tiny.generate([token] * 32, 1)
        block_bytes = 16 * tiny.description["cache_groups"][0]["bytes_per_token"]
        cached = tiny.statistics()["blocks_cached"]
        if options:
            assert cached == 60
        else:
            assert 90e6 < cached * block_bytes <= 96e6 + 2 * block_bytes < 60 * block_bytes
        assert tiny.generate([29] * 33, 1).cached_tokens == 32


def test_options_reach_the_model_and_the_engine(config_only):
    options = {
        "threads": np.int64(1),
        "max_batch_tokens": 32,
        "max_sequences": 4,
        "dtype": "float32",
    }
    engine = {"cache_tokens": 64, "block_size": 32, "prefix_cache": False, "max_queue": 2}
    with ferrule.load(config_only, "cpu", dummy_weights=True, **options, **engine) as tiny:
        description = tiny.description
        assert (description["dtype"], description["device"]["threads"]) == ("float32", 1)
        assert description["limits"].items() >= {"max_batch_tokens": 32, "max_sequences": 4}.items()
        assert (tiny.statistics()["cache_tokens"], tiny.statistics()["blocks_total"]) == (64, 2)
        assert [tiny.generate([5] * 40, 1).cached_tokens for _ in range(2)] == [0, 0]
        with pytest.raises(ferrule.Error, match="queue"):
            tiny.generate([[1], [2], [3]])


def test_inspect_needs_no_weights(config_only):
    description = ferrule.inspect(config_only, max_context=100)
    assert (description["weights"], description["max_context"]) == ("absent", 100)
    assert "device" not in description


def test_the_models_warnings_are_python_warnings(smollm2, tmp_path):
    config = json.loads((smollm2 / "config.json").read_text()) | {"num_hidden_layers": 2}
    folder = variant_of(smollm2, tmp_path, {"config.json": json.dumps(config)})
    with pytest.warns(UserWarning, match=r"model\.layers\."):
        ferrule.load(folder, device="cpu").close()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quantize": "int4"}, "quantize.*one of none, fp8, q8_0, q4_0"),
        ({"adapter": "other"}, "unknown option adapter"),
        ({"colour": "red"}, "colour"),
        ({"cache_token": 64}, "unknown option cache_token; .*threads.*, cache_tokens"),
        ({"device": "tpu"}, "tpu"),
        ({"device": "cpu\0more"}, "device"),
        ({"dtype": np.float32}, "dtype"),
        ({"threads": "two"}, "threads"),
        ({"max_context": 2**32 + 64}, "max_context"),
        ({"cache_tokens": 2**70}, "cache_tokens"),
        ({"memory_fraction": math.nan}, "memory_fraction"),
        ({"plugins": [__file__]}, "test_python.py"),
        ({"dummy_weights": False}, "weights"),
    ],
)
def test_load_names_what_it_refuses(config_only, options, words):
    with pytest.raises(ferrule.Error, match=words):
        ferrule.load(config_only, **{"dummy_weights": True} | options)


def test_a_model_that_is_not_there(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    for name, words in [
        (tmp_path / "gone", "gone: no such folder"),
        (f"{tmp_path}/gone", "gone: no such folder"),
        ("--help", "no such folder"),
        (tmp_path, "config.json"),
        ("owner/model", "owner/model is not a folder.* not in the cache"),
        (f"{tmp_path}\0", "NUL"),
        (None, "must be a path"),
    ]:
        with pytest.raises(ferrule.Error, match=words):
            ferrule.load(name)


@pytest.mark.parametrize(
    ("prompt", "settings", "words"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([49152], {}, "49152"),
        ([-1], {}, "-1"),
        ([2**32 + 5], {}, "4294967301 is out of range"),
        (np.array([2**32 + 5]), {}, "4294967301 is out of range"),
        ([1, -(2**32), 2], {}, "-4294967296 is out of range"),
        ([1, True], {}, "must be an integer"),
        ([1.5], {}, "must be an integer"),
        (b"bytes", {}, "must be text"),
        (None, {}, "must be text"),
        ({"a": 1}, {}, "must be text"),
        ({1, 2}, {}, "must be text"),
        ([PROMPT, {1: 2}], {}, "must be a list of token ids"),
        ("\ud800", {}, "surrogate"),
        ([1] * 8193, {}, "8192"),
        ([PROMPT, [49152]], {}, "49152"),
        ([PROMPT] * 2, {"seed": [1]}, "seed has 1 values for 2 prompts"),
        (PROMPT, {"max_tokens": -1}, "max_tokens"),
        (PROMPT, {"max_tokens": 2**32 + 1}, "max_tokens"),
        (PROMPT, {"seed": 2**64}, "seed"),
        (PROMPT, {"temperature": -1}, "temperature"),
        (PROMPT, {"temperature": "hot"}, "temperature"),
        (PROMPT, {"top_p": 0}, "top_p"),
        (PROMPT, {"top_k": 2**32}, "top_k"),
        (PROMPT, {"logprobs": 33}, "^logprobs 33 .* at most 32"),
        (PROMPT, {"prompt_logprobs": 33}, "^prompt_logprobs 33 .* at most 32"),
        (PROMPT, {"logit_bias": {2**32: 1}}, "logit_bias"),
        (PROMPT, {"logit_bias": [1]}, "logit_bias"),
        (PROMPT, {"stop": ["a\0b"]}, "NUL"),
        (PROMPT, {"stop_token_ids": 2}, "stop_token_ids"),
        (PROMPT, {"adapter": "other"}, "unknown adapter 'other'; the model has none"),
        (PROMPT, {"temprature": 1}, 'unknown setting "temprature"'),
    ],
)
def test_generate_names_what_it_refuses(model, prompt, settings, words):
    with pytest.raises(ferrule.Error, match=words):
        model.generate(prompt, **settings)
    assert model.statistics().items() >= {"waiting": 0, "running": 0}.items()


def test_one_failed_request_fails_the_call_and_not_the_model(config_only):
    with ferrule.load(config_only, dummy_weights=True) as tiny:
        with pytest.raises(ferrule.Error, match="allow no token"):
            tiny.generate([[1], [2]], logit_bias=dict.fromkeys(range(512), -math.inf))
        assert len(tiny.generate([1], 2, ignore_eos=True).token_ids) == 2


def test_a_missing_library_says_what_to_do(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", "import ferrule; ferrule.load('.')"],
        env=os.environ | {"FERRULE_LIBRARY": str(tmp_path / "gone.so")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "ferrule.Error: cannot load the library" in done.stderr
    assert "FERRULE_LIBRARY" in done.stderr
