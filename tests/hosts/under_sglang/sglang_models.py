"""The models that run under SGLang, and some that must not."""

from pathlib import Path

from host_models import Model, built, probe, published, renamed_gpt2, tiny


def shape(name):
    """A config without weights."""
    return Model(lambda *_: Path(__file__).parents[2] / "bench" / "shapes" / name)


# An entry here joins the test of batches, retraction, chunks and prefix hits.
RUNNING = {
    "smollm2": published("smollm2"),
    "gpt2": published("gpt2"),
    "tiny": tiny("llama"),
    "deepseek-v3": built("deepseek_models", "random_model"),
    "two-groups": Model(probe()),
    "fixed-pages": Model(probe(block_size=8, cache_dtype=2)),
}

MODELS = RUNNING | {
    "renamed-gpt2": Model(renamed_gpt2, downloads=True),
    "placeholders": built(
        "qwen3_5_models", "random_dense", layer_types=["full_attention"] * 4, image_token_id=7
    ),
    "windows": tiny("qwen2", use_sliding_window=True, sliding_window=21, max_window_layers=1),
    "nemotron-h": built("hybrid_models", "random_nemotron"),
    "switch": shape("small-shadow-residual"),
    "bert": shape("all-minilm-l6"),
}
