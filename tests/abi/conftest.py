import json

import pytest


@pytest.fixture(scope="session")
def plugin(build_dir):
    """The path of a test plugin, by name."""
    return lambda name: str(build_dir / "lib" / "test-plugins" / f"{name}.so")


@pytest.fixture
def folder_with(tmp_path_factory):
    """Makes a folder that holds a config with these members."""

    def make(**config):
        folder = tmp_path_factory.mktemp("model")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return make
