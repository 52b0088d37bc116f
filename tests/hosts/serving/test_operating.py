"""Keys, limits, metrics, clients that leave, stopping, and the routes that change a model."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest

import ferrule
from server_process import ENDLESS_SCHEMA, GREEDY, Client, following, serving, wait_until

ROOT = Path(__file__).parents[3]
REMEDY = "`pip install '.[serve]'` in Ferrule's source folder"
COMPLETIONS = "/v1/completions"
QUICK = ("--dummy-weights", "--threads", 1)
ENDLESS = {"prompt": "a", "max_tokens": 1 << 18, "ignore_eos": True}
SHORT = {"prompt": "a", "max_tokens": 50, "ignore_eos": True, "return_token_ids": True, **GREEDY}
ADMIN_ROUTES = ("sleep", "wake_up", "reset_prefix_cache", "collective_rpc", "load_model")


@pytest.fixture(scope="module")
def limited(quick):
    flags = ["--max-requests", 3, "--max-body-bytes", 5000, "--option", "max_sequences=1"]
    with serving(
        quick, *QUICK, *flags, key="k3y", environment={"FERRULE_API_KEY": "k3y"}
    ) as server:
        yield server


@contextlib.contextmanager
def unread_request(server, body, sent=None):
    """Sends that many bytes of the body, and leaves at the end of the block."""
    content, address = json.dumps(body).encode(), urlsplit(server.url)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer k3y\r\n"
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(
            f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content[:sent]
        )
        yield


def test_the_default_is_loopback_without_admin_routes(server):
    assert server.url.startswith("http://127.0.0.1:")
    for route in ADMIN_ROUTES:
        assert f"no route POST /{route}" in server.refusal(f"/{route}", 404)
    assert server.http.get(COMPLETIONS).status_code == 405
    from_a_page = server.http.get("/v1/models", headers={"Origin": "null"})
    assert from_a_page.status_code == 403


@pytest.mark.parametrize("key", [None, "k3", "k3yy"])
def test_only_health_needs_no_key(limited, key):
    with contextlib.closing(Client(limited.url, key)) as stranger:
        assert stranger.http.get("/health").status_code == 200
        assert stranger.http.get("/metrics").status_code == 401
        assert "API key" in stranger.refusal(COMPLETIONS, 401, prompt="a")
        with pytest.raises(openai.AuthenticationError):
            stranger.openai.models.list()
    assert limited.openai.models.list().data


def test_an_oversized_body_gets_413(limited):
    fitting = b'{"prompt": "a", "max_tokens": 1}'.ljust(5000)
    assert limited.http.post(COMPLETIONS, content=fitting).status_code == 200
    for content in (fitting + b" ", iter([fitting, b" "]), fitting * 2000):  # one has no length
        response = limited.http.post(COMPLETIONS, content=content)
        assert response.status_code == 413
        assert "5000 bytes" in response.json()["error"]["message"]


def test_a_full_queue_gets_429_and_leaving_empties_it(limited):
    with limited.stream(**ENDLESS) as running:
        next(running)
        with unread_request(limited, ENDLESS), unread_request(limited, ENDLESS | {"stream": True}):
            wait_until(lambda: limited.metric("sequences_waiting") == 2)
            with pytest.raises(openai.RateLimitError, match="the queue is full") as refused:
                limited.openai.completions.create(model="m", prompt="a")
            assert refused.value.response.headers["Retry-After"] == "1"
        wait_until(lambda: limited.metric("sequences_waiting") == 0)
        assert limited.metric("sequences_running") == 1
    with unread_request(limited, ENDLESS, sent=5):
        pass
    limited.wait_until_idle()
    assert limited.metric("generated_tokens_total") < ENDLESS["max_tokens"]
    assert len(limited.tokens("a", max_tokens=3, ignore_eos=True)) == 3


def test_metrics_count_what_was_served(limited):
    def counts():
        return [
            limited.metric("prompt_tokens_total", model="m"),
            limited.metric("generated_tokens_total", model="m"),
            limited.metric("http_requests_total", route=COMPLETIONS, status="200"),
            limited.metric("http_requests_total", route=COMPLETIONS, status="400"),
            limited.metric("http_request_seconds_count", route=COMPLETIONS),
            limited.metric("first_token_seconds_count"),
        ]

    limited.http.get("/health")
    before = counts()
    with limited.stream(prompt=[5, 6, 7], max_tokens=4, ignore_eos=True) as chunks:
        list(chunks)
    limited.refusal(COMPLETIONS)
    wait_until(lambda: [b - a for a, b in zip(before, counts(), strict=True)] == [3, 4, 1, 1, 2, 1])


def joined_tokens(chunks):
    choices = [chunk["choices"][0] for chunk in chunks]
    return [token for c in choices for token in c["token_ids"]], choices[-1]["finish_reason"]


def is_listening(server):
    address = urlsplit(server.url)
    with socket.socket() as probe:
        return probe.connect_ex((address.hostname, address.port)) == 0


def test_sigterm_drains(quick):
    """The two requests cannot start until the one before them leaves, which is after the signal."""
    with (
        serving(quick, *QUICK, "--option", "max_sequences=1") as server,
        ThreadPoolExecutor() as pool,
    ):
        expected = server.post(COMPLETIONS, **SHORT)["choices"]
        with contextlib.ExitStack() as first:
            blocking = first.enter_context(server.stream(**ENDLESS))
            next(blocking)
            whole = pool.submit(server.post, COMPLETIONS, **SHORT)
            with server.stream(**SHORT) as chunks:
                wait_until(lambda: server.metric("sequences_waiting") == 2)
                server.process.send_signal(signal.SIGTERM)
                wait_until(lambda: not is_listening(server))
                first.close()
                assert joined_tokens(chunks) == (expected[0]["token_ids"], "length")
        assert whole.result()["choices"] == expected
        assert server.process.wait(30) == 0


def test_draining_has_a_limit(quick):
    with serving(quick, *QUICK, "--drain-seconds", 0) as server, ThreadPoolExecutor() as pool:
        whole = pool.submit(server.refusal, COMPLETIONS, 503, **ENDLESS)
        with server.stream(**ENDLESS) as chunks:
            wait_until(lambda: server.metric("sequences_running") == 2)
            server.process.send_signal(signal.SIGINT)
            assert "closed" in list(chunks)[-1]["error"]["message"]
        assert "closed" in whole.result()
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("route", "body"),
    [("/collective_rpc", {"method": "reload_weights"}), ("/unload_model", {"model": "m"})],
)
def test_a_waiting_change_does_not_hold_up_the_end(smollm2, route, body):
    flags = ["--threads", 1, "--drain-seconds", 0, "--admin-routes"]
    masked = {"prompt": "a", "max_tokens": 8000, **following(ENDLESS_SCHEMA)}
    with serving(smollm2, *flags) as server, ThreadPoolExecutor() as pool:
        with server.stream(**masked) as chunks:
            change = pool.submit(server.http.post, route, json=body)
            for _ in range(20):
                next(chunks)
            assert not change.done()
            server.process.send_signal(signal.SIGTERM)
            assert "closed" in list(chunks)[-1]["error"]["message"]
        assert change.result().status_code in (200, 503)
        assert server.process.wait(30) == 0


@pytest.fixture(scope="module")
def plugin_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("plugins")


@pytest.fixture(scope="module")
def admin(quick, plugin_folder):
    with serving(quick, *QUICK, "--admin-routes", "--plugin", plugin_folder) as server:
        yield server


def test_sleep_aborts_or_waits(admin):
    def is_sleeping():
        return admin.http.get("/is_sleeping").json()["is_sleeping"]

    expected = admin.tokens(**SHORT)
    masked = {"prompt": "a", "max_tokens": 1 << 18, **following(ENDLESS_SCHEMA)}
    with ThreadPoolExecutor() as pool:
        with admin.stream(**masked):
            sleeping = pool.submit(admin.post, "/sleep?mode=wait")
            start = admin.metric("generated_tokens_total")
            wait_until(lambda: admin.metric("generated_tokens_total") > start + 200)
            assert not sleeping.done()
        sleeping.result()
    assert is_sleeping()
    assert "asleep" in admin.refusal(COMPLETIONS, 503, prompt="a")
    assert admin.http.get("/health").status_code == 200
    admin.post("/wake_up?tags=weights")
    assert is_sleeping()
    admin.post("/wake_up?tags=kv_cache&tags=weights")
    assert not is_sleeping()

    with admin.stream(**ENDLESS, return_token_ids=True) as chunks:
        admin.post("/sleep?level=1")
        assert joined_tokens(chunks)[1] == "abort"
    admin.post("/wake_up")
    assert admin.tokens(**SHORT) == expected


def test_resetting_the_prefix_cache(admin):
    def cached():
        usage = admin.post(COMPLETIONS, prompt=[*range(100)], max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    cached()
    assert cached() > 0
    admin.post("/reset_prefix_cache")
    assert cached() == 0


def test_a_dropped_plugin_serves_the_next_model(admin, plugin_folder, gpt2, build_dir):
    loading = {"model": str(gpt2), "name": "gpt2", "options": {"dummy_weights": False}}
    assert "gpt2" in admin.refusal("/load_model", **loading)
    shutil.copy(build_dir / "lib" / "examples" / "gpt2.so", plugin_folder)
    assert admin.post("/load_model", **loading)["id"] == "gpt2"
    with ferrule.load(gpt2, "cpu", plugins=[plugin_folder], threads=1) as model:
        expected = model.generate("one, two, three,", **GREEDY).token_ids
    assert admin.tokens("one, two, three,", model="gpt2") == expected
    assert "is loaded" in admin.refusal("/load_model", 409, **loading)
    assert "names no model" in admin.refusal(COMPLETIONS, prompt="a")

    with ThreadPoolExecutor() as pool:
        with admin.stream(**ENDLESS, model="gpt2") as chunks:
            unloading = pool.submit(admin.post, "/unload_model", model="gpt2")
            wait_until(lambda: len(admin.openai.models.list().data) == 1)
            assert all("choices" in next(chunks) for _ in range(5))
            assert not unloading.done()
        unloading.result()
    assert "no model 'gpt2'" in admin.refusal(COMPLETIONS, 404, prompt="a", model="gpt2")


def test_reloading_after_a_deep_sleep(smollm2, model):
    expected = model.generate("Hello", 6, **GREEDY).token_ids
    with serving(smollm2, "--admin-routes", "--dummy-weights", "--threads", 1) as server:
        assert server.tokens("Hello", max_tokens=6) != expected
        server.post("/sleep?level=2")
        server.post("/wake_up")
        assert "missing" in server.refusal(COMPLETIONS, 503, prompt="a")
        arguments = {"method": "reload_weights", "kwargs": {"weights_path": str(smollm2)}}
        assert server.post("/collective_rpc", **arguments) == {"results": [None]}
        assert server.tokens("Hello", max_tokens=6) == expected


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/sleep?level=0", {}, "level must be 1 or 2"),
        ("/sleep?mode=keep", {}, "mode must be abort or wait"),
        ("/sleep?levle=2", {}, "levle"),
        ("/wake_up?tags=", {}, "unknown tag"),
        ("/reset_prefix_cache?reset_running_requests=true", {}, "not supported"),
        ("/collective_rpc", {"method": "close"}, "the only method is reload_weights"),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {"a": 1}}, "kwargs has fields"),
        ("/load_model", {"model": ".", "options": {"plugins": ["a.so"]}}, "cannot name plugins"),
        ("/load_model", {"model": ".", "options": {"model": "."}}, "not an option"),
    ],
)
def test_a_bad_change_is_refused(admin, path, body, words):
    assert words in admin.refusal(path, **body)
    assert admin.tokens("a", max_tokens=1)


@pytest.fixture
def installed(cli, tmp_path):
    """The C program, with the project's scripts on the PATH as pip would write them."""
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for name, entry in project["project"]["scripts"].items():
        module, function = entry.split(":")
        script = tmp_path / name
        script.write_text(f"#!{sys.executable}\nimport {module}\n{module}.{function}()\n")
        script.chmod(0o755)
    cli.environment["PATH"] = str(tmp_path)
    return cli


