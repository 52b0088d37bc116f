"""That `ferrule bench` reports what it says. No speed is required of it here."""

import json
import re
from pathlib import Path

import pytest

from eagle3_heads import layer_config


def test_the_figures_agree_with_each_other(cli, config_only, device):
    flags = ("--batch", "1,4", "--prompt-tokens", "40,24", "--output-tokens", 400)
    done = cli.run("bench", config_only, "--device", device, "--threads", 1, "--json", *flags)
    assert "holds no weights, so random ones are used" in done.stderr
    report = json.loads(done.stdout)
    assert (report["weights"], report["device"]["kind"]) == ("dummy", device)
    assert [(case["batch"], case["prompt_tokens"]) for case in report["cases"]] == [
        (1, 40),
        (4, 24),
    ]

    token_bytes = 4 * 2 * 2 * 16 * 2  # layers, keys and values, heads, head size, bfloat16
    for case in report["cases"]:
        batch, prompt = case["batch"], case["prompt_tokens"]
        prefill, step = case["prefill_ms"] / 1000, case["decode_ms_per_step"] / 1000
        mean_context = sum(range(prompt + 16, prompt + 416)) / 400
        step_bytes = report["decode_bytes"] + batch * mean_context * token_bytes
        assert case["prefill_tokens_per_second"] == pytest.approx(batch * prompt / prefill)
        assert case["decode_tokens_per_second"] == pytest.approx(batch / step)
        assert case["decode_bytes_per_step"] == step_bytes
        share = step_bytes / step / report["bandwidth_bytes_per_second"]
        assert case["bandwidth_share"] == pytest.approx(share)
    # It is sampled while the requests run, in whole blocks.
    assert 4 * 24 < report["memory"]["cache_bytes"] / token_bytes <= 4 * (24 + 416 + 16)


def test_the_cache_in_use_is_what_the_window_holds(cli, config_only):
    file = config_only / "config.json"
    window = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    file.write_text(json.dumps(json.loads(file.read_text()) | window | {"sliding_window": 64}))
    flags = ("--prompt-tokens", 400, "--output-tokens", 500, "--repeats", 1, "--threads", 1)
    report = json.loads(cli.run("bench", config_only, "--device", "cpu", "--json", *flags).stdout)
    assert 64 <= report["memory"]["cache_bytes"] / (4 * 2 * 2 * 16 * 2) <= 64 + 2 * 16


def test_recurrent_states_are_traffic_and_bound_the_batch(cli):
    shape = Path(__file__).parents[1] / "bench" / "shapes" / "small-hybrid"
    states, keys = json.loads(cli.run("inspect", shape, "--json").stdout)["cache_groups"]
    words = ("bench", shape, "--device", "cpu", "--threads", 1, "--json", "--repeats", 1)
    words += ("--prompt-tokens", 4, "--output-tokens", 1, "--option", "cache_states=2")
    done = cli.run(*words, "--batch", "2,3")
    report = json.loads(done.stdout)
    of_sequence = 2 * states["state_bytes"] + (4 + 16) * keys["bytes_per_token"]
    assert report["cases"][0]["decode_bytes_per_step"] == report["decode_bytes"] + 2 * of_sequence
    assert re.findall(r"a batch of (\d) does not fit the cache", done.stderr) == ["3"]


def test_a_drafter_is_timed_in_rounds(cli, config_only, tmp_path_factory, device):
    target = json.loads((config_only / "config.json").read_text())
    head = tmp_path_factory.mktemp("head")
    config = layer_config(target["hidden_size"], target["vocab_size"], draft_vocab_size=100)
    (head / "config.json").write_text(json.dumps(config))
    words = ("bench", config_only, "--device", device, "--threads", 1, "--output-tokens", 200)
    words += ("--draft", head, "--draft-tokens", 3)
    done = cli.run(*words, "--json")
    assert done.returncode == 0, done.stderr
    (case,) = json.loads(done.stdout)["cases"]
    assert not {"bandwidth_share", "decode_ms_per_step", "decode_bytes_per_step"} & set(case)
    assert case["drafts_per_round"] == pytest.approx(3, abs=0.05)
    speed = 1000 * case["tokens_per_round"] / case["decode_ms_per_round"]
    assert case["decode_tokens_per_second"] == pytest.approx(speed)
    assert [each["verified"] > 0 for each in case["acceptance"]] == [True] * 3
    if device == "cpu":
        text = cli.run(*words).stdout
        assert re.search(r"ms/round.*\n.*\n +accepted, by position: \d+ of \d+", text)
        assert "of bandwidth" not in text


def test_accepted_drafts_make_fewer_rounds(cli, config_only):
    # A tiny random model soon repeats itself, which ngram then foresees.
    flags = ("--draft", "ngram", "--draft-tokens", 3, "--output-tokens", 600, "--threads", 1)
    done = cli.run("bench", config_only, "--device", "cpu", "--json", *flags)
    (case,) = json.loads(done.stdout)["cases"]
    accepted = sum(each["accepted"] for each in case["acceptance"]) / case["repeats"]
    assert accepted > 3 * 16  # the counts include the 16 tokens that are not timed
    assert 600 / case["tokens_per_round"] == pytest.approx(600 - accepted, abs=16)


def test_the_peak_holds_the_weights_and_not_the_bandwidth_buffer(cli, smollm2):
    flags = ("--prompt-tokens", 8, "--output-tokens", 8, "--repeats", 1)
    text = cli.output("bench", smollm2, "--device", "cpu", *flags)
    assert re.search(r"^bandwidth +[\d.]+ [GM]B/s$", text, re.MULTILINE)
    assert re.search(r"^ +1 +8 +8 +[\d.]+ +[\d.]+", text, re.MULTILINE)
    peak, weights = re.search(r"memory ([\d.]+) MB: weights ([\d.]+) MB", text).groups()
    assert float(weights) == 269.0 <= float(peak) < 269 + 150


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--batch 1,2,3 --prompt-tokens 8,8", 2, "--batch has 3 values, but --prompt-tokens has 2"),
        ("--batch 1,,2", 2, "--batch takes a whole number"),
        ("--repeats 0", 2, "must be at least 1"),
        ("--prompt-tokens 1000", 2, "exceed the context of 1024"),
        ("--batch 300", 2, "--option max_sequences=300"),
        ("--option cache_tokens=160 --json", 1, "the cache was full"),
    ],
)
def test_what_cannot_be_timed_is_refused(cli, config_only, flags, status, message):
    assert message in cli.failure("bench", config_only, *flags.split(), status=status)
