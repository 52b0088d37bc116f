"""What the tests of several families do alike."""

import contextlib
import json
import shutil

import pytest
import torch

import ferrule
import oracle


def assert_parity(folder, device, ids, bfloat16_options=({},)):
    """In float32, fused and not, and then in the checkpoint's bfloat16 with each set of options."""
    (float32,) = oracle.reference_logits(folder, [ids], torch.float32)
    (bfloat16,) = oracle.reference_logits(folder, [ids], torch.bfloat16)
    for options in ({}, {"fuse": False}):
        with ferrule.load(folder, device, "float32", cache_tokens=512, **options) as model:
            oracle.assert_float32_parity(model.logits(ids), float32)
            assert not model.description["warnings"]
    for options in bfloat16_options:
        with ferrule.load(folder, device, cache_tokens=512, **options) as model:
            oracle.assert_bfloat16_parity(model.logits(ids), float32, bfloat16)


def assert_config_refused(folder, config, message):
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ferrule.Error, match=message):
        ferrule.inspect(folder)


def restore_frequencies(model):
    """As from_pretrained leaves them: made on the CPU, and float32 in a model of any type."""
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(model.device)
    return model


@contextlib.contextmanager
def large_checkpoint(model, ids, folder):
    """Gives the folder, the ids and the oracle's logits in float32 and bfloat16. The model is left
    without weights, so that the device has room for Ferrule's."""
    float32 = oracle.logits_of(restore_frequencies(model), ids)
    bfloat16 = oracle.logits_of(restore_frequencies(model.bfloat16()), ids)
    model.save_pretrained(folder)
    model.to("meta")
    torch.cuda.empty_cache()
    yield folder, ids, float32, bfloat16
    shutil.rmtree(folder)
