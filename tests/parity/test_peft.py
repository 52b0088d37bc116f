"""PEFT folders that are loaded onto a running model, against PEFT."""

import copy
import functools
import random
import shutil
import threading

import numpy as np
import peft
import pytest
import torch
from peft.utils.other import get_pattern_key

import ferrule
import gemma_models
import oracle
from edits import edit_json
from granite_models import edit_tensors, random_base, save_adapter

INVOCATION = [201, 202, 203]
IDS = [*oracle.random_ids(12, 200), *INVOCATION, *oracle.random_ids(23, 200), *INVOCATION, 5, 6, 7]
SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
GPT2 = {"vocab_size": 256, "n_embd": 64, "n_layer": 2, "n_head": 4}
BASES = {
    "llama": lambda: oracle.random_model("llama", **SIZES, tie_word_embeddings=True),
    "phi3": lambda: oracle.random_model("phi3", **SIZES),
    "granite": lambda: random_base("shared"),
    "gemma3 with towers": lambda: gemma_models.random_model_with_towers(
        gemma_models.settings_of("gemma3")
    ),
    "gemma4 e2b": lambda: gemma_models.random_model(gemma_models.settings_of("e2b")),
    "gemma4 26b": lambda: gemma_models.random_model(gemma_models.settings_of("26b")),
    "gpt2": lambda: oracle.random_model("gpt2", **GPT2),
}
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 3}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def saved(name):
        model, folder = BASES[name](), tmp_path_factory.mktemp("base")
        model.save_pretrained(folder)
        return model, folder

    return saved


def peft_logits(model, folder, adapter, dtype=torch.float32):
    fresh = type(model).from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    adapted = peft.PeftModel.from_pretrained(fresh, adapter, autocast_adapter_dtype=False).eval()
    with torch.no_grad():
        return adapted.to(dtype)(input_ids=torch.tensor([IDS])).logits[0].float().numpy()


@pytest.mark.parametrize("name", BASES)
def test_parity_on_each_plugin(base, name, device, build_dir, tmp_path):
    model, folder = base(name)
    targets = {"target_modules": "all-linear", "fan_in_fan_out": name == "gpt2"}
    # PEFT cannot activate an adapter on a router, whose rows are flattened.
    late = {"alora_invocation_tokens": INVOCATION, "exclude_modules": r".*router\.proj"}
    adapters = {
        "lora": save_adapter(model, tmp_path / "lora", 16, **targets),
        "alora": save_adapter(model, tmp_path / "alora", 5, **targets, **late),
    }
    options = {"cache_tokens": 512, "plugins": list(build_dir.rglob("gpt2.so"))}
    with (
        ferrule.load(folder, device, **options) as wide,
        ferrule.load(folder, device, "bfloat16", **options) as narrow,
    ):
        before = wide.logits(IDS)
        for key, adapter in adapters.items():
            float32 = peft_logits(model, folder, adapter)
            assert oracle.error(before, float32) > 0.02
            wide.load_adapter(key, adapter)
            oracle.assert_float32_parity(wide.logits(IDS, key), float32)
        narrow.load_adapter("lora", adapters["lora"])
        oracle.assert_bfloat16_parity(
            narrow.logits(IDS, "lora"),
            *(
                peft_logits(model, folder, adapters["lora"], t)
                for t in (torch.float32, torch.bfloat16)
            ),
        )
        np.testing.assert_array_equal(wide.logits(IDS), before)


HONOURED = [
    {"use_rslora": True},
    {"lora_alpha": 3.5, "rank_pattern": {"q_proj": 7, r"layers\.[01]\.mlp\.up_proj": 2}},
    {"alpha_pattern": {"model.layers.1.self_attn.v_proj": 40, "v_proj": 1, r".*\d\.mlp\..*": 20}},
    {"target_modules": ["lm_head", "k_proj"]},
    {"layers_to_transform": [0, 2], "exclude_modules": ["down_proj"]},
    {
        "layers_to_transform": 0,
        "target_modules": ["q_proj", "model.layers.2.mlp.up_proj", "lm_head"],
    },
    {"layers_to_transform": [1], "layers_pattern": ["h", "lay.rs"]},
    {"target_modules": r".*\.[02]\..*(q|v)_proj", "exclude_modules": r".*2.*v_proj"},
    {"target_modules": r"(?!.*mlp).*_proj", "exclude_modules": r"(?i).*Q_PROJ"},
]


@pytest.mark.parametrize("options", HONOURED, ids=str)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_options_that_change_the_result(base, options, tmp_path):
    model, folder = base("llama")
    adapter = save_adapter(model, tmp_path / "adapter", **options)
    with ferrule.load(folder, "cpu") as ours:
        ours.load_adapter("a", adapter)
        oracle.assert_float32_parity(ours.logits(IDS, "a"), peft_logits(model, folder, adapter))


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    model, root = base("llama")[0], tmp_path_factory.mktemp("adapters")
    late = {"alora_invocation_tokens": INVOCATION}
    settings = {"one": {"rank": 8}, "two": {"rank": 24}, "late": late, "also late": late}
    return {name: save_adapter(model, root / name, **each) for name, each in settings.items()}


