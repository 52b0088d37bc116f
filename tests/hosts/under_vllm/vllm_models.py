"""The models that run under vLLM. An entry in MODELS joins every scheduling test."""

import pytest

import vllm_adapters
from host_models import Model, built, probe, published, renamed_gpt2, tiny


def gemma(variant):
    def make(_, folder):
        import gemma_models

        return gemma_models.save(variant, folder)

    return Model(make)


# Shorter than would fill a page, so that short prompts cross several.
SHORT_BLOCKS = {"mamba_block_size": 16}

MODELS = {
    "smollm2": published("smollm2"),
    "gpt2": published("gpt2"),
    "renamed-gpt2": Model(renamed_gpt2, downloads=True),
    "tiny": tiny("llama"),
    "windows": tiny("qwen2", use_sliding_window=True, sliding_window=21, max_window_layers=1),
    "gemma-e2b": gemma("e2b"),
    "gemma-26b": gemma("26b"),
    "switch": Model(vllm_adapters.switch(shadow=False)),
    "shadow-residual": Model(vllm_adapters.switch(shadow=True)),
    "nemotron-h": built("hybrid_models", "random_nemotron", SHORT_BLOCKS),
    "no-attention": built(
        "hybrid_models", "random_nemotron", SHORT_BLOCKS, hybrid_override_pattern="M-M"
    ),
    "qwen3.5": built("qwen3_5_models", "random_dense", SHORT_BLOCKS),
    "deepseek-v3": built("deepseek_models", "random_model"),
    "merged-groups": Model(probe()),
    "overridden-groups": Model(probe(block_size=8, cache_dtype=2), arguments={"block_size": None}),
}


def on_each_device():
    """Parameters for (name, device)."""
    for name, model in MODELS.items():
        yield pytest.param(name, "cpu")
        if not model.downloads:
            yield pytest.param(name, "cuda", marks=pytest.mark.cuda)


def described(llm):
    return llm.collective_rpc("describe_ferrule")[0]
