"""Sleep, wake, reload and update by name, against a fresh load of the same weights."""

import functools
import itertools
import json
import mmap
import random
import shutil
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import deepseek_models
import eagle3_heads
import embedding_models
import ferrule
import gemma_models
import granite_models
import hybrid_models
import oracle
import qwen3_5_models
from edits import edit_json
from ferrule._steps import StepModel

# The ids from 250 on are the control tokens of the composed checkpoints.
IDS = [*oracle.random_ids(19, 200), 251, *oracle.random_ids(14, 200), 252, 5, 6, 7, 8, 9]
TEXTS = embedding_models.TEXTS[2:5]
GREEDY = {"temperature": 0, "ignore_eos": True}
SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


def saving(make, *arguments, **settings):
    return lambda folder: make(*arguments, **settings).bfloat16().save_pretrained(folder)


def save_composed(folder, cross_rank=None):
    """Two adapters that differ in their ranks and sites, so the checkpoint pads both."""
    base = granite_models.random_base("dense", num_hidden_layers=2)
    base.save_pretrained(folder.parent / "base")
    settings = {"wide": {"rank": 16}, "narrow": {"rank": 3, "target_modules": ["q_proj"]}}
    adapters = [
        granite_models.save_adapter(base, folder.parent / name, cross_rank=cross_rank, **each)
        for name, each in settings.items()
    ]
    granite_models.compose_upstream(folder.parent / "base", adapters, folder, [251, 252], [7, 30])


DECODERS = {
    "llama": saving(oracle.random_model, "llama", **SIZES, tie_word_embeddings=True),
    "qwen2": saving(oracle.random_model, "qwen2", **SIZES),
    "gpt2": saving(oracle.random_model, "gpt2", vocab_size=256, n_embd=64, n_layer=2, n_head=4),
    "gemma3": functools.partial(gemma_models.save, "gemma3", towers=True),
    "gemma4-e4b": functools.partial(gemma_models.save, "e4b", towers=True),
    "gemma4-26b": functools.partial(gemma_models.save, "26b"),
    "granite": saving(hybrid_models.random_granite),
    "nemotron-h": saving(hybrid_models.random_nemotron),
    "qwen3.5": saving(qwen3_5_models.random_sparse),
    "moonlight": saving(deepseek_models.random_model, **deepseek_models.MOONLIGHT_LIKE),
}
MAKERS = DECODERS | {
    "switch-lora": save_composed,
    "switch-shadow": functools.partial(save_composed, cross_rank=8),
    "bert": lambda folder: embedding_models.save(folder, "bert"),
    "embeddinggemma": embedding_models.save_embeddinggemma,
}


