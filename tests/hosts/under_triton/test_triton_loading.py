"""model.json, config.pbtxt, and where the backend is installed."""

import json
import re
import shutil
import subprocess

import pytest

import fake_hub
import ferrule
from triton_server import GREEDY, PROMPT, Refusal, Server, assert_same, text_of

triton_models = pytest.importorskip("triton_models")


def test_options_reach_the_model_and_the_engine(server, serve, tiny_settings, tiny_engine):
    options = {"dtype": "bfloat16", "prefix_cache": False, "draft": "ngram", "draft_tokens": 2}
    settings = (
        tiny_settings
        | options
        | {"quantize": "q8_0", "max_queue": None, "exact": True, "max_batch_tokens": 32}
    )
    prompt = "again and " * 40
    with ferrule.load(**settings) as engine:
        expected = engine.generate(prompt, logprobs=0, **GREEDY)
    assert expected.logprobs != tiny_engine.generate(prompt, logprobs=0, **GREEDY).logprobs
    name = serve(settings)
    for _ in range(2):
        assert_same(server.generate(name, prompt, **GREEDY), expected)
    assert server.metrics(name)["ferrule_cached_tokens_total"] == 0
    assert re.search(
        f"{name}: Ferrule runs qwen3_5_text from .*, in bfloat16", server.log.read_text()
    )


def test_relative_paths_start_at_the_versions_folder(server, serve, gpt2, build_dir):
    settings = {"model": "weights", "plugins": ["gpt2.so"], "device": "cpu"}
    folder = server.write("scratch", settings)
    (folder / "weights").symlink_to(gpt2)
    shutil.copy(build_dir / "lib" / "examples" / "gpt2.so", folder)
    with pytest.raises(Refusal, match="gpt2"):  # a plugin that lies there is not loaded unasked
        serve({"model": "weights"})
    assert (
        text_of(server.generate(serve(settings), "one, two, three,", max_tokens=3)) == " four, five"
    )


def test_adapters(server, serve, tiny_settings, tmp_path):
    settings = tiny_settings | {"enable_lora": "true"}
    folder = server.write("scratch", settings)
    adapters = {
        "near": triton_models.save_lora(folder / "near", 1),
        "far": triton_models.save_lora(tmp_path / "far", 2),
    }
    (folder / "multi_lora.json").write_text(
        json.dumps({"near": "near", "far": str(adapters["far"])}) + "\r\n", "utf-8-sig"
    )
    name = serve(settings)
    texts = set()
    with ferrule.load(**tiny_settings) as engine:
        for adapter, path in adapters.items():
            engine.load_adapter(adapter, path)
        for adapter in [None, *adapters]:
            expected = engine.generate(PROMPT, adapter=adapter, logprobs=0, **GREEDY)
            assert_same(server.generate(name, lora_name=adapter, **GREEDY), expected)
            texts.add(expected.text)
    assert len(texts) == 3


