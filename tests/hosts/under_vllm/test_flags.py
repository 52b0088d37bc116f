"""Each start-up flag takes effect, or stops start-up by name."""

import json
import shutil

import pytest

import ferrule
from vllm_models import described

vllm = pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")

PROMPT = list(range(5, 25))


def generate(llm, prompt=PROMPT):
    params = vllm.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
    [result] = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    return [{id: got.logprob for id, got in row.items()} for row in result.outputs[0].logprobs]


def engine_generates(folder, prompt=PROMPT, device="cpu", **options):
    with ferrule.load(folder, device, cache_tokens=512, **options) as engine:
        return engine.generate(prompt, 12, temperature=0, ignore_eos=True, logprobs=0).logprobs


def with_config(folder, tmp_path, **changes):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "given", "resolved"),
    [
        ("tiny", "auto", "bfloat16"),
        ("tiny", "float32", "float32"),
        ("merged-groups", "auto", "float32"),
        ("merged-groups", "bfloat16", "bfloat16"),
    ],
)
def test_dtype(start, folder_of, name, given, resolved):
    llm = start(folder_of(name), dtype=given)
    assert described(llm)["dtype"] == resolved
    assert generate(llm) == engine_generates(folder_of(name), dtype=resolved)


@pytest.mark.parametrize("method", ["fp8", "q4_0"])
def test_quantization(start, folder_of, method):
    llm = start(folder_of("tiny"), quantization=method)
    assert method in described(llm)["weight_formats"]
    assert generate(llm) == engine_generates(folder_of("tiny"), quantize=method)
    assert generate(llm) != engine_generates(folder_of("tiny"))


@pytest.mark.parametrize("method", [None, "fp8", "modelopt"])
def test_a_quantised_checkpoint(start, folder_of, tmp_path, method):
    import safetensors.torch
    import torch

    section = {"quant_method": "modelopt", "quant_algo": "FP8"}
    folder = with_config(folder_of("tiny"), tmp_path, quantization_config=section)
    weights = safetensors.torch.load_file(folder_of("tiny") / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[f"{name}_scale"] = scale = weights[name].abs().max().float() / 400
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    llm = start(folder, quantization=method)
    assert "fp8" in described(llm)["weight_formats"]
    assert generate(llm) == engine_generates(folder)


def test_gpu_memory_utilization(start, folder_of, device, monkeypatch):
    monkeypatch.setenv("FERRULE_DEVICE", device)
    llm = start(folder_of("tiny"), gpu_memory_utilization=0.02, kv_cache_memory_bytes=None)
    model = described(llm)
    assert sum(model["memory"].values()) == pytest.approx(
        0.02 * model["device"]["total_bytes"], rel=0.02
    )


def test_the_default_cache_on_the_cpu_is_what_the_requests_can_use(start, folder_of):
    model = described(start(folder_of("tiny"), kv_cache_memory_bytes=None, max_num_seqs=4))
    tokens = model["memory"]["cache"] / model["cache_groups"][0]["bytes_per_token"]
    assert 4 * 512 <= tokens <= 4 * 512 * 1.1


def test_kv_cache_memory_bytes(start, folder_of):
    model = described(start(folder_of("windows"), kv_cache_memory_bytes=3_000_000))
    assert 2_950_000 < model["memory"]["cache"] <= 3_000_000


def test_max_model_len_and_the_batch_limits(start, folder_of):
    llm = start(folder_of("tiny"), max_model_len=26, max_num_seqs=3, max_num_batched_tokens=17)
    model = described(llm)
    assert model["max_context"] == 26
    assert (model["limits"]["max_sequences"], model["limits"]["max_batch_tokens"]) == (3, 17)
    assert generate(llm) == engine_generates(folder_of("tiny"))[:6]


@pytest.mark.parametrize(("given", "context"), [(None, 64), (300, 300)])
def test_a_context_that_changes_the_rope(start, folder_of, tmp_path, given, context):
    rope = {"rope_type": "longrope", "rope_theta": 5000.0, "original_max_position_embeddings": 64}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    folder = with_config(folder_of("tiny"), tmp_path, rope_parameters=rope)
    llm = start(folder, max_model_len=given)
    assert llm.llm_engine.model_config.max_model_len == context
    assert generate(llm) == engine_generates(folder, max_context=given)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("arguments", "replays"),
    [
        ({}, True),
        ({"enforce_eager": True}, False),
        ({"compilation_config": {"cudagraph_mode": "NONE"}}, False),
    ],
)
def test_enforce_eager(start, folder_of, monkeypatch, arguments, replays):
    monkeypatch.setenv("FERRULE_DEVICE", "cuda")
    llm = start(folder_of("tiny"), additional_config={"ferrule": {"exact": True}}, **arguments)
    assert generate(llm) == engine_generates(folder_of("tiny"), device="cuda", exact=True)
    assert (described(llm)["statistics"]["graph_steps"] > 0) == replays


@pytest.mark.parametrize(("level", "eager"), [(0, True), (2, False)])
def test_the_lowest_optimization_level_is_eager(start, folder_of, level, eager):
    llm = start(folder_of("tiny"), optimization_level=level)
    assert llm.llm_engine.model_config.enforce_eager == eager


def test_seed(start, folder_of):
    def draw(seed):
        params = vllm.SamplingParams(max_tokens=12, ignore_eos=True)
        llm = start(folder_of("tiny"), seed=seed)
        [result] = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
        return result.outputs[0].token_ids

    assert draw(1) == draw(1) != draw(2)


@pytest.fixture
def set_variable(monkeypatch):
    """vLLM keeps its variables' values once an engine has started."""
    from vllm import envs

    envs.disable_envs_cache()
    yield monkeypatch.setenv
    envs.disable_envs_cache()


