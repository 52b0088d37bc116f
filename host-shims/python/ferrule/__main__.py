"""The `ferrule` that pip puts on the PATH. It becomes the C program inside the package."""

import importlib
import os
import signal
import sys

from ferrule._library import program_path


def main() -> None:
    # The C program would seek these on the PATH, where this environment may not be.
    if sys.argv[1:2] in (["chat"], ["serve"]):
        importlib.import_module(f"ferrule.commands.{sys.argv[1]}").main(sys.argv[2:])
        return
    # Python ignores these, and an ignored signal stays ignored across exec.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execv(program_path(), ["ferrule", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"ferrule: cannot run {program_path()}: {error.strerror}")


if __name__ == "__main__":
    main()
