"""The `ferrule` that pip puts on the PATH. It becomes the C program inside the package."""

import os
import signal
import sys

from ferrule._library import program_path


def main() -> None:
    # Python ignores these, and an ignored signal stays ignored across exec.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execv(program_path(), ["ferrule", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"ferrule: cannot run {program_path()}: {error.strerror}")


if __name__ == "__main__":
    main()
