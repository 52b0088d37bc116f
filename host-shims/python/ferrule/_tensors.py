"""Arrays of numpy, or of any library that speaks DLPack, as fr_tensor. No element is copied."""

import ctypes
import itertools
import math
from collections.abc import ItemsView, Iterable, Mapping, Sequence
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ferrule import _arguments
from ferrule._abi import fr_tensor
from ferrule._errors import Error

Weights: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]]

_HOST_DEVICES = (1, 3)  # DLPack's plain and pinned memory
_CUDA_DEVICES = (2, 13)  # and its device and managed memory
_DEFAULT_STREAM = 1  # to DLPack and to CUDA alike
_DLPACK_KINDS = {0: "I", 1: "U", 2: "F", 4: "BF"}
_DLPACK_TYPES = {10: "F8_E4M3", 14: "F8_E8M0"}
_NUMPY_TYPES = {"bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0"}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _from_numpy(array: npt.NDArray[Any]) -> tuple[fr_tensor, int, object]:
    size = max(array.itemsize, 1)
    steps = [step for step, count in zip(array.strides, array.shape, strict=True) if count > 1]
    if not array.dtype.isnative or any(step < 0 or step % size for step in steps):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    kind = array.dtype.kind.upper()
    spelled = f"{kind}{8 * size}" if kind in "FIU" else array.dtype.name
    tensor = fr_tensor(
        rank=array.ndim,
        type=_NUMPY_TYPES.get(array.dtype.name, spelled).encode(),
        data=array.ctypes.data,
        shape=(c_int64 * array.ndim)(*array.shape),
        strides=(c_int64 * array.ndim)(*(step // size for step in array.strides)),
    )
    return tensor, size, array


def _from_dlpack(name: str, array: Any) -> tuple[fr_tensor, int, object]:
    if getattr(array, "requires_grad", False):
        array = array.detach()
    try:
        device = array.__dlpack_device__()[0]
        on_device = device in _CUDA_DEVICES
        # The producer makes this stream wait for its own, and the library waits for this one.
        capsule = array.__dlpack__(stream=_DEFAULT_STREAM) if on_device else array.__dlpack__()
        given = _DLTensor.from_address(_open_capsule(capsule, b"dltensor"))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"the tensor {name} cannot be read through DLPack: {error}") from None
    if not on_device and device not in _HOST_DEVICES:
        raise Error(f"the tensor {name} is neither in host memory nor in CUDA memory")
    kind = _DLPACK_KINDS.get(given.code) if given.lanes == 1 else None
    spelled = f"{kind}{given.bits}" if kind else f"DLPack's type {given.code}"
    tensor = fr_tensor(
        rank=given.ndim,
        type=_DLPACK_TYPES.get(given.code, spelled).encode(),
        data=(given.data or 0) + given.byte_offset,
        shape=given.shape,
        strides=given.strides,
        on_device=on_device,
        stream=_DEFAULT_STREAM,
    )
    # The capsule is left unconsumed, and so frees what it holds when collected.
    return tensor, given.bits // 8, capsule


def _refuse_shared_memory(spans: list[tuple[int, int, str]]) -> None:
    """An iterator that reuses a buffer has overwritten its earlier arrays by now."""
    for (_, end, name), (start, _, other) in itertools.pairwise(sorted(spans)):
        if start < end:
            raise Error(
                f"an iterator gave {name} and {other} in the same memory. If it reuses a buffer, "
                "send each tensor in a call of its own; if they are tied, pass a dict"
            )


def _span(tensor: fr_tensor, item_bytes: int) -> tuple[int, int]:
    shape = tensor.shape[: tensor.rank] if tensor.rank else []
    if tensor.strides:
        count = 1 + sum((size - 1) * tensor.strides[i] for i, size in enumerate(shape))
    else:
        count = math.prod(shape)
    start = tensor.data or 0
    return start, start + (count * item_bytes if all(shape) else 0)


class Tensors:
    """The arguments of an update, which are valid for as long as this lives."""

    def __init__(self, weights: Weights) -> None:
        expected = "a dict from names to arrays, or pairs of them"
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        self._owners: list[object] = []
        pointers, spans = [], []
        for pair in _arguments.items("the weights", expected, pairs):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise _arguments.wrong_type("the weights", expected, weights)
            name, array = pair
            encoded = _arguments.c_string("a tensor's name", name)
            if isinstance(array, np.ndarray | np.generic):
                tensor, item_bytes, owner = _from_numpy(np.asarray(array))
            elif hasattr(array, "__dlpack__"):
                tensor, item_bytes, owner = _from_dlpack(name, array)
            else:
                raise _arguments.wrong_type(f"the tensor {name}", "a numpy or DLPack array", array)
            tensor.name = encoded
            self._owners.append(owner)
            pointers.append(ctypes.pointer(tensor))
            spans.append((*_span(tensor, item_bytes), name))
        if not isinstance(weights, Mapping | Sequence | ItemsView):
            _refuse_shared_memory(spans)
        self.arguments = (POINTER(fr_tensor) * len(pointers))(*pointers), len(pointers)
