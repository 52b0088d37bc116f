"""Clips of sound, and putting their transcripts into a prompt."""

import ctypes
import dataclasses
import io
import numbers
import os
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_float, c_void_p, pointer
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ferrule import _abi, _arguments
from ferrule._abi import Status, fr_clip, fr_prompt
from ferrule._arguments import Ids, PathName
from ferrule._errors import Error, missing_extra
from ferrule._library import call_for_bytes

Samples: TypeAlias = npt.NDArray[np.float32]
Clip: TypeAlias = PathName | bytes | tuple[npt.ArrayLike, int]
Clips: TypeAlias = Clip | Sequence[Clip]
Recogniser: TypeAlias = Callable[[Samples, int], str]

_A_CLIP = "the path or the bytes of a sound file, or (samples, rate)"


def _is_pair(value: object) -> bool:
    return (
        isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], numbers.Real)
    )


def is_one_clip(value: object) -> bool:
    return _is_pair(value) or not isinstance(value, tuple | list)


def as_list(audio: Any) -> list[Any]:
    if audio is None:
        return []
    return [audio] if is_one_clip(audio) else list(audio)


def _decode(file: PathName | bytes) -> tuple[Samples, int]:
    try:
        import soundfile
    except (ImportError, OSError) as error:
        raise missing_extra("reading a sound file needs", "audio", error) from None
    path = b"" if isinstance(file, bytes) else _arguments.file_path("a sound file", file)
    name = "the audio data" if isinstance(file, bytes) else os.fsdecode(path)
    try:
        with io.BytesIO(file) if isinstance(file, bytes) else open(path, "rb") as source:
            samples, rate = soundfile.read(source, dtype="float32", always_2d=True)
    except OSError as error:
        raise Error(f"cannot read {name}: {error.strerror}", Status.NOT_FOUND) from None
    except (soundfile.SoundFileError, TypeError, ValueError, MemoryError) as error:
        reason = getattr(error, "error_string", error)
        raise Error(f"cannot decode {name}: {reason}", Status.BAD_FILE) from None
    return samples, rate


def _frames(samples: object) -> Samples:
    """As [frames, channels]. The shorter of two axes is taken for the channels."""
    try:
        array = np.asarray(samples)
    except (TypeError, ValueError, RuntimeError):
        raise _arguments.wrong_type("a clip's samples", "an array", samples) from None
    if array.dtype.kind != "f" or array.ndim not in (1, 2):
        raise Error(
            "a clip's samples must be floats from -1 to 1, on one or two axes, "
            f"not {array.dtype} of shape {array.shape}"
        )
    if array.ndim == 1:
        array = array[:, np.newaxis]
    elif array.shape[0] <= array.shape[1]:
        array = array.T
    return np.require(array, np.float32, ["C_CONTIGUOUS", "ALIGNED"])


def read_clip(clip: Any) -> fr_clip:
    """One that keeps its samples alive."""
    if isinstance(clip, str | bytes | os.PathLike):
        samples, rate = _decode(clip)
    elif _is_pair(clip):
        samples = _frames(clip[0])
        rate = int(clip[1]) if isinstance(clip[1], float) and clip[1].is_integer() else clip[1]
    else:
        raise _arguments.wrong_type("an audio clip", _A_CLIP, clip)
    result = fr_clip(
        rate=_arguments.integer("a clip's rate", rate),
        samples=samples.ctypes.data_as(POINTER(c_float)),
        frames=samples.shape[0],
        channels=_arguments.integer("a clip's channel count", samples.shape[1]),
    )
    result.array = samples  # the pointer field does not hold it
    return result


@dataclasses.dataclass
class _Callback:
    """An fr_recogniser. An exception cannot pass through C, so it waits here."""

    recogniser: Recogniser
    exception: BaseException | None = None
    transcript: bytes = b""

    def __call__(self, _data: object, speech: Any, text: Any, size: Any, _error: object) -> int:
        try:
            clip = speech.contents
            samples = np.ctypeslib.as_array(clip.samples, (clip.frames, clip.channels))
            heard = self.recogniser(samples.mean(axis=1), clip.rate)
            self.transcript = _arguments.utf8("what the recogniser returns", heard)
            text[0], size[0] = (
                ctypes.cast(ctypes.c_char_p(self.transcript), c_void_p),
                len(self.transcript),
            )
        except BaseException as exception:
            self.exception = exception
            return Status.INVALID_ARGUMENT
        return Status.OK


def rewrite_prompt(model: c_void_p, ids: Ids, audio: object, recogniser: Recogniser) -> list[int]:
    """The ids with a transcript for each marker. The model need only be open."""
    tokens = _arguments.token_ids("the prompt", ids)
    clips = [pointer(read_clip(clip)) for clip in as_list(audio)]
    callback = _Callback(recogniser)
    prompt = fr_prompt(
        tokens=tokens,
        token_count=len(tokens),
        clips=(POINTER(fr_clip) * len(clips))(*clips),
        clip_count=len(clips),
        recogniser=_abi.RECOGNISER(callback),
    )
    try:
        rewritten = call_for_bytes("fr_model_rewrite_prompt", model, prompt)
    except Error:
        if callback.exception is None:
            raise
    if callback.exception is not None:
        raise callback.exception
    return memoryview(rewritten).cast("i").tolist()
