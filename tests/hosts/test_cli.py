"""The `ferrule` command. test_hub.py has its downloads, and test_bench.py its benchmark."""

import dataclasses
import json
import re
import signal
import time
from pathlib import Path

import pytest

import ferrule
import gemma_models
from eagle3_heads import layer_config
from edits import edit_config

PROMPT = "The capital of France is"
ENDLESS = ("--device", "cpu", "--max-tokens", 8000, "--ignore-eos", "--temperature", 0)


def test_run_by_hub_name(cli, smollm2, device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    done = cli.run("run", name, PROMPT, "--max-tokens=1", "--temperature=0", "--device", device)
    assert (done.returncode, done.stdout, done.stderr) == (0, " Paris\n", "")


def test_run_says_when_the_model_ends_at_once(cli, smollm2):
    words = ("run", smollm2, "--device", "cpu", "--temperature", 0)
    done = cli.run(*words, "What is the capital of France?")
    assert (done.returncode, done.stdout) == (0, "\n")
    assert re.fullmatch("ferrule: the model ended at once.* No chat template .*\n", done.stderr)
    stopped = cli.run(*words, PROMPT, "--stop", " Paris")
    assert (stopped.stdout, stopped.stderr) == ("\n", "")


def test_the_prompt_from_standard_input_or_after_two_dashes(cli, model, smollm2):
    words = ("run", smollm2, "--device", "cpu", "--max-tokens", 5, "--temperature", 0)
    prompt = "- café\n- thé\n"
    expected = model.generate(prompt, 5, temperature=0).text + "\n"
    assert cli.output(*words, stdin=prompt.encode()) == expected
    assert cli.output(*words, "--", prompt) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 3, "top_k": 40, "top_p": 0.8, "min_p": 0.01, "logprobs": 2},
        {"temperature": 0, "repetition_penalty": 0.2, "prompt_logprobs": 1},
        {"temperature": 0, "frequency_penalty": -20},
        {"temperature": 0, "presence_penalty": -20},
        {"temperature": 0, "stop": "ris"},
    ],
)
def test_json_holds_the_fields_of_the_python_result(cli, model, smollm2, settings):
    settings = settings | {"seed": 2**64 - 1, "max_tokens": 6}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    expected = json.loads(json.dumps(dataclasses.asdict(model.generate(PROMPT, **settings))))
    assert cli.json("run", smollm2, PROMPT, "--device", "cpu", *flags) == expected


def test_biases_and_stop_tokens(cli, smollm2):
    def tokens(*flags):
        return cli.json("run", smollm2, PROMPT, "--max-tokens", 3, *flags)["token_ids"]

    assert tokens("--logit-bias", "2=1000", "--logit-bias", "9=-inf", "--ignore-eos") == [2] * 3
    assert tokens("--logit-bias", "777=1000", "--stop-token-ids", "5,777") == [777]


def test_a_drafter_changes_no_text_and_reports_each_position(cli, smollm2):
    words = ("run", smollm2, "one two three four " * 4, "--max-tokens", 12, "--temperature", 0)
    words += ("--device", "cpu")
    drafting = (*words, "--draft", "ngram", "--draft-tokens", 2)
    result = cli.json(*drafting)
    first, second = result["acceptance"]
    assert first["accepted"] + second["accepted"] == result["accepted_drafts"] > 0
    done = cli.run(*drafting)
    assert done.stdout == cli.output(*words)
    counts = [rf"{each['accepted']} of {each['verified']} \(\d+%\)" for each in (first, second)]
    assert re.fullmatch(
        f"ferrule: drafts accepted, by position: {', '.join(counts)}\n", done.stderr
    )


def test_inspect_shows_a_drafter_found_by_its_hub_name(cli, tmp_path):
    config = {"model_type": "gemma4", "text_config": gemma_models.settings_of("e2b")}
    (tmp_path / "config.json").write_text(json.dumps(config | gemma_models.PLACEHOLDERS))
    repository, commit = tmp_path / "hub" / "models--some--head", "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    head = layer_config(88, gemma_models.VOCABULARY, draft_vocab_size=100)
    (repository / "snapshots" / commit / "config.json").write_text(json.dumps(head))
    cli.environment |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}

    text = cli.output("inspect", tmp_path, "--draft", "some/head", "--draft-tokens", 2)
    assert re.search(r"drafter +eagle3 .*\n +summary +.* 2, 6, 9\n +drafts +2 a round", text)
    assert len(re.findall(r"cache group \d \(the drafter's\)", text)) == 1
    assert re.search(r"refused token +300: \w", text)
    assert "some/other is not a folder" in cli.failure("inspect", tmp_path, "--draft", "some/other")
    assert "known drafters" in cli.failure("inspect", tmp_path, "--draft", "other")
    assert "need draft" in cli.failure("inspect", tmp_path, "--draft-tokens", 2, status=2)


