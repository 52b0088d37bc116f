"""The server of nvidia-pytriton on loopback, and requests to it through the official client."""

import contextlib
import importlib.util
import json
import os
import queue
import re
import shutil
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import host_process

grpc = pytest.importorskip("tritonclient.grpc", reason="needs Triton: run scripts/test-triton")
Refusal = grpc.InferenceServerException

PATIENCE = 60
PROMPT = "The capital of France is"
GREEDY = {"temperature": 0, "max_tokens": 24}
ENDLESS = {"max_tokens": None, "ignore_eos": True}
PLAIN = "model_transaction_policy { decoupled: false }"
FACTS = {
    "exclude_input_in_output": True,
    "return_finish_reason": True,
    "return_logprobs": True,
    "return_num_input_tokens": True,
    "return_num_output_tokens": True,
}


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def tensors(**inputs):
    """A dict becomes JSON, and a list several elements."""
    for name, value in inputs.items():
        elements = value if isinstance(value, list) else [value]
        elements = [json.dumps(each) if isinstance(each, dict) else each for each in elements]
        is_flag = isinstance(value, bool)
        tensor = grpc.InferInput(name, [len(elements)], "BOOL" if is_flag else "BYTES")
        yield tensor.set_data_from_numpy(np.array(elements, bool if is_flag else object))


def outputs_of(result):
    """Lists by name. Decoding is strict, so half a character fails."""
    arrays = {each.name: result.as_numpy(each.name) for each in result.get_response().outputs}
    return {
        name: [each.decode() for each in array] if array.dtype == object else array.tolist()
        for name, array in arrays.items()
    }


def token_ids(*responses, choice=0):
    """The chosen token comes first in each map of `logprobs`."""
    maps = [each for response in responses for each in json.loads(response["logprobs"][choice])]
    return [int(next(iter(each))) for each in maps]


def text_of(*responses, choice=0):
    return "".join(response["text_output"][choice] for response in responses)


class Stream:
    """One gRPC stream, which carries any number of requests."""

    def __init__(self, address):
        self.client = grpc.InferenceServerClient(address)
        self.arrivals = queue.Queue()
        self.unfinished = 0
        self.client.start_stream(lambda result, error: self.arrivals.put((result, error)))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        # Server 2.51 never unloads a model if a cancellation meets a last response.
        self.client.stop_stream(cancel_requests=self.unfinished > 0)
        self.client.close()

    def send(self, model, request_id="", outputs=None, options=None, **inputs):
        """`options` are for the client's async_stream_infer."""
        options = {
            "outputs": outputs and [*map(grpc.InferRequestedOutput, outputs)],
            **(options or {}),
        }
        self.client.async_stream_infer(
            model, [*tensors(**inputs)], request_id=request_id, **options
        )
        self.unfinished += 1

    def receive(self):
        """(request id, outputs, whether it is the last)."""
        result, error = self.arrivals.get(timeout=PATIENCE)
        if error:
            self.unfinished -= 1
            raise error
        response = result.get_response()
        is_last = response.parameters["triton_final_response"].bool_param
        self.unfinished -= is_last
        return response.id, outputs_of(result), is_last

    def collect(self):
        """The remaining responses, by request id."""
        responses = {}
        while self.unfinished:
            request_id, outputs, _ = self.receive()
            responses.setdefault(request_id, []).append(outputs)
        return responses