def altered_copy(source, folder):
    """Every weight differs, and composed adapters exchange their places and so their padding."""
    shutil.copytree(source, folder)
    torch.manual_seed(1)
    for path in folder.rglob("*.safetensors"):
        tensors = load_file(source / path.relative_to(folder))
        for name, old in tensors.items():
            if old.is_floating_point() and ".switch." not in name:
                new = (old * (1 + 0.2 * torch.randn(old.shape))).bfloat16().to(old.dtype)
                tensors[name] = new.flip(0) if ".lora_" in name and old.ndim > 2 else new
        save_file(tensors, path, metadata={"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    @functools.cache
    def pair(name):
        first = tmp_path_factory.mktemp(name) / "a"
        MAKERS[name](first)
        return first, altered_copy(first, first.with_name("b"))

    return pair


@pytest.fixture(scope="module")
def load(device, build_dir):
    def open_model(folder, **options):
        small = {"max_context": 300, "max_sequences": 2, "threads": 1, "poison_cache": True}
        if not (folder / "modules.json").exists():
            small |= {"cache_tokens": 1024, "max_batch_tokens": 64}
        plugins = [build_dir / "lib" / "examples" / "gpt2.so"]
        return ferrule.load(folder, device, plugins=plugins, **small | options)

    return open_model


def outputs(model, **adapter):
    """The bits of a prefill, and of decode steps, which on CUDA replay graphs."""
    if model.description["task"] == "embed":
        return model.embed(TEXTS).tobytes()
    reply = model.generate(IDS, 4, logprobs=2, **GREEDY, **adapter)
    logits = model.logits(IDS, **adapter)
    assert np.isfinite(logits).all()
    return logits.tobytes(), reply.logprobs, reply.cached_tokens


@pytest.fixture(scope="module")
def fresh(load):
    @functools.cache
    def of_folder(folder, **options):
        with load(folder, **options) as model:
            return outputs(model)

    return of_folder


def stored(folder):
    """A projector's weights go by the folder of its module."""
    return {
        ".".join([*path.parent.relative_to(folder).parts, name]): tensor.clone()
        for path in folder.rglob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


@pytest.mark.parametrize("name", MAKERS)
def test_sleep_and_reload_give_the_same_bits(checkpoints, load, fresh, name):
    first, second = checkpoints(name)
    assert fresh(first) != fresh(second)
    with load(first) as model:
        model.sleep(1)
        model.wake()
        assert outputs(model) == fresh(first)
        model.sleep(2)
        model.wake()
        with pytest.raises(ferrule.Error, match=r"missing \d+ weights"):
            outputs(model)
        model.reload()
        assert outputs(model) == fresh(first)
        model.reload(second)
        assert outputs(model) == fresh(second)
        model.sleep(1)
        model.wake()
        assert outputs(model) == fresh(second)
        statistics = model.statistics()
        if model.description["device"]["kind"] == "cuda" and name in DECODERS:
            assert statistics["graph_steps"] > 0


@pytest.mark.parametrize("name", MAKERS)
def test_an_update_equals_a_load(checkpoints, load, fresh, device, name):
    first, second = checkpoints(name)
    with load(first) as model:
        outputs(model)
        twice = 2 * list(stored(second).items())
        random.Random(0).shuffle(twice)
        for key, tensor in twice:
            lent = tensor.to(device, copy=True)
            model.update_weights({key: lent})
            assert torch.equal(lent.cpu(), tensor)
            lent.zero_()
        assert outputs(model) == fresh(second)

        model.sleep(2)
        model.wake(["weights"])
        model.update_weights(stored(first))
        model.wake(["kv_cache"])
        assert outputs(model) == fresh(first)


@pytest.mark.parametrize("name", DECODERS)
def test_a_live_state_dict_and_a_dummy_start(checkpoints, load, fresh, device, name):
    first, second = checkpoints(name)
    config = transformers.AutoConfig.from_pretrained(second)
    maker = getattr(transformers, config.architectures[0])
    live = maker.from_pretrained(second, dtype=torch.bfloat16).to(device)
    with load(first) as model:
        model.update_weights(live.state_dict())
        assert outputs(model) == fresh(second)
    with load(first, dummy_weights=True) as model:
        model.update_weights(live.state_dict(keep_vars=True))
        assert outputs(model) == fresh(second)
        model.reload()
        assert outputs(model) == fresh(first)


@pytest.mark.parametrize("quantize", ["fp8", "q8_0", "q4_0"])
@pytest.mark.parametrize("name", ["qwen2", "gpt2", "moonlight", "switch-lora"])
def test_what_was_quantised_at_load_is_quantised_again(
    checkpoints, load, fresh, device, name, quantize
):
    first, second = checkpoints(name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "these matrices are not quantised")
        expected = [fresh(folder, quantize=quantize) for folder in (first, second)]
        model = load(first, quantize=quantize)
    assert expected[0] != fresh(first)
    with model:
        twice = 2 * list(stored(second).items())
        random.Random(0).shuffle(twice)
        for key, tensor in twice:
            model.update_weights({key: tensor.to(device)})
        assert outputs(model) == expected[1]
        model.sleep(2)
        model.wake()
        model.reload()
        assert outputs(model) == expected[0]


@pytest.mark.parametrize("name", ["qwen3.5", "moonlight"])
def test_a_quantised_dummy_takes_a_live_state_dict(checkpoints, load, fresh, device, name):
    first, _ = checkpoints(name)
    live = transformers.AutoModelForCausalLM.from_pretrained(first, dtype=torch.bfloat16)
    with load(first, dummy_weights=True, quantize="fp8") as model:
        assert outputs(model) != fresh(first, quantize="fp8")
        model.update_weights(live.to(device).state_dict())
        assert outputs(model) == fresh(first, quantize="fp8")


@pytest.mark.parametrize("name", ["llama", "gemma4-26b"])
def test_a_stored_copy_of_a_tied_head_stays_tied(checkpoints, load, fresh, tmp_path, name):
    first, second = checkpoints(name)
    folder = shutil.copytree(first, tmp_path / "both")
    head = {"lm_head.weight": stored(first)[EMBEDDING].clone()}
    granite_models.edit_tensors(folder / "model.safetensors", head)
    with load(folder) as model:
        assert not model.description["warnings"]
        model.update_weights(stored(second))
        assert outputs(model) == fresh(second)
        model.reload()
        assert outputs(model) == fresh(first)


def test_an_iterator_may_not_reuse_its_memory(checkpoints, load, fresh, device):
    first, second = checkpoints("llama")
    buffer = torch.empty(1 << 16, dtype=torch.bfloat16, device=device)

    def packed_into_buffer(apart):
        start = 0
        for name, tensor in stored(second).items():
            yield name, buffer[start : start + tensor.numel()].view(tensor.shape).copy_(tensor)
            start += tensor.numel() if apart else 1

    class Buckets:
        def __iter__(self):
            return packed_into_buffer(apart=False)

    with load(first) as model:
        for lazy in (packed_into_buffer(apart=False), Buckets()):
            with pytest.raises(ferrule.Error, match="in the same memory"):
                model.update_weights(lazy)
        assert outputs(model) == fresh(first)
        buffer = buffer.repeat(2)
        model.update_weights(packed_into_buffer(apart=True))
        assert outputs(model) == fresh(second)
        table = stored(second)[EMBEDDING]
        tied = {EMBEDDING: table, "lm_head.weight": table}
        for held in (tied.items(), [*tied.items()]):
            model.update_weights(held)


def test_a_dummy_start_finds_its_projector(checkpoints, load, fresh):
    first, second = checkpoints("embeddinggemma")
    with load(first, dummy_weights=True) as model:
        model.reload(second)
        assert outputs(model) == fresh(second)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("embeddinggemma", "2_Dense"),
        ("moonlight", "e_score_correction_bias"),
        ("moonlight", "experts.7.up_proj"),
        ("qwen2", "k_proj.bias"),
    ],
)
def test_what_is_missing_is_named(checkpoints, load, fresh, name, pattern):
    first, _ = checkpoints(name)
    tensors = stored(first)
    late = next(key for key in tensors if pattern in key)
    with load(first) as model:
        model.sleep(2)
        model.wake()
        for _ in range(2):
            model.update_weights({key: tensors[key] for key in tensors if key != late})
        assert model.statistics()["missing_weights"] == 1
        with pytest.raises(ferrule.Error, match=f"missing 1 weight; .* {late}$"):
            outputs(model)
        model.update_weights({late: tensors[late]})
        assert outputs(model) == fresh(first)


def test_a_part_of_a_stack_leaves_the_rest(checkpoints, load, fresh, tmp_path):
    """The checkpoint has whole stacks, which the CPU maps."""
    first, second = checkpoints("gemma4-26b")
    key = "model.layers.1.experts.gate_up_proj"
    mixed, new = stored(first)[key], stored(second)[key]
    mixed[:, 40:] = new[:, 40:]
    shutil.copytree(first, tmp_path / "mixed")
    granite_models.edit_tensors(tmp_path / "mixed" / "model.safetensors", {key: mixed})
    with load(first) as model:
        for expert, matrix in enumerate(new):
            model.update_weights({f"model.layers.1.experts.{expert}.up_proj.weight": matrix[40:]})
        assert outputs(model) == fresh(tmp_path / "mixed") != fresh(first)


def test_loaded_adapters_outlive_their_files(checkpoints, load, tmp_path):
    first, _ = checkpoints("llama")
    base = transformers.AutoModelForCausalLM.from_pretrained(first, dtype=torch.float32)
    folder = granite_models.save_adapter(base, tmp_path / "lora")
    with load(first) as model:
        model.load_adapter("before", folder)
        expected = outputs(model, adapter="before")
        assert expected[0] != outputs(model)[0]
        model.sleep(2)
        model.load_adapter("during", folder)
        model.load_adapter("before and gone", folder)
        shutil.rmtree(folder)
        model.sleep(1)
        model.unload_adapter("before and gone")
        model.wake()
        model.reload()
        assert outputs(model, adapter="before") == expected
        assert outputs(model, adapter="during")[0] == expected[0]


def test_a_drafter_sleeps_and_is_updated(checkpoints, device, tmp_path):
    target, _ = checkpoints("moonlight")
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    head = eagle3_heads.write_head(tmp_path / "a", 96, 256, [40, 41, 90], eagle_config=taps)
    other = altered_copy(head, tmp_path / "b")
    granite_models.edit_tensors(other / "model.safetensors", {"d2t": torch.tensor([7, 8, 9])})

    def drafted(drafting):
        drafts, logits = drafting.run(IDS, 0, [*IDS, 3])
        assert np.isfinite(logits).all()
        return drafts, logits.tobytes()

    with eagle3_heads.Drafting(target, other, device) as drafting:
        of_other = drafted(drafting)
    with eagle3_heads.Drafting(target, head, device, poison_cache=True) as drafting:
        model, before = drafting.model, drafted(drafting)
        model.sleep(2)
        model.wake()
        model.update_weights(stored(target))
        with pytest.raises(ferrule.Error, match=r"missing .* draft\.fc\.weight"):
            drafted(drafting)
        model.reload()
        assert drafted(drafting) == before != of_other
        changed = {f"draft.{key}": tensor.to(device) for key, tensor in stored(other).items()}
        with pytest.raises(ferrule.Error, match=r"d2t leads from entry 2 to token 902"):
            model.update_weights(changed | {"draft.d2t": np.array([0, 0, 900])})
        assert drafted(drafting) == before
        model.update_weights(changed)
        assert drafted(drafting) == of_other


def test_an_engine_drafts_after_sleep(checkpoints, load):
    with load(checkpoints("llama")[0], draft="ngram", draft_tokens=3) as model:
        before = model.generate(IDS, 60, **GREEDY)
        model.sleep(2)
        model.wake()
        model.reload()
        after = model.generate(IDS, 60, **GREEDY)
    assert after.token_ids == before.token_ids
    assert after.accepted_drafts == before.accepted_drafts > 0


def test_a_held_step_prevents_a_change(checkpoints, device):
    model = StepModel(str(checkpoints("llama")[0]), {"device": device, "max_context": 64})
    model.allocate_cache(3, [0], [16])
    row = model.tables.take_row()
    model.tables.append(row, 0, [1])
    step = model.forward([1, 2], [0], [2], [1], [row])
    for change in (model.sleep, model.reload):
        with pytest.raises(ferrule.Error, match="a step is still held"):
            change()
    model.release(step)
    model.sleep()
    with pytest.raises(ferrule.Error, match="asleep"):
        model.allocate_cache(3, [0], [16])
    model.close()


def test_layouts_and_types_of_arrays(checkpoints, load, fresh, device):
    first, second = checkpoints("nemotron-h")

    def turned(tensor):
        return tensor.to(device).transpose(0, -1).contiguous().transpose(0, -1)

    def odd_strides(tensor):
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        strides = [step if size > 1 else 12345 for size, step in pairs]
        return tensor.to(device).as_strided(tensor.shape, strides)

    def backwards(tensor):
        array = np.flip(np.flip(tensor.float().numpy()).copy())
        array.flags.writeable = False
        return array

    def spaced(tensor):
        return np.repeat(tensor.float().numpy(), 2, axis=-1)[..., ::2]

    with load(first) as model:
        for form in (turned, odd_strides, backwards, spaced, lambda x: x.to(device).float()):
            model.reload()
            model.update_weights((key, form(tensor)) for key, tensor in stored(second).items())
            assert outputs(model) == fresh(second)


def test_a_bad_tensor_is_refused_before_any_write(checkpoints, load, fresh):
    first, second = checkpoints("llama")
    good = stored(second)
    faults = [
        ("no weight named model.layers.2.mlp.up_proj.weight", UP.replace("1", "2"), good[UP]),
        (r"shape \[64, 104\], but .* \[104, 64\]", UP, good[UP].T),
        (r"shape \[0\]", NORM, np.zeros(0, np.float32)),
        ("I32", UP, good[UP].int()),
        ("F64", NORM, np.ones(64)),
        ("keeps it in bfloat16, which cannot hold", UP, good[UP].float() * 1.001),
        ("differ, but this model has one weight for both", "lm_head.weight", 2 * good[EMBEDDING]),
        ("must be a numpy or DLPack array", NORM, [1.0] * 64),
    ]
    with load(first, dtype="float32") as model:
        for message, key, tensor in faults:
            with pytest.raises(ferrule.Error, match=message):
                model.update_weights([*good.items(), (key, tensor)])
        assert outputs(model) == fresh(first, dtype="float32")
        assert model.statistics()["weight_updates"] == 0
        ignored = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(3, bool)}
        model.update_weights(good | ignored | {"lm_head.weight": good[EMBEDDING].float()})
        assert outputs(model) == fresh(second, dtype="float32")
        model.update_weights(stored(first) | {EMBEDDING: good[EMBEDDING]})
        model.update_weights({"lm_head.weight": stored(first)[EMBEDDING]})
        assert outputs(model) == fresh(first, dtype="float32")


