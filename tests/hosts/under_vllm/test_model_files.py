"""Which files a host's shim downloads and reads."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

import fake_hub
import small_files as small
import small_models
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


def test_lists_of_files_may_have_a_byte_order_mark(hub, tmp_path):
    index = "model.safetensors.index.json"
    lists = {index: FILES[index], "modules.json": b'[{"path": ""}]'}
    hub.files |= {name: b"\xef\xbb\xbf" + text for name, text in lists.items()}
    options = {"cache_dir": tmp_path, "endpoint": hub.url, "token": False}
    assert Path(_host_files.fetch(hub.name, weights=True, **options), "1.safetensors").exists()


def test_the_longest_context_may_be_written_as_a_real(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4}
    config = small.DECODERS["llama"] | {"head_dim": 8, "max_position_embeddings": 1e3}
    config |= {"rope_scaling": rope | {"original_max_position_embeddings": 100}}
    described = _host_files.describe(str(small.write(tmp_path, {"config.json": config})))
    assert (described["max_context"], described["longest_context"]) == (100, 1000)


def test_only_a_stand_in_for_a_gguf_file_leads_elsewhere(tmp_path):
    file = str(small_models.write_gguf(tmp_path, "llama", "llama", {"*": "F32"}))
    stand_in = Path(_host_files.folder_for(file, with_tokenizer=True))
    assert _host_files.fetch(str(stand_in), weights=True) == file
    copied = f"{shutil.copytree(stand_in, tmp_path / 'copy', symlinks=True)}/"
    assert _host_files.fetch(copied, weights=True) == copied


def test_the_side_file_of_a_quantised_model_is_downloaded(hub, tmp_path):
    hub.files["hf_quant_config.json"] = b"{}"
    options = {"cache_dir": tmp_path, "endpoint": hub.url, "token": False}
    folder = _host_files.fetch(hub.name, weights=False, **options)
    assert Path(folder, "hf_quant_config.json").exists()
