"""A GGUF file as the model. vLLM reads none, so it is given a folder that stands for the file."""

import inspect
import os
import traceback
from typing import Any

from ferrule import _host_files


def _engine_arguments() -> Any:
    """vLLM does not pass a platform the arguments that it is about to read."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "create_engine_config":
            return frame.f_locals["self"]
    return None


def replace_with_folder() -> None:
    if (arguments := _engine_arguments()) is None:
        return
    name = arguments.model
    if not os.path.isfile(name) and not _host_files.names_tagged_file(name):
        return
    hub = {"token": arguments.hf_token, "cache_dir": arguments.download_dir}
    file = _host_files.fetch(name, weights=True, revision=arguments.revision, **hub)
    needs_tokenizer = arguments.tokenizer in (None, name)
    arguments.model = _host_files.folder_for(
        file, with_tokenizer=needs_tokenizer and not arguments.skip_tokenizer_init
    )
    arguments.tokenizer = None if needs_tokenizer else arguments.tokenizer
    arguments.served_model_name = arguments.served_model_name or name