def test_a_reload_reports_unused_tensors_and_refuses_missing_ones(
    checkpoints, load, fresh, tmp_path
):
    first, second = checkpoints("llama")
    file = shutil.copytree(second, tmp_path / "edited") / "model.safetensors"
    with load(first) as model:
        granite_models.edit_tensors(file, {UP: None, "spare": torch.ones(2)})
        with pytest.raises(ferrule.Error, match=f"the checkpoint is missing 1 tensor: {UP}"):
            model.reload(file.parent)
        with pytest.raises(ferrule.Error, match="has no weights"):
            model.reload(tmp_path)
        assert outputs(model) == fresh(first)
        ignored = {"model.rotary_emb.inv_freq": torch.ones(2)}
        granite_models.edit_tensors(file, {UP: stored(second)[UP]} | ignored)
        with pytest.warns(
            UserWarning, match="does not use these tensors of the checkpoint: spare$"
        ):
            model.reload(file.parent)
        file.write_bytes(b"")
        assert outputs(model) == fresh(second)


def test_every_order_works_or_is_refused(checkpoints, load, fresh):
    first, _ = checkpoints("granite")
    actions = ["sleep 1", "sleep 2", "weights", "kv_cache", "reload", "generate"]
    asleep, missing = set(), False
    with load(first, prefix_cache=False) as model:
        for action in itertools.chain(*itertools.product(actions, repeat=3)):
            if action.startswith("sleep"):
                model.sleep(int(action[-1]))
                asleep, missing = {"weights", "kv_cache"}, missing or action == "sleep 2"
            elif action in ("weights", "kv_cache"):
                model.wake(action)
                asleep.discard(action)
            elif action == "reload" and "weights" in asleep:
                with pytest.raises(ferrule.Error, match="asleep; wake its weights first"):
                    model.reload()
            elif action == "reload":
                model.reload()
                missing = False
            elif asleep or missing:
                with pytest.raises(ferrule.Error, match="asleep" if asleep else "missing"):
                    model.generate(IDS, 2)
            else:
                assert outputs(model) == fresh(first, prefix_cache=False)
            now = model.statistics()
            assert now["weights_asleep"] == ("weights" in asleep)
            assert now["cache_asleep"] == ("kv_cache" in asleep)
        assert now["steps"] > 0
        with pytest.raises(ferrule.Error, match="must be 1 or 2, not 3"):
            model.sleep(3)
        with pytest.raises(ferrule.Error, match="unknown tag 'cache'"):
            model.wake(["cache"])