def test_run_streams_and_ctrl_c_ends_it(cli, smollm2):
    with cli.start("run", smollm2, PROMPT, *ENDLESS) as process:
        assert process.stdout.read(6) == b" Paris"
        process.send_signal(signal.SIGINT)
        assert process.stdout.read().endswith(b"\n")
        assert process.wait() == -signal.SIGINT


def test_ctrl_c_still_prints_the_json(cli, smollm2):
    def catches_interrupts(process):
        caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())
        return int(caught[1], 16) >> (signal.SIGINT - 1) & 1

    with cli.start("run", smollm2, PROMPT, *ENDLESS, "--json") as process:
        while process.poll() is None and not catches_interrupts(process):
            time.sleep(0.01)
        for _ in range(2):  # as timeout(1) sends it
            process.send_signal(signal.SIGINT)
            time.sleep(0.001)
        assert json.loads(process.stdout.read())["finish_reason"] == "cancelled"
        assert process.wait() == -signal.SIGINT


def test_run_ends_when_its_output_is_lost(cli, smollm2):
    with cli.start("run", smollm2, PROMPT, *ENDLESS) as process:
        process.stdout.close()
        assert process.wait(120) == -signal.SIGPIPE
    with open("/dev/full", "w") as full:
        assert "No space left" in cli.failure("run", smollm2, PROMPT, *ENDLESS, stdout=full)
        assert "No space left" in cli.failure("plugins", stdout=full)


def test_warnings(cli, smollm2, tmp_path):
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / name).symlink_to(smollm2 / name)
    (tmp_path / "config.json").write_text((smollm2 / "config.json").read_text())
    edit_config(tmp_path, num_hidden_layers=2)
    done = cli.run("run", tmp_path, PROMPT, "--max-tokens", 1, "--json")
    assert len(json.loads(done.stdout)["token_ids"]) == 1
    assert re.match(r"ferrule: warning: .*model\.layers\.", done.stderr)
    assert re.search(r"\nwarnings\n  .*model\.layers\.", cli.output("inspect", tmp_path))


