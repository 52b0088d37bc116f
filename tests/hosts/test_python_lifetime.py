"""Threads, interrupts, forks and closing, in the Python package."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule

ENDLESS = {"max_tokens": None, "ignore_eos": True}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_idle(model):
    statistics = model.statistics()
    return statistics["waiting"] == statistics["running"] == statistics["blocks_used"] == 0


def native_threads():
    return set(os.listdir("/proc/self/task"))


def test_threads_share_a_model(model):
    def ask(number):
        return model.generate(f"Number {number} is", 4, temperature=1, seed=number)

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(ask, range(6)))
    assert together == [ask(number) for number in range(6)]


def test_ctrl_c_cancels_the_requests(model):
    def interrupt():
        wait_until(lambda: model.statistics()["running"] == 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        model.generate(["one", "two"], **ENDLESS)
    signal.signal(signal.SIGINT, previous)
    wait_until(lambda: is_idle(model))


def test_a_stream_is_cancelled_when_closed_or_dropped(model):
    with model.stream("one", **ENDLESS) as stream:
        assert next(stream)
    assert (list(stream), stream.result.finish_reason) == ([], "cancelled")
    for _ in model.stream("two", **ENDLESS):
        break
    model.stream("never read", **ENDLESS)
    wait_until(lambda: is_idle(model))


def test_another_thread_can_close_a_stream(model):
    stream = model.stream("one", **ENDLESS)
    with ThreadPoolExecutor(1) as pool:
        pieces = pool.submit(list, stream)
        wait_until(lambda: stream.result.text)
        stream.close()
    assert "".join(pieces.result()) == stream.result.text
    assert stream.result.finish_reason == "cancelled"


def test_use_after_close_is_an_error(smollm2):
    model = ferrule.load(smollm2, device="cpu")
    stream = model.stream("one", **ENDLESS)
    finished = model.stream("two", 1, ignore_eos=True)
    list(finished)
    model.close()
    model.close()
    assert stream.result.finish_reason == "cancelled"
    assert (list(finished), finished.result.finish_reason) == ([], "length")
    for call in (
        lambda: model.generate("a"),
        lambda: model.stream("a"),
        lambda: model.logits([1]),
        lambda: model.tokenize("a"),
        lambda: model.detokenize([1]),
        lambda: next(stream),
        model.statistics,
        model.reset_prefix_cache,
    ):
        with pytest.raises(ferrule.Error, match="the model is closed"):
            call()


def test_close_ends_the_calls_of_other_threads(smollm2):
    model = ferrule.load(smollm2, device="cpu", max_batch_tokens=16)
    with ThreadPoolExecutor(2) as pool:
        calls = [
            pool.submit(model.generate, "one", **ENDLESS),
            pool.submit(model.logits, [7] * 4000),
        ]
        wait_until(lambda: model.statistics()["waiting"] + model.statistics()["running"] == 2)
        model.close()
    for call in calls:
        with pytest.raises(ferrule.Error, match="the model is closed"):
            call.result()


@pytest.mark.parametrize("closed", [True, False])
def test_closing_or_dropping_a_model_joins_its_threads(smollm2, closed):
    before = native_threads()
    model = ferrule.load(smollm2, device="cpu", threads=2)
    result = model.generate([504], 1)
    assert native_threads() - before
    if closed:
        model.close()
    else:
        del model
    wait_until(lambda: native_threads() <= before)
    assert result.text


def test_a_forked_child_and_a_busy_exit(smollm2):
    program = f"""
import atexit, os, sys, threading, ferrule
atexit.register(lambda: model.tokenize("still open"))
model = ferrule.load({str(smollm2)!r}, device="cpu")
if os.fork() == 0:
    try:
        model.generate([504])
    except ferrule.Error as error:
        print(error)
    sys.exit()
assert os.wait()[1] == 0
stream = model.stream("one", None, ignore_eos=True)
next(stream)
threading.Thread(target=model.generate, args=("two", None), daemon=True).start()
"""
    command = [sys.executable, "-W", "ignore:This process", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert "fork" in done.stdout
