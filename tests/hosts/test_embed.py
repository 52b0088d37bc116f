"""`ferrule embed`, `Model.embed`, and fetching an embedding model."""

import concurrent.futures
import contextlib
import functools
import json
import os
import pty
import select
import shutil
import signal
import time

import numpy as np
import pytest

import embedding_models
import ferrule
from embedding_models import LIMIT, WIDTH
from fake_hub import FakeHub

LINES = ["The first line.", "", "  Où est 東京? 🙂 ", "Far too long. " * 200, "", "last"]
CPU = ("--device", "cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    saved = tmp_path_factory.mktemp("embedding")
    return embedding_models.save_embeddinggemma(saved, safetensors=False)


@pytest.fixture(scope="module")
def embedder(folder):
    with ferrule.load(folder, "cpu") as loaded:
        yield loaded


def rows(output):
    return np.array([json.loads(line) for line in output.splitlines()], np.float32)


def test_texts_as_arguments(cli, folder, embedder):
    flags = ["--prompt-name", "query", "--dimensions", 5]
    done = cli.run("embed", folder, *CPU, *flags, "--", *LINES[:3])
    assert np.array_equal(rows(done.stdout), embedder.embed(LINES[:3], "query", 5))
    assert done.stderr == ""
    told = cli.json("embed", folder, LINES[3], "--prompt", "Hé: ", *CPU)
    assert (told["tokens"], told["truncated"]) == (LIMIT, True)
    assert np.array_equal(np.float32(told["embedding"]), embedder.embed("Hé: " + LINES[3]))


@pytest.mark.parametrize("start", ["", "\ufeff"], ids=["plain", "mark"])
@pytest.mark.parametrize(("between", "end"), [("\n", "\n"), ("\r\n", "\r\n"), ("\n", "")])
def test_each_line_gives_a_row(cli, folder, embedder, start, between, end):
    done = cli.run("embed", folder, *CPU, stdin=(start + between.join(LINES) + end).encode())
    assert np.array_equal(rows(done.stdout), embedder.embed(LINES))
    assert done.stderr == f"ferrule: embedded 6 texts; 1 truncated to {LIMIT} tokens\n"


def test_json_lines(cli, folder, embedder, tmp_path):
    texts = ["two\nlines", "a NUL \0 within", "🙂", ""]
    path, output = tmp_path / "texts.JSONL", tmp_path / "vectors.jsonl"
    entries = [texts[0], *({"id": 1, "text": text, "body": text[::-1]} for text in texts[1:])]
    path.write_text("\ufeff" + "\r\n \n".join(map(json.dumps, entries)))
    assert cli.output("embed", folder, "--input", path, "--output", output, *CPU) == ""
    assert np.array_equal(rows(output.read_text()), embedder.embed(texts))
    others = cli.output("embed", folder, "--field", "body", *CPU, stdin=path.read_bytes())
    assert np.array_equal(rows(others), embedder.embed(texts[:1] + [t[::-1] for t in texts[1:]]))
    assert len(rows(cli.output("embed", folder, "--input", path, "--format", "text", *CPU))) == 7


@pytest.mark.parametrize("count", [0, 9000])
def test_an_array_of_any_size(cli, folder, embedder, tmp_path, count):
    texts = [str(i % 50) for i in range(count)]
    lines = "".join(text + "\n" for text in texts).encode()
    cli.output("embed", folder, "--output", tmp_path / "out.npy", *CPU, stdin=lines)
    expected = np.tile(embedder.embed(texts[:50]), (count // 50 or 1, 1))
    assert np.array_equal(np.load(tmp_path / "out.npy"), expected)
    assert expected.shape == (count, WIDTH)


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (b"a\n" * 9000 + b"caf\xe9\n", [], "line 9001: the text is not UTF-8"),
        ("a\nb\n".encode("utf-16"), [], "line 1: there is a NUL byte, as in UTF-16"),
        (b"a\rb\r", [], "CR alone"),
        (b'"a"\n\n{"text": 1}', ["--format", "jsonl"], "line 3: expected a string"),
        (b'"a"\n"b" "c"\n', ["--format", "jsonl"], "line 2: this is not one JSON value"),
        (b'{"text":\n"a"}', ["--format", "jsonl"], "line 1: this is not one JSON value"),
        (b'"a"\n"cut \\ud83d"', ["--format", "jsonl"], "line 2: the text is not UTF-8"),
        (b'"\\ud8', ["--format", "jsonl"], "line 1: this is not one JSON value"),
    ],
    ids=range(8),
)
def test_bad_input_is_named_and_spares_the_old_output(cli, folder, tmp_path, data, flags, message):
    output = tmp_path / "out.npy"
    output.write_text("old")
    assert message in cli.failure("embed", folder, "--output", output, *flags, *CPU, stdin=data)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_only_the_old_output(cli, folder, tmp_path, stop):
    output = tmp_path / "out.npy"
    output.write_text("old")
    restore = functools.partial(signal.signal, stop, signal.SIG_DFL)  # a shell may ignore it
    with cli.start("embed", folder, "--output", output, *CPU, preexec_fn=restore) as process:
        while process.poll() is None and len(list(tmp_path.iterdir())) == 1:
            time.sleep(0.01)
        process.send_signal(stop)
        assert process.wait(60) == -stop
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_an_old_output_keeps_its_link_and_its_permissions(cli, folder, tmp_path):
    file, link = tmp_path / "file", tmp_path / "link.npy"
    file.write_text("old")
    file.chmod(0o600)
    link.symlink_to(file.name)
    cli.failure("embed", folder, "--output", link, *CPU, stdin=b"\xff")
    assert file.read_bytes() == b"old"
    cli.output("embed", folder, "a", "--output", link, *CPU)
    assert (np.load(file).shape, file.stat().st_mode & 0o777) == ((1, WIDTH), 0o600)
    with file.open("w+") as held:
        cli.output("embed", folder, "a", "--output", "/dev/stdout", *CPU, stdout=held)
        assert rows(held.read()).shape == (1, WIDTH)


def test_json_escapes_and_other_fields(cli, folder, embedder):
    texts = ["\U0002da00", "\U00010000\U0010ffff", r"\ud83d\ude42", "\\🙂"]
    others = {"broken": "\ud800", "deep": json.loads("[" * 40 + "]" * 40)}
    lines = "\n".join(json.dumps({"text": text} | others) for text in texts)
    output = cli.output("embed", folder, "--format", "jsonl", *CPU, stdin=lines.encode())
    assert np.array_equal(rows(output), embedder.embed(texts))


def test_a_pipe_that_waits_for_its_vectors_gets_them(cli, folder, embedder):
    with cli.start("embed", folder, *CPU, bufsize=0) as process:
        for texts in [["a"], ["b", "", "c"]]:
            process.stdin.write("".join(text + "\n" for text in texts).encode())
            for text in texts:
                assert select.select([process.stdout], [], [], 60)[0]
                assert np.array_equal(rows(process.stdout.readline()), embedder.embed([text]))


def test_bad_command_lines(cli, folder, config_only, tmp_path):
    path = tmp_path / "texts"
    path.write_text("a")
    for words, message in [
        (["a", "--input", path], "do not go with --input"),
        (["--input", path, "--output", path], "names the input file"),
        (["--format", "csv"], "--format takes"),
        (["a", "--dimensions", 0], "at least 1"),
        (["a", "--dimensions", WIDTH + 1], f"vectors have {WIDTH}"),
        (["a", "--prompt-name", "x"], "it has: query, document"),
        (["a", "--prompt", os.fsdecode(b"\xff")], "the prompt: the text is not UTF-8"),
        (["a", "--option", "cache_tokens=9"], "starts no engine"),
    ]:
        assert message in cli.failure("embed", folder, *words, *CPU, status=2)
    with path.open("a") as same:
        assert "is the input" in cli.failure(
            "embed", folder, "--input", path, stdout=same, status=2
        )
    assert "cannot read" in cli.failure("embed", folder, "--input", tmp_path, *CPU)
    assert "cannot write" in cli.failure("embed", folder, "a", "--output", "/dev/full", *CPU)
    assert "task=embed" in cli.failure("embed", config_only, "a", "--dummy-weights")
    assert "is an embedding model" in cli.failure("run", folder, "a", *CPU)


def test_a_terminal_gets_a_bar(cli, folder, tmp_path):
    path = tmp_path / "texts"
    path.write_text("a\nb\n")
    ours, theirs = pty.openpty()
    assert len(rows(cli.output("embed", folder, "--input", path, *CPU, stderr=theirs))) == 2
    assert b"100%" in os.read(ours, 1000)
    os.close(ours)
    os.close(theirs)


def test_inspect(cli, folder):
    shown = cli.output("inspect", folder)
    stages = "mean pooling, Dense to 96 (Identity), Dense to 48 (Identity), Normalize"
    assert f"{WIDTH} dimensions: {stages}" in shown
    assert 'query: "task: search | query: "' in shown
    assert "2_Dense.linear" in shown
    assert "cache group" not in shown
    assert "pooler        sentence-transformers" in cli.output("plugins")


def use_hub(cli, hub, home):
    kept = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    cli.environment = kept | {"HF_HOME": str(home), "HF_ENDPOINT": hub.url, "no_proxy": "127.0.0.1"}


@pytest.mark.parametrize("inner", ["", "0_Transformer"])
def test_a_download_has_the_listed_modules_and_no_others(cli, folder, embedder, tmp_path, inner):
    files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    modules = json.loads(files["modules.json"])
    modules[0]["path"] = inner
    files["modules.json"] = json.dumps(modules).encode()
    of_pipeline = ("modules.json", "config_sentence_transformers.json")
    for name in [name for name in files if "/" not in name and name not in of_pipeline]:
        files[os.path.join(inner, name)] = files.pop(name)
    unlisted = {"2_Dense_8/config.json": b"{}", "2_Dense_8/model.safetensors": b"x"}
    with contextlib.closing(FakeHub(files | unlisted)) as hub:
        use_hub(cli, hub, tmp_path)
        assert cli.json("inspect", hub.name)["embedding"]["dimensions"] == WIDTH
        assert not [name for name in hub.downloads() if name.endswith((".bin", ".safetensors"))]
        assert np.array_equal(rows(cli.output("embed", hub.name, "a", *CPU)), embedder.embed(["a"]))
        assert sorted(hub.downloads()) == sorted(files)


def test_a_download_does_not_hide_an_adapter(cli, folder, tmp_path):
    files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    with contextlib.closing(FakeHub(files | {"adapter_config.json": b"{}"})) as hub:
        use_hub(cli, hub, tmp_path)
        assert "PEFT adapter" in cli.failure("embed", hub.name, "a", *CPU)


def test_python_shapes_and_counts(folder):
    with ferrule.load(folder, "cpu") as model:
        assert model.embed([]).shape == (0, WIDTH)
        assert np.array_equal(model.embed(LINES[0]), model.embed(iter(LINES))[0])
        counts = model.statistics()
        assert (counts["texts"], counts["truncated_texts"]) == (7, 1)
        assert counts["rows"] == sum(min(len(model.tokenize(t)), LIMIT) for t in LINES[:1] + LINES)
    with pytest.raises(ferrule.Error, match="closed"):
        model.embed("a")


def test_python_threads_take_turns(embedder):
    expected = embedder.embed(LINES)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(each, expected) for each in pool.map(embedder.embed, [LINES] * 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.embed(["a", 3]), "text 1 must be a string"),
        (lambda m: m.embed(["\ud800"]), "text 0 is not UTF-8"),
        (lambda m: m.embed({"a"}), "texts must be a list of strings"),
        (lambda m: m.embed("a", dimensions=0), "dimensions 0 is out of range"),
        (lambda m: m.embed([], "other"), "no prompt named"),
        (lambda m: m.generate("a"), "can only embed"),
        (lambda m: m.logits([1]), "can only embed"),
        (lambda m: m.chat([{"role": "user", "content": "a"}]), "can only embed"),
    ],
)
def test_python_refusals(embedder, call, message):
    with pytest.raises(ferrule.Error, match=message):
        call(embedder)


def test_a_model_that_generates_says_how_to_embed(config_only):
    with (
        ferrule.load(config_only, "cpu", dummy_weights=True) as model,
        pytest.raises(ferrule.Error, match='task="embed"'),
    ):
        model.embed("a")


def test_a_token_past_the_vocabulary_names_its_text(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    embedding_models.edit(copy / "config.json", {"vocab_size": 3})
    with ferrule.load(copy, "cpu", dummy_weights=True) as model:
        with pytest.raises(ferrule.Error, match=r"text 5000: token id \d+ is out of range"):
            model.embed([""] * 5000 + ["word"])
        assert np.isfinite(model.embed([""])).all()


def test_a_text_without_tokens_gives_zeroes(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    embedding_models.edit(copy / "tokenizer.json", {"post_processor": None})
    with ferrule.load(copy, "cpu") as model:
        vectors = model.embed(["", "a", "", "b", ""])
        assert not vectors[::2].any()
        assert np.array_equal(vectors[1::2], model.embed(["a", "b"]))
