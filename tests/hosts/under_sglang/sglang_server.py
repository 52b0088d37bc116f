"""Running the same requests in an SGLang server and in Ferrule's engine."""

import contextlib
import json
import multiprocessing
import os
import random
import re
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

import host_process

GREEDY = {"temperature": 0, "ignore_eos": True}


def assert_close(theirs, ours):
    """The logits are the same bits, but torch sums over them in its own order."""
    assert theirs == pytest.approx(ours, abs=2e-5, rel=0), (theirs, ours)


def logprobs(meta, side):
    """In the engine's form: for each token, a dict of it and the top ones."""
    chosen = meta[f"{side}_token_logprobs"]
    tops = meta.get(f"{side}_top_logprobs") or [[]] * len(chosen)
    return [
        None if token[0] is None else {id: logprob for logprob, id, _ in [token, *top]}
        for token, top in zip(chosen, tops, strict=True)
    ]


def assert_same_logprobs(theirs, ours):
    assert [row is None for row in theirs] == [row is None for row in ours]
    for their_row, our_row in zip(filter(None, theirs), filter(None, ours), strict=True):
        assert_close(their_row, our_row)


class Server:
    def __init__(self, engine, log_path):
        self.engine, self.log_path = engine, log_path
        self.port = host_process.free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def arguments(self, model, flags, options):
        """Every read of a page that was never written gives NaN."""
        extra = json.dumps({"ferrule": {"poison_cache": True, "threads": 1} | options})
        place = [f"--model-path={model}", "--host=127.0.0.1", f"--port={self.port}"]
        own = ["--max-total-tokens=4096", f"--model-loader-extra-config={extra}"]
        return ["serve", *place, *own, "--sleep-on-idle", *flags]

    def is_up(self):
        return "The server is fired up" in self.log_path.read_text()

    def request(self, route, body):
        """Returns the status and the text."""
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + route, json.dumps(body).encode(), headers)
        try:
            reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request, timeout=600
            )
        except urllib.error.HTTPError as error:
            reply = error
        except OSError:
            pytest.fail(self.log_path.read_text())
        with reply:
            return reply.status, reply.read().decode()

    def post(self, route, **body):
        status, text = self.request(route, body)
        assert status == 200, text + self.log_path.read_text()
        return json.loads(text)

    def prompt(self, length, seed):
        """Without the last id, which SGLang reports as 0 in a prompt's log-probabilities."""
        vocabulary = range(self.engine.description["vocabulary"] - 1)
        return random.Random(seed).choices(vocabulary, k=length)

    def reply_logprobs(self, prompt, reply, top):
        """The engine's logits through the softmax that SGLang uses, so that the bits must match."""
        import torch

        logits = self.engine.logits(prompt + reply[:-1])[len(prompt) - 1 :]
        rows = torch.from_numpy(logits).log_softmax(-1)
        return [
            {id: row[id].item() for id in [token, *row.topk(top).indices.tolist()]}
            for token, row in zip(reply, rows, strict=True)
        ]

    def generate(self, prompts, max_tokens, top=0, scores_prompt=False, ignore_eos=True):
        """Checks every greedy token and its log-probability, and returns the replies."""
        settings = GREEDY | {"ignore_eos": ignore_eos}
        replies = self.post(
            "/generate",
            input_ids=prompts,
            sampling_params=settings | {"max_new_tokens": max_tokens},
            return_logprob=True,
            top_logprobs_num=top,
            logprob_start_len=0 if scores_prompt else -1,
        )
        settings["prompt_logprobs"] = top if scores_prompt else None
        references = self.engine.generate(prompts, max_tokens, **settings)
        for prompt, reply, reference in zip(prompts, replies, references, strict=True):
            assert reply["output_ids"] == reference.token_ids, (reply, reference)
            given = logprobs(reply["meta_info"], "output")
            expected = self.reply_logprobs(prompt, reference.token_ids, top)
            assert given == expected, (given, expected)
            if scores_prompt:
                given = logprobs(reply["meta_info"], "input")
                assert_same_logprobs(given, reference.prompt_logprobs)
        return replies

    def logged(self, field):
        """Its values in the lines that the scheduler logs for each batch."""
        return [*map(int, re.findall(rf"#{field}: (\d+)", self.log_path.read_text()))]


def _serve(arguments, environment, log_path):
    from sglang.cli.main import main

    os.setsid()
    os.environ.update(environment)
    with log_path.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    sys.argv[1:] = arguments
    main()


@contextlib.contextmanager
def forked(model, engine, log_path, flags, options):
    """`sglang serve`, with its processes forked and not spawned, which takes seconds."""
    server = Server(engine, log_path)
    log_path.write_text("")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sglang_preloaded"])
    arguments = server.arguments(model, flags, options), dict(os.environ), log_path
    process = context.Process(target=_serve, args=arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        process.start()
    with host_process.watching(process.pid, process.is_alive, log_path, server.is_up):
        yield server


@contextlib.contextmanager
def spawned(model, engine, log_path, flags):
    """`sglang serve`, just as a user starts it."""
    server = Server(engine, log_path)
    command = [Path(sys.executable).with_name("sglang"), *server.arguments(model, flags, {})]
    with host_process.running(command, os.environ, log_path, server.is_up):
        yield server
