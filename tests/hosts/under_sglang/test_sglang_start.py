"""The opt-in, the check of SGLang's seam, and the flags and models that stop start-up."""

import argparse
import json

import pytest

import ferrule
from host_process import python
from sglang_server import GREEDY

pytestmark = pytest.mark.usefixtures("sglang")


def resolve(model, *flags):
    """What `sglang serve` does before it starts a process."""
    import sglang_preloaded  # noqa: F401, I001
    from sglang.srt.arg_groups.overrides import resolving_view
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    given = ServerArgs.from_cli_args(parser.parse_args([f"--model-path={model}", *flags]))
    given.resolve_once()
    return resolving_view(given)


@pytest.mark.parametrize(
    "flag",
    [
        "--tp-size=2",
        "--dp-size=2",
        "--pp-size=2",
        "--device=cuda",
        "--dtype=float16",
        "--quantization=fp8",
        "--kv-cache-dtype=fp8_e4m3",
        "--load-format=npcache",
        '--json-model-override-args={"rope_theta":1}',
        "--model-impl=transformers",
        "--model-config-parser=hf",
        "--is-embedding",
        "--enable-multimodal",
        "--enable-lora",
        "--speculative-algorithm=NGRAM",
        "--enable-hierarchical-cache",
        "--disaggregation-mode=prefill",
        "--enable-memory-saver",
        "--enable-return-hidden-states",
        "--enable-deterministic-inference",
        "--enable-torch-compile",
        "--attention-backend=triton",
        "--sampling-backend=flashinfer",
        "--tokenizer-worker-num=2",
        "--grpc-port=1",
    ],
)
def test_a_refused_flag(folder_of, flag):
    with pytest.raises(ferrule.Error, match=rf"cannot honour {flag.split('=')[0]}[. ]"):
        resolve(folder_of("tiny"), flag)


def test_every_flag_that_the_shim_names_exists():
    from sglang.srt.arg_groups.arg_utils import namespace_of
    from sglang.srt.server_args import ServerArgs

    from ferrule.sglang import flags

    named = flags._HONOURED_BY_FERRULE + flags._HONOURED_BY_SGLANG + flags._REFUSED_IN_THOSE
    assert {*named.split(), *flags._LIMITED} <= namespace_of(ServerArgs).keys()


@pytest.mark.parametrize(
    ("name", "value"), [("FERRULE_DEVICE", "cuda"), ("SGLANG_RUST_SERVER", "1")]
)
def test_a_refused_variable(folder_of, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ferrule.Error, match=f"cannot honour {name}"):
        resolve(folder_of("tiny"))


def test_a_gpu_in_sight(folder_of, monkeypatch):
    folder = folder_of("tiny")
    resolve(folder)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    with pytest.raises(ferrule.Error, match=r"only on the CPU.*CUDA_VISIBLE_DEVICES"):
        resolve(folder)


@pytest.mark.parametrize(
    "extra", ["{", "[]", '{"num_threads": 2}', '{"ferrule": {"draft": "ngram"}}']
)
def test_bad_options(folder_of, extra):
    with pytest.raises(ferrule.Error, match=r"--model-loader-extra-config .* keys from threads"):
        resolve(folder_of("tiny"), f"--model-loader-extra-config={extra}")


def test_a_page_size_that_the_plugin_fixes(folder_of):
    assert resolve(folder_of("fixed-pages")).page_size == 8
    with pytest.raises(ferrule.Error, match=r"--page-size 16 .* fixes it at 8"):
        resolve(folder_of("fixed-pages"), "--page-size=16")


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("windows", "qwen2 model has sliding-window attention"),
        ("nemotron-h", "nemotron_h model has recurrent state"),
        ("switch", "granite_switch model switches adapters by token"),
        ("bert", "bert model is an embedding model"),
    ],
)
def test_a_refused_model(folder_of, name, why):
    with pytest.raises(ferrule.Error, match=f"under SGLang: this {why}"):
        resolve(folder_of(name))


def test_a_gguf_file(tmp_path):
    with pytest.raises(ferrule.Error, match="no plugin describe a GGUF file"):
        resolve(tmp_path / "model.gguf")
    with pytest.raises(ferrule.Error, match="no plugin describe a GGUF file"):
        resolve("owner/name:Q4_K_M")


def test_a_model_without_its_plugin(folder_of, monkeypatch):
    monkeypatch.delenv("FERRULE_PLUGIN_PATH")
    with pytest.raises(ferrule.Error, match="quillon"):
        resolve(folder_of("renamed-gpt2"))


def test_a_missing_capability(monkeypatch):
    from ferrule.sglang import seam

    monkeypatch.delattr("sglang.srt.layers.logits_processor.LogitsProcessor._get_logits")
    with pytest.raises(ferrule.Error, match=r"0.5.23, which lacks LogitsProcessor._get_logits"):
        seam.check()


def last_line(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_without_the_opt_in_nothing_changes():
    source = """
import json, os, sys
from sglang.srt import platforms, plugins
plugins.load_plugins()
ours = [name for name in sys.modules if name.startswith("ferrule.sglang")]
theirs = [type(platforms.current_platform), plugins.HookRegistry._hooks]
theirs.append(os.environ.get("SGLANG_EXTERNAL_MODEL_PACKAGE"))
print(json.dumps([ours, str(theirs), open("/proc/self/maps").read()]))
"""
    unset = dict.fromkeys(["SGLANG_PLATFORM", "SGLANG_EXTERNAL_MODEL_PACKAGE"])
    imported, state, libraries = last_line(python(source, **unset))
    assert imported == ["ferrule.sglang"]
    assert "ferrule" not in state.lower()
    assert "libferrule" not in libraries


ENGINE = """
import json, sys, sglang
with sglang.Engine(model_path=sys.argv[1], skip_tokenizer_init=True) as engine:
    settings = {"temperature": 0, "max_new_tokens": 30, "ignore_eos": True}
    print(json.dumps(engine.generate(input_ids=[4, 5, 6], sampling_params=settings)["output_ids"]))
"""


def test_an_opt_in_whose_plugin_is_left_out(folder_of):
    done = python(ENGINE, folder_of("tiny"), SGLANG_PLUGINS="other")
    assert "SGLANG_PLUGINS is set, it must list ferrule" in done.stderr


def test_the_offline_engine_with_its_defaults(folder_of):
    with ferrule.load(folder_of("tiny"), "cpu", cache_tokens=512) as engine:
        expected = engine.generate([4, 5, 6], 30, **GREEDY).token_ids
    assert last_line(python(ENGINE, folder_of("tiny"))) == expected
