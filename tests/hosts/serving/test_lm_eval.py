"""lm-eval's local-completions client, against the scores of the engine API."""

import json

import pytest

from server_process import GREEDY

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a banana"], "label": 0},
    {"text": "one, two, three,", "choices": ["purple", "four"], "label": 1},
    {"text": "The opposite of hot is", "choices": ["cold", "東京"], "label": 0},
]


def local_task(name, path, **settings):
    data = {"data_files": {"test": str(path)}, "cache_dir": str(path.parent)}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    return common | {"task": name, "doc_to_text": "text", **settings}


def test_a_local_task(server, model, smollm2, tmp_path, monkeypatch):
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    # Otherwise it tells its makers of each data set that it loads.
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    path = tmp_path / "questions.jsonl"
    path.write_text("\n".join(map(json.dumps, QUESTIONS)))
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "choices"}
    writing = {"output_type": "generate_until", "doc_to_target": " {{choices[label]}}"}
    writing["generation_kwargs"] = {"until": [",", "."], "max_gen_toks": 6}
    arguments = {
        "model": "m",
        "base_url": f"{server.url}/v1/completions",
        "tokenizer": str(smollm2),
    }
    report = lm_eval.simple_evaluate(
        "local-completions",
        arguments | {"tokenizer_backend": "huggingface", "max_retries": 1},
        tasks=[
            local_task("choose", path, doc_to_target="label", **choosing),
            local_task("write", path, **writing),
        ],
        task_manager=TaskManager(include_defaults=False),
        batch_size=2,
        bootstrap_iters=0,
    )
    assert report["results"]["choose"]["acc,none"] == 1
    samples = [report["samples"][name] for name in ("choose", "write")]
    for question, chosen, written in zip(QUESTIONS, *samples, strict=True):
        start = len(model.tokenize(question["text"]))
        for choice, told in zip(question["choices"], chosen["filtered_resps"], strict=True):
            ids = model.tokenize(f"{question['text']} {choice}")
            scores = model.generate(ids, 0, prompt_logprobs=1).prompt_logprobs
            rest = list(zip(ids, scores, strict=True))[start:]
            is_greedy = all(each[token] == max(each.values()) for token, each in rest)
            assert told == (sum(each[token] for token, each in rest), is_greedy)
        expected = model.generate(question["text"], 6, stop=[",", "."], **GREEDY)
        assert written["filtered_resps"] == [expected.text]
