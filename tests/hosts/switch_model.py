"""A tiny Granite Switch with audio, as upstream composes it from granite-4.0-350m's own tokenizer
and chat template."""

import json
import os
import shutil

import huggingface_hub
import transformers

from granite_models import compose_upstream_with_tokenizer, random_base, save_adapter

INVOCATIONS = {"guard": "<guardian>", "answer": "<|start_of_role|>assistant<|end_of_role|>"}


def compose(root):
    """Its adapters are the LoRA "cite", and an aLoRA for each of INVOCATIONS."""
    files = ["config.json", "tokenizer*", "special_tokens_map.json", "chat_template.jinja"]
    source = huggingface_hub.snapshot_download("ibm-granite/granite-4.0-350m", allow_patterns=files)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.eos_token_id)
    base = random_base(
        "dense", vocab_size=len(tokenizer), hidden_size=64, num_hidden_layers=2, **ends
    )
    base.save_pretrained(root / "base")
    tokenizer.save_pretrained(root / "base")
    adapters = [save_adapter(base, root / "cite")]
    for name, text in INVOCATIONS.items():
        ids = tokenizer.encode(text, add_special_tokens=False)
        adapters.append(save_adapter(base, root / name, alora_invocation_tokens=ids))
    flags = ["--enable-audio", "--asr-model", "openai/whisper-tiny"]
    return compose_upstream_with_tokenizer(root / "base", adapters, root / "composed", *flags)


def variant(folder, target, without=(), **config):
    """Hard links to the folder's files but those in `without`, with these changes to its config."""
    left_out = shutil.ignore_patterns(*without, "config.json")
    shutil.copytree(folder, target, ignore=left_out, copy_function=os.link, dirs_exist_ok=True)
    changed = json.loads((folder / "config.json").read_text()) | config
    (target / "config.json").write_text(json.dumps(changed))
    return target
