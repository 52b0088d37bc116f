"""Each variant of the gemma plugin against transformers, on tiny random models."""

import functools
import json
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.torch
import torch

import ferrule
import gemma_models
import oracle
from edits import edit_config

IDS = oracle.random_ids(410, gemma_models.VOCABULARY - 11)  # many windows, two attention splits
TOWERS = ["vision_tower", "multi_modal_projector", "audio_tower", "embed_audio", "vision_embedder"]
VARIANTS = list(gemma_models.VARIANTS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder_of(variant, towers=False):
        return gemma_models.save(variant, tmp_path_factory.mktemp(variant), towers)

    return folder_of


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda *which, **how: shutil.copytree(saved(*which, **how), tmp_path / "copy")


@functools.cache
def reference(folder, dtype=torch.float32):
    return gemma_models.reference_logits(folder, IDS, dtype)


def load(folder, device="cpu", dtype="float32", **options):
    return ferrule.load(folder, device=device, dtype=dtype, cache_tokens=1024, **options)


def logits(folder, **options):
    with load(folder, **options) as model:
        assert model.description["warnings"] == []
        return model.logits(IDS)


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    weights = edit(safetensors.torch.load(path.read_bytes()))
    safetensors.torch.save_file(weights, path, {"format": "pt"})


# The small batches reach the kernels and graphs of decoding.
PATHS = [{}, {"max_batch_tokens": 1}, {"max_batch_tokens": 5}, {"exact": True}, {"fuse": False}]


@pytest.mark.parametrize("options", PATHS, ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_float32(saved, variant, device, options):
    folder = saved(variant)
    oracle.assert_float32_parity(logits(folder, device=device, **options), reference(folder))


@pytest.mark.parametrize("options", PATHS, ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_bfloat16(saved, variant, device, options):
    folder = saved(variant)
    ours = logits(folder, device=device, dtype="auto", **options)
    oracle.assert_bfloat16_parity(ours, reference(folder), reference(folder, torch.bfloat16))


@pytest.mark.parametrize("variant", VARIANTS)
def test_generation_after_a_prompt_whose_logits_are_not_wanted(saved, variant, device):
    with load(saved(variant), device) as model:
        reply = model.generate(IDS, max_tokens=30, temperature=0, ignore_eos=True, logprobs=0)
    rows = gemma_models.reference_logits(saved(variant), IDS + reply.token_ids)[len(IDS) - 1 : -1]
    assert reply.token_ids == rows.argmax(axis=1).tolist()
    ours = [entry[token] for entry, token in zip(reply.logprobs, reply.token_ids, strict=True)]
    expected = torch.from_numpy(rows).log_softmax(1).amax(1)
    np.testing.assert_allclose(ours, expected, atol=oracle.FLOAT32_BOUND * np.abs(rows).max())


@pytest.mark.parametrize("variant", VARIANTS)
def test_googles_spelling_of_the_config(saved, copy_of, variant):
    folder = copy_of(variant)
    settings = gemma_models.settings_of(variant)
    assert "rope_parameters" not in settings
    assert "per_layer_config" not in settings
    (folder / "config.json").write_text(json.dumps(settings))
    oracle.assert_float32_parity(logits(folder), reference(saved(variant)))


def rope_sections(**full):
    sliding = {"rope_type": "default", "rope_theta": 300.0}
    full = {"rope_type": "proportional", "rope_theta": 900.0} | full
    return {"rope_parameters": {"sliding_attention": sliding, "full_attention": full}}


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("31b", rope_sections(partial_rotary_factor=0.45, factor=2.0)),
        ("31b", rope_sections()),
        ("31b", {"layer_types": gemma_models.layer_types("ssfsss")}),
        ("31b", {"use_bidirectional_attention": "vision", "final_logit_softcapping": None}),
        ("gemma2", {"attn_logit_softcapping": None, "rope_parameters": {"rope_theta": 70.0}}),
        ("gemma3", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_edited_config_means_what_it_does_to_transformers(saved, copy_of, variant, changes):
    folder = copy_of(variant)
    edit_config(folder, **changes)
    oracle.assert_float32_parity(logits(folder), reference(folder))


@pytest.mark.parametrize(
    ("variant", "changes"),
    [("26b", {"partial_rotary_factor": 0.25}), ("gemma3", {"rope_scaling": {"factor": 2.0}})],
)
def test_rope_settings_that_transformers_would_merge_are_refused(copy_of, variant, changes):
    folder = copy_of(variant)
    edit_config(folder, **changes)
    with pytest.raises(ferrule.Error, match=next(iter(changes))):
        ferrule.inspect(folder)


def test_bfloat16_rounds_the_embedding_scales(copy_of):
    # Without attention's output, they are all that bfloat16 changes in the portable kernels.
    folder = copy_of("e2b")
    edit_weights(folder, lambda weights: {n: w * ("o_proj" not in n) for n, w in weights.items()})
    model = gemma_models.load_reference(folder)
    for table in (model.model.embed_tokens, model.model.embed_tokens_per_layer):
        table.embed_scale = table.embed_scale.bfloat16().float()
    rounded = oracle.logits_of(model, IDS)
    assert oracle.error(rounded, reference(folder)) > 2 * oracle.FLOAT32_BOUND
    oracle.assert_float32_parity(logits(folder, dtype="bfloat16", cpu_isa="portable"), rounded)


def test_an_untied_head(tmp_path):
    gemma_models.save("31b", tmp_path, tie_word_embeddings=False)
    oracle.assert_float32_parity(logits(tmp_path), reference(tmp_path))


@pytest.mark.parametrize("variant", ["gemma3", "e2b", "12b"])
def test_the_text_model_of_a_checkpoint_with_towers(saved, variant, device):
    folder = saved(variant, towers=True)
    oracle.assert_float32_parity(logits(folder, device=device), reference(folder))


@pytest.mark.parametrize(
    ("text", "others"), [("language_model.model.", ""), ("model.language_model.", "model.")]
)
def test_each_prefix_of_the_weights(saved, copy_of, text, others):
    def rename(weights):
        renamed = {f"{others}{tower}.weight": torch.ones(2) for tower in TOWERS}
        for name, weight in weights.items():
            if "language_model." in name:
                renamed[text + name.split("model.")[-1]] = weight
        return renamed

    folder = copy_of("gemma3", towers=True)
    edit_weights(folder, rename)
    oracle.assert_float32_parity(logits(folder), reference(saved("gemma3", towers=True)))


@pytest.mark.parametrize(("variant", "ids"), [("gemma3", [300]), ("e2b", [300, 301, 302])])
def test_placeholders_are_refused(saved, variant, ids):
    refused = ferrule.inspect(saved(variant, towers=True))["refused_tokens"]
    assert [token["id"] for token in refused] == ids
    assert "image" in refused[0]["reason"]
    assert ferrule.inspect(saved(variant))["refused_tokens"] == []
    with (
        ferrule.load(saved(variant, towers=True), "cpu") as model,
        pytest.raises(ferrule.Error, match=f"token id {ids[0]} at position 1: .*image"),
    ):
        model.generate([2, ids[0], 5])


@pytest.mark.parametrize("variant", ["gemma3", "e2b", "12b"])
def test_a_sampled_placeholder_is_fed_back_as_in_transformers(copy_of, variant, device):
    folder = copy_of(variant, towers=True)
    others = [token for token in range(gemma_models.VOCABULARY) if token != 300]
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": others}))
    with load(folder, device) as model:
        reply = model.generate(IDS[:40], max_tokens=3, logprobs=0)
    assert reply.token_ids == [300] * 3
    rows = gemma_models.reference_logits(folder, IDS[:40] + [300] * 2)[-3:]
    expected = torch.from_numpy(rows).log_softmax(1)[:, 300]
    ours = [entry[300] for entry in reply.logprobs]
    np.testing.assert_allclose(ours, expected, atol=oracle.FLOAT32_BOUND * np.abs(rows).max())


def test_the_three_stop_lists_are_joined_and_each_id_ends_a_reply(copy_of):
    folder = copy_of("e2b", towers=True)
    edit_config(folder, eos_token_id=[106])
    for stop in (1, 106, 50):
        others = [token for token in range(gemma_models.VOCABULARY) if token != stop]
        generation = {"eos_token_id": [50], "suppress_tokens": others, "do_sample": True}
        (folder / "generation_config.json").write_text(json.dumps(generation))
        with load(folder) as model:
            assert sorted(model.description["end_tokens"]) == [1, 50, 106]
            reply = model.generate(IDS[:9], temperature=0.5)
        assert (reply.token_ids, reply.finish_reason) == ([stop], "stop")


def test_a_requests_own_stop_ids_leave_the_published_ones(copy_of):
    folder = copy_of("e2b")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 106, 50]}))
    with load(folder) as model:
        for stop in (1, 106, 50, 9):
            reply = model.generate(IDS[:9], 3, stop_token_ids=[9], logit_bias={stop: 100})
            assert (reply.token_ids, reply.finish_reason) == ([stop], "stop")