@pytest.mark.parametrize(("value", "exact"), [("0", False), ("1", True)])
def test_batch_invariance_is_exact_mode(start, folder_of, set_variable, value, exact):
    set_variable("VLLM_BATCH_INVARIANT", value)
    assert described(start(folder_of("tiny")))["exact"] == exact


def test_a_front_end_that_would_skip_the_checks_of_requests(start, folder_of, set_variable):
    set_variable("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(ferrule.Error, match="VLLM_USE_RUST_FRONTEND"):
        start(folder_of("tiny"))


def test_load_format_dummy(start, folder_of):
    llm = start(folder_of("tiny"), load_format="dummy")
    assert generate(llm) == engine_generates(folder_of("tiny"), dummy_weights=True)
    assert generate(llm) != engine_generates(folder_of("tiny"))


def test_the_tokenizer_is_chosen_by_the_published_config(start, folder_of):
    """GPT-2's files name no tokenizer class and no end token. Its model_type implies both."""
    tokenizer = start(folder_of("gpt2"), skip_tokenizer_init=False).get_tokenizer()
    assert tokenizer.eos_token == "<|endoftext|>"


@pytest.mark.parametrize("config", [None, {"model_type": "opt"}, {"model_type": "nonesuch"}])
def test_a_tokenizer_from_a_folder_that_no_plugin_could_run(start, folder_of, tmp_path, config):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder_of("smollm2") / name, tmp_path)
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    llm = start(folder_of("tiny"), skip_tokenizer_init=False, tokenizer=str(tmp_path))
    assert llm.get_tokenizer().eos_token == "<|im_end|>"


def test_ferrules_own_options(start, folder_of):
    own = {"threads": 1, "cpu_isa": "portable"}
    device = described(start(folder_of("tiny"), additional_config={"ferrule": own}))["device"]
    assert (device["threads"], device["kernels"]) == (1, "portable")


NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
REFUSED = [
    ({"tensor_parallel_size": 2}, "--tensor-parallel-size 2"),
    ({"dtype": "float16"}, "--dtype float16"),
    ({"quantization": "awq"}, "--quantization awq"),
    ({"quantization": "modelopt"}, "--quantization modelopt .* is plain"),
    ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8"),
    ({"load_format": "pt"}, "--load-format pt"),
    ({"cpu_offload_gb": 1}, "--cpu-offload-gb 1"),
    ({"speculative_config": NGRAM | {"num_speculative_tokens": 17}}, "num_speculative_tokens 17"),
    ({"speculative_config": NGRAM | {"enforce_eager": True}}, "enforce_eager"),
    ({"enable_prompt_embeds": True}, "--enable-prompt-embeds"),
    ({"hf_overrides": {"rope_theta": 5.0}}, "--hf-overrides"),
    ({"logprobs_mode": "processed_logprobs"}, "--logprobs-mode processed_logprobs"),
    ({"max_logprobs": 33}, "--max-logprobs 33"),
    ({"runner": "pooling"}, "--runner pooling"),
    ({"distributed_executor_backend": "mp"}, "--distributed-executor-backend mp"),
    ({"attention_backend": "TRITON_ATTN"}, "--attention-backend"),
    ({"compilation_config": {"mode": 3}}, "--compilation-config.mode"),
    ({"compilation_config": {"cudagraph_mode": "FULL"}}, "--compilation-config.cudagraph_mode"),
    ({"enable_lora": True, "lora_dtype": "float16"}, "--lora-dtype float16"),
    ({"enable_lora": True, "lora_target_modules": ["o_proj"]}, "--lora-target-modules"),
    ({"enable_lora": True, "enable_tower_connector_lora": True}, "--enable-tower-connector-lora"),
    (
        {"enable_lora": True, "scheduler_cls": "vllm.v1.core.sched.scheduler.Scheduler"},
        "--scheduler-cls",
    ),
    ({"additional_config": {"ferrule": {"dtype": "float32"}}}, "--additional-config"),
]


@pytest.mark.parametrize(("arguments", "named"), REFUSED, ids=[named for _, named in REFUSED])
def test_a_flag_that_cannot_be_honoured(start, folder_of, arguments, named):
    with pytest.raises(ferrule.Error, match=named):
        start(folder_of("tiny"), **arguments)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (
            {"enable_lora": True, "default_mm_loras": {"audio": "/none"}},
            "default.mm.loras|Default modality-specific LoRA",
        ),
        ({"pipeline_parallel_size": 2}, "[Pp]ipeline.parallel"),
    ],
)
def test_a_flag_that_vllm_itself_may_refuse_first(start, folder_of, arguments, named):
    with pytest.raises((ferrule.Error, ValueError, NotImplementedError), match=named):
        start(folder_of("tiny"), **arguments)


def test_what_the_plugin_rules_out(start, folder_of):
    with pytest.raises(ferrule.Error, match=r"--block-size 16 .* fixes it at 8"):
        start(folder_of("overridden-groups"), block_size=16)
    with pytest.raises(ferrule.Error, match="float32"):
        start(folder_of("overridden-groups"), block_size=8, dtype="float32")


def test_an_architecture_without_a_plugin(start, folder_of, tmp_path):
    with pytest.raises(ferrule.Error, match=r"nonesuch.*llama"):
        start(with_config(folder_of("tiny"), tmp_path, model_type="nonesuch"))


def test_nan_logits_are_an_error_and_not_a_token(start, folder_of, tmp_path):
    import safetensors.torch

    path = with_config(folder_of("tiny"), tmp_path) / "model.safetensors"
    weights = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    weights["model.norm.weight"][3] = float("nan")
    safetensors.torch.save_file(weights, path)
    with pytest.raises(ferrule.Error, match="NaN"):
        generate(start(tmp_path))
