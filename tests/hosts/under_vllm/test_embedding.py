"""Embedding models give the vectors of Ferrule's own embedder."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import ferrule
from test_server import serve

vllm = pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")
openai = pytest.importorskip("openai")

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["", "The cat sat.", "Où est 東京? 🙂", "A text of some dozens of tokens, to cut up. " * 9]


def save_decoder(folder, tokenizer_folder, mode, normalises):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(
        vocab_size=49152, max_position_embeddings=256, **sizes, **heads
    )
    torch.manual_seed(0)
    transformers.Qwen3Model(config).save_pretrained(folder)
    shutil.copy(tokenizer_folder / "tokenizer.json", folder)
    stages = [("", "Transformer"), ("1", "Pooling"), *[("2", "Normalize")] * normalises]
    listed = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in stages
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1").mkdir()
    (folder / "1" / "config.json").write_text(json.dumps({"pooling_mode": mode}))
    return folder


def embed(llm, prompts, **params):
    inputs = [{"prompt_token_ids": ids} for ids in prompts]
    results = llm.embed(inputs, pooling_params=vllm.PoolingParams(**params), use_tqdm=False)
    return np.float32([result.outputs.embedding for result in results]), results


def test_the_server(build_dir, tmp_path):
    with (
        ferrule.load(MINILM, "cpu") as model,
        serve(MINILM, build_dir, tmp_path / "log", "--max-model-len=256") as client,
    ):

        def served(texts, **options):
            reply = client.embeddings.create(model="model", input=texts, **options)
            return np.float32([each.embedding for each in reply.data])

        assert np.array_equal(served(TEXTS), model.embed(TEXTS))
        shorter = model.embed(TEXTS, dimensions=16)
        np.testing.assert_allclose(served(TEXTS, dimensions=16), shorter, atol=1e-7)
        too_long = [TEXTS[-1] * 5]
        cut = served(too_long, extra_body={"truncate_prompt_tokens": 256})
        assert np.array_equal(cut, model.embed(too_long))
        for texts, options in [
            (too_long, {}),
            ([[1, 10**6]], {}),
            (TEXTS, {"dimensions": 385}),
            (TEXTS, {"extra_body": {"use_activation": False}}),
        ]:
            with pytest.raises(openai.BadRequestError):
                served(texts, **options)
        assert np.array_equal(served(TEXTS[1]), model.embed(TEXTS[1:2]))


def test_a_decoder_in_chunks_and_after_prefix_hits(start, smollm2, tmp_path):
    folder = save_decoder(tmp_path, smollm2, "lasttoken", normalises=True)
    llm = start(folder, skip_tokenizer_init=False, max_num_batched_tokens=32, max_num_seqs=4)
    with ferrule.load(folder, "cpu") as model:
        prompts, expected = list(map(model.tokenize, TEXTS[1:])), model.embed(TEXTS[1:])
    for is_repeat in (False, True):
        vectors, results = embed(llm, prompts)
        assert np.array_equal(vectors, expected)
        assert (results[-1].num_cached_tokens > 32) == is_repeat


def test_a_decoder_that_is_preempted(start, smollm2, tmp_path):
    folder = save_decoder(tmp_path, smollm2, "lasttoken", normalises=True)
    crowded = {"num_gpu_blocks_override": 18, "long_prefill_token_threshold": 16}
    llm = start(folder, skip_tokenizer_init=False, disable_log_stats=False, **crowded)
    texts = [f"{i}: {TEXTS[-1]}" for i in range(5)]
    with ferrule.load(folder, "cpu") as model:
        assert np.array_equal(embed(llm, list(map(model.tokenize, texts)))[0], model.embed(texts))
    assert sum(each.value for each in llm.get_metrics() if each.name == "vllm:num_preemptions") > 0


def test_a_decoder_that_pools_every_token_and_does_not_normalise(start, smollm2, tmp_path):
    folder = save_decoder(tmp_path, smollm2, "weightedmean", normalises=False)
    llm = start(folder, skip_tokenizer_init=False)
    with ferrule.load(folder, "cpu") as model:
        prompts, expected = list(map(model.tokenize, TEXTS[1:])), model.embed(TEXTS[1:])
    assert np.array_equal(embed(llm, prompts * 2)[0], np.tile(expected, (2, 1)))
    unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(embed(llm, prompts, use_activation=True)[0], unit, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ({"enable_chunked_prefill": True}, "--enable-chunked-prefill"),
        ({"enable_prefix_caching": True}, "--enable-prefix-caching"),
        ({"pooler_config": {"pooling_type": "CLS"}}, "--pooler-config"),
    ],
)
def test_flags_that_would_change_the_vectors(start, smollm2, tmp_path, arguments, flag):
    if "pooler_config" in arguments:
        arguments = {"pooler_config": vllm.config.PoolerConfig(**arguments["pooler_config"])}
    with pytest.raises(Exception, match=flag):
        start(save_decoder(tmp_path, smollm2, "mean", normalises=True), **arguments)