def test_a_models_warnings_are_logged(server, serve, tiny_settings, tmp_path):
    folder = shutil.copytree(tiny_settings["model"], tmp_path / "short", symlinks=True)
    config = triton_models.QWEN3_5 | {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    (folder / "config.json").write_text(json.dumps(config))
    name = serve(tiny_settings | {"model": folder})
    assert re.search(rf"^W.*{name}: .*model\.layers\.", server.log.read_text(), re.M)


@pytest.mark.parametrize(
    ("changes", "config", "reason"),
    [
        ({"model": None}, "", "model.json must name the model"),
        ({"model": 7}, "", "model must be a string"),
        ({"model": ""}, "", "model is empty"),
        ({"model": "/no/such/folder"}, "", "/no/such/folder: no such folder"),
        (
            {"gpu_memory_utilization": 0.5},
            "",
            "unknown option gpu_memory_utilization; .*memory_fraction.*cache_tokens",
        ),
        ({"threads": "many"}, "", "option threads must be"),
        ({"cache_tokens": -1}, "", "option cache_tokens must be"),
        ({"plugins": ["absent.so"]}, "", "no plugin at absent.so"),
        ({"draft": "absent"}, "", "known drafters"),
        ({"enable_lora": True}, "", "cannot read .*multi_lora.json"),
        ({}, "max_batch_size: 4", "max_batch_size must be 0"),
        ({}, "sequence_batching {}", "sequence_batching is not supported"),
        (
            {},
            'input { name: "prompt" data_type: TYPE_STRING dims: 1 }',
            "no input prompt; the inputs are text_input, ",
        ),
        ({}, 'input { name: "stream" data_type: TYPE_INT8 dims: 1 }', "stream must be TYPE_BOOL"),
        ({}, 'output { name: "logprobs" data_type: TYPE_STRING dims: [1, 1] }', "of rank 1"),
        ({"device": "cuda"}, "instance_group { kind: KIND_CPU }", "cuda in model.json, but cpu"),
    ],
)
def test_a_bad_model_is_refused_and_loads_once_mended(
    server, serve, tiny_settings, changes, config, reason
):
    with pytest.raises(Refusal, match=reason):
        serve(tiny_settings | changes, config)
    assert server.client.is_model_ready(serve(tiny_settings))


def test_bad_files(server, serve, config_only):
    for text, reason in [("", "nothing can be read"), ('{"model": }', "model.json is not JSON")]:
        with pytest.raises(Refusal, match=reason):
            serve(text)
    with pytest.raises(Refusal, match=r"tokenizer\.json"):
        serve({"model": config_only, "dummy_weights": True})
    (server.repository / "scratch" / "1" / "model.json").unlink()
    with pytest.raises(Refusal, match=r"cannot read .*1/model\.json"):
        server.client.load_model("scratch")


def test_hub_names(backends, qwen3_5, tiny_engine, tmp_path):
    hub = fake_hub.FakeHub({path.name: path.read_bytes() for path in qwen3_5.iterdir()})
    environment = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "no_proxy": "*"}
    try:
        with Server(tmp_path).running(
            backends, "--model-control-mode=explicit", **environment
        ) as server:
            server.load("shape", {"model": hub.name, "dummy_weights": True, "device": "cpu"})
            assert "model.safetensors" not in hub.downloads()
            name = server.load("named", {"model": hub.name, "device": "cpu"})
            assert_same(
                server.generate(name, **GREEDY), tiny_engine.generate(PROMPT, logprobs=0, **GREEDY)
            )
            for settings in (
                {"model": "owner/absent"},
                {"model": hub.name, "draft": "owner/absent"},
            ):
                with pytest.raises(Refusal, match=r"owner/absent is not a folder, .*HTTP 401"):
                    server.load("absent", settings)
    finally:
        hub.close()


def test_without_auto_completion(backends, tiny_settings, tmp_path):
    config = """input { name: "text_input" data_type: TYPE_STRING dims: 1 }
                output { name: "text_output" data_type: TYPE_STRING dims: -1 }"""
    flags = ["--model-control-mode=explicit", "--disable-auto-complete-config"]
    with Server(tmp_path).running(backends, *flags) as server:
        name = server.load("listed", tiny_settings, config)
        assert len(server.client.get_model_config(name).config.input) == 1
        assert text_of(server.ask(name, text_input=PROMPT)).startswith(PROMPT)
        with pytest.raises(Refusal, match="it must list the inputs and outputs"):
            server.load("bare", tiny_settings)


def test_a_moved_installation_keeps_to_its_own_libraries(
    build_dir, tiny_settings, tiny_engine, tmp_path
):
    """Linked into a server's own folder of backends. The dynamic linker tells who calls whom."""
    subprocess.check_output(["cmake", "--install", build_dir, "--prefix", tmp_path / "first"])
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    installed = subprocess.check_output(
        [prefix / "bin" / "ferrule", "path", "triton-backends"], text=True
    )
    (backends := tmp_path / "backends").mkdir()
    (backends / "ferrule").symlink_to(f"{installed.rstrip()}/ferrule")

    server = Server(tmp_path)
    server.write("qwen", tiny_settings)
    with server.running(backends, LD_DEBUG="bindings", LD_DEBUG_OUTPUT=str(tmp_path / "linker")):
        assert_same(
            server.generate("qwen", **GREEDY), tiny_engine.generate(PROMPT, logprobs=0, **GREEDY)
        )
        mapped = server.mapped_files()
    assert str(prefix / "lib" / "libferrule.so") in mapped
    assert str(build_dir) not in mapped
    assert re.search(r"pytriton.*/libffi", mapped)

    trace = (tmp_path / f"linker.{server.process.pid}").read_text()
    bindings = re.findall(r"binding file (\S+) \[0\] to (\S+) \[0\]: normal symbol `(\w+)'", trace)
    ours = [
        (target, symbol) for source, target, symbol in bindings if source.startswith(str(tmp_path))
    ]
    from_triton = {symbol for target, symbol in ours if "pytriton" in target}
    assert "TRITONBACKEND_ResponseSend" in from_triton
    # That is libc's own variable. A program that reads it holds the process's one copy.
    from_triton.discard("__libc_single_threaded")
    assert {symbol for symbol in from_triton if not symbol.startswith("TRITON")} == set()
    assert not [symbol for _, symbol in ours if symbol.startswith(("ffi_", "json_"))]
