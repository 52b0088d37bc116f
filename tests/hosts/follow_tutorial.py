"""Follows docs/tutorial.md in the current folder, with the programs on the PATH.

.ci/check-pip-install runs it. A block of code is the file that its first line names, and a diff
changes one. In a console block, `...` stands for any text within a line of the expected output.
"""

import contextlib
import http.client
import os
import re
import subprocess
from pathlib import Path

import host_process

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
PORT = host_process.free_port()


def write_file(block):
    Path(re.match(r"(?:/\*|#) (\S+)", block)[1]).write_text(block)


def apply_diff(block):
    heading, hunks = block.split("\n", 1)
    path = Path(heading.removeprefix("--- "))
    text = path.read_text()
    for hunk in hunks.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    path.write_text(text)


def is_serving():
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", PORT)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except ConnectionError:
            return False


def run(command, should_fail, servers):
    """Returns what it printed."""
    program, *words = command.split()
    if program == "cd":
        os.chdir(*words)
        return ""
    if program == "export":
        os.environ.update(word.split("=") for word in words)
        return ""
    if words[-1] == "&":
        log = Path("server.log").resolve()
        servers.enter_context(host_process.running([program, *words[:-1]], None, log, is_serving))
        return log.read_text()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, shell=True, text=True, check=False, **pipes)
    assert done.returncode == int(should_fail), done.stdout
    return done.stdout


def run_console(block, servers):
    for entry in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        command, *expected = entry.replace("8000", str(PORT)).splitlines()
        print(f"$ {command}", flush=True)
        printed = run(command, any(line.startswith("ferrule: ") for line in expected), servers)
        for line in expected:
            pattern = ".*".join(map(re.escape, line.split("...")))
            found = re.search(f"^{pattern}$", printed, re.MULTILINE)
            assert found, f"expected {line!r} in:\n{printed}"
            print(found[0][:200], flush=True)


def main():
    # vLLM's defaults report usage, and look for this machine's outward address.
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
    os.environ["no_proxy"] = f"127.0.0.1,{os.getenv('no_proxy', os.getenv('NO_PROXY', ''))}"
    with contextlib.ExitStack() as servers:
        actions = {"c": write_file, "python": write_file, "diff": apply_diff}
        actions["console"] = lambda block: run_console(block, servers)
        for language, block in BLOCKS:
            actions[language](block)
        assert is_serving(), "the tutorial ends with a server"


if __name__ == "__main__":
    main()
