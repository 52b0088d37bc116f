"""`ferrule validate`: each broken plugin fails its own check, and the sound ones pass."""

import json
import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
from sentence_transformers.sentence_transformer import modules

import deepseek_models
import eagle3_heads
import embedding_models
import gemma_models
import granite_models
import hybrid_models
import qwen3_5_models

ANYWHERE = ["exports", "batching", "prefix", "leftovers", "rollback", "drafts", "sleep"]
ON_CUDA = ["padding", "graphs", "devices"]
NUMERIC = {"batching", "prefix", "leftovers", "rollback", "sleep"}
BY_ROW = NUMERIC - {"rollback", "sleep"}
UNIFORM_DECODE, NEVER = 2, 3

MISTRAL = {
    "model_type": "mistral",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 1024,
    "sliding_window": 40,
    "dtype": "bfloat16",
}


class Report:
    """A finished run. Each of its assertions shows all that the command printed."""

    def __init__(self, done):
        self.status, self.stdout, self.stderr = done.returncode, done.stdout, done.stderr
        self.fields = json.loads(done.stdout) if done.stdout.startswith("{") else {}
        self.has_drafter = "--draft" in done.args
        self.checks = {check["name"]: check for check in self.fields.get("checks", [])}

    def __str__(self):
        shown = json.dumps(self.fields, indent=1) if self.fields else self.stdout
        return f"exit status {self.status}\n{shown}\n{self.stderr}"

    def expect(self, failed=(), skipped=()):
        """Every other check that was asked for has passed, but `drafts` needs a drafter."""
        assert self.checks, str(self)
        expected = dict.fromkeys(self.checks, "passed")
        if "drafts" in expected and not self.has_drafter:
            expected["drafts"] = "skipped"
        expected |= dict.fromkeys(skipped, "skipped") | dict.fromkeys(failed, "failed")
        assert {name: each["status"] for name, each in self.checks.items()} == expected, str(self)
        passed = not failed and "passed" in expected.values()
        assert (self.status, self.fields["passed"]) == (int(not passed), passed), str(self)

    def says(self, check, detail, cause=""):
        assert re.search(detail, self.checks[check]["detail"]), str(self)
        assert cause in (self.checks[check]["usual_cause"] or ""), str(self)

    def refuses(self, status, message):
        assert (self.status, self.stdout) == (status, ""), str(self)
        assert message in self.stderr, str(self)


@pytest.fixture
def toy(build_dir):
    return lambda name: build_dir / "lib" / "test-plugins" / "validate" / f"{name}.so"


@pytest.fixture
def llama(build_dir):
    return build_dir / "lib" / "ferrule" / "plugins" / "llama.so"


@pytest.fixture
def command_for(build_dir, tmp_path, monkeypatch):
    # The sanitizer would turn the signal into an exit status.
    monkeypatch.setenv("ASAN_OPTIONS", os.getenv("ASAN_OPTIONS", "") + ":handle_segv=0")

    def words(plugin, *flags, device="cpu", model=None, as_json=True, **config):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "toy"} | config))
        start = [build_dir / "bin" / "ferrule", "validate", plugin, model or tmp_path]
        return [*map(str, start), "--device", device, *map(str, flags), *["--json"] * as_json]

    return words


@pytest.fixture
def validate(command_for, tmp_path):
    """Keywords that `command_for` does not know go into the config."""

    def run(*words, **keywords):
        command = command_for(*words, **keywords)
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=300, check=False, cwd=tmp_path
        )
        assert "Sanitizer" not in done.stderr, done.stderr
        return Report(done)

    return run


def test_a_sound_plugin_with_a_layer_passes(validate, toy, device):
    report = validate(toy("sound"), device=device)
    report.expect(skipped=ON_CUDA if device == "cpu" else ())
    assert list(report.checks) == ANYWHERE + ON_CUDA, str(report)
    assert (report.fields["device"], report.fields["weights"]) == (device, "dummy"), str(report)
    assert "holds no weights, so random ones are used" in report.stderr, str(report)


def test_the_bundled_plugin_passes(validate, llama, device):
    report = validate(llama, device=device, **MISTRAL)
    report.expect(skipped=ON_CUDA if device == "cpu" else ())
    assert report.fields["dtype"] == "bfloat16", str(report)
    if device == "cuda":
        report.says("devices", "in float32; the bound is 0.0001")


