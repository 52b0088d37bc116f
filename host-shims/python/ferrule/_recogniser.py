"""The default speech recogniser: the transformers model that a checkpoint's asr_* keys name."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from ferrule._abi import Status
from ferrule._audio import Samples
from ferrule._errors import Error, missing_extra

# A generative model would drop what lies beyond its window, unless the pipeline cuts the clip.
_GENERATIVE_WINDOW_SECONDS = 30.0
_DTYPES = ("auto", "float32", "float16", "bfloat16")

# A config is data. Other arguments could make it run code, write files or use a token.
_PIPELINE_KEYS = (
    "batch_size",
    "chunk_length_s",
    "decoder_kwargs",
    "device",
    "dtype",
    "generate_kwargs",
    "ignore_warning",
    "max_new_tokens",
    "model_kwargs",
    "return_timestamps",
    "revision",
    "stride_length_s",
    "torch_dtype",
    "use_fast",
)
_MODEL_KEYS = ("attn_implementation", "low_cpu_mem_usage", "use_safetensors")
_CODE_KEYS = ("trust_remote_code", "custom_generate")


def _map_in(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = settings.get(key) or {}
    if not isinstance(value, dict):
        raise Error(f"config.json: {key} must be a map, not {value!r}", Status.BAD_FILE)
    return {name: each for name, each in value.items() if name not in _CODE_KEYS or each}


def _check_arguments(pipeline: Mapping[str, Any], generate: Mapping[str, Any]) -> None:
    model = _map_in(pipeline, "model_kwargs")
    refused = [key for key in pipeline if key not in _PIPELINE_KEYS]
    refused += [key for key in model if key not in _MODEL_KEYS]
    refused += [key for key in generate if key in _CODE_KEYS]
    if model.get("attn_implementation") not in (None, "eager", "sdpa"):
        refused.append("attn_implementation")  # another can name a kernel to download
    if refused:
        raise Error(
            f"the default recogniser does not take {', '.join(refused)} from a model's config; "
            "pass your own as recogniser=",
            Status.UNSUPPORTED,
        )


class TransformersRecogniser:
    """Loads its model on first use. `settings` is "recogniser" in a description's "audio"."""

    def __init__(self, folder: bytes, settings: Mapping[str, Any]) -> None:
        self._folder = os.fsdecode(folder)
        self._settings = settings
        self._lock = threading.Lock()  # a pipeline is for one thread at a time
        self._pipeline: Any = None
        self._call_arguments: dict[str, Any] = {}

    def __call__(self, samples: Samples, rate: int) -> str:
        try:
            with self._lock:
                if self._pipeline is None:
                    self._load()
                sound = {"raw": samples, "sampling_rate": rate}
                return str(self._pipeline(sound, **self._call_arguments)["text"])
        except Error:
            raise
        except ImportError as error:
            needs = "unless you pass your own as recogniser=, the recogniser needs"
            raise missing_extra(needs, "audio", error) from error
        except Exception as error:
            status = Status.NOT_FOUND if isinstance(error, OSError) else Status.INVALID_ARGUMENT
            name = self._settings.get("asr_model_id")
            raise Error(f"the recogniser {name} failed: {error}", status) from error

    def _source(self) -> dict[str, Any]:
        if bundled := self._settings.get("asr_bundled_path"):
            if os.path.isabs(bundled) or ".." in bundled.split("/"):
                message = f"config.json: asr_bundled_path {bundled!r} leads out of the folder"
                raise Error(message, Status.BAD_FILE)
            if os.path.isdir(path := os.path.join(self._folder, bundled)):
                return {"model": path}
        revision = self._settings.get("asr_model_revision")
        return {"model": self._settings["asr_model_id"], "revision": revision}

    def _load(self) -> None:
        given = _map_in(self._settings, "asr_pipeline_kwargs")
        generate = _map_in(given, "generate_kwargs")
        generate |= _map_in(self._settings, "asr_generate_kwargs")
        _check_arguments(given, generate)
        given.pop("generate_kwargs", None)
        arguments = self._source() | given | self._placement(given)
        arguments.pop("torch_dtype", None)

        import transformers

        pipeline = transformers.pipeline(
            "automatic-speech-recognition", trust_remote_code=False, **arguments
        )
        if not pipeline.type.startswith("ctc"):
            self._call_arguments = {
                "chunk_length_s": given.get("chunk_length_s", _GENERATIVE_WINDOW_SECONDS),
                "stride_length_s": given.get("stride_length_s"),
                "generate_kwargs": generate,
                "ignore_warning": True,
            }
        self._pipeline = pipeline

    def _placement(self, given: Mapping[str, Any]) -> dict[str, Any]:
        import torch

        device = given.get("device", self._settings.get("asr_device"))
        # Composers write "cuda" unless told otherwise, so it is only a wish.
        if device == "cuda" and not torch.cuda.is_available():
            device = "cpu"
        dtype = given.get("dtype") or given.get("torch_dtype") or self._settings.get("asr_dtype")
        if dtype in (None, "auto"):
            dtype = "bfloat16" if torch.device(device).type == "cuda" else "float32"
        if dtype not in _DTYPES:
            message = f"config.json: asr_dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}"
            raise Error(message, Status.BAD_FILE)
        return {"device": device, "dtype": getattr(torch, dtype)}
