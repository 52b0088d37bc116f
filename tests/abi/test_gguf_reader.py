"""The container, through a plugin whose logits are a tensor's values."""

import itertools
import os
import struct

import numpy as np
import pytest

import ferrule
import gguf_files
from ferrule._abi import Status

SIZE = 256
TYPES = ["F32", "F16", "BF16", *gguf_files.SCALES]


@pytest.fixture
def values(plugin):
    def of_file(path, device="cpu"):
        with ferrule.load(path, device, "float32", plugins=[plugin("gguf_table")]) as model:
            assert model.description["warnings"] == []
            return model.logits(list(range(model.description["vocabulary"])))

    return of_file


def random_table(type_name, size=SIZE):
    return gguf_files.random_tensor(np.random.default_rng(0), (size, size), type_name, 1)


def write(folder, tensors, keys=(), **options):
    keys = {".side.length": SIZE} | dict(keys)
    return gguf_files.write(folder / "table.gguf", "lookup", keys, tensors, **options)


@pytest.mark.parametrize("type_name", TYPES)
def test_values_equal_the_gguf_packages(type_name, values, device, tmp_path):
    table = random_table(type_name)
    expected = table.values()
    assert np.array_equal(values(write(tmp_path, {"rows.weight": table}), device), expected)
    multiplied = write(tmp_path, {"rows.weight": table, "eye": gguf_files.stored(np.eye(SIZE))})
    assert np.array_equal(values(multiplied, device), expected.T)


def test_interleaved_rows_go_back_to_their_halves(values, device, tmp_path):
    table = random_table("Q5_K")
    file = write(tmp_path, {"paired_rows.weight": table, "notes.1": table}, {".head": 8})
    order = [head + row for head in range(0, SIZE, 8) for row in (0, 2, 4, 6, 1, 3, 5, 7)]
    assert np.array_equal(values(file, device), table.values()[order])


@pytest.mark.parametrize("alignment", [1, 2, 4096])
def test_any_alignment(alignment, values, tmp_path):
    table = random_table("F32")
    tensors = {"notes.odd": gguf_files.Stored(np.zeros(3, np.uint8), "I8"), "rows.weight": table}
    assert np.array_equal(values(write(tmp_path, tensors, alignment=alignment)), table.values())


def test_a_plugin_can_bring_a_tokenizer(plugin, tmp_path):
    keys = {"model": "letters", "tokens": ["a", "b", "ab"], "merges": ["a b"]}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    file = write(tmp_path, {"rows.weight": random_table("F16")}, keys)
    with ferrule.load(file, "cpu", plugins=[plugin("gguf_table")]) as model:
        assert model.tokenize("BAB") == [1, 2]


def test_without_its_plugin_the_known_architectures_are_listed(tmp_path):
    with pytest.raises(ferrule.Error, match=r'no plugin reads "lookup" from GGUF.* gemma2, '):
        ferrule.inspect(write(tmp_path, {"rows.weight": random_table("F16")}))


# Files made by hand, since the package will not write bad ones.

U32, STRING, LIST = 4, 8, 9


def text(content):
    return struct.pack("<Q", len(content)) + content


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def count(name, value):
    return key(name, U32, struct.pack("<I", value))


def listing(name, kind, length, entries=b""):
    return key(name, LIST, struct.pack("<IQ", kind, length) + entries)