SWITCH = granite_models.COMMON | {
    "model_type": "granite_switch",
    "dtype": "bfloat16",
    "num_hidden_layers": 5,
    "ms_code_m": 6,
    "num_adapters": 2,
    "adapter_token_ids": [250, 251, 252],
    "adapter_substitute_token_ids": [7, 7, 9],
    "adapter_ranks": [16, 3],
    "max_lora_rank": 16,
}
SHADOWS = SWITCH | granite_models.EXPERTS | {"shared_intermediate_size": 48}
SHADOWS |= {"dual_stream": True, "cross_stream_rank": 8}


@pytest.mark.parametrize(
    ("plugin", "config"),
    [("granite", SWITCH), ("shadow-residual", SHADOWS)],
    ids=["lora", "shadow"],
)
def test_granite_switch_passes(validate, llama, device, plugin, config):
    report = validate(llama.with_stem(plugin), "--draft", "ngram", device=device, **config)
    report.expect(skipped=ON_CUDA if device == "cpu" else ())


def test_a_loaded_adapter_passes(validate, llama, device, tmp_path):
    base, lora = granite_models.random_base("dense"), llama.with_stem("lora")
    base.save_pretrained(tmp_path / "base")
    adapter = granite_models.save_adapter(base, tmp_path / "adapter", 8)
    report = validate(lora, "--adapter", adapter, model=tmp_path / "base", device=device)
    report.expect(skipped=ON_CUDA if device == "cpu" else ())
    report = validate(lora, "--only", "exports", model=tmp_path / "base")
    report.says("exports", "does not use this plugin", "--adapter")


def test_a_router_whose_keys_hide_a_difference(validate, toy):
    validate(toy("sound"), keys_are_right=True).expect(skipped=ON_CUDA)
    report = validate(toy("sound"), keys_are_right=False)
    report.expect(failed=["prefix"], skipped=ON_CUDA)
    report.says("prefix", "other tokens of the same keys", "router's key")


def test_a_published_model_passes_with_its_own_weights(validate, llama, smollm2):
    report = validate(llama, "--only", "exports,leftovers", model=smollm2)
    report.expect()
    assert (report.fields["weights"], report.stderr) == ("files", ""), str(report)


@pytest.mark.parametrize(
    "config",
    [
        {"context": 48},
        {"block_size": 1},
        {"block_size": 7, "window": 3},
        {"block_size": 4096},
        {"allows_float32": False},
    ],
    ids=str,
)
def test_odd_shapes_raise_no_false_alarm(validate, toy, config):
    validate(toy("sound"), "--threads", 3, **config).expect(skipped=ON_CUDA)


def test_inputs_pass_the_window_where_the_context_allows(validate, toy):
    report = validate(toy("sound"), "--only", "batching,prefix", window=700)
    report.expect()
    report.says("batching", "up to 796 tokens$")
    report.says("prefix", "hits of 768, ")
    report = validate(toy("sound"), "--only", "batching", "--max-context", 200, window=700)
    report.expect()
    report.says("batching", "up to 200 tokens$")


DIFFERENCE = r"logits at position \d+ of \d+ differ by up to \d"


