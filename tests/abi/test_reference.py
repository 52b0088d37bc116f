"""The reference pages, against the headers."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
INCLUDE = ROOT / "abi" / "include" / "ferrule"
PAGES = "".join((ROOT / "docs" / name).read_text() for name in ("abi.md", "layers.md"))


def code_in(*patterns):
    text = "".join(path.read_text() for pattern in patterns for path in INCLUDE.glob(pattern))
    return re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)


def quoted(text):
    return set(re.findall(r"`([\w/.]+)(?:\(i\))?`", text))


@pytest.mark.parametrize(
    ("headers", "pattern"),
    [
        (["host/*.h", "plugin/*.h"], r"FR_API[^(;]*\b(fr_\w+)\("),
        (["plugin/*.h", "ext/*.h", "kit/blocks.h"], r"static inline[^(]*\b(fr_\w+)\("),
        (["plugin/layer.h"], r"#define (FR_ARG_\w+)"),
        (["plugin/functions.h", "plugin/registration.h"], r"(FR_\w+) = \d"),
        (["base.h"], r"(FR_(?!\w*(?:FLOAT|DTYPE))\w+) = \d"),
        (["ext/*.h"], r'_HOOK "(.+)"'),
    ],
    ids=["exports", "calls", "parameters", "functions", "statuses", "hooks"],
)
def test_every_name_is_listed(headers, pattern):
    declared = set(re.findall(pattern, code_in(*headers)))
    assert declared
    assert declared - quoted(PAGES) == set()


def test_every_optional_header_is_listed():
    headers = {
        f"{kind}/{path.name}" for kind in ("ext", "kit") for path in INCLUDE.glob(f"{kind}/*")
    }
    assert {name for name in quoted(PAGES) if re.match("(ext|kit)/", name)} == headers


def test_each_layers_row_has_its_settings():
    structs = re.findall(
        r"struct (fr_\w+_desc|fr_call) \{(.*?)\}", code_in("plugin/*.h"), re.DOTALL
    )
    assert structs
    for name, body in structs:
        (row,) = (line for line in PAGES.splitlines() if f"`{name}`" in line)
        fields = set(re.findall(r"(\w+)(?:\[\w+\])?;", body)) - {"struct_size", "reserved"}
        assert {word for word in quoted(row) if not word.startswith("fr_")} == fields


def test_no_page_names_what_the_headers_lack():
    declared = set(re.findall(r"\w+", code_in("**/*.h")))
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        named = set(re.findall(r"\b(?:fr|FR)_\w*[^\W_]\b", page.read_text()))
        assert named - declared == set(), page
