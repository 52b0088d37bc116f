"""Which of a repository's files a host's shim downloads."""

import contextlib
import json
from pathlib import Path

import pytest

import fake_hub
from ferrule import _host_files

FILES = {
    "model.safetensors": b"one",
    "model.safetensors.index.json": b'{"weight_map": {"w": "1.safetensors"}}',
    "pytorch_model.bin": b"two",
    "pytorch_model.bin.index.json": b'{"weight_map": {"w": "1.bin"}}',
}
SHARDS = {"1.safetensors": b"three", "1.bin": b"four"}


@pytest.fixture
def hub(monkeypatch):
    """With the listings that huggingface_hub asks for, and without a second server for storage."""

    def answer(handler):
        if "/resolve/" in handler.path:
            name = handler.path.rpartition("/")[2]
            headers = {"ETag": f'"{server.etag(name)}"', "X_Repo_Commit": server.commit}
            return handler.send_file(server.files[name], **headers)
        listed = [
            {"type": "file", "path": name, "rfilename": name, "size": len(data), "oid": "b" * 40}
            for name, data in server.files.items()
        ]
        whole = {"id": server.name, "sha": server.commit, "siblings": listed}
        return handler.reply(
            200, json.dumps(listed if "/tree/" in handler.path else whole).encode()
        )

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(fake_hub.Handler, "do_GET", answer)
    with contextlib.closing(fake_hub.FakeHub({"config.json": b"{}"} | SHARDS)) as server:
        yield server


@pytest.mark.parametrize(
    ("first", "weights"),
    [(0, "model.safetensors"), (1, "1.safetensors"), (2, "pytorch_model.bin"), (3, "1.bin")],
)
def test_only_the_preferred_weights_are_downloaded(hub, tmp_path, first, weights):
    hub.files |= dict([*FILES.items()][first:])
    options = {"cache_dir": tmp_path, "endpoint": hub.url, "token": False}

    def fetched(**arguments):
        folder = Path(_host_files.fetch(hub.name, **arguments, **options))
        return {path.name for path in folder.iterdir() if path.suffix != ".json"}

    assert fetched(weights=False) == set()
    assert fetched(weights=True) == {weights}


def test_the_side_file_of_a_quantised_model_is_downloaded(hub, tmp_path):
    hub.files["hf_quant_config.json"] = b"{}"
    options = {"cache_dir": tmp_path, "endpoint": hub.url, "token": False}
    folder = _host_files.fetch(hub.name, weights=False, **options)
    assert Path(folder, "hf_quant_config.json").exists()