KEYS = ["q_proj", "_proj", "q.proj", "attn.q_proj", "1.self_attn.k_proj", "2...........v_proj"]
KEYS += ["", "k_projs?", "layers.1.mlp.(up|gate)_proj"]
KEYS += [r"^model\.layers\.0\.mlp\.up_proj$", "^layers.1.mlp.up_proj", r"layers.\d.mlp.down\_proj"]
KEYS += [
    "o_proj|gate_proj",
    r"(?:k|v)_pro\w",
    r"0\..*",
    r"\w+\.[1-2]\.\w{3}.gate_proj?",
    "k_projs?",
]
KEYS += ["(.*)*(.*)*[0-9]", "model.layers.2.self_attn.o_proj", "x.model.layers.2.mlp.up_proj"]


@pytest.mark.parametrize("seed", range(8))
def test_the_first_key_that_matches_applies(base, adapters, tmp_path, seed):
    keys = random.Random(seed).sample(KEYS, 12)
    alphas = {key: number for number, key in enumerate(keys, 1)}
    model, folder = base("llama")
    modules = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    keys = [key for key in keys if "*)*" not in key]  # it matches none, and Python takes too long
    resolved = {each: alphas.get(get_pattern_key(keys, each)) for each in modules}
    logits = []
    with ferrule.load(folder, "cpu") as ours:
        for pattern in (alphas, {key: value for key, value in resolved.items() if value}):
            adapter = shutil.copytree(adapters["one"], tmp_path / "a", dirs_exist_ok=True)
            edit_json(adapter / "adapter_config.json", alpha_pattern=pattern)
            ours.load_adapter("a", adapter)
            logits.append(ours.logits(IDS, "a"))
    np.testing.assert_array_equal(*logits)


@pytest.fixture
def model(base, adapters, device):
    options = {"exact": True, "cache_tokens": 2048, "block_size": 4}
    with ferrule.load(base("llama")[1], device, "bfloat16", **options) as loaded:
        for name, folder in adapters.items():
            loaded.load_adapter(name, folder)
        yield loaded


def outcome(result):
    return result.token_ids, result.logprobs


@pytest.mark.parametrize("chunk", [1, 2, 13, 19, 64])
def test_an_activated_adapter_starts_in_one_place_however_the_prompt_is_cut(
    base, adapters, device, chunk
):
    """Chunks of 19 end just before the last invocation, and those of 13 within it."""
    reference, folder = base("llama")
    start = len(IDS) - 6
    options = {"exact": True, "cache_tokens": 512, "max_batch_tokens": chunk, "max_sequences": 1}
    with ferrule.load(folder, device, **options) as ours:
        ours.load_adapter("late", adapters["late"])
        plain, adapted = ours.logits(IDS), ours.logits(IDS, "late")
    assert (adapted != plain).any(axis=1).tolist() == [i >= start for i in range(len(IDS))]
    oracle.assert_float32_parity(adapted, peft_logits(reference, folder, adapters["late"]))


def test_adapters_mix_in_a_batch(model):
    names = ["one", None, "late", "two", "one", "also late", None]
    alone = []
    for name in names:
        model.reset_prefix_cache()
        alone.append(outcome(model.generate(IDS, 6, adapter=name, **GREEDY)))
    model.reset_prefix_cache()
    together = model.generate([IDS] * len(names), 6, adapter=names, **GREEDY)
    assert list(map(outcome, together)) == alone
    assert len(set(map(str, alone))) == len(set(names))


def test_what_adapters_share_of_the_cache(model, adapters):
    ids = IDS + [9] * 13

    def cached(adapter, prompt=ids):
        return model.generate(prompt, 1, adapter=adapter).cached_tokens

    assert [cached(name) for name in (None, "one", "two", "one")] == [0, 0, 0, 56]
    assert [cached(name) for name in ("late", "also late", "late")] == [36, 36, 56]
    # A later invocation moves the start, so what the adapter cached is of no use.
    assert cached("late", [*ids, *INVOCATION]) == 56
    model.load_adapter("a copy", adapters["one"])
    assert cached("a copy") == 56


def test_other_weights_under_one_name_reuse_nothing(model, adapters, tmp_path):
    first = model.generate(IDS, 4, adapter="one", **GREEDY)
    folder = shutil.copytree(adapters["one"], tmp_path / "one")
    edit_json(folder / "adapter_config.json", lora_alpha=1)
    model.load_adapter("one", folder)
    (folder / "adapter_model.safetensors").write_bytes(b"")  # it is no longer needed
    second = model.generate(IDS, 4, adapter="one", **GREEDY)
    assert second.cached_tokens == 0
    assert second.logprobs != first.logprobs