def test_unused_key_and_value_weights_of_shared_layers_change_nothing(saved, copy_of):
    def add_copies(weights):
        assert "model.layers.11.self_attn.k_proj.weight" not in weights
        for name in ("k_proj", "v_proj", "k_norm"):
            source = weights[f"model.layers.2.self_attn.{name}.weight"]
            weights[f"model.layers.11.self_attn.{name}.weight"] = source.clone()
        return weights

    folder = copy_of("e2b")
    edit_weights(folder, add_copies)
    np.testing.assert_array_equal(logits(folder), logits(saved("e2b")))


@pytest.mark.parametrize("name", ["k_proj", "v_proj", "k_norm"])
def test_a_layer_with_its_own_cache_needs_its_weights(copy_of, name):
    folder = copy_of("e2b")
    missing = f"model.layers.5.self_attn.{name}.weight"
    edit_weights(folder, lambda weights: {n: w for n, w in weights.items() if n != missing})
    with pytest.raises(ferrule.Error, match=f"missing 1 tensor: {missing}"):
        load(folder)


def test_no_routing_of_the_prompt_is_near_a_tie(saved):
    model = gemma_models.load_reference(saved("26b"))
    assert gemma_models.router_margins(model, IDS).min() > oracle.FLOAT32_BOUND


