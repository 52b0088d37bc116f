"""The JSON files of the smallest model of each kind, for tests that read them many times over."""

import json

from tokenizer_files import (
    BYTE_DECODERS,
    added,
    byte_level,
    metaspace,
    replace,
    sequence,
    specials,
    split,
    step,
    strip,
    template,
    word_regex,
)

VOCABULARY, WIDTH = 32, 32
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENCODER = {key: DECODER[key] for key in [*DECODER][:5]} | {"max_position_embeddings": 64}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWS = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 4,
}
DELTANET = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
}


def rope(kind, **settings):
    common = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
    return {"rope_parameters": {"rope_type": kind} | common | settings}


CHANGES = {
    "llama": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0),
    "mistral": rope("linear") | {"sliding_window": 4},
    "qwen2": WINDOWS | {"use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": rope("yarn", beta_fast=32, beta_slow=1),
    "phi3": rope("longrope", short_factor=[1.0] * 8, long_factor=[2.0] * 8),
    "gemma2": WINDOWS | {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0},
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 9, "rope_local_base_freq": 700.0},
    "gemma4_text": WINDOWS
    | EXPERTS
    | {
        "num_hidden_layers": 4,
        "layer_types": WINDOWS["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCABULARY,
        "enable_moe_block": True,
        "num_experts": 3,
        "top_k_experts": 2,
    },
    "granitemoehybrid": {
        "num_hidden_layers": 2,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 3,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 32,
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "mamba_d_state": 16,
        "residual_multiplier": 0.5,
    },
    "granite_switch": {
        "num_hidden_layers": 3,
        "switch_type": "multi",
        "num_adapters": 2,
        "adapter_names": ["one", "other"],
        "adapter_token_ids": [14, 15],
        "adapter_substitute_token_ids": [0, 0],
        "adapter_ranks": [4, 4],
        "max_lora_rank": 4,
        "dual_stream": True,
        "cross_stream_rank": 4,
    },
    "nemotron_h": EXPERTS
    | {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M*E-",
        "mamba_num_heads": 2,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "n_routed_experts": 3,
        "moe_shared_expert_intermediate_size": 32,
        "time_step_limit": [0.0, float("inf")],
    },
    "deepseek_v3": EXPERTS
    | {
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "first_k_dense_replace": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 16,
        "v_head_dim": 8,
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 1,
        "n_shared_experts": 1,
    },
    "qwen3_5_text": DELTANET,
    "qwen3_5_moe_text": DELTANET
    | EXPERTS
    | {"num_experts": 3, "shared_expert_intermediate_size": 32},
}
DECODERS = {kind: {"model_type": kind} | DECODER | more for kind, more in CHANGES.items()}
ENCODERS = {kind: {"model_type": kind} | ENCODER for kind in ("bert", "xlm-roberta", "mpnet")}
ENCODERS["distilbert"] = ENCODERS["bert"] | {"model_type": "distilbert", "dim": WIDTH}
ENCODERS["distilbert"] |= {"hidden_dim": 32, "n_layers": 1, "n_heads": 2}

GENERATION = {"do_sample": True, "temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.01}
GENERATION |= {"repetition_penalty": 1.1, "eos_token_id": [2, 3], "suppress_tokens": [0]}

PIPELINE = {
    "modules.json": [
        {"idx": i, "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(
            [
                ("", "Transformer"),
                ("1_Pooling", "Pooling"),
                ("2_Dense", "Dense"),
                ("3", "Normalize"),
            ]
        )
    ],
    "1_Pooling/config.json": {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True},
    "2_Dense/config.json": {
        "in_features": WIDTH,
        "out_features": 16,
        "bias": True,
        "activation_function": "torch.nn.modules.activation.Tanh",
    },
    "sentence_bert_config.json": {"max_seq_length": 12, "do_lower_case": True},
    "config_sentence_transformers.json": {"prompts": {"a": "b "}, "default_prompt_name": "a"},
    "tokenizer_config.json": {"tokenizer_class": "BertTokenizer", "model_max_length": 16},
}

LORA = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
LORA |= {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"^model.layers.0.*": 8}}

WORDS = [
    "<unk>",
    "<s>",
    "</s>",
    "a",
    "b",
    "ab",
    "▁",
    "▁ab",
    "e",
    "é",
    "<0xC3>",
    "<0xA9>",
    "Ġ",
    "##b",
]
IDS = {word: i for i, word in enumerate(WORDS)}
ADDED = [*specials("<unk>", "<s>"), added("ab!", "normalized", "lstrip", "rstrip", "single_word")]
FRAMING = {"cls": ["<s>", 1], "sep": ["</s>", 2]}
TOKENIZERS = {
    "sentencepiece": {
        "added_tokens": ADDED,
        "normalizer": sequence("normalizers", step("Prepend", prepend="▁"), replace(" ", "▁")),
        "model": step("BPE", vocab=IDS, merges=[["a", "b"], ["▁", "ab"]], unk_token="<unk>")
        | {"byte_fallback": True, "fuse_unk": True},
        "post_processor": template([1]),
        "decoder": sequence("decoders", *BYTE_DECODERS, strip(" ", 1, 0)),
    },
    "bytes": {
        "added_tokens": ADDED,
        "normalizer": step("NFC"),
        "pre_tokenizer": sequence(
            "pretokenizers",
            split(word_regex(r"\p{N}{1,3}")),
            step("Digits", individual_digits=True),
            byte_level(True, True),
        ),
        "model": step("BPE", vocab=IDS, merges=["a b"], ignore_merges=True),
        "post_processor": sequence(
            "processors", byte_level(), step("RobertaProcessing", **FRAMING)
        ),
        "decoder": byte_level(),
    },
    "wordpiece": {
        "normalizer": step("BertNormalizer", clean_text=True, handle_chinese_chars=True)
        | {"lowercase": True, "strip_accents": None},
        "pre_tokenizer": step("BertPreTokenizer"),
        "model": step("WordPiece", vocab=IDS, unk_token="<unk>", continuing_subword_prefix="##")
        | {"max_input_chars_per_word": 9},
        "post_processor": step("BertProcessing", **FRAMING),
        "decoder": step("WordPiece", prefix="##", cleanup=True),
    },
    "unigram": {
        "normalizer": sequence(
            "normalizers",
            *map(step, ["Nmt", "NFKD", "Lowercase", "StripAccents"]),
            step("Strip", strip_left=True, strip_right=True),
            replace(" {2,}", " ", "Regex"),
        ),
        "pre_tokenizer": sequence(
            "pretokenizers",
            *map(step, ["WhitespaceSplit", "Punctuation", "Whitespace"]),
            step("CharDelimiterSplit", delimiter="e"),
            metaspace("first", True),
        ),
        "model": step("Unigram", vocab=[[word, -len(word) / 2] for word in WORDS], unk_id=0)
        | {"byte_fallback": True},
        "decoder": metaspace("first"),
    },
}


def write(folder, files):
    """`files` maps each relative path to its content."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


# From a model's folder: where its links may lead.
LINKED_PLACES = {
    "inside": "store/{}",
    "a repository's blobs": "../hub/models--a--b/blobs/{}",
    "shared blobs": "../hub/blobs/0f/{:064x}",
}


def move_and_link(path, place):
    place.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(path.rename(place))