def test_adapters_come_and_go_while_others_generate(model, adapters):
    expected = outcome(model.generate(IDS, 300, adapter="two", **GREEDY))
    results = []
    thread = threading.Thread(
        target=lambda: results.append(model.generate(IDS, 300, adapter="two", **GREEDY))
    )
    thread.start()
    while thread.is_alive():
        model.load_adapter("passing", adapters["one"])
        model.generate(IDS, 2, adapter="passing")
        model.unload_adapter("passing")
    assert outcome(results[0]) == expected
    with pytest.raises(ferrule.Error, match="passing"):
        model.generate(IDS, adapter="passing")


def test_a_prompt_without_the_invocation_is_refused(model):
    with pytest.raises(ferrule.Error, match="201, 202, 203, which the prompt does not have"):
        model.generate([201, 202], adapter="late")


Q = "base_model.model.model.layers.0.self_attn.q_proj"
REFUSED = [
    ({"use_dora": True}, {}, "use_dora"),
    ({"lora_bias": True}, {}, "lora_bias"),
    ({"bias": "all"}, {}, 'bias = "all"'),
    ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
    ({"init_lora_weights": "pissa"}, {}, "init_lora_weights"),
    ({"peft_type": "IA3"}, {}, "peft_type"),
    ({"a_new_option": 1}, {}, "a_new_option"),
    ({"last_context_token": "x"}, {}, "Shadow Residual"),
    ({"r": 4}, {}, r"has shape \[8, 64\], but the config implies \[4, 64\]"),
    ({"alpha_pattern": {"(?=q)": 3}}, {}, "pattern"),
    ({"alpha_pattern": {"(?i)Q_PROJ": 3}}, {}, "pattern .*Q_PROJ"),
    ({"target_modules": ["q.proj"]}, {}, "q_proj has tensors, but target_modules leaves"),
    ({"target_modules": ["q_proj", "proj"]}, {}, "_proj has tensors, but target_modules"),
    ({"target_modules": "q_proj|.*[^q]_proj"}, {}, "q_proj has tensors, but target_modules"),
    ({"exclude_modules": ["1.mlp.up_proj"]}, {}, "1.mlp.up_proj has tensors, but exclude_modules"),
    ({"exclude_modules": ".*down_proj"}, {}, "down_proj has tensors, but exclude_modules"),
    ({"layers_to_transform": [0, 2]}, {}, "layers.1.* but layers_to_transform"),
    ({"layers_to_transform": 0}, {}, "layers.[12].* but layers_to_transform"),
    ({"layers_to_transform": [0, 1, 2], "layers_pattern": "h"}, {}, "but layers_to_transform"),
    ({"alora_invocation_tokens": [256]}, {}, "token id 256"),
    ({}, {f"{Q}.lora_B.weight": None}, "missing 1 tensor.*q_proj.lora_B"),
    ({}, {f"{Q}x.lora_A.weight": torch.ones(8, 64)}, "no place for 1 .*q_projx"),
    (
        {},
        {"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(8, 256)},
        "no place .*lora_embedding_A",
    ),
]


@pytest.mark.parametrize(("options", "tensors", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_a_refused_folder_leaves_the_old_adapter(
    base, adapters, tmp_path, options, tensors, message
):
    folder = shutil.copytree(adapters["one"], tmp_path / "bad")
    edit_json(folder / "adapter_config.json", **options)
    edit_tensors(folder / "adapter_model.safetensors", tensors)
    with ferrule.load(base("llama")[1], "cpu") as ours:
        ours.load_adapter("a", adapters["one"])
        before = ours.logits(IDS, "a")
        with pytest.raises(ferrule.Error, match=message):
            ours.load_adapter("a", folder)
        np.testing.assert_array_equal(ours.logits(IDS, "a"), before)


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
def test_a_saved_copy_of_the_head_is_refused_with_the_remedy(base, tmp_path):
    model, folder = base("phi3")
    config = peft.LoraConfig(target_modules=["lm_head"], task_type="CAUSAL_LM")
    peft.get_peft_model(copy.deepcopy(model), config).save_pretrained(tmp_path)
    message = "lm_head.base_layer.weight .*save_embedding_layers=False"
    with ferrule.load(folder, "cpu") as ours, pytest.raises(ferrule.Error, match=message):
        ours.load_adapter("a", tmp_path)


def test_an_adapter_of_another_model_is_refused(base, adapters):
    with ferrule.load(base("phi3")[1], "cpu") as ours, pytest.raises(ferrule.Error, match="q_proj"):
        ours.load_adapter("a", adapters["one"])