@pytest.mark.parametrize("name", ["llama", "nemotron-h"])
def test_no_prefix_outlives_a_change(checkpoints, load, name):
    first, _ = checkpoints(name)
    with load(first) as model:
        changes = [
            lambda: model.update_weights(dict([stored(first).popitem()])),
            model.reload,
            lambda: (model.sleep(), model.wake()),
        ]
        model.generate(IDS, 2)
        for change in changes:
            assert model.generate(IDS, 2).cached_tokens > 0
            change()
            assert model.generate(IDS, 2).cached_tokens == 0


def test_running_requests_are_awaited_or_aborted(checkpoints, load):
    first, second = checkpoints("llama")
    long = {"max_context": 40000, "cache_tokens": 40000, "max_sequences": 1}
    with load(first, prefix_cache=False, max_sequences=1) as model:
        expected = model.generate(IDS, 200, **GREEDY).token_ids
        streams = [model.stream(IDS, 200, **GREEDY) for _ in range(3)]
        model.reload(second)
        for stream in streams:
            list(stream)
            assert stream.result.token_ids == expected
    shutil.copytree(first, endless := first.with_name("endless"), dirs_exist_ok=True)
    edit_json(endless / "config.json", max_position_embeddings=40000)
    with load(endless, **long) as model:
        streams = [model.stream(IDS, None, **GREEDY) for _ in range(3)]
        with pytest.raises(ferrule.Error, match="no weight named"):
            model.update_weights({"nothing": np.ones(1, np.float32)}, abort=True)
        now = model.statistics()
        assert now["running"] + now["waiting"] == 3
        model.sleep(abort=True)
        for stream in streams:
            list(stream)
            assert stream.result.finish_reason == "cancelled"
        assert model.statistics()["blocks_used"] == 0


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_no_call_sees_two_sets_of_weights(checkpoints, load, fresh, name):
    folders = checkpoints(name)
    done = threading.Event()

    def once(model):
        return model.logits(IDS).tobytes() if name == "llama" else outputs(model)

    def watch(model):
        seen = {once(model)}
        while not done.is_set():
            seen.add(once(model))
        return seen

    with load(folders[0], exact=True) as model, ThreadPoolExecutor(2) as pool:
        watchers = [pool.submit(watch, model) for _ in range(2)]
        try:
            for folder in 10 * folders:
                model.reload(folder)
        finally:
            done.set()
        seen = set.union(*(each.result() for each in watchers))
    whole = [fresh(each, exact=True) for each in folders]
    assert seen <= {each[0] if name == "llama" else each for each in whole}


