"""`ferrule download`, with huggingface_hub as the judge of the cache's layout."""

import contextlib
import fcntl
import json
import os
import pty
import random
import socket
import threading
from pathlib import Path

import huggingface_hub
import pytest

from fake_hub import FakeHub

NAME = FakeHub.name
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
DATA = random.Random(0).randbytes(2_000_000)
NEEDED = {"config.json": b'{"a": 1}', "tokenizer.json": b'{"b": 2}', WEIGHTS: DATA}


@pytest.fixture
def cache(cli, tmp_path):
    """An empty cache, and none of the user's settings."""
    prefixes = ("HF_", "HUGGING", "TRANSFORMERS_", "XDG_")
    kept = {key: value for key, value in os.environ.items() if not key.startswith(prefixes)}
    cli.environment = kept | {"HF_HOME": str(tmp_path / "home"), "no_proxy": "127.0.0.1"}
    return tmp_path / "home" / "hub"


@pytest.fixture
def hub(cli, cache):
    with contextlib.closing(FakeHub(NEEDED | {"README.md": b"", "model.bin": b"x"})) as server:
        cli.environment["HF_ENDPOINT"] = server.url + "/"
        yield server


@pytest.fixture
def dead_endpoint():
    """A port that this test holds, and where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def download(cli, *words):
    return Path(cli.output("download", *words).rstrip("\n"))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def blob(hub, cache, suffix=""):
    return cache / "models--owner--model" / "blobs" / (hub.etag(WEIGHTS) + suffix)


def cut_after(size):
    return lambda handler: handler.reply(200, DATA[:size], Content_Length=len(DATA))


def answer(status, body=b"", **headers):
    return lambda handler: handler.reply(status, body, **headers)


def shard(hub, names):
    del hub.files[WEIGHTS]
    hub.files[INDEX] = json.dumps({"weight_map": dict(enumerate(names))}).encode()


def test_fetches_only_the_needed_files_and_only_once(cli, hub):
    folder = download(cli, NAME)
    assert contents(folder) == NEEDED
    hub.requests.clear()
    again = cli.run("download", NAME)
    assert (again.stdout, again.stderr) == (f"{folder}\n", "")
    assert [request.method for request in hub.requests] == ["HEAD"]


def test_no_weights(cli, hub):
    assert sorted(contents(download(cli, NAME, "--no-weights"))) == [
        "config.json",
        "tokenizer.json",
    ]


def test_huggingface_hub_sees_the_files(cli, hub, cache):
    folder = download(cli, NAME)
    scan = huggingface_hub.scan_cache_dir(cache)
    assert scan.warnings == []
    ((revision,),) = [repo.revisions for repo in scan.repos]
    assert (revision.snapshot_path, revision.refs) == (folder, {"main"})
    found = huggingface_hub.hf_hub_download(NAME, WEIGHTS, cache_dir=cache, local_files_only=True)
    assert Path(found).read_bytes() == DATA
    absent = huggingface_hub.try_to_load_from_cache(NAME, "generation_config.json", cache)
    assert absent is huggingface_hub._CACHED_NO_EXIST


def test_uses_the_files_of_huggingface_hub(cli, hub, cache):
    # It tells the hub from its storage by the host name alone.
    hub.storage_url = hub.storage_url.replace("127.0.0.1", "localhost")
    for file in NEEDED:
        huggingface_hub.hf_hub_download(NAME, file, cache_dir=cache, endpoint=hub.url, token=False)
    hub.requests.clear()
    hub.commit = "b" * 40  # with the same content, so the blobs must have the same names
    assert contents(download(cli, NAME)) == NEEDED
    assert hub.downloads() == []


def test_the_real_hub(cli, smollm2, tmp_path):
    cli.environment["HF_HUB_CACHE"] = str(tmp_path)
    folder = download(cli, "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert folder.name == smollm2.name
    for file in ("config.json", "generation_config.json", "tokenizer.json", WEIGHTS):
        assert os.readlink(folder / file) == os.readlink(smollm2 / file)
        assert (folder / file).read_bytes() == (smollm2 / file).read_bytes()


@pytest.mark.parametrize(
    ("variable", "value", "below"),
    [
        ("HF_HUB_CACHE", "~/chosen", "chosen"),
        ("HF_HOME", "~/own", "own/hub"),
        ("XDG_CACHE_HOME", "~/xdg", "xdg/huggingface/hub"),
        ("HF_HOME", "", ".cache/huggingface/hub"),
    ],
)
def test_where_the_cache_is(cli, hub, tmp_path, variable, value, below):
    del cli.environment["HF_HOME"]
    cli.environment |= {"HOME": str(tmp_path), variable: value}
    assert download(cli, NAME).parents[2] == tmp_path / below


def test_shards(cli, hub):
    names = ["a b.safetensors", "more/#2.safetensors", "a b.safetensors"]
    shard(hub, names)
    hub.files |= {names[0]: b"one", names[1]: b"two", "unlisted.safetensors": b"three"}
    found = contents(download(cli, NAME))
    assert (found[names[0]], found[names[1]]) == (b"one", b"two")
    assert sorted(hub.downloads()) == sorted(["config.json", "tokenizer.json", INDEX, *names[:2]])


def test_an_index_with_a_byte_order_mark(cli, hub):
    shard(hub, ["a.safetensors"])
    hub.files |= {INDEX: b"\xef\xbb\xbf" + hub.files[INDEX], "a.safetensors": b"one"}
    assert contents(download(cli, NAME))["a.safetensors"] == b"one"


def test_pickled_weights_are_fetched_only_without_safetensors(cli, hub):
    def weights_at(commit):
        hub.commit = commit * 40
        return set(contents(download(cli, NAME))) - {"config.json", "tokenizer.json"}

    single, index = "pytorch_model.bin", "pytorch_model.bin.index.json"
    hub.files |= {single: b"one", index: b'{"weight_map": {"w": "1.bin"}}', "1.bin": b"two"}
    assert weights_at("a") == {WEIGHTS}
    shard(hub, ["1.safetensors"])
    hub.files["1.safetensors"] = b"three"
    assert weights_at("b") == {INDEX, "1.safetensors"}
    del hub.files[INDEX]
    assert weights_at("c") == {single}
    del hub.files[single]
    assert weights_at("d") == {index, "1.bin"}


def test_a_failed_download_of_safetensors_does_not_turn_to_a_pickle(cli, hub):
    hub.files["pytorch_model.bin"] = b"pickle"
    hub.add_faults("storage", "GET", WEIGHTS, answer(403))
    assert "HTTP 403" in cli.failure("download", NAME)
    assert "pytorch_model.bin" not in hub.downloads()


def test_revisions_and_former_names(cli, hub, cache):
    assert download(cli, f"{NAME}@refs/pr/1").name == hub.commit
    assert (cache / "models--owner--model/refs/refs/pr/1").read_text() == hub.commit
    assert download(cli, f"{NAME}@{hub.commit}").name == hub.commit
    assert "Invalid rev" in cli.failure("download", f"{NAME}@v9")
    assert contents(download(cli, hub.former_name)) == NEEDED


def test_a_mirror_that_redirects_to_another_hub(cli, hub):
    with contextlib.closing(FakeHub({})) as mirror:
        for file in (*NEEDED, "generation_config.json"):
            for method in ("HEAD", "GET"):
                faults = [lambda handler: handler.reply(308, Location=hub.url + handler.path)] * 2
                mirror.add_faults("hub", method, file, *faults)
        cli.environment |= {"HF_ENDPOINT": mirror.url, "HF_TOKEN": "made-up"}
        assert contents(download(cli, NAME)) == NEEDED
    assert {request.token for request in hub.requests} == {None}


def test_a_broken_transfer_resumes(cli, hub):
    hub.add_faults("storage", "GET", WEIGHTS, cut_after(700_000), answer(503, b"busy"))
    assert contents(download(cli, NAME)) == NEEDED
    assert hub.storage_ranges() == [None, "bytes=700000-", "bytes=700000-"]


def test_a_later_run_resumes(cli, hub, cache):
    hub.add_faults("storage", "GET", WEIGHTS, cut_after(500_000), *[answer(500)] * 3)
    assert "HTTP 500" in cli.failure("download", NAME)
    assert not blob(hub, cache).exists()
    assert blob(hub, cache, ".incomplete").read_bytes() == DATA[:500_000]
    hub.requests.clear()
    assert contents(download(cli, NAME)) == NEEDED
    assert hub.storage_ranges() == ["bytes=500000-"]


def test_a_stalled_transfer_resumes(cli, hub):
    over = threading.Event()
    hub.add_faults("storage", "GET", WEIGHTS, lambda handler: over.wait(120))
    cli.environment["HF_HUB_DOWNLOAD_TIMEOUT"] = "1"
    assert contents(download(cli, NAME)) == NEEDED
    over.set()


def test_a_server_that_ignores_ranges(cli, hub):
    hub.add_faults("storage", "GET", WEIGHTS, cut_after(300_000), answer(200, DATA))
    assert contents(download(cli, NAME)) == NEEDED


@pytest.mark.parametrize(
    ("left", "ranges"), [(DATA, []), (DATA + b"more", [None])], ids=["all", "more"]
)
def test_an_incomplete_file_of_full_size(cli, hub, cache, left, ranges):
    blob(hub, cache).parent.mkdir(parents=True)
    blob(hub, cache, ".incomplete").write_bytes(left)
    assert contents(download(cli, NAME)) == NEEDED
    assert hub.storage_ranges() == ranges


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ([answer(200, DATA + b"!")], "more than the 2000000 bytes"),
        ([answer(200, DATA[:10])] * 4, "10 of the 2000000 bytes"),
        (
            [cut_after(10), answer(206, DATA[5:], Content_Range="bytes 5-1999999/2000000")],
            "bytes 5-",
        ),
        ([answer(403, b"denied")], "HTTP 403"),
        ([lambda handler: handler.reply(302, Location=handler.path)] * 20, "too many redirects"),
    ],
)
def test_wrong_content_never_becomes_a_blob(cli, hub, cache, faults, words):
    hub.add_faults("storage", "GET", WEIGHTS, *faults)
    assert words in cli.failure("download", NAME)
    assert not blob(hub, cache).exists()


def test_waits_for_the_lock_and_takes_what_its_holder_fetched(cli, hub, cache):
    lock = cache / ".locks" / "models--owner--model" / f"{hub.etag(WEIGHTS)}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        process = cli.start("download", NAME)
        assert any(b"waiting for another process" in line for line in process.stderr)
        blob(hub, cache).write_bytes(DATA)
    process.communicate()
    assert process.returncode == 0
    assert WEIGHTS not in hub.downloads()


def test_a_bar_on_a_terminal_only(cli, hub, cache):
    terminal, device = pty.openpty()
    assert cli.run("download", NAME, stderr=device).returncode == 0
    os.close(device)
    assert "########] 100%    2.0 MB" in os.read(terminal, 65536).decode()
    os.close(terminal)
    blob(hub, cache).unlink()
    assert cli.run("download", NAME).stderr == f"ferrule: downloading {WEIGHTS} (2.0 MB)\n"


@pytest.mark.parametrize("stored", [False, True])
def test_the_token_goes_to_the_hub_and_not_to_its_storage(cli, hub, cache, stored):
    hub.token = "made-up"
    message = cli.failure("download", NAME)
    assert "Invalid credentials" in message
    assert "HF_TOKEN" in message
    cache.parent.mkdir(exist_ok=True)
    (cache.parent / "token").write_text("made-up\n" if stored else "stale")
    cli.environment["HF_TOKEN"] = "" if stored else " made-up\n"
    hub.requests.clear()
    assert contents(download(cli, hub.former_name)) == NEEDED
    sent = {(request.server, request.token) for request in hub.requests}
    assert sent == {("hub", "Bearer made-up"), ("storage", None)}


def test_a_malformed_token_is_neither_sent_nor_shown(cli, hub):
    cli.environment["HF_TOKEN"] = "made-up\r\nX-Other: 1"
    message = cli.failure("download", NAME, status=2)
    assert "malformed" in message
    assert "made-up" not in message
    assert hub.requests == []


def test_offline_mode(cli, hub):
    def offline(run):
        cli.environment["HF_HUB_OFFLINE"] = "1"
        hub.requests.clear()
        result = run("download", NAME)
        assert hub.requests == []
        del cli.environment["HF_HUB_OFFLINE"]
        return result

    assert "HF_HUB_OFFLINE is set: it is not in the cache" in offline(cli.failure)
    download(cli, NAME, "--no-weights")
    assert "the cached copy has no weights" in offline(cli.failure)
    assert download(cli, NAME) == Path(offline(cli.output).strip())


def test_an_unreachable_hub_falls_back_to_the_cache(cli, hub, dead_endpoint):
    folder = download(cli, NAME)
    cli.environment["HF_ENDPOINT"] = dead_endpoint
    done = cli.run("download", NAME)
    assert (done.returncode, done.stdout) == (0, f"{folder}\n")
    assert "using the cached owner/model" in done.stderr
    assert f"cannot fetch {dead_endpoint}" in cli.failure("download", "owner/other")


def test_an_unfinished_update_leaves_the_old_copy_usable(cli, hub):
    old = download(cli, NAME)
    hub.commit, hub.files[WEIGHTS] = "b" * 40, b"newer"
    assert download(cli, NAME, "--no-weights").name == hub.commit
    hub.add_faults("storage", "GET", WEIGHTS, answer(403))
    assert download(cli, NAME) == old
    assert (download(cli, NAME) / WEIGHTS).read_bytes() == b"newer"


def test_missing_files_are_named(cli, hub):
    shard(hub, ["absent.safetensors"])
    assert "has no absent.safetensors" in cli.failure("download", NAME)
    hub.commit, hub.files[INDEX] = "b" * 40, b"{"
    assert "holds no weight_map" in cli.failure("download", NAME)
    hub.commit = "c" * 40
    del hub.files[INDEX]
    assert "has no weights in model.safetensors" in cli.failure("download", NAME)


@pytest.mark.parametrize("name", ["../up.safetensors", "a/../../up.safetensors", "{}/absolute", ""])
def test_a_shard_cannot_lead_out_of_the_snapshot(cli, hub, tmp_path, name):
    name = name.format(tmp_path)
    shard(hub, [name])
    hub.files[name] = b"content"
    assert "leads out of the model's folder" in cli.failure("download", NAME)
    assert b"content" not in contents(tmp_path).values()


@pytest.mark.parametrize(
    ("headers", "words"),
    [
        ({"X_Repo_Commit": "../" * 2 + "a" * 34, "ETag": "abc"}, "names no commit"),
        ({"X_Repo_Commit": "a" * 40, "ETag": '"../../up"'}, "unusable ETag"),
        ({"X_Repo_Commit": "a" * 40}, "unusable ETag"),
    ],
)
def test_headers_cannot_lead_out_of_the_cache(cli, hub, tmp_path, headers, words):
    hub.add_faults("hub", "HEAD", "config.json", *[answer(200, b"{}", **headers)] * 2)
    assert words in cli.failure("download", NAME)
    assert contents(tmp_path) == {}


def test_a_redirect_cannot_read_a_local_file(cli, hub, tmp_path):
    (tmp_path / "local").write_bytes(DATA)
    hub.add_faults("storage", "GET", WEIGHTS, answer(302, Location=(tmp_path / "local").as_uri()))
    assert "which is not https" in cli.failure("download", NAME)


@pytest.mark.parametrize(
    "name",
    ["./gone", "../gone", "a/b/c", "a/..", "a b", "a--b/c", "a/b@../up", "a/b@", "", "x" * 300],
)
def test_what_is_no_hub_name_is_a_missing_folder(cli, hub, name):
    assert "no such folder" in cli.failure("download", name)
    assert hub.requests == []


def test_a_folder_wins_over_the_hub(cli, hub, tmp_path):
    (tmp_path / NAME).mkdir(parents=True)
    assert cli.json("download", NAME, cwd=tmp_path) == {"folder": NAME}
    assert hub.requests == []


def test_a_cache_that_cannot_be_written(cli, hub, cache):
    cache.parent.write_text("a file")
    assert f"cannot create {cache}" in cli.failure("download", NAME)


GGUF_FILES = [
    "README.md",
    "m-BF16.gguf",
    "m-F16.gguf",
    "mmproj-m-F16.gguf",
    "m.q4_k_m.gguf",
    "m-Q4_K_S.gguf",
    "m-Q8_0.gguf",
    "m-UD-Q8_0.gguf",
    *(f"Q6_K/m-Q6_K-0000{part}-of-00003.gguf" for part in (2, 1, 3)),
]


@pytest.fixture
def gguf_hub(hub):
    hub.files = {name: name.encode() for name in GGUF_FILES}
    return hub


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("Q4_K_M", ["m.q4_k_m.gguf"]),
        ("f16@refs/pr/1", ["m-F16.gguf"]),
        ("UD-Q8_0", ["m-UD-Q8_0.gguf"]),
        ("m-Q8_0.gguf", ["m-Q8_0.gguf"]),
        ("Q6_K", sorted(GGUF_FILES[-3:])),
    ],
)
def test_a_tag_picks_a_gguf_file_with_its_parts(cli, gguf_hub, cache, tag, expected):
    file = download(cli, f"{NAME}:{tag}")
    assert file == cache / "models--owner--model" / "snapshots" / gguf_hub.commit / expected[0]
    assert file.read_text() == expected[0]
    assert download(cli, f"{NAME}:{tag}") == file
    assert gguf_hub.downloads() == expected
    cli.environment["HF_HUB_OFFLINE"] = "1"
    assert download(cli, f"{NAME}:{tag}") == file
    assert "the cached copy has no GGUF file tagged Q4_K_S" in cli.failure(
        "download", f"{NAME}:Q4_K_S{tag[tag.find('@') :] if '@' in tag else ''}"
    )


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (":Q4_K", "no GGUF file tagged Q4_K; it has m-BF16.gguf, m-F16.gguf, m.q4_k_m.gguf, "),
        (":Q8_0", "put one's name in its place: m-Q8_0.gguf, m-UD-Q8_0.gguf"),
        (":", "not a Hugging Face name"),
        ("", "add a tag such as :Q4_K_M"),
    ],
)
def test_a_tag_must_pick_one_file(cli, gguf_hub, ending, message):
    assert message in cli.failure("download", NAME + ending)
    assert gguf_hub.downloads() == []


def test_a_bad_list_or_a_missing_part_is_an_error(cli, gguf_hub):
    faults = answer(200, b"<html>"), answer(200, b'{"siblings": ['), answer(403)
    gguf_hub.add_faults("hub", "GET", "the list", *faults)
    for message in ("is not JSON", "lists no files", "HTTP 403"):
        assert message in cli.failure("download", f"{NAME}:F16")
    del gguf_hub.files[GGUF_FILES[-1]]
    assert f"has no {GGUF_FILES[-1]}" in cli.failure("download", f"{NAME}:Q6_K")
    gguf_hub.files["../m-Q2_K.gguf"] = b""
    assert "leads out of" in cli.failure("download", f"{NAME}:Q2_K")


def test_a_split_gguf_runs_from_the_cache(cli, hub, tmp_path):
    import gguf_files
    import gguf_models

    parts = gguf_models.parts_of("qwen2")[1:]
    first = gguf_files.write(tmp_path / "m-F32.gguf", *parts, split_max_tensors=20)
    hub.files = {path.name: path.read_bytes() for path in tmp_path.glob("*.gguf")}
    words = "the", "--max-tokens", 4, "--device", "cpu"
    assert cli.json("run", f"{NAME}:F32", *words) == cli.json("run", first, *words)
    assert len(hub.downloads()) == 2


def test_a_mistyped_gguf_file_is_not_sought_on_the_hub(cli, hub):
    assert "absent.gguf: no such file" in cli.failure("run", "absent.gguf", "x")
    assert hub.requests == []