def record(name=b"rows.weight", shape=(32, 32), kind=8, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


ARCHITECTURE = key(b"general.architecture", STRING, text(b"lookup"))
SIDE = count(b"lookup.side.length", 32)
TABLE = random_table("Q8_0", 32)


def made(*more, keys=(ARCHITECTURE, SIDE), records=None, version=3, counts=None):
    keys, records = [*keys, *more], [record()] if records is None else records
    start = b"GGUF" + struct.pack("<IQQ", version, *counts or (len(records), len(keys)))
    header = start + b"".join(keys + records)
    return header + bytes(-len(header) % 32) + TABLE.rows.tobytes()


@pytest.fixture
def opened(plugin, tmp_path):
    def of_bytes(content, name="made.gguf"):
        (tmp_path / name).write_bytes(content)
        return ferrule.inspect(tmp_path / name, plugins=[plugin("gguf_table")])

    return of_bytes


@pytest.mark.parametrize(
    "side",
    [
        key(b"lookup.side.length", kind, struct.pack("<" + code, 32))
        for kind, code in {
            0: "B",
            1: "b",
            2: "H",
            3: "h",
            5: "i",
            10: "Q",
            11: "q",
            12: "d",
        }.items()
    ]
    + [listing(b"lookup.side.length", 2, 3, struct.pack("<3H", 32, 0, 32))],
)
def test_a_count_may_have_any_type(side, values, tmp_path):
    (tmp_path / "any.gguf").write_bytes(made(keys=[ARCHITECTURE, side], version=2))
    assert np.array_equal(values(tmp_path / "any.gguf"), TABLE.values())


HUGE = 2**31 - 1
BAD = {
    "is empty": b"",
    "not a folder, and not a GGUF file": b'{"model_type": "table"}',
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "version 1; 2 and 3": made(version=1),
    "big-endian": made(version=3 << 24),
    "18446744073709551615 keys; the limit is 65536": made(counts=(1, 2**64 - 1)),
    "9223372036854775808 tensors; the limit": made(counts=(2**63, 2)),
    "no general.architecture": made(keys=[SIDE]),
    "general.architecture must be a text": made(keys=[count(b"general.architecture", 1)]),
    'general.type is "adapter"': made(key(b"general.type", STRING, text(b"adapter"))),
    "key lookup.side.length appears twice": made(SIDE),
    "a key is not 1 to": made(count(b"", 1)),
    "a key is not 1 to 255 bytes": made(count(b"k" * 256, 1)),
    "a key is not .* without NUL": made(count(b"a\0b", 1)),
    "unknown value type 13": made(key(b"k", 13, b"")),
    "k has the unknown value type 99": made(listing(b"k", 99, 0)),
    "k is a list of lists": made(listing(b"k", LIST, 0)),
    "ends within numbers": made(listing(b"numbers", 10, 2**61)),
    "ends within texts": made(listing(b"texts", STRING, 2, struct.pack("<Q", 2**64 - 8))),
    "ends within long": made(key(b"long", STRING, struct.pack("<Q", 2**63))),
    "lookup.k has 65537 entries": made(listing(b"lookup.k", 0, 65537, bytes(65537))),
    "size must be an integer from 1 .* not -32": made(
        keys=[ARCHITECTURE, key(b"lookup.side.length", 1, struct.pack("b", -32))]
    ),
    "alignment must be a power of two": made(count(b"general.alignment", 24)),
    "general.alignment must be a power": made(count(b"general.alignment", 0)),
    "holds no tensors": made(records=[]),
    "a tensor's name is not": made(records=[record(b"\xff")]),
    "has 5 dimensions": made(records=[record(shape=(32, 32, 1, 1, 1))]),
    "a dimension of 0;": made(records=[record(shape=(32, 0))]),
    "a dimension of 4294967328;": made(records=[record(shape=(2**32 + 32, 32))]),
    "rows of 32, which are not whole Q4_K blocks of 256": made(records=[record(kind=12)]),
    r"rows.weight is stored as Q2_K \(type 10\); these can be loaded: F32, .*BF16$": made(
        records=[record(kind=10)]
    ),
    "rows.weight is stored as NVFP4": made(records=[record(kind=40)]),
    r"rows.weight is stored as an unknown type \(type 4\)": made(records=[record(kind=4)]),
    r"stored as an unknown type \(type 200\)": made(records=[record(kind=200)]),
    "table.weight is stored as I8": made(records=[record(kind=24)]),
    "has 18446744073709551615 bytes": made(records=[record(shape=(HUGE,) * 4, kind=0)]),
    "from offset 32,": made(records=[record(offset=32)]),
    "from offset 18446744073709551584,": made(records=[record(offset=2**64 - 32)]),
    "does not start on a multiple of 32": made(records=[record(offset=2)]),
    "rows.weight and x overlap": made(records=[record(), record(b"x", (32,), offset=64)]),
    "x is in two shards, or twice": made(records=[record(b"x", (32,), offset=i) for i in (0, 64)]),
    "table.weight is in two shards, or twice": made(
        records=[record(b"rows.weight", (32,)), record(b"table.weight", (32,), offset=64)]
    ),
    "not the pairs of whole heads of 0": made(records=[record(b"paired_rows.weight")]),
    "3 cannot be set in": made(key(b"lookup.set", STRING, text(b"list.3"))),
    "part 2 of a split model; name the first": made(count(b"split.no", 1)),
    "its name must end in -00001-of-00002.gguf": made(count(b"split.count", 2)),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused(message, opened):
    with pytest.raises(ferrule.Error, match=f"made.gguf.*{message}"):
        opened(BAD[message])


def test_every_truncation_and_every_damaged_byte_is_survived(opened):
    whole = made(listing(b"texts", STRING, 2, text(b"a") + text(b"b")))
    header_bytes = len(whole) - TABLE.rows.size
    assert opened(whole)["parameters"] == 32 * 32
    for size in [*range(1, header_bytes + 2), len(whole) - 1]:
        with pytest.raises(ferrule.Error, match=r"truncated|not a GGUF file") as refusal:
            opened(whole[:size])
        assert refusal.value.status == Status.BAD_FILE
    refused = 0
    for place, byte in itertools.product(range(header_bytes), [0x7F, 0xFF]):
        try:
            assert opened(whole[:place] + bytes([byte]) + whole[place + 1 :])["vocabulary"] == 32
        except ferrule.Error:
            refused += 1
    assert refused > header_bytes


def part(number, records, tensors=2):
    counts = {b"no": number, b"count": 2, b"tensors.count": tensors}
    return made(
        *(count(b"split." + name, value) for name, value in counts.items()), records=records
    )


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (None, "cannot read .*a-00002-of-00002.gguf"),
        (part(0, [record(b"x")]), "a-00002-of-00002.gguf: its split keys are not those of part 2"),
        (part(1, [record(b"x")], 3), "its split keys"),
        (part(1, []), "hold 1 tensors, which is not split.tensors.count"),
        (part(1, [record()]), "rows.weight is in two shards"),
        (part(1, [record(b"x")])[:-1], "a-00002-of-00002.gguf: it is truncated"),
    ],
    ids=range(6),
)
def test_a_bad_part_is_refused(second, message, opened, tmp_path):
    if second:
        (tmp_path / "a-00002-of-00002.gguf").write_bytes(second)
    with pytest.raises(ferrule.Error, match=message):
        opened(part(0, [record()]), "a-00001-of-00002.gguf")


def test_a_pipe_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe.gguf")
    with pytest.raises(ferrule.Error, match="not a regular file"):
        ferrule.inspect(tmp_path / "pipe.gguf")
