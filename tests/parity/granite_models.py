"""Tiny random Granite bases, PEFT folders for them, and granite-switch's composition of the two."""

import copy
import functools
import json
import zlib
from unittest import mock

import granite_switch.hf  # noqa: F401  (registers its model with transformers)
import peft
import safetensors.torch
import tokenizers
import torch
import transformers
from granite_switch.composer import GraniteSwitchComposer, compose_granite_switch
from granite_switch.hf.switch.codes import code_generator

from edits import edit_json
from oracle import random_model

# Constant tables, which would take seconds again for each model.
code_generator.GaloisRing = functools.cache(code_generator.GaloisRing)

# The tokenizer holds the 256 bytes, then these.
MERGES = [("#", "#"), ("##", "#"), ("Ġ", "<"), ("e", "r"), ("a", "s")]
SPECIAL = ["<|pad|>", "<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|im_start|>"]
SPECIAL += ["<|im_end|>", "<think>", "</think>", "<|unused_1|>", "<|unused_2|>", "<|unk|>"]
VOCABULARY = 256 + len(MERGES) + len(SPECIAL)
SPECIAL_IDS = {text: VOCABULARY - len(SPECIAL) + i for i, text in enumerate(SPECIAL)}

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.6,
    "logits_scaling": 3.0,
    "pad_token_id": SPECIAL_IDS["<|pad|>"],
    "bos_token_id": SPECIAL_IDS["<|end_of_text|>"],
    "eos_token_id": SPECIAL_IDS["<|end_of_text|>"],
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64}
HYBRID = {"shared_intermediate_size": 160, "position_embedding_type": "rope"}
KINDS = {
    "dense": ("granite", {"tie_word_embeddings": True}),
    "moe": ("granitemoe", EXPERTS | {"tie_word_embeddings": False}),
    "shared": ("granitemoehybrid", EXPERTS | HYBRID | {"tie_word_embeddings": True}),
}


def random_base(kind, **changes):
    """A float32 model of one of KINDS, with weights that bfloat16 holds."""
    model_type, settings = KINDS[kind]
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}}
    settings = COMMON | rope | settings | changes
    if model_type == "granitemoehybrid":
        settings.setdefault("layer_types", ["attention"] * settings["num_hidden_layers"])
    model = random_model(model_type, **settings)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 3:
                weight.copy_(weight.normal_(0, weight.shape[2] ** -0.5).bfloat16())
    return model


def save_tokenizer(folder, template):
    """A byte-level tokenizer of VOCABULARY tokens, with the markers of Granite's templates."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = alphabet + ["".join(pair) for pair in MERGES]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, MERGES))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token="<|end_of_text|>",
        pad_token="<|pad|>",
        chat_template=template,
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def linear_names(base):
    """The last part of the name of each linear layer that an adapter can target."""
    return {
        name.rsplit(".", 1)[1]
        for name, module in base.named_modules()
        if isinstance(module, torch.nn.Linear) and ".layers." in name and "_moe." not in name
    }


def save_adapter(base, folder, rank=4, cross_rank=None, **options):
    """Saves a PEFT LoRA for any transformers model, on all its linear layers unless `options` for
    LoraConfig say otherwise. The folder's name seeds the weights, which bfloat16 holds. With
    `cross_rank` it is a Shadow Residual, whose cross_stream PEFT does not know."""
    generator = torch.Generator().manual_seed(zlib.crc32(folder.name.encode()))

    def draw(matrix, rows, columns):
        gain = columns**-0.5 * (1 if matrix == "A" else 0.25)
        return (torch.randn(rows, columns, generator=generator) * gain).bfloat16().float()

    targets = linear_names(base) - ({"k_proj", "v_proj"} if cross_rank else set())
    defaults = {"lora_alpha": 2 * rank, "target_modules": sorted(targets), "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=rank, **defaults | options))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            for matrix in "AB":
                if name.endswith(f".lora_{matrix}.default.weight"):
                    weight.copy_(draw(matrix, *weight.shape))
    model.save_pretrained(folder, save_embedding_layers=False)
    if cross_rank:
        hidden = base.config.hidden_size
        with_tensors = {
            f"base_model.model.model.layers.{i}.cross_stream.lora_{m}.weight": draw(m, *shape)
            for i in range(base.config.num_hidden_layers)
            for m, shape in [("A", (cross_rank, hidden)), ("B", (hidden, cross_rank))]
        }
        edit_tensors(folder / "adapter_model.safetensors", with_tensors)
        config = model.peft_config["default"]
        edit_json(
            folder / "adapter_config.json",
            target_modules=sorted({*config.target_modules, "cross_stream"}),
            rank_pattern=config.rank_pattern | {"cross_stream": cross_rank},
            last_context_token="<|end_of_role|>",
        )
    return folder


def edit_tensors(path, changes):
    """None removes a tensor."""
    tensors = safetensors.torch.load(path.read_bytes()) | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    safetensors.torch.save_file(kept, path, metadata={"format": "pt"})


def compose_upstream(base_folder, adapters, output, controls, substitutes):
    """Saves upstream's composition, each adapter named after its folder. It needs no tokenizer and
    adds no token, so `controls` are ids of the base: one for each adapter, perhaps after one that
    returns to the base."""
    model = GraniteSwitchComposer.from_base_and_adapters(
        str(base_folder),
        [str(folder) for folder in adapters],
        list(controls),
        list(substitutes),
        [folder.name for folder in adapters],
    )
    model.save_pretrained(output)
    return output


def compose_upstream_with_tokenizer(base_folder, adapters, output, *flags):
    """Runs upstream's command, which adds the control tokens and patches the chat template."""
    listing = {}
    for folder in adapters:
        config = json.loads((folder / "adapter_config.json").read_text())
        kind = "alora" if config.get("alora_invocation_tokens") else "lora"
        listing[folder.name] = {"path": str(folder), "type": kind}
    manifest = output.with_name(f"{output.name}.yaml")
    manifest.write_text(json.dumps(listing))
    words = ["--base-model", base_folder, "--adapters", manifest, "--output", output, *flags]
    with mock.patch("sys.argv", ["compose", "--create-ioyaml", *map(str, words)]):
        assert compose_granite_switch.main() == 0
    return output
