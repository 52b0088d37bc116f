"""Time against text length, and the cost of loading, beside the tokenizers package.

    FERRULE_LIBRARY=build/dev/lib/libferrule.so PYTHONPATH=host-shims/python \\
        python tests/bench/tokenizer.py [--tokenizers NAME...] [--sizes BYTES...]

Encoding is linear where the nanoseconds per byte stay level along a row. Times are CPU time, and
include making the Python list of ids.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["TOKENIZERS_PARALLELISM"] = "false"
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "parity"))

import tokenizer_files
from random_text import WORDS, random_texts
from tokenizer_pair import Pair

# The tokenizers package panics on ten million spaces, at its regex library's retry limit.
ORACLE_MAX_BYTES = 1_000_000

UNITS = {
    "words": " ".join(random.Random(0).choices(WORDS[:35], k=20_000)),
    "many scripts": "".join(random_texts(0, 2000)),
    "one word": "".join(random.Random(0).choices("etaoinshr", k=100_000)),
    "one letter": "a",
    "spaces": " ",
    "spaces, newlines": "  \n",
    "digits": "1234567",
    "combining marks": "\u0301\u0316",
    "added-token starts": "<unused<|<",
}

MEASURE_LOAD = """
import re, sys, time
import {module}
def kib(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
before, start = kib("VmRSS"), time.process_time()
tokenizer = {module}.{opener}(sys.argv[1])
print(f"{{time.process_time() - start:.2f}} s, {{(kib('VmHWM') - before) / 1024:.0f}} MiB at peak")
"""


def text_of(unit, size):
    """The last letter keeps a run of spaces from ending the text, which regexes find easier."""
    data = unit.encode()
    return (data * (size // len(data) + 1))[: size - 1].decode(errors="ignore") + "x"


def best_time(encode, text):
    times = []
    while len(times) < 5 and sum(times) < 0.5:
        start = time.process_time()
        ids = encode(text)
        times.append(time.process_time() - start)
    return min(times), ids


def compare(pair, unit, size_list):
    for size in size_list:
        text = text_of(unit, size)
        seconds, ids = best_time(pair.ours.encode, text)
        theirs = "-"
        if size <= ORACLE_MAX_BYTES:
            oracle_seconds, [expected] = best_time(pair.oracle.encode_batch_fast, [text])
            assert ids == expected.ids
            theirs = f"{oracle_seconds / size * 1e9:.0f}"
        yield f"{seconds / size * 1e9:.0f} ({theirs})"


def compare_short_texts(pair):
    """One call for each text here, and one for the whole batch in the tokenizers package."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS[:35], k=12)).capitalize() + "." for _ in range(2000)]
    ours, _ = best_time(lambda batch: [*map(pair.ours.encode, batch)], texts)
    theirs, _ = best_time(pair.oracle.encode_batch_fast, texts)
    size = sum(map(len, texts))
    return f"{ours / size * 1e9:.0f} ({theirs / size * 1e9:.0f})"


def write_large_file(folder):
    """As many tokens and merges as the largest published files have, and their layout."""
    rng = random.Random(0)
    tokens = dict.fromkeys("▁abcdefghijklmnopqrstuvwxyz")
    letters = list(tokens)
    while len(tokens) < 262_144:
        word = "".join(rng.choices(letters, k=rng.randint(2, 8)))
        tokens |= dict.fromkeys(word[a:b] for b in range(len(word) + 1) for a in range(b))
    cuts = ((token[:i], token[i:]) for token in tokens for i in range(1, len(token)))
    merges = rng.sample(list(cuts), 535_000)
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges}
    added = [tokenizer_files.added(f"<unused{i}>") | {"id": len(tokens) + i} for i in range(6400)]
    path = Path(folder) / "large.json"
    contents = json.dumps({"added_tokens": added, "model": model}, indent=2, ensure_ascii=False)
    path.write_text(contents, encoding="utf-8")
    return path


def report_load(name, path):
    print(f"\n{name}: {path.stat().st_size / 1e6:.1f} MB")
    for module, opener in [("ferrule", "Tokenizer"), ("tokenizers", "Tokenizer.from_file")]:
        print(f"  load by {module}: ", end="", flush=True)
        script = MEASURE_LOAD.format(module=module, opener=opener)
        subprocess.run([sys.executable, "-c", script, path], check=True)


def print_row(label, cells):
    print(f"  {label:24}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [*tokenizer_files.PUBLISHED, *tokenizer_files.TRAINED]
    parser.add_argument("--tokenizers", nargs="*", choices=names, default=["granite", "llama2"])
    parser.add_argument("--sizes", nargs="+", type=int, default=[10**4, 10**5, 10**6, 10**7])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.tokenizers:
            path = tokenizer_files.tokenizer_file(name, folder)
            report_load(name, path)
            print_row("ns per byte (tokenizers)", [f"{size:,} B" for size in arguments.sizes])
            pair = Pair(path)
            for label, unit in UNITS.items():
                print_row(label, compare(pair, unit, arguments.sizes))
            print_row("texts of 12 words", [compare_short_texts(pair)])
        report_load("262,144 tokens and 535,000 merges", write_large_file(folder))


if __name__ == "__main__":
    main()