def split_experts(weights):
    split = {name: weight for name, weight in weights.items() if ".experts." not in name}
    for name in weights.keys() - split.keys():
        scope, kind = name.rsplit(".", 1)
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrix in enumerate(weights[name]):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                split[f"{scope}.{expert}.{part}.weight"] = rows.clone()
    return split


def test_experts_stored_one_by_one(saved, copy_of, device):
    folder = copy_of("26b", towers=True)
    edit_weights(folder, split_experts)
    stacked = logits(saved("26b", towers=True), device=device)
    np.testing.assert_array_equal(logits(folder, device=device), stacked)


ONE_EXPERT = "model.layers.1.experts.7.up_proj.weight"


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        ({}, f"missing 1 tensor: {ONE_EXPERT}"),
        ({ONE_EXPERT: torch.ones(40, 88)}, f"{ONE_EXPERT} is stored as F32, but .* as BF16"),
        (
            {ONE_EXPERT: torch.ones(88, 40, dtype=torch.bfloat16)},
            rf"{ONE_EXPERT} has shape \[88, 40\].*\[40, 88\]",
        ),
    ],
    ids=["missing", "type", "shape"],
)
def test_a_faulty_expert_is_named(copy_of, replacement, message):
    def damage(weights):
        return {n: w for n, w in split_experts(weights).items() if n != ONE_EXPERT} | replacement

    folder = copy_of("26b")
    edit_weights(folder, damage)
    with pytest.raises(ferrule.Error, match=message):
        load(folder)


def test_a_stack_of_another_size_is_named(copy_of):
    folder = copy_of("26b")
    edit_config(folder, moe_intermediate_size=48)
    with pytest.raises(ferrule.Error, match=r"gate_up_proj .*\[12, 80, 88\].*\[12, 96, 88\]"):
        load(folder)


def rows_by_layer(description):
    found = {}
    for operation in description["operations"]:
        if operation["name"].startswith("model.layers."):
            found.setdefault(int(operation["name"].split(".")[2]), set()).add(operation["rows"])
    return found


def test_shared_layers_have_no_cache_and_run_on_the_output_rows(saved):
    description = ferrule.inspect(saved("e2b"))
    groups = [(g["window"], g["head_size"], g["layers"]) for g in description["cache_groups"]]
    assert groups == [(gemma_models.WINDOW, 16, 4), (0, 32, 2)]
    rows = rows_by_layer(description)
    assert [rows[layer] for layer in range(5)] == [{"all"}] * 5
    assert [rows[layer] for layer in range(6, 12)] == [{"output"}] * 6
    projections = [o for o in description["operations"] if "model_projection" in o["name"]]
    assert [o["rows"] for o in projections if o["kind"] == "linear"] == ["all", "output"]
    tapped = rows_by_layer(ferrule.inspect(saved("e2b"), taps=[12]))
    assert list(tapped.values()) == [{"all"}] * 12


def test_taps_end_with_the_output_of_the_last_layer(saved):
    folder = saved("31b", towers=True)
    taps = ferrule.inspect(folder, taps=list(range(7)))["taps"]
    assert [tap["width"] for tap in taps] == [88] * 7
    with pytest.raises(ferrule.Error, match="no value to tap for 7"):
        ferrule.inspect(folder, taps=[7])


@pytest.mark.parametrize("variant", ["gemma2", "e2b", "12b", "26b"])
def test_the_plugin_passes_validate(saved, build_dir, variant, device):
    plugin = build_dir / "lib" / "ferrule" / "plugins" / "gemma.so"
    model = saved(variant, towers=variant == "e2b")
    command = [build_dir / "bin" / "ferrule", "validate", plugin, model, "--device", device]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