@pytest.mark.cuda
def test_an_update_waits_for_the_producer(checkpoints):
    first, second = checkpoints("llama")
    final = {key: tensor.cuda() for key, tensor in stored(second).items()}
    late = {key: torch.zeros_like(tensor) for key, tensor in final.items()}
    torch.cuda.synchronize()
    options = {"cache_tokens": 256, "max_context": 256, "max_sequences": 1}
    with ferrule.load(first, "cuda", **options) as model:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(500_000_000)
            for key, tensor in late.items():
                tensor.copy_(final[key])
            model.update_weights(late)
        updated = model.logits(IDS)
        model.reload(second)
        assert np.array_equal(updated, model.logits(IDS))
    with (
        ferrule.load(first, "cpu", **options) as model,
        pytest.raises(ferrule.Error, match="in CUDA memory, but the model is on the CPU"),
    ):
        model.update_weights(final)


def test_the_memory_goes_back(checkpoints):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    options = {"cache_tokens": 1 << 19, "poison_cache": True}
    with ferrule.load(checkpoints("llama")[0], "cpu", **options) as model:
        awake = resident_bytes()
        model.sleep()
        assert awake - resident_bytes() > 0.99 * model.description["memory"]["cache"] > 1e8


MEMORY_USE = """
import ctypes, json, sys, numpy, ferrule
from safetensors.numpy import load_file

PR_SET_THP_DISABLE = 41  # one huge page would exceed the bounds
ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))

def status(key):
    return next(1024 * int(x.split()[1]) for x in open("/proc/self/status") if x.startswith(key))

def run(model, weights):
    model.update_weights(weights)
    model.generate([1, 2, 3], 2)

options = {"threads": 1, "max_context": 64, "max_sequences": 1, "poison_cache": True}
large, small = (load_file(folder + "/model.safetensors") for folder in sys.argv[1:])
turned = {name: numpy.asfortranarray(array) for name, array in large.items()}
used = {"largest": max(array.nbytes for array in large.values())}
with ferrule.load(sys.argv[2], "cpu", **options) as model:
    asleep = []
    for cycle in range(100):
        model.sleep(1 + cycle % 2)
        asleep.append(status("VmRSS"))
        model.wake()
        run(model, small)
    used["growth"] = asleep[-1] - asleep[9]
unloaded = status("VmRSS")
with ferrule.load(sys.argv[1], "cpu", **options) as model:
    used["held"] = sum(model.description["memory"][key] for key in ("weight", "cache"))
    model.generate([1, 2, 3], 2)
    model.sleep(1)
    used["left at level 1"] = status("VmRSS") - unloaded
    model.wake()
    run(model, large)
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    awake = status("VmRSS")
    run(model, turned)
    used["update"] = status("VmHWM") - awake
    model.sleep(2)
    used["left at level 2"] = status("VmRSS") - unloaded
print(json.dumps(used))
"""


