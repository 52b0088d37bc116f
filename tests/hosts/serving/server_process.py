"""`ferrule serve` as a child process, on a free port of the loopback address."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

GREEDY = {"temperature": 0}
WITH_IDS = {"extra_body": {"return_token_ids": True}}
ENDLESS_SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 30_000}


def following(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return value


def events(response):
    """The objects in a stream, which must end with its marker."""
    for line in filter(None, response.iter_lines()):
        assert line.startswith("data: ")
        if line == "data: [DONE]":
            return
        yield json.loads(line.removeprefix("data: "))
    raise AssertionError("the stream was cut short")


class Client:
    def __init__(self, url, key=None):
        self.url = url
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)

    def close(self):
        self.http.close()
        self.openai.close()

    def post(self, path, status=200, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == status, response.text
        return response.content and response.json()

    def refusal(self, path, status=400, **body):
        return self.post(path, status, **body)["error"]["message"]

    def tokens(self, prompt, **body):
        reply = self.post(
            "/v1/completions", prompt=prompt, **GREEDY | WITH_IDS["extra_body"] | body
        )
        return reply["choices"][0]["token_ids"]

    @contextlib.contextmanager
    def stream(self, path="/v1/completions", **body):
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            yield events(response)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        found = [each for each in samples if each.name == f"ferrule_{name}"]
        assert found, name
        return sum(each.value for each in found if labels.items() <= each.labels.items())

    def wait_until_idle(self):
        """Every block must then be back."""
        held = ("requests_admitted", "sequences_running", "sequences_waiting")
        wait_until(lambda: not any(map(self.metric, held)))
        assert self.metric("cache_blocks_used") == 0


@contextlib.contextmanager
def serving(model, *flags, key=None, environment=None):
    """Yields a client with the `process` and its `log`. A traceback in that fails the test."""
    command = [sys.executable, "-m", "ferrule", "serve", model, "--port", 0, "--name", "m", *flags]
    if "--device" not in flags:
        command += ["--device", "cpu"]
    with tempfile.NamedTemporaryFile() as file:
        log, variables = Path(file.name).read_text, os.environ | (environment or {})
        with subprocess.Popen(
            map(str, command), stdout=file, stderr=file, env=variables
        ) as process:

            def address():
                assert process.poll() is None, log()
                return re.search(r"serving at (\S+)/v1\n", log())

            try:
                with contextlib.closing(Client(wait_until(address, 600)[1], key)) as client:
                    client.process, client.log = process, log
                    yield client
            finally:
                process.kill()
        assert "Traceback" not in log(), log()
