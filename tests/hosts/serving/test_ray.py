"""Under a real Ray Serve: see scripts/test-ray."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import httpx
import pytest

import ferrule
from server_process import GREEDY, WITH_IDS, Client, wait_until

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs Ray: run scripts/test-ray")

PROMPT = "one, two, three,"
MESSAGES = [{"role": "user", "content": "Name a colour."}]
ENDLESS = {"prompt": "a", "max_tokens": 1 << 18, "ignore_eos": True}
PORT = 8000  # nothing else is in this network
URL = f"http://127.0.0.1:{PORT}"


@pytest.fixture(scope="module")
def cluster(smollm2, gpt2):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("replicas listen on every interface, so this needs scripts/test-ray's network")
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as home:
        # By default Ray reports usage, aims a socket outside to learn its address, and without
        # this file asks three clouds for metadata.
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("HOME", home)
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        import ray
        from ray import serve

        resources = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 100 << 20}
        ray.init(
            "local",
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=home,
            **resources,
        )
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": PORT})
            yield serve
        finally:
            serve.shutdown()
            ray.shutdown()


@pytest.fixture
def deploy(cluster):
    from ferrule.ray import build_app

    def run(model, key=None, **arguments):
        arguments |= {"model": str(model), "name": "m", "api_key": key}
        cluster.run(build_app(arguments), name="app")
        return clients.enter_context(contextlib.closing(Client(URL, key)))

    with contextlib.ExitStack() as clients:
        yield run
    cluster.delete("app")


def replicas():
    """This test's own, among its descendants."""
    import psutil  # Ray brings it

    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "ServeReplica:app:ferrule" in " ".join(process.cmdline()):
                found.append(process)
    return found


def test_smollm2_gives_the_engines_tokens(deploy, smollm2, model):
    server = deploy(smollm2, key="123", max_requests="2")  # as text, like Ray's command line
    assert server.tokens(PROMPT) == model.generate(PROMPT, **GREEDY).token_ids
    expected = model.chat(MESSAGES, **GREEDY)
    settings = {"model": "m", "messages": MESSAGES, "max_tokens": 16, **GREEDY}
    (choice,) = server.openai.chat.completions.create(**settings, **WITH_IDS).choices
    assert (choice.token_ids, choice.message.content) == (expected.token_ids, expected.text)
    chunks = server.openai.chat.completions.create(**settings, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert "max_requests is 2" in server.refusal("/v1/completions", prompt="a", n=3)
    assert httpx.get(f"{server.url}/v1/models", trust_env=False).status_code == 401
    assert [process.nice() for process in replicas()] == [os.nice(0)]


@pytest.mark.usefixtures("deploy")  # which deletes the application
def test_an_out_of_tree_plugin_from_the_command_line(gpt2, build_dir):
    import ray

    plugins = [str(build_dir / "lib" / "examples" / "gpt2.so")]
    with ferrule.load(gpt2, "cpu", plugins=plugins) as model:
        expected = model.generate(PROMPT, **GREEDY).token_ids
    command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", "--name", "app"]
    command += ["--address", ray.get_runtime_context().gcs_address, "ferrule.ray:build_app"]
    arguments = [f"model={gpt2}", f"plugins={json.dumps(plugins)}", "replicas=1"]
    subprocess.run([*command, *arguments], check=True, timeout=600)
    with contextlib.closing(Client(URL)) as server:
        assert server.tokens(PROMPT) == expected


def test_a_replica_batches_many_and_notices_their_leaving(deploy, quick):
    server = deploy(quick, dummy_weights=True)
    with contextlib.ExitStack() as streams:
        for _ in range(12):  # Ray's own limit is five
            streams.enter_context(server.stream(**ENDLESS))
        wait_until(lambda: server.metric("sequences_running") == 12)
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json=ENDLESS, timeout=1)
    server.wait_until_idle()


def test_requests_succeed_after_a_replica_is_killed(cluster, deploy, smollm2, model):
    expected = model.generate(PROMPT, 4, **GREEDY).token_ids
    server = deploy(smollm2, replicas=2)

    def check_requests():
        with ThreadPoolExecutor(4) as pool:
            replies = pool.map(lambda _: server.tokens(PROMPT, max_tokens=4), range(20))
            assert list(replies) == [expected] * 20

    def replaced():
        check_requests()
        states = cluster.status().applications["app"].deployments["ferrule"].replica_states
        return states == {"RUNNING": 2} and len({*replicas()} - {survivor, killed}) == 1

    check_requests()
    survivor, killed = replicas()
    killed.send_signal(signal.SIGKILL)
    wait_until(lambda: killed not in replicas())
    wait_until(replaced, 300)
    survivor.send_signal(signal.SIGKILL)  # so that the new one has to answer
    wait_until(lambda: survivor not in replicas())
    check_requests()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"model": None}, "needs the argument model"),
        ({"device": "cuda:1"}, "Ray chooses"),
        ({"replicas": "two"}, "replicas must be an integer"),
        ({"admin_routes": "true"}, "only one replica"),
    ],
)
def test_bad_arguments_are_refused(cluster, arguments, words):
    from ferrule.ray import build_app

    with pytest.raises(ferrule.Error, match=words):
        build_app({"model": "."} | arguments)


def test_a_model_that_cannot_load_says_why(cluster, deploy, quick):
    with pytest.raises(RuntimeError, match="failed"):
        deploy(quick, colour=1)
    told = cluster.status().applications["app"].deployments["ferrule"].message
    assert "unknown option colour" in told