def test_a_bad_command_line_is_told_why(installed, quick, server):
    def failure(*flags, status=2):
        return installed.failure("serve", quick, "--port", 0, *QUICK, *flags, status=status)

    assert "already in use" in failure("--port", urlsplit(server.url).port, status=1)
    assert "cannot be empty" in failure("--api-key", "")
    assert "max_requests 0" in failure("--max-requests", 0)
    assert "unknown option colour" in failure("--option", "colour=1")
    assert "q3" in failure("--quantize", "q3")
    assert "one name" in failure("--adapter", "a/x", "--adapter", "b/x")
    assert "both named" in failure("--name", "x", "--adapter", "a/x")
    installed.environment["PATH"] = ""
    assert REMEDY in failure(status=1)


@pytest.mark.parametrize("command", ["chat", "serve"])
def test_the_flags_are_documented_and_include_the_c_programs(installed, command):
    def flags(name):
        return set(re.findall(r"^ +(--[a-z-]+)", installed.output(name, "--help"), re.MULTILINE))

    common = flags("run") & flags("embed") & flags("inspect")
    assert "--device" in common
    assert common - flags(command) <= {"--json", "--help"}
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("cli.md", "server.md"))
    assert [flag for flag in flags(command) if flag not in manual] == []


def test_a_missing_package_is_named(quick, tmp_path):
    (tmp_path / "llguidance.py").write_text("raise ImportError('no llguidance')")
    path = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])}
    command = [sys.executable, "-m", "ferrule", "serve", quick]
    done = subprocess.run(command, env=os.environ | path, capture_output=True, check=False)
    expected = f"ferrule: serve and chat need {REMEDY}: no llguidance\n".encode()
    assert (done.returncode, done.stderr) == (1, expected)
