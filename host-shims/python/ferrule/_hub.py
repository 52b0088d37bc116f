"""From a model's name to its folder. The hub client is the `ferrule` command's."""

import json
import os
import subprocess

from ferrule import _arguments
from ferrule._abi import Status
from ferrule._errors import Error
from ferrule._library import program_path


def resolve(model: object, *, weights: bool, variables: dict[str, str] | None = None) -> bytes:
    """`variables` add to the environment of the download."""
    name = _arguments.file_path("the model", model)
    if os.path.exists(name):
        return os.path.abspath(name)
    if isinstance(model, os.PathLike):
        raise Error(f"{os.fsdecode(name)}: no such folder", Status.NOT_FOUND)
    flags = ["--json"] if weights else ["--json", "--no-weights"]
    command = [str(program_path()), "download", *flags, "--", os.fsdecode(name)]
    try:
        # Standard error is left alone, for the progress bar.
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            check=False,
            env=os.environ | (variables or {}),
        )
        reply = json.loads(os.fsdecode(done.stdout))
    except (OSError, ValueError) as error:
        raise Error(
            f"{os.fsdecode(name)} is not a folder, and `{command[0]} download` failed: {error}",
            Status.NOT_FOUND,
        ) from None
    if done.returncode != 0:
        raise Error(reply["error"], reply["status"])
    return os.fsencode(reply["folder"])


def resolve_drafter(draft: object, *, weights: bool) -> str | None:
    """A name without a slash is left to the library, since it may be a drafter's own."""
    if draft is None or (isinstance(draft, str) and "/" not in draft):
        return draft
    return os.fsdecode(resolve(draft, weights=weights))
