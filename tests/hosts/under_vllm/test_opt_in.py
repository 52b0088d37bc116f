"""Whole programs: the opt-in, the check of vLLM's seam, and LLM() with its default processes."""

import json

import pytest

import ferrule
from host_process import python

pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")


def last_line(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads([line for line in done.stdout.splitlines() if line.startswith("[")][-1])


def test_without_the_opt_in_nothing_changes():
    source = """
import json, sys, vllm.plugins
from vllm import ModelRegistry
from vllm.platforms import current_platform
from vllm.transformers_utils.config import get_config_parser
vllm.plugins.load_general_plugins()
ours = [name for name in sys.modules if name.startswith("ferrule.vllm")]
theirs = [type(current_platform), get_config_parser("hf"), *ModelRegistry.get_supported_archs()]
print(json.dumps([ours, str(theirs), open("/proc/self/maps").read()]))
"""
    imported, state, libraries = last_line(python(source, FERRULE_VLLM=None))
    assert imported == ["ferrule.vllm"]
    assert "ferrule" not in state.lower()
    assert "libferrule" not in libraries


def test_a_missing_capability_stops_start_up(monkeypatch):
    from vllm.platforms.interface import Platform
    from vllm.v1 import outputs

    import ferrule.vllm

    monkeypatch.delattr(Platform, "validate_request")
    monkeypatch.delattr(outputs, "LogprobsLists")
    with pytest.raises(ferrule.Error, match=r"lacks Platform.validate_request, .*LogprobsLists"):
        ferrule.vllm.register()


def test_a_mistyped_opt_in(monkeypatch):
    import ferrule.vllm

    monkeypatch.setenv("FERRULE_VLLM", "false")
    with pytest.raises(ferrule.Error, match="FERRULE_VLLM must be 1 or 0"):
        ferrule.vllm.register()


def test_an_opt_in_that_comes_too_late(folder_of):
    source = """
import os, sys
from vllm import LLM
os.environ["FERRULE_VLLM"] = "1"
LLM(sys.argv[1], skip_tokenizer_init=True)
"""
    assert "before vllm is imported" in python(source, folder_of("tiny"), FERRULE_VLLM=None).stderr


def test_the_engine_in_its_own_process(folder_of, device):
    source = """
import json, sys, vllm
llm = vllm.LLM(sys.argv[1], skip_tokenizer_init=True, gpu_memory_utilization=0.02,
               additional_config={"ferrule": {"exact": True}})
params = vllm.SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
[result] = llm.generate({"prompt_token_ids": [4, 5, 6]}, params)
[described] = llm.collective_rpc("describe_ferrule")
print(json.dumps([described["device"]["kind"], list(result.outputs[0].token_ids)]))
"""
    folder = folder_of("windows")
    done = python(source, folder, FERRULE_DEVICE=device, VLLM_ENABLE_V1_MULTIPROCESSING=None)
    with ferrule.load(folder, device, exact=True, cache_tokens=512) as engine:
        expected = engine.generate([4, 5, 6], 30, temperature=0, ignore_eos=True).token_ids
    assert last_line(done) == [device, expected]
