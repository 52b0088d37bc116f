"""`ferrule chat`, from a pipe and on a terminal."""

import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from server_process import ENDLESS_SCHEMA, GREEDY

COMMAND = [sys.executable, "-m", "ferrule", "chat", "--device", "cpu", "--threads", "1"]


def chat(*words, stdin, status=0):
    command = [*COMMAND, *map(str, words)]
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=300, check=False)
    assert done.returncode == status, done.stderr
    return (done.stderr if status else done.stdout).decode()


def test_each_turn_follows_the_last(smollm2, model):
    turns, replies = [{"role": "system", "content": "Be brief."}], []
    for line in ("My name is Zoë.", "/clear"):
        turns.append({"role": "user", "content": line})
        replies.append(model.chat(turns, max_tokens=8, **GREEDY).text)
        turns.append({"role": "assistant", "content": replies[-1]})
    flags = ["--system", "Be brief.", "--max-tokens", 8, "--temperature", 0]
    printed = chat(smollm2, *flags, stdin="My name is Zoë.\r\n\n/clear".encode())
    assert printed == "\n".join(replies) + "\n"


def test_json_and_a_schema(quick):
    printed = chat(quick, "--dummy-weights", "--json", "--schema", '{"const": 5}', stdin=b"a\nb\n")
    first, second = map(json.loads, printed.splitlines())
    assert second["choices"][0]["message"]["content"] == "5"
    assert second["usage"]["prompt_tokens"] > first["usage"]["total_tokens"]


def test_failures_are_told(quick, tmp_path):
    assert "line 1 " in chat(quick, "--dummy-weights", stdin=b"\xff\n", status=2)
    assert "top_p" in chat(quick, "--dummy-weights", "--top-p", 7, stdin=b"", status=2)
    assert "--schema is not JSON" in chat(quick, "--schema", "{", stdin=b"", status=2)
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(quick / name, tmp_path)
    assert "no default chat template" in chat(tmp_path, "--dummy-weights", stdin=b"", status=1)


def wait_until_asleep(process):
    """Python's readline misses a signal that comes between its echo and its wait for a key."""
    deadline = time.monotonic() + 60
    while "State:\tS" not in Path(f"/proc/{process.pid}/status").read_text():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_ctrl_c_stops_only_the_reply(quick):
    ours, theirs = pty.openpty()
    # A shell's background job ignores SIGINT, and its children would inherit that.
    command = ["env", "--default-signal=INT", *COMMAND, quick, "--dummy-weights"]
    command += ["--schema", json.dumps(ENDLESS_SCHEMA)]

    def read_until(text):
        shown = b""
        while text not in shown:
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 1)

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            read_until(b"> ")
            os.write(ours, b"half")
            read_until(b"half")
            wait_until_asleep(process)
            process.send_signal(signal.SIGINT)
            read_until(b"> ")
            for line in (b"one\n", b"/clear\ntwo\n"):
                os.write(ours, line)
                read_until(b"e, ")
                process.send_signal(signal.SIGINT)
                read_until(b"> ")
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