class Server:
    def __init__(self, folder):
        self.repository = folder / "models"
        self.repository.mkdir(parents=True)
        self.log = folder / "log"
        ports = set()
        while len(ports) < 3:
            ports.add(host_process.free_port())
        self.ports = dict(zip(["grpc", "http", "metrics"], ports, strict=True))
        self.address = f"127.0.0.1:{self.ports['grpc']}"

    @contextlib.contextmanager
    def running(self, backends, *flags, **environment):
        package = Path(importlib.util.find_spec("pytriton").origin).parent
        command = [package / "tritonserver" / "bin" / "tritonserver", *flags]
        command += [f"--model-repository={self.repository}", f"--backend-directory={backends}"]
        command += ["--allow-gpu-metrics=false"]
        for service, port in self.ports.items():
            command += [f"--{service}-address=127.0.0.1", f"--{service}-port={port}"]

        def is_up():
            return "Started Metrics Service" in self.log.read_text()

        with (
            host_process.running(
                command, os.environ | environment, self.log, is_up
            ) as self.process,
            grpc.InferenceServerClient(self.address) as self.client,
        ):
            yield self

    def write(self, name, settings, config="", version=1):
        """Puts a model in the repository, and returns its version's folder."""
        folder = self.repository / name / str(version)
        folder.mkdir(parents=True, exist_ok=True)
        (folder.parent / "config.pbtxt").write_text(f'backend: "ferrule"\n{config}')
        text = settings if isinstance(settings, str) else json.dumps(settings, default=str)
        (folder / "model.json").write_text(text)
        return folder

    def load(self, name, settings, config=""):
        self.write(name, settings, config)
        self.client.load_model(name)
        return name

    def unload(self, name):
        self.client.unload_model(name)

        def is_gone():
            models = self.client.get_model_repository_index().models
            return all(each.state in {"", "UNAVAILABLE"} for each in models if each.name == name)

        eventually(is_gone)

    def remove(self, name):
        self.unload(name)
        shutil.rmtree(self.repository / name, ignore_errors=True)

    def stream(self):
        return Stream(self.address)

    def responses(self, model, **inputs):
        with self.stream() as stream:
            stream.send(model, **inputs)
            return stream.collect()[""]

    def ask(self, model, **inputs):
        (response,) = self.responses(model, **inputs)
        return response

    def generate(self, model, prompt=PROMPT, **sampling):
        """With the facts that the engine's result has too."""
        sampling = {"logprobs": 0} | sampling
        return self.ask(model, text_input=prompt, sampling_parameters=sampling, **FACTS)

    def open(self, service, path, body=None):
        url = f"http://127.0.0.1:{self.ports[service]}/{path}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(url, body and json.dumps(body).encode(), PATIENCE)

    def post(self, model, **body):
        """The status and the reply of /generate."""
        try:
            with self.open("http", f"v2/models/{model}/generate", body) as reply:
                return reply.status, json.load(reply)
        except urllib.error.HTTPError as failure:
            with failure:
                return failure.code, json.load(failure)

    def metrics(self, model):
        with self.open("metrics", "metrics") as reply:
            found = re.findall(
                rf'^(\w+){{model="{model}",version="1"}} (.*)', reply.read().decode(), re.M
            )
        return {name: float(value) for name, value in found}

    def is_idle(self, model):
        now = self.metrics(model)
        gauges = ["requests_running", "requests_waiting", "cache_blocks_used"]
        return not any(now[f"ferrule_{name}"] for name in gauges)

    def statistics(self, model):
        return self.client.get_inference_statistics(model).model_stats[0]

    def ferrule_threads(self):
        count = 0
        for task in Path(f"/proc/{self.process.pid}/task").iterdir():
            with contextlib.suppress(OSError):  # it has ended
                count += (task / "comm").read_text().startswith("ferrule")
        return count

    def mapped_files(self):
        return Path(f"/proc/{self.process.pid}/maps").read_text()


def assert_same(response, result):
    """As a result of ferrule's generate(), with logprobs, to the last bit of each float."""
    assert token_ids(response) == result.token_ids
    assert response["text_output"] == [result.text]
    assert response["finish_reason"] == [result.finish_reason]
    assert response["num_input_tokens"] == [result.prompt_tokens]
    assert response["num_output_tokens"] == [len(result.token_ids)]
    logprobs = [
        {int(token): float(np.float32(entry["logprob"])) for token, entry in each.items()}
        for each in json.loads(response["logprobs"][0])
    ]
    assert logprobs == result.logprobs
