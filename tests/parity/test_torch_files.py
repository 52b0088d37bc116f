"""pytorch_model.bin, against what torch.save was given."""

import collections
import io
import json
import pickle
import random
import struct
import subprocess
import zipfile

import pytest
import torch
from safetensors.torch import save_file

import ferrule
import oracle

FILE = "pytorch_model.bin"
TYPES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float64: "F64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
both_layouts = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def saved(value, zipped=True, **options):
    out = io.BytesIO()
    torch.save(value, out, _use_new_zipfile_serialization=zipped, **options)
    return out.getvalue()


def described(tensors):
    def raw(tensor):
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
        return bytes(flat.view(torch.uint8).tolist())

    return {name: (TYPES[t.dtype], tuple(t.shape), raw(t)) for name, t in tensors.items()}


def parse_dump(line):
    status, *fields = line.split(" ")
    if status == "error":
        return bytes.fromhex(fields[0]).decode()
    return {
        bytes.fromhex(name).decode(): (
            kind,
            tuple(map(int, shape.split(",")[:-1])),
            bytes.fromhex(data),
        )
        for name, kind, shape, data in zip(*[iter(fields)] * 4, strict=True)
    }


@pytest.fixture
def read_folders(build_dir):
    """Gives each folder's tensors, or the message of its error."""

    def read(*folders):
        command = [build_dir / "tests" / "drivers" / "dump_checkpoints", *folders]
        return list(map(parse_dump, subprocess.check_output(command, text=True).splitlines()))

    return read


@pytest.fixture
def read(read_folders, tmp_path):
    """The same for the contents of files."""

    def read(*contents):
        folders = [tmp_path / str(i) for i in range(len(contents))]
        for folder, data in zip(folders, contents, strict=True):
            folder.mkdir(exist_ok=True)
            (folder / FILE).write_bytes(data)
        return read_folders(*folders)

    return read


def every_kind(width=5):
    torch.manual_seed(0)
    base = torch.randn(3, 4, width)
    tensors = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).state_dict()
    assert tensors._metadata
    tensors.update({name: (torch.rand(2, 3) * 99).to(dtype) for dtype, name in TYPES.items()})
    marked = torch.nn.Parameter(torch.randn(2))
    marked.note = ("an attribute", 1.5)
    tensors.update(
        base=base,
        tied=base,
        offset=base[1:],
        turned=base[1].T,
        permuted=base.permute(2, 0, 1),
        stepped=base[::2, 1:, ::3],
        repeated=base[0, 0].expand(2, -1),
        turned_halves=base.bfloat16()[2].T,
        position_ids=torch.arange(7).expand(1, -1),
        scalar=base[2, 3, 4],
        empty=torch.empty(0, 3),
        empty_view=base[3:].mT,
        parameter=torch.nn.Parameter(torch.randn(2, 2)),
        marked=marked,
        größe=torch.ones(1),
    )
    return tensors


@both_layouts
@pytest.mark.parametrize("protocol", [2, 4])
def test_every_kind_of_tensor(read, zipped, protocol):
    tensors = every_kind(width=1500)  # whole pages, which a load drops and may read again
    assert read(saved(tensors, zipped, pickle_protocol=protocol)) == [described(tensors)]


@both_layouts
def test_dictionaries_of_any_size(read, zipped):
    """Pickle sets items singly or by the thousand, and widens its memo keys after 255."""
    dictionaries = [{f"w{i}": torch.tensor([i]) for i in range(count)} for count in (0, 1, 1100)]
    assert read(*(saved(each, zipped) for each in dictionaries)) == [*map(described, dictionaries)]


def test_the_ordered_dict_of_python_2(read):
    class Pairs:
        def __reduce__(self):
            return collections.OrderedDict, ([[*pair] for pair in tensors.items()],)

    tensors = every_kind()
    data = saved(Pairs(), zipped=False).replace(b"X\x07\0\0\0storage", b"U\x07storage")
    assert described(torch.load(io.BytesIO(data), weights_only=False)) == described(tensors)
    assert read(data) == [described(tensors)]


