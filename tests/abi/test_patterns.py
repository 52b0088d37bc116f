"""kit/pattern.h, against Python's own regular expressions."""

import random
import re
import subprocess
import warnings

import pytest

NAMES = ["", "a", "b", "ab", "aab", "a.b", "a.a.b", "b.1", "a1_b", "a-b.ab", "11.a", "aaaa", "a,b"]
ATOMS = ["a", "a", "b", "1", "_", "-", ".", r"\.", r"\d", r"\w", "[ab]", "[^.]", r"[\d.a-b-]"]
REPEATS = ["", "", "", "?", "*", "+", "*?", "+?", "??"]
COUNTS = ["{0}", "{2}", "{1,}", "{0,2}", "{1,3}?"]


@pytest.fixture
def match(build_dir):
    """For each pattern, None if it is refused. Or for each name, 2 if it matches the whole, and 1
    if only what follows a dot."""

    def run(patterns, names=NAMES):
        command = [build_dir / "bin" / "match_patterns", *names]
        text = "".join(f"{each}\n" for each in patterns)
        lines = subprocess.check_output(command, input=text, text=True, timeout=60).splitlines()
        return [None if line == "refused" else list(map(int, line)) for line in lines]

    return run


def in_python(pattern):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # of what a class may mean one day
        whole, key = re.compile(pattern), re.compile(rf"(.*\.)?({pattern})$")
    return [bool(whole.fullmatch(name)) + bool(key.match(name)) for name in NAMES]


def well_formed(rng, depth=0):
    def piece():
        if rng.random() < 0.08:
            return rng.choice("^$")
        if depth < 2 and rng.random() < 0.3:
            return f"({rng.choice(['', '?:'])}{well_formed(rng, depth + 1)}){rng.choice(REPEATS)}"
        return rng.choice(ATOMS) + rng.choice(REPEATS * 2 + COUNTS)

    branches = range(rng.choice([1, 1, 2, 3]))
    return "|".join("".join(piece() for _ in range(rng.randrange(4))) for _ in branches)


def test_what_is_supported_matches_as_in_python(match):
    rng = random.Random(0)
    patterns = [well_formed(rng) for _ in range(3000)]
    expected = list(map(in_python, patterns))
    assert {each for row in expected for each in row} == {0, 1, 2}
    for pattern, ours, theirs in zip(patterns, match(patterns), expected, strict=True):
        assert ours == theirs, pattern


def test_any_other_text_is_refused_or_means_the_same(match):
    rng = random.Random(0)
    pieces = [*"aab1,.-_()[]{}|^$*+?\\:=!dwé", "(?", "[a", "b]", "{1", "2}"]
    patterns = ["".join(rng.choices(pieces, k=rng.randrange(1, 8))) for _ in range(200_000)]
    taken = {p: row for p, row in zip(patterns, match(patterns), strict=True) if row}
    assert 3000 < len(taken) < 50_000
    for pattern, ours in taken.items():
        assert ours == in_python(pattern), pattern


def test_the_largest_patterns(match):
    nested = "(" * 170 + "a" + ")*" * 170  # a matcher that backtracks would never finish
    taken = [nested, "a*" * 256, "a{0,999}a{0,23}"]
    assert match(taken, ["a" * 1000, "a" * 1000 + "b"]) == [[2, 0]] * 3
    refused = ["a*" * 256 + "a", "a{0,999}a{0,24}", "a{999}a{999}", "(" * 512, "a{1000}"]
    assert match(refused) == [None] * 5


def test_matching_needs_no_memory_and_no_regex_library(build_dir):
    command = ["nm", "-D", "--undefined-only", build_dir / "bin" / "match_patterns"]
    needed = subprocess.check_output(command, text=True)
    assert "fgets" in needed
    assert not re.findall(r"alloc|regcomp|pcre", needed)
