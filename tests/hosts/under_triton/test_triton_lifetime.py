"""Cancelling, unloading, reloading and stopping."""

import signal

import pytest

import ferrule
from triton_server import (
    ENDLESS,
    GREEDY,
    PATIENCE,
    PROMPT,
    Server,
    assert_same,
    eventually,
    text_of,
)

triton_models = pytest.importorskip("triton_models")

LONG = {"temperature": 0, "max_tokens": 600, "ignore_eos": True}


@pytest.fixture(scope="module")
def long_text(tiny_engine):
    return tiny_engine.generate(PROMPT, **LONG).text


def begin_long(stream, model):
    """Returns a function that reads the rest of it, and gives all the text."""
    stream.send(model, text_input=PROMPT, stream=True, sampling_parameters=LONG)
    _, first, _ = stream.receive()
    return lambda: text_of(first, *stream.collect()[""])


@pytest.mark.parametrize("streams", [True, False])
def test_a_grpc_cancel_returns_every_block(server, serve, tiny_settings, long_text, streams):
    name = serve(tiny_settings | {"max_sequences": 4})
    with server.stream() as bystander:
        read_rest = begin_long(bystander, name)
        with server.stream() as stream:
            for _ in range(3):
                stream.send(
                    name, text_input=PROMPT, stream=streams, sampling_parameters=ENDLESS | {"n": 2}
                )
            eventually(lambda: server.metrics(name)["ferrule_requests_waiting"] == 3)
            assert server.metrics(name)["ferrule_cache_blocks_used"] > 0
        assert read_rest() == long_text
    eventually(lambda: server.statistics(name).inference_stats.fail.count == 3)
    assert server.is_idle(name)


def test_a_dropped_http_stream_is_cancelled(server, serve, tiny_settings):
    name = serve(tiny_settings)
    body = {"text_input": PROMPT, "stream": True, "max_tokens": 1 << 30, "ignore_eos": True}
    with server.open("http", f"v2/models/{name}/generate_stream", body) as reply:
        assert reply.readline().startswith(b"data: ")
    eventually(lambda: server.statistics(name).inference_stats.fail.count == 1)
    assert server.is_idle(name)


def test_unloading_finishes_open_streams_and_leaves_nothing(
    server, tiny_settings, smollm2, long_text, tmp_path
):
    folder = triton_models.save_qwen3_5(tmp_path / "own", smollm2 / "tokenizer.json")

    threads = server.ferrule_threads()
    for _ in range(2):
        name = server.load("cycled", tiny_settings | {"model": folder, "threads": 2})
        assert str(folder) in server.mapped_files()
        assert server.ferrule_threads() > threads
        with server.stream() as stream:
            read_rest = begin_long(stream, name)
            server.client.unload_model(name)
            assert read_rest() == long_text
        server.remove(name)
        assert str(folder) not in server.mapped_files()
        assert server.ferrule_threads() == threads
        assert not [key for key in server.metrics(name) if key.startswith("ferrule")]


def test_a_reload_serves_new_weights_while_old_streams_finish(
    server, serve, tiny_settings, smollm2, long_text, tmp_path
):
    newer = tiny_settings | {
        "model": triton_models.save_qwen3_5(tmp_path / "new", smollm2 / "tokenizer.json", seed=1)
    }
    with ferrule.load(**newer) as engine:
        expected = engine.generate(PROMPT, logprobs=0, **GREEDY)
    assert not long_text.startswith(expected.text)
    name = serve(tiny_settings)
    blocks = server.metrics(name)["ferrule_cache_blocks"]
    with server.stream() as stream:
        read_rest = begin_long(stream, name)
        serve(newer | {"cache_tokens": 256})
        assert_same(server.generate(name, **GREEDY), expected)
        assert read_rest() == long_text
    eventually(lambda: 0 < server.metrics(name)["ferrule_cache_blocks"] < blocks)


def test_an_instance_that_is_dropped_finishes_its_streams(server, serve, tiny_settings, long_text):
    instances = "instance_group {{ kind: KIND_CPU count: {} }}".format
    name = serve(tiny_settings | {"cache_tokens": 4096}, instances(2))
    blocks = server.metrics(name)["ferrule_cache_blocks"]
    starts = server.log.read_text().count("Ferrule runs")
    with server.stream() as first, server.stream() as second:
        readers = [begin_long(first, name), begin_long(second, name)]
        # With only this file changed, Triton keeps the model and one of its instances.
        (server.repository / name / "config.pbtxt").write_text(
            f'backend: "ferrule"\n{instances(1)}'
        )
        server.client.load_model(name)
        assert [read_rest() for read_rest in readers] == [long_text] * 2
    eventually(lambda: server.metrics(name)["ferrule_cache_blocks"] == blocks / 2)
    assert server.log.read_text().count("Ferrule runs") == starts


def test_sigterm_finishes_open_streams(backends, tiny_settings, long_text, tmp_path):
    server = Server(tmp_path)
    server.write("tiny", tiny_settings)
    with server.running(backends, f"--exit-timeout-secs={PATIENCE}"):
        with server.stream() as stream:
            read_rest = begin_long(stream, "tiny")
            server.process.send_signal(signal.SIGTERM)
            assert read_rest() == long_text
        assert server.process.wait(PATIENCE) == 0
    assert "successfully unloaded 'tiny'" in server.log.read_text()
    assert not [
        line
        for line in server.log.read_text().splitlines()
        if line.startswith("E") and "ferrule" in line
    ]