@pytest.mark.parametrize(
    ("words", "stdin", "message"),
    [
        ([], b"", "empty"),
        ([], b"\xff", "UTF-8"),
        (["--max-context", 64], b"word " * 9000, "64"),
        (["a", "--temperature", -1], b"", "temperature"),
        (["a", "--logit-bias", "49152=1"], b"", "49152"),
        (["a", "--device", "gpu"], b"", "gpu"),
        (["a", "--threads", 0], b"", "threads"),
        (["a", "--stop-token-ids", 49152], b"", "49152"),
        (["a", "--option", "cache_token=64"], b"", "option cache_token; .*threads.*, cache_tokens"),
        (["a", "--option", "cache_tokens=many"], b"", "cache_tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refused_values_are_named(cli, smollm2, words, stdin, message):
    error = cli.failure("run", smollm2, *words, stdin=stdin, status=2)
    assert re.fullmatch("ferrule: .*\n", error)
    assert re.search(message, error)


def test_other_failures_name_their_cause(cli, smollm2, config_only):
    assert "cuda" in cli.failure("run", smollm2, "a", "--device", "cuda:99").lower()
    assert "test_cli.py" in cli.failure("run", smollm2, "a", "--plugin", __file__)
    edit_config(config_only, num_key_value_heads=3)
    assert "heads" in cli.failure("inspect", config_only)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Usage: ferrule COMMAND"),
        ("--json plugins", "the command comes first"),
        ("run", "run needs MODEL"),
        ("run MODEL one two", 'unexpected argument "two"'),
        ("run MODEL --colour", "unknown flag --colour"),
        ("run MODEL -xy", "unknown flag -xy"),
        ("run MODEL --seed", "--seed needs a value"),
        ("run MODEL --exact=no", "--exact takes no value"),
        ("run MODEL --max-tokens 4294967297", "--max-tokens takes a whole number"),
        ("run MODEL --seed -1", "--seed takes a whole number"),
        ("run MODEL --temperature 0,7", "--temperature takes a number"),
        ("run MODEL --option fuse", "--option takes KEY=VALUE"),
        ("run MODEL a --top-p 0", "top_p must be above 0"),
        ("run MODEL a --logit-bias a=1", "--logit-bias takes a token id"),
        ("run MODEL a --logprobs 1", "only printed with --json"),
        ("run MODEL a --json --logprobs 40", "--logprobs takes a whole number from 0 to 32"),
        ("run MODEL a --json --prompt-logprobs 33", "--prompt-logprobs takes a whole number"),
        ("inspect MODEL --option block_size=32", "inspect starts no engine"),
        ("path nowhere", "the folders are include, lib, plugins, triton-backends"),
    ],
)
def test_usage_errors(cli, config_only, line, message):
    words = [config_only if word == "MODEL" else word for word in line.split()]
    assert message in cli.failure(*words, status=2)


def test_inspect_json_is_the_description(cli, config_only):
    flags = ("--dtype", "float32", "--exact", "--max-context", 99, "--option", "fuse=false")
    expected = ferrule.inspect(config_only, dtype="float32", exact=True, max_context=99, fuse=False)
    assert cli.json("inspect", config_only, *flags) == expected != ferrule.inspect(config_only)


def test_inspect_accounts_for_every_operation_in_few_lines(cli, smollm2):
    text = cli.output("inspect", smollm2)
    for line in (
        "parameters +134.5 million",
        "9 query, 3 key-value, of size 64",
        "overrides +none",
    ):
        assert re.search(line, text)
    count, lines = re.search(r"operations \((\d+)\)\n(.*)", text, re.DOTALL).groups()
    total, times = 0, 1
    for line in lines.splitlines():
        if heading := re.match(r"  (\d+) times", line):
            times = int(heading[1])
        else:
            total += times if line.startswith("    ") else 1
    assert total == int(count) == len(ferrule.inspect(smollm2)["operations"])
    assert len(lines.splitlines()) < 30


def test_inspect_downloads_no_weights(cli, tmp_path):
    cli.environment["HF_HUB_CACHE"] = str(tmp_path)
    assert cli.json("inspect", "HuggingFaceTB/SmolLM2-135M-Instruct")["weights"] == "absent"


def test_a_config_cannot_write_to_the_terminal(cli, config_only):
    edit_config(config_only, model_type="odd\x1b[2J", architectures=["Odd"])
    message = cli.failure("inspect", config_only)
    assert "odd\\x1b[2J" in message
    assert "llama" in message


def test_plugins_and_paths(cli, build_dir, tmp_path):
    folders = {"include": "include", "lib": "lib", "plugins": "lib/ferrule/plugins"}
    for name, folder in folders.items():
        assert Path(cli.output("path", name).rstrip("\n")) == build_dir / folder
    assert cli.json("path", "lib") == str(build_dir / "lib")
    assert "llama" in [plugin["name"] for plugin in cli.json("plugins")["plugins"]]
    (tmp_path / "broken.so").write_text("no library")
    done = cli.run("plugins", "--plugin", tmp_path)
    assert re.search(r"architecture +llama +LlamaForCausalLM", done.stdout)
    assert re.search(r"drafter +ngram", done.stdout)
    assert f"skipped {tmp_path}/broken.so" in done.stderr


def test_help_and_version(cli):
    assert cli.output("--version") == "ferrule {version} (ABI {abi})\n".format(
        **cli.json("plugins")
    )
    commands = re.findall(r"^  (\w+) ", cli.output("--help"), re.MULTILINE)
    assert set(commands) >= {"run", "inspect", "bench", "plugins", "path", "chat", "serve"}
    docs = Path(__file__).parents[2] / "docs"
    for command in set(commands) - {"chat", "serve"}:  # Python's, which the server's tests check
        pages = [docs / "cli.md", *docs.glob(f"{command}.md")]
        manual = "".join(page.read_text() for page in pages)
        text = cli.output(command, "--help")
        assert text.startswith(f"Usage: ferrule {command}")
        assert [flag for flag in re.findall(r"--[a-z-]+", text) if flag not in manual] == []


def test_an_unknown_command_runs_a_program_on_the_path(cli, tmp_path):
    (tmp_path / "ferrule-sub").mkdir()
    for name in ("ferrule-greet", "ferrule-sub/greet"):
        (tmp_path / name).write_text('#!/bin/sh\nprintf "%s|" "$@"\nexit 7\n')
        (tmp_path / name).chmod(0o755)
    cli.environment["PATH"] = str(tmp_path)
    done = cli.run("greet", "--help", "two words")
    assert (done.returncode, done.stdout) == (7, "--help|two words|")
    assert "no program ferrule-other" in cli.failure("other", status=2)
    assert "unknown command" in cli.failure("sub/greet", status=2, cwd=tmp_path)
