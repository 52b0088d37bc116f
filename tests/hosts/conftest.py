import json
import os
import subprocess

import pytest

import ferrule

TINY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "dtype": "bfloat16",
}


class Command:
    """Runs the `ferrule` program. Its `environment` may be changed between runs."""

    def __init__(self, program):
        self.program = program
        self.environment = dict(os.environ)

    def start(self, *words, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [self.program, *map(str, words)]
        return subprocess.Popen(command, env=self.environment, **pipes | options)

    def run(self, *words, stdin=b"", **options):
        with self.start(*words, **options) as process:
            try:
                out, err = process.communicate(stdin, timeout=300)
            finally:
                process.kill()
        out, err = ((data or b"").decode(errors="replace") for data in (out, err))
        assert "Sanitizer" not in err, err
        assert "runtime error" not in err, err
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def output(self, *words, **options):
        done = self.run(*words, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *words, **options):
        return json.loads(self.output(*words, "--json", **options), parse_constant=pytest.fail)

    def failure(self, *words, status=1, **options):
        done = self.run(*words, **options)
        assert (done.returncode, done.stdout) == (status, ""), done.stderr
        return done.stderr


@pytest.fixture
def cli(build_dir):
    return Command(build_dir / "bin" / "ferrule")


@pytest.fixture(scope="session")
def prefix(build_dir, tmp_path_factory):
    """An installation that was moved."""
    folder = tmp_path_factory.mktemp("install")
    subprocess.check_output(["cmake", "--install", build_dir, "--prefix", folder / "first"])
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def config_only(tmp_path):
    """A folder with the config of a tiny model, and no weights or tokenizer."""
    folder = tmp_path / "tiny"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG))
    return folder


@pytest.fixture(scope="module")
def model(smollm2):
    """On the CPU, where results do not depend on batching or on what is cached."""
    with ferrule.load(smollm2, device="cpu") as loaded:
        yield loaded


@pytest.fixture(scope="session")
def switch_folder(tmp_path_factory):
    """Its base and its PEFT folders lie beside it."""
    import switch_model

    return switch_model.compose(tmp_path_factory.mktemp("switch"))
