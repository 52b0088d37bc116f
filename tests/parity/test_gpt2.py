"""The example plugin against transformers: tiny random models, and the published checkpoints."""

import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ferrule
import oracle
from edits import edit_config

VOCABULARY = 311
TINY = {
    "vocab_size": VOCABULARY,
    "n_embd": 96,
    "n_layer": 3,
    "n_head": 4,
    "n_positions": 420,
    "layer_norm_epsilon": 0.01,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
IDS = oracle.random_ids(420, VOCABULARY)  # every position, and more than one attention split
VARIANTS = {
    "plain": {},
    "untied": {"tie_word_embeddings": False, "n_inner": 200, "activation_function": "relu"},
    "unscaled": {"scale_attn_weights": False, "n_head": 12, "activation_function": "gelu"},
    "scaled-by-layer": {
        "scale_attn_by_inverse_layer_idx": True,
        "reorder_and_upcast_attn": True,
        "activation_function": "gelu_fast",
    },
}
# The small batches reach the kernels and graphs of decoding.
PATHS = [{}, {"max_batch_tokens": 1}, {"max_batch_tokens": 5}, {"exact": True}, {"fuse": False}]

NEW_TOKENS = 24
PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a village at the edge of a salt marsh,",
    "def fibonacci(n):\n    ",
    "They said it wouldn't work.<|endoftext|>In 1969,",
    "Il était une fois 🎉",
    "A",
]


@pytest.fixture(scope="module")
def plugins(build_dir):
    return [build_dir / "lib" / "examples" / f"{name}.so" for name in ("gpt2", "renamed-gpt2")]


@pytest.fixture(scope="module")
def logits(plugins):
    def compute(folder, ids=IDS, **options):
        with ferrule.load(folder, plugins=plugins, cache_tokens=1024, **options) as model:
            assert model.description["warnings"] == []
            return model.logits(ids)

    return compute


def references(folder, ids=IDS):
    return [oracle.reference_logits(folder, [ids], t)[0] for t in (torch.float32, torch.bfloat16)]


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = oracle.random_model("gpt2", **TINY | VARIANTS[request.param])
    model.bfloat16().save_pretrained(folder, max_shard_size="200KB")
    return folder, *references(folder)


@pytest.fixture
def tiny(tmp_path):
    oracle.random_model("gpt2", **TINY).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("options", PATHS, ids=str)
def test_float32(variant, logits, device, options):
    folder, float32, _ = variant
    oracle.assert_float32_parity(logits(folder, device=device, dtype="float32", **options), float32)


@pytest.mark.parametrize("options", PATHS, ids=str)
def test_bfloat16(variant, logits, device, options):
    folder, float32, bfloat16 = variant
    oracle.assert_bfloat16_parity(logits(folder, device=device, **options), float32, bfloat16)


@pytest.mark.parametrize("stored", [torch.float32, torch.float16], ids=str)
def test_matrices_that_are_turned_in_several_pieces(logits, device, stored, tmp_path):
    model = oracle.random_model("gpt2", **TINY | {"n_layer": 1, "n_inner": 12_007})
    model.to(stored).save_pretrained(tmp_path)
    float32, bfloat16 = references(tmp_path)
    oracle.assert_float32_parity(logits(tmp_path, device=device, dtype="float32"), float32)
    ours = logits(tmp_path, device=device, dtype="bfloat16")
    oracle.assert_bfloat16_parity(ours, float32, bfloat16)


def test_a_matrix_whose_rows_are_longer_than_a_piece(logits, tmp_path):
    settings = TINY | {"n_layer": 1, "n_embd": 8, "n_head": 1, "n_inner": (1 << 20) + 5003}
    oracle.random_model("gpt2", **settings).save_pretrained(tmp_path)
    (expected,) = oracle.reference_logits(tmp_path, [IDS[:4]], torch.float32)
    ours = logits(tmp_path, IDS[:4], device="cpu", max_batch_tokens=4)
    oracle.assert_float32_parity(ours, expected)


