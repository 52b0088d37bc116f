"""PEFT folders and Granite Switch checkpoints, made without PEFT, which vLLM does not need."""

import json
import re
import subprocess
import zlib

MARKERS = ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|unused_1|>"]
TEMPLATE = """{%- for message in messages %}
{{- '<|start_of_role|>' + message.role + '<|end_of_role|>' + message.content + '<|end_of_text|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_of_role|>assistant<|end_of_role|>' }}{% endif %}"""
INVOCATION = "<guardian>"
SHADOWS = [f"shadow-{i}" for i in range(12)]


def save_adapter(base, folder, seed=None, rank=4, shadow=False, **options):
    """On the linear layers of the checkpoint in `base`. The default seed is the folder's name."""
    import safetensors.torch
    import torch

    weights = safetensors.torch.load_file(base / "model.safetensors")
    targets = ["q", "o", "gate", "up", "down"] + ([] if shadow else ["k", "v"])
    targets = [f"{name}_proj" for name in targets]
    shapes = {name.removesuffix(".weight"): each.shape for name, each in weights.items()}
    shapes = {name: shape for name, shape in shapes.items() if name.split(".")[-1] in targets}
    if shadow:
        targets.append("cross_stream")
        options["last_context_token"] = "<|end_of_role|>"
        for name, (hidden, _) in [*shapes.items()]:
            if layer := re.match(r"(.*)self_attn.o_proj", name):
                shapes[layer[1] + "cross_stream"] = hidden, hidden
    generator = torch.Generator().manual_seed(zlib.crc32(str(seed or folder.name).encode()))
    tensors = {
        f"base_model.model.{name}.lora_{matrix}.weight": (
            torch.randn(shape, generator=generator) * (4 * shape[1]) ** -0.5
        )
        for name, (outputs, inputs) in shapes.items()
        for matrix, shape in [("A", (rank, inputs)), ("B", (outputs, rank))]
    }
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | options))
    # Over the old bytes, as some trainers do.
    (folder / "adapter_model.safetensors").write_bytes(safetensors.torch.save(tensors))
    return folder


def save_granite(folder):
    """With a token for each byte. Returns its tokenizer."""
    import tokenizers
    import transformers

    import oracle

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(MARKERS)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=MARKERS[0], chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 128, "intermediate_size": 96}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"max_position_embeddings": 8192, "attention_multiplier": 0.25}
    sizes |= {"embedding_multiplier": 6.0, "bos_token_id": 256, "eos_token_id": 256}
    oracle.random_model("granite", **sizes).bfloat16().save_pretrained(folder)
    return tokenizer


def switch(shadow):
    """Makes one with SHADOWS, or else the LoRA "cite" and the aLoRA "guard", beside its "base"."""

    def make(request, root):
        base = root / "base"
        invocation = save_granite(base).encode(INVOCATION)
        if shadow:
            adapters = [save_adapter(base, root / name, shadow=True) for name in SHADOWS]
        else:
            guard = save_adapter(base, root / "guard", rank=8, alora_invocation_tokens=invocation)
            adapters = [save_adapter(base, root / "cite"), guard]
        command = [request.getfixturevalue("build_dir") / "bin" / "ferrule", "compose", base]
        flags = ["--base-reset-token", "--enable-audio", "--asr-model", "openai/whisper-tiny"]
        subprocess.run([*command, *adapters, *flags, "--output", root / "switch"], check=True)
        return root / "switch"

    return make