def repacked(data, changes=None, compression=zipfile.ZIP_STORED):
    """Each change is a function of an entry's content, and drops the entry by returning None."""
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out, "w", compression) as new:
        new.comment = b"PK\5\6 is how the end record starts"
        for name in old.namelist():
            content = (changes or {}).get(name.partition("/")[2], bytes)(old.read(name))
            if content is not None:
                new.writestr(name, content)
    return out.getvalue()


def test_archives_of_another_writer(read, monkeypatch):
    tensors = every_kind()
    narrow = repacked(saved(tensors))
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 30)  # so some sizes and most offsets are wide
    wide = repacked(saved(tensors))
    assert (b"PK\6\6" in narrow, b"PK\6\6" in wide) == (False, True)
    assert read(narrow, wide) == [described(tensors)] * 2


def test_an_archive_without_checksums(read):
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(every_kind())
    finally:
        torch.serialization.set_crc32_options(True)
    assert read(data) == [described(every_kind())]


def write_shards(tensors, folder):
    names = {name: f"pytorch_model-{i % 2}.bin" for i, name in enumerate(tensors)}
    for shard in set(names.values()):
        part = {name: tensors[name] for name in tensors if names[name] == shard}
        (folder / shard).write_bytes(saved(part, zipped="0" in shard))
    (folder / f"{FILE}.index.json").write_text(json.dumps({"weight_map": names}))


def test_which_files_win(read_folders, tmp_path):
    tensors = [{"a": torch.tensor([i]), "b": torch.tensor([-i])} for i in range(3)]
    write_shards(tensors[0], tmp_path)
    assert read_folders(tmp_path) == [described(tensors[0])]
    torch.save(tensors[1], tmp_path / FILE)
    assert read_folders(tmp_path) == [described(tensors[1])]
    save_file(tensors[2], tmp_path / "part.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "part.safetensors"}})
    )
    assert read_folders(tmp_path) == [described(tensors[2])]


