"""Fails each allocation and each read in turn. drivers/fail_in_turn.c says what must then hold."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file

import eagle3_heads
import small_files as small
import small_models

OPTIONS = {"device": "cpu", "threads": 1, "max_sequences": 2, "max_batch_tokens": 16}


def sharded(folder):
    return small_models.write_decoder(folder, max_shard_size=15000), {}


def pickled(folder):
    weights = small_models.write_decoder(folder, tokenizer="bytes") / "model.safetensors"
    turned = {name: each.t().contiguous().t() for name, each in load_file(weights).items()}
    torch.save(turned, folder / "pytorch_model.bin")
    weights.unlink()
    return folder, {"quantize": "q8_0", "threads": 2}


def split_gguf(folder):
    return small_models.write_gguf(folder, "llama", "llama", {"*": "Q4_0"}, parts=2), {}


def hybrid(folder):
    drafting = {"draft": "ngram", "draft_config": {}}
    return small_models.write_decoder(folder, "nemotron_h", "unigram"), drafting


def with_head(folder):
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 1]}
    head = eagle3_heads.write_head(folder / "head", small.WIDTH, small.VOCABULARY, [3, 5], **taps)
    return small_models.write_decoder(folder, "qwen2"), {"draft": str(head)}


def embedder(folder):
    return small_models.write_embedder(folder), {}


CASES = [
    (sharded, "plugins"),
    (sharded, "open describe load engine generate"),
    (sharded, "| open engine | adapter doze wake update generate sleep wake reload generate"),
    (pickled, "open load sleep wake reload | engine | generate"),
    (split_gguf, "open export load reload | engine | generate"),
    (hybrid, "open load | engine | generate sleep wake reload generate"),
    (with_head, "open load reload | engine | generate"),
    (embedder, "open embed sleep wake reload embed"),
]


@pytest.mark.parametrize("kind", ["memory", "reads"])
@pytest.mark.parametrize(("write", "steps"), CASES, ids=lambda x: getattr(x, "__name__", x))
def test_each_fault_in_turn(build_dir, tmp_path, write, steps, kind):
    path, options = write(tmp_path)
    command = [build_dir / "bin" / "fail_in_turn", kind, path, json.dumps(OPTIONS | options)]
    done = subprocess.run([*command, *steps.split()], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    struck, reported = map(int, done.stdout.split())
    print(f"{struck} faults, of which {reported} were reported and the rest did no harm")
    assert reported > struck / 2