@pytest.mark.parametrize(
    ("name", "check", "also", "detail", "cause"),
    [
        ("leaks_symbols", "exports", (), "more than fr_plugin_entry: ", "-fvisibility=hidden"),
        ("calls_host", "exports", (), "undefined: fr_abi_version$", "host API"),
        ("links_host", "exports", (), "links to libferrule", "host API"),
        ("one_sequence", "batching", (), f"batched with whole: the {DIFFERENCE}", "one sequence"),
        ("row_as_position", "batching", BY_ROW, f"chunked with whole: the {DIFFERENCE}", "index"),
        ("row_as_position", "leftovers", BY_ROW, f"6 wanted rows.*{DIFFERENCE}", "every row"),
        ("dirty_scratch", "leftovers", NUMERIC, f"used scratch.*{DIFFERENCE}", "reads scratch"),
        ("dirty_scratch", "sleep", NUMERIC, "after level 1 .* is NaN", "its scratch to keep"),
        ("divides_by_zero", "batching", NUMERIC, r"is NaN at position \d+", "divides by zero"),
        ("writes_zeroes", "batching", NUMERIC, "the same whatever the tokens", "its output"),
        ("gives_up", "batching", (), "toy.wave failed with code 7", ""),
        ("aborts", "batching", (), "died of SIGABRT .* while comparing batched", "assertion"),
        ("exits", "batching", (), "exited with status 0 while comparing batched", "calls exit"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_a_mistake_fails_its_check(validate, toy, name, check, also, detail, cause):
    report = validate(toy(name))
    report.expect(failed={check, *also}, skipped=ON_CUDA)
    report.says(check, detail, cause)


def test_state_outside_the_cache_fails_only_hits_and_rollbacks(validate, toy):
    report = validate(toy("own_state"), wave_at_head=False)
    report.expect(failed=["prefix", "rollback"], skipped=ON_CUDA)
    report.says("prefix", "hit of 96 tokens.*at position 96 of 120 differ", "outside the cache")


def test_positions_that_only_rise_fail_only_rollbacks(validate, toy):
    report = validate(toy("never_rewinds"), wave_at_head=False)
    report.expect(failed=["rollback"], skipped=ON_CUDA)
    report.says("rollback", f"rollbacks with none: the {DIFFERENCE}", "only rise")


@pytest.mark.parametrize(
    ("plugin", "variant", "draft"),
    [("gemma", "26b", "ngram"), ("eagle3", "e2b", "head")],
)
def test_gemma_and_eagle3_pass(validate, llama, tmp_path, device, plugin, variant, draft):
    model = gemma_models.save(variant, tmp_path / variant)
    if draft == "head":
        width, vocabulary = gemma_models.TINY["hidden_size"], gemma_models.VOCABULARY
        draft = eagle3_heads.write_head(tmp_path / "head", width, vocabulary, range(0, 300, 3))
    report = validate(llama.with_stem(plugin), "--draft", draft, model=model, device=device)
    report.expect(skipped=ON_CUDA if device == "cpu" else ())
    report.says("rollback", "also in graphs$" if device == "cuda" else "7 tokens$")
    report.says("sleep", "after level 2 and a reload")
    if plugin == "eagle3":
        report.says("exports", "drafts for the model")
        graphs = ", also in graphs" * (device == "cuda")
        report.says("drafts", f"the same drafts and logits .* rollbacks{graphs};")


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        ([], {}),
        (["--option", "state_group_layers=1", "--draft", "ngram"], {"context": 48}),
        (["--draft", "ngram", "--draft-tokens", 16], {"attends": False}),
    ],
    ids=["hybrid", "two groups", "no attention"],
)
def test_a_sound_layer_with_state_passes(validate, toy, device, flags, config):
    report = validate(toy("recurrent"), *flags, device=device, **config)
    report.expect(skipped=ON_CUDA if device == "cpu" else ())
    report.says("leftovers", "in blocks of NaN")
    if device == "cuda":
        report.says("padding", "from idle states")


@pytest.mark.parametrize(
    ("name", "check", "also", "detail", "cause"),
    [
        ("state_in_static", "batching", ["prefix", "rollback"], "batched with", "elsewhere"),
        ("last_target_only", "prefix", ["rollback"], "a hit of 96", "middle of a run"),
        ("last_target_only", "rollback", ["prefix"], DIFFERENCE, "middle of a run"),
        (
            "starts_from_target",
            "leftovers",
            ["batching", "sleep"],
            "states in used blocks",
            "source is NULL",
        ),
        (
            "zeroes_by_product",
            "leftovers",
            ["sleep"],
            "full of NaN: the logit .* is NaN",
            "Zero times",
        ),
        ("updates_source", "prefix", ["rollback"], "a hit of 96", "writes to a source"),
        (
            "writes_before_reading",
            "batching",
            ["rollback", "sleep"],
            "chunked with",
            "before reading",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_a_mistake_with_state_fails_its_check(validate, toy, name, check, also, detail, cause):
    report = validate(toy(name))
    report.expect(failed={check, *also}, skipped=ON_CUDA)
    report.says(check, detail, cause)


STATEFUL_AND_LATENT = {
    "nemotron-h": ("nemotron-h", hybrid_models.random_nemotron),
    "no attention": (
        "nemotron-h",
        lambda: hybrid_models.random_nemotron(hybrid_override_pattern="M-M"),
    ),
    "granite-h": ("granite", hybrid_models.random_granite),
    "qwen3.5": ("qwen3-5", qwen3_5_models.random_dense),
    "qwen3.5 with experts": ("qwen3-5", qwen3_5_models.random_sparse),
    "deepseek-v3": ("deepseek-v3", deepseek_models.random_model),
}


@pytest.mark.parametrize("name", STATEFUL_AND_LATENT)
def test_bundled_recurrent_and_latent_models_pass(validate, llama, tmp_path, device, name):
    plugin, make = STATEFUL_AND_LATENT[name]
    model = make().bfloat16()
    model.save_pretrained(folder := tmp_path / "model")
    sizes = model.config.hidden_size, model.config.vocab_size
    head = eagle3_heads.write_head(tmp_path / "head", *sizes, range(0, 200, 3))
    report = validate(llama.with_stem(plugin), "--draft", head, model=folder, device=device)
    report.expect(skipped=ON_CUDA if device == "cpu" else ())


@pytest.mark.parametrize("context", [48, 1024])
def test_ngram_passes_and_is_used_only_when_named(validate, llama, context):
    ngram = llama.with_stem("ngram")
    flags = ("--draft", "ngram", "--draft-tokens", 16, "--max-context", context)
    validate(ngram, *flags, **MISTRAL).expect(skipped=ON_CUDA)
    report = validate(ngram, "--only", "exports", **MISTRAL)
    report.expect(failed=["exports"])
    report.says("exports", "does not use this plugin", "--draft")


@pytest.mark.parametrize(
    ("draft", "config", "detail"),
    [
        ("wavy", {}, None),
        ("wavy", {"layer": "wavy.one_sequence"}, "batched with whole: the draft.* differ"),
        ("wavy", {"layer": "wavy.writes_zeroes"}, "the same whatever the tokens"),
        ("wavy", {"layer": "wavy.divides_by_zero"}, "no token for draft 1 of 3"),
        ("restless", {}, r"the drafts after \d+ tokens differ"),
    ],
)
def test_a_drafters_mistake_fails_only_checks_that_draft(validate, toy, draft, config, detail):
    flags = ("--draft", draft, "--option", f"draft_config={json.dumps(config)}", "--threads", 1)
    report = validate(toy("drafters"), *flags, **MISTRAL)
    fails_alone = draft == "restless" or "no token" in (detail or "")
    failed = ["drafts"] * bool(detail) + ["sleep"] * fails_alone  # which drafts too
    report.expect(failed=failed, skipped=ON_CUDA)
    report.says("drafts", detail or "the same drafts and logits")


def test_a_drafter_that_changes_the_models_logits(validate, toy):
    flags = ("--draft", "restless", "--option", 'draft_config={"shares_state": true}')
    report = validate(toy("drafters"), *flags, model_type="offset")
    report.expect(failed=["drafts", "sleep"], skipped=["prefix", *ON_CUDA])
    report.says("drafts", f"and without the drafter: the {DIFFERENCE}", "state")


def test_a_hang_fails_its_check_and_the_others_still_run(validate, toy):
    report = validate(toy("hangs"), "--time-limit", 2)
    report.expect(failed=["batching"], skipped=ON_CUDA)
    report.says("batching", "time limit of 2 s while comparing batched", "--time-limit")


def test_a_crash_in_build_fails_the_run_whichever_checks_are_chosen(validate, toy):
    report = validate(toy("sound"), crash=True)
    report.expect(failed=["exports"], skipped=[*NUMERIC, *ON_CUDA])
    report.says("exports", "died of SIGSEGV .* opening the model")
    report = validate(toy("sound"), "--only", "batching", crash=True)
    report.expect(skipped=["batching"])
    assert "SIGSEGV" in report.stderr


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def read_of_process(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def test_only_a_child_loads_the_plugin_and_it_dies_with_the_command(command_for, toy):
    def child_with_plugin():
        for folder in Path("/proc").glob("[0-9]*"):
            is_child = f"\nPPid:\t{parent.pid}\n" in read_of_process(folder.name, "status")
            if is_child and "hangs.so" in read_of_process(folder.name, "maps"):
                return folder.name
        return None

    command = command_for(toy("hangs"), as_json=False)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert any(line.startswith("passed   exports") for line in parent.stdout)
            child = eventually(child_with_plugin)
            assert "hangs.so" not in read_of_process(parent.pid, "maps")
        finally:
            parent.send_signal(signal.SIGKILL)
    eventually(lambda: not read_of_process(child, "maps"))


@pytest.mark.parametrize(
    ("name", "detail"),
    [
        ("no_entry", "does not export fr_plugin_entry"),
        ("newer_minor", r"needs ABI \d+\.\d+, but this runtime has"),
        ("required_hook", "requires the capability"),
        ("layers", 'does not use this plugin: .*llama.so runs model_type "mistral"'),
    ],
)
def test_a_plugin_that_does_not_run_the_model_passes_nothing(validate, build_dir, name, detail):
    report = validate(build_dir / "lib" / "test-plugins" / f"{name}.so", **MISTRAL)
    report.expect(failed=["exports"], skipped=[*NUMERIC, *ON_CUDA])
    report.says("exports", detail)


def test_a_plugin_of_layers_is_checked_in_another_plugins_model(validate, build_dir):
    folder = build_dir / "lib" / "test-plugins"
    flags = ("--plugin", folder / "probe.so")
    report = validate(folder / "layers.so", *flags, model_type="probe", shift=1)
    report.expect(skipped=ON_CUDA)
    report.says("exports", "has a layer in the model; .* test.twist_on_cpu, test.twist_uncaptured$")


def test_a_damaged_file_fails_without_a_crash(validate, toy, tmp_path):
    whole = toy("cpu_only").read_bytes()
    sections = int.from_bytes(whole[0x28:0x30], "little")
    scrambled = whole[:sections] + random.Random(1).randbytes(len(whole) - sections)
    for content in [b"", b"not a library\n" * 9, whole[: len(whole) // 2], scrambled]:
        (tmp_path / "damaged.so").write_bytes(content)
        report = validate("damaged.so", "--only", "exports")
        report.expect(failed=["exports"])
        report.says("exports", "not a 64-bit shared library|it is damaged")


def test_a_check_that_cannot_run_is_skipped_with_the_reason(validate, toy):
    report = validate(toy("cpu_only"), device="auto")
    report.expect(skipped=ON_CUDA)
    report.says("devices", "the layer toy.wave has no function for CUDA")

    report = validate(toy("sound"), "--only", "graphs", "--only", "devices", graph_capture=NEVER)
    report.expect(skipped=["graphs", "devices"])
    report.says("graphs", 'graph_capture is "never"')
    report.says("devices", "--device is cpu")
    assert "no check could run" in report.stderr

    report = validate(toy("sound"), attends=False)
    report.expect(skipped=["prefix", *ON_CUDA])
    report.says("prefix", "do not depend on what the cache holds")

    report = validate(toy("sound"), context=47)
    report.expect(skipped=[*NUMERIC, *ON_CUDA])
    report.says("batching", "a context of 48 tokens, not 47")


def test_without_a_gpu_auto_skips_and_cuda_is_an_error(validate, llama, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    report = validate(llama, "--only", "exports,devices", device="auto", **MISTRAL)
    report.expect(skipped=["devices"])
    report.says("devices", "no CUDA device can be used")
    validate(llama, device="cuda", **MISTRAL).refuses(1, "no CUDA device can be used")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--only", "batching,speed"], 'no check "speed"; the checks are exports, batching'),
        (["--time-limit", 0], "--time-limit must be above 0"),
        (["--dtype", "int3"], "dtype"),
        (["--device", "tpu"], "device"),
        (["--option", "exact=false"], "validate sets the option exact itself"),
        (["--option", "block_size=8"], "validate starts no engine"),
        (["extra"], "unexpected argument"),
    ],
)
def test_a_wrong_command_line_exits_2(validate, toy, flags, message):
    validate(toy("sound"), *flags).refuses(2, message)


def test_a_missing_plugin_or_swapped_arguments(validate, toy, tmp_path):
    validate("absent.so").refuses(1, "cannot find the plugin absent.so")
    validate(tmp_path, model=toy("sound")).refuses(2, "the plugin comes first")


def test_the_report_for_people(validate, toy):
    report = validate(toy("one_sequence"), "--dtype", "bfloat16", as_json=False)
    assert report.status == 1
    assert "toy in bfloat16, with random weights, on cpu" in report.stdout
    assert re.search(r"^FAILED +batching +while .*\n +Usual cause: A layer", report.stdout, re.M)
    assert report.stdout.endswith("\n5 passed, 1 failed, 4 skipped\n")


@pytest.mark.cuda
def test_padding_taken_for_the_end_of_the_rows(validate, toy):
    report = validate(toy("skips_tiles"), device="cuda")
    report.expect(failed=["padding"])
    report.says("padding", f"a 3-row step.*{DIFFERENCE}", "position is -1")


@pytest.mark.cuda
def test_padding_that_writes_a_state(validate, toy):
    report = validate(toy("padding_writes_state"), "--only", "leftovers,padding", device="cuda")
    report.expect(failed=["padding"])
    report.says("padding", DIFFERENCE)


@pytest.mark.cuda
def test_a_host_value_that_a_graph_freezes(validate, toy):
    # Padding exists only in graphs, so it cannot pass either.
    flags = ("--only", "exports,batching,prefix,leftovers,padding,graphs,devices")
    report = validate(toy("counts_on_host"), *flags, device="cuda")
    report.expect(failed=["graphs", "padding"])
    report.says("graphs", DIFFERENCE, "only at capture")


@pytest.mark.cuda
def test_a_layer_that_breaks_the_capture_cannot_pass_eagerly(validate, toy):
    report = validate(toy("waits_for_device"), "--only", "leftovers,padding,graphs", device="cuda")
    report.expect(failed=["graphs"], skipped=["padding"])
    report.says("graphs", "replayed no graph", "FR_CAPTURE_NEVER")


@pytest.mark.cuda
def test_a_kernel_that_computes_something_else(validate, toy):
    report = validate(toy("takes_cosine"), device="cuda")
    report.expect(failed=["devices"])
    report.says("devices", r"at position \d+ .* in float32", "different things")


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "failed"), [("sound", []), ("takes_cosine", ["devices"])])
def test_devices_without_float32(validate, toy, name, failed):
    report = validate(toy(name), "--only", "devices", device="cuda", allows_float32=False)
    report.expect(failed=failed)
    report.says("devices", "median row.*the bound is 0.06")


@pytest.mark.cuda
def test_auto_takes_the_gpu_for_a_cuda_only_layer_with_decode_graphs(validate, toy):
    flags = ("--only", "padding,graphs,devices")
    report = validate(toy("cuda_only"), *flags, device="auto", graph_capture=UNIFORM_DECODE)
    report.expect(skipped=["devices"])
    report.says("graphs", "in 20 steps")
    report.says("devices", "no function for the CPU")


WHOLE_SKIPS = ["prefix", "rollback", "padding", "graphs"]


@pytest.mark.parametrize(
    ("plugin", "model_type", "mode"),
    [
        ("bert", "mpnet", "mean"),
        ("gemma", "gemma3_text", "mean"),
        ("projector", "qwen3", "weightedmean"),
        ("llama", "qwen3", "lasttoken"),
    ],
)
def test_embedding_models(validate, llama, tmp_path, device, plugin, model_type, mode):
    stages = [
        modules.Pooling(embedding_models.WIDTH, mode),
        modules.Dense(embedding_models.WIDTH, 9),
    ]
    model = embedding_models.save(tmp_path / "model", model_type, stages)
    report = validate(llama.with_stem(plugin), model=model, device=device)
    report.expect(skipped=WHOLE_SKIPS * (mode != "lasttoken") + ON_CUDA * (device == "cpu"))


@pytest.mark.parametrize(
    ("name", "check"), [("one_sequence", "batching"), ("dirty_scratch", "leftovers")]
)
def test_mistakes_in_a_model_of_whole_sequences(validate, toy, name, check):
    flags = ["--option", "task=embed", "--only", check]
    validate(toy("sound"), *flags).expect()
    report = validate(toy(name), *flags)
    report.expect(failed=[check])
    report.says(check, "packed with alone|used scratch with fresh")