@pytest.mark.parametrize("layout", ["zip", "legacy", "shards"])
def test_a_model_gives_the_logits_of_its_safetensors(tmp_path, device, layout):
    def logits():
        with ferrule.load(tmp_path, device=device, cache_tokens=256) as model:
            assert model.description["warnings"] == []
            return model.logits(oracle.random_ids(20, 100))

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    model = oracle.random_model(
        "llama", vocab_size=100, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    model.save_pretrained(tmp_path)
    expected = logits()
    (tmp_path / "model.safetensors").unlink()
    tensors = model.state_dict()
    tensors.update({name: t.T.contiguous().T for name, t in tensors.items() if "mlp" in name})
    if layout == "shards":
        write_shards(tensors, tmp_path)
    else:
        (tmp_path / FILE).write_bytes(saved(tensors, zipped=layout == "zip"))
    assert (logits() == expected).all()


@both_layouts
def test_nothing_is_run(read, tmp_path, zipped):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    for message in read(*(saved({"w": Trap()}, zipped, pickle_protocol=n) for n in (2, 4))):
        assert "io.open; only a dictionary of plain tensors is read" in message
    assert not (tmp_path / "sprung").exists()


def assert_refused(read, cases):
    for words, message in zip(cases, read(*cases.values()), strict=True):
        assert words in message
        assert FILE in message


@both_layouts
def test_what_is_no_dictionary_of_plain_tensors(read, zipped):
    one = torch.ones(2)
    cases = {
        "needs torch.nn.modules.linear.Linear": torch.nn.Linear(1, 1),
        "does not hold a dictionary": [one],
        "entry state_dict is not a tensor": {"state_dict": {"w": one}},
        "entry epoch is not a tensor": {"w": one, "epoch": 3},
        "key of its dictionary is not a string": {1: one},
        "needs torch.ComplexFloatStorage": {"w": one.cfloat()},
        "needs torch._utils._rebuild_sparse_tensor": {"w": one.to_sparse()},
        "w is a negated": {"w": torch._neg_view(one)},
        "more than 8 dimensions": {"w": torch.ones([1] * 9)},
        "over 2 times the file's size": {"w": one.expand(10**12, 2)},
        "string of more than 1024 bytes": {"w" * 1025: one},
    }
    assert_refused(read, {words: saved(value, zipped) for words, value in cases.items()})


def test_damaged_files(read):
    tensors = {"w": torch.ones(3, 7)[1:]}
    good, legacy = saved(tensors), saved(tensors, zipped=False)

    def edited(old, new):
        return repacked(good, {"data.pkl": lambda content: content.replace(old, new)})

    huge = b"\x8a\x08" + struct.pack("<q", 2**62)
    cases = {
        "is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
        "does not start as a file from torch.save": pickle.dumps({}, 2),
        "format version": legacy.replace(b"M\xe9\x03.", b"M\xea\x03."),
        "checksum differs": good.replace(b"K\x02K\x07", b"K\x01K\x07"),
        "of its zip directory is corrupt": good.replace(b"PK\1\2", b"PK\1\1"),
        "is compressed": repacked(good, compression=zipfile.ZIP_DEFLATED),
        "without data.pkl": repacked(good, {"data.pkl": lambda _: None}),
        "storage of w is missing": repacked(good, {"data/0": lambda _: None}),
        "has 80 bytes instead of 84": repacked(good, {"data/0": lambda data: data[4:]}),
        "not little-endian": repacked(good, {"byteorder": lambda _: b"big"}),
        "w reaches past the end": edited(b"QK\x07", b"QK\x08"),
        "past the end of its storage": edited(b"K\x07K\x01\x86", huge + huge + b"\x86"),
        "shape of w is malformed": edited(b"QK\x07", b"QJ\xff\xff\xff\xff"),
        "storage of w is malformed": edited(b"K\x15t", huge + b"t"),
    }
    assert_refused(read, cases)


def test_pickles_that_would_exhaust_a_reader(read):
    ordered_dict = b"ccollections\nOrderedDict\nq\0"
    pairs = b"]](NNeq\1a(" + b"h\1" * 5000 + b"e\x85q\2"
    cases = {
        "nested more than 64 deep": b"(" * 100,
        "does not hold a dictionary": b")" + b"\x85" * 500_000 + b".",
        "entry w is not a tensor": b"}q\0U\1wh\0s.",  # it holds itself
        "more than 4194304 parts": b"N" * 5_000_000,
        "has more than 4194304": ordered_dict + pairs + b"h\0h\2R" * 1000,
        "memo key is out of range": b"Nr\xff\xff\xff\xff",
        "memo key was never set": b"h\7",
        "truncated inside its pickle": b"X\xff\xff\xff\xff",
        "lacks its operands": b"N(\x85",
        "opcode 0x69 at byte 1": b"(ios\nsystem\n.",
    }
    good = saved({})
    files = {words: repacked(good, {"data.pkl": lambda _, p=p: p}) for words, p in cases.items()}
    assert_refused(read, files)


@both_layouts
def test_every_truncation(read, zipped):
    data = saved(torch.nn.Linear(3, 2).state_dict(), zipped)
    for message in read(*(data[:size] for size in range(4, len(data)))):
        assert "it is truncated" in message


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, source = rng.randrange(len(data)), rng.randrange(len(data))
        size = rng.choice([1, 1, 1, 4, 8])
        choices = [rng.randbytes(size), b"\xff" * size, b"\0" * size, data[source : source + size]]
        data[at : at + size] = rng.choice(choices)
    return bytes(data)


@both_layouts
def test_mutated_files_are_read_or_refused(read, zipped):
    rng = random.Random(0)
    data = saved(every_kind(), zipped)
    results = read(*(mutated(data, rng) for _ in range(500)))
    sizes = {name: dtype.itemsize for dtype, name in TYPES.items()}
    accepted = [result for result in results if isinstance(result, dict)]
    assert 0 < len(accepted) < len(results)
    for kind, shape, content in (each for result in accepted for each in result.values()):
        assert len(content) == sizes[kind] * torch.Size(shape).numel()
