"""The peak memory of `ferrule embed` for 10,000 input lines, and for 100,000.

python tests/bench/embed_memory.py PATH/TO/ferrule MODEL [FLAG...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path


def peak_bytes(command):
    with subprocess.Popen(command) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024


def main(program, model, *flags):
    with tempfile.TemporaryDirectory() as folder:
        texts, vectors = Path(folder, "texts.txt"), Path(folder, "vectors.npy")
        for count in (10_000, 100_000):
            with texts.open("w") as file:
                file.writelines(f"line {i % 1000}\n" for i in range(count))
            peak = peak_bytes(
                [program, "embed", model, "--input", texts, "--output", vectors, *flags]
            )
            print(f"{count:,} lines: {peak / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
