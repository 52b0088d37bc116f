import json

import pytest

from server_process import serving


@pytest.fixture(scope="session")
def quick(smollm2, tmp_path_factory):
    """SmolLM2's tokenizer and template on a tiny shape with a long context, for --dummy-weights."""
    folder = tmp_path_factory.mktemp("quick")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(smollm2 / name)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1 << 18,
    }
    config = json.loads((smollm2 / "config.json").read_text()) | sizes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def server(smollm2):
    with serving(smollm2, "--threads", 1) as client:
        yield client