def test_names_without_the_prefix_and_stored_masks(tiny, logits, plugins):
    expected = logits(tiny, device="cpu")
    path = tiny / "model.safetensors"
    weights = {name.removeprefix("transformer."): each for name, each in load_file(path).items()}
    weights |= {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.2.attn.masked_bias": torch.tensor(-1e4)}
    save_file(weights, path)
    assert (logits(tiny, device="cpu") == expected).all()

    save_file(weights | {"transformer.ln_f.bias": torch.zeros(96)}, path)
    (warning,) = ferrule.inspect(tiny, plugins=plugins)["warnings"]
    assert warning.endswith("does not use these tensors of the checkpoint: ln_f.bias")

    save_file(weights | {"h.1.mlp.c_fc.weight": torch.zeros(384, 96)}, path)
    with pytest.raises(
        ferrule.Error, match=r" h\.1\.mlp\.c_fc\.weight .*384, 96.*implies.*96, 384"
    ):
        ferrule.inspect(tiny, plugins=plugins)


def test_the_usual_keys_win_as_they_do_in_transformers(tiny, logits):
    edit_config(tiny, num_attention_heads=6, num_hidden_layers=3, n_layer=2)
    edit_config(tiny, hidden_size=96, n_embd=48, max_position_embeddings=420, n_positions=64)
    (expected,) = oracle.reference_logits(tiny, [IDS], torch.float32)
    oracle.assert_float32_parity(logits(tiny, device="cpu"), expected)


def test_the_defaults_are_those_of_transformers(plugins, tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    expected = ferrule.inspect(tmp_path, plugins=plugins)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "eos_token_id": 50256}')
    assert ferrule.inspect(tmp_path, plugins=plugins) == expected


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("add_cross_attention", True, "add_cross_attention is not supported"),
        ("is_causal", False, "is_causal is false"),
        ("pruned_heads", {"0": [1]}, "pruned_heads is not supported"),
        ("activation_function", "mish", 'activation "mish" is not supported'),
        ("n_head", 5, "n_head, 5, does not divide"),
        ("n_inner", 0, "n_inner must be an integer"),
        ("tie_word_embeddings", False, "missing 1 tensor: lm_head.weight"),
        ("architectures", ["GPT2ForSequenceClassification"], "unknown architecture"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tiny, plugins, key, value, message):
    edit_config(tiny, **{key: value})
    with pytest.raises(ferrule.Error, match=message):
        ferrule.inspect(tiny, plugins=plugins)


def test_the_renamed_copy_and_that_neither_is_bundled(tiny, logits, plugins, device):
    expected = logits(tiny, device=device)
    with pytest.raises(ferrule.Error, match='no plugin runs model_type "gpt2"'):
        ferrule.inspect(tiny)
    edit_config(tiny, model_type="quillon", architectures=["QuillonForCausalLM"])
    assert ferrule.inspect(tiny, plugins=plugins)["plugin"] == "quillon"
    assert (logits(tiny, device=device) == expected).all()


def test_the_joined_matrix_fuses_and_layers_can_be_tapped(tiny, plugins):
    layer = ["norm", "linear+heads", "attention", "linear+residual"]
    layer += ["norm", "linear+activation", "linear+residual"]
    kinds = [each["kind"] for each in ferrule.inspect(tiny, plugins=plugins)["operations"]]
    assert kinds == ["embed", "embed", "binary", *layer * 3, "norm", "linear"]
    taps = ferrule.inspect(tiny, plugins=plugins, taps=[0, 3])["taps"]
    assert [tap["width"] for tap in taps] == [96, 96]


# The first checkpoint's names lack the prefix, and the second's have it.
@pytest.fixture(params=["gpt2", "distilgpt2"])
def published(request):
    return request.getfixturevalue(request.param)


def test_a_published_checkpoint(published, plugins, logits):
    tokenizer = transformers.AutoTokenizer.from_pretrained(published, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    reference = transformers.AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32)
    reference.generation_config.eos_token_id = None
    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    output = reference.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False)
    prompts, replies = tokenizer(PROMPTS).input_ids, output[:, -NEW_TOKENS:].tolist()

    with ferrule.load(published, plugins=plugins, device="cpu") as model:
        assert [model.tokenize(prompt) for prompt in PROMPTS] == prompts
        results = model.generate(PROMPTS, max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)
    assert [result.token_ids for result in results] == replies
    assert [result.text for result in results] == tokenizer.batch_decode(
        replies, skip_special_tokens=True
    )

    ids = prompts[0] + replies[0]  # few, because the oracle is slow in bfloat16
    float32, bfloat16 = references(published, ids)
    oracle.assert_float32_parity(logits(published, ids, device="cpu"), float32)
    ours = logits(published, ids, device="cpu", dtype="bfloat16")
    oracle.assert_bfloat16_parity(ours, float32, bfloat16)


def test_turned_matrices_are_not_held_twice(published, plugins):
    program = """
import re, sys, ferrule
def peak(): return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
with ferrule.load(sys.argv[1], plugins=sys.argv[2:], device="cpu") as model:
    model.generate("Once upon a time", 4)
    print(peak() - before - model.description["weight_bytes"])
"""
    excess = int(subprocess.check_output([sys.executable, "-c", program, published, *plugins]))
    print(f"the peak is {excess / 1e6:.0f} MB above the weights")
    assert excess < 100e6  # second copies would be 170 MB or more