def test_the_memory_of_the_weights(tmp_path):
    """In a process of its own, where nothing else changes the resident set."""
    large = SIZES | {"hidden_size": 256, "intermediate_size": 4096, "num_hidden_layers": 4}
    for name, sizes in [("large", large), ("small", SIZES)]:
        oracle.random_model("llama", **sizes).save_pretrained(tmp_path / name)
    command = [sys.executable, "-c", MEMORY_USE, tmp_path / "large", tmp_path / "small"]
    used = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    print(used)
    assert max(used["left at level 1"], used["left at level 2"]) < 0.01 * used["held"]
    assert used["growth"] < 90 * mmap.PAGESIZE  # under a page a cycle: Python's heap still settles
    assert round(used["update"] / used["largest"]) == 1  # the copy that turns one tensor


FAILING_WAKE = """
import resource, sys, ferrule
with ferrule.load(sys.argv[1], "cpu", cache_tokens=1 << 21, max_context=2048, threads=1,
                  max_sequences=1024) as model:
    before = model.logits([1, 2, 3])
    model.sleep(2)
    used = next(int(x.split()[1]) for x in open("/proc/self/status") if x.startswith("VmData"))
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (1024 * used + (1 << 26), limits[1]))
    try:
        model.wake()
    except ferrule.Error as error:
        print(error, model.statistics()["weights_asleep"])
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    model.wake()
    model.reload()
    assert (model.logits([1, 2, 3]) == before).all()
"""


def test_a_failed_wake_can_be_repeated(checkpoints):
    command = [sys.executable, "-c", FAILING_WAKE, checkpoints("llama")[0]]
    printed = subprocess.run(command, text=True, stdout=subprocess.PIPE, check=True).stdout
    assert printed.startswith("cannot commit") and printed.endswith("True\n")
