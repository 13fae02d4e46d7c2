"""Devices, streams and cuDNN, by their users' names. CUDA starts only when one of these needs it."""

import functools
import operator
import os
import re
import sys
from typing import Any

from pykernels import _hopper, _native

LEGACY_STREAM = 1  # The default stream. Libraries also call it 0.
_CURRENT_DEVICE = -1
_CUDNN = "libcudnn.so.9"


def require_cuda(op: str) -> None:
    if _native.CUDA_VERSION is None:
        raise RuntimeError(
            f"{op}: this needs a GPU, but pykernels was built without CUDA "
            "(by `make demo`, or with PYKERNELS_CUDA=0)"
        )


def context_for(op: str, device: object) -> "_native.Context | None":
    """None stands for the CPU."""
    if str(device) == "cpu":
        return None
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", str(device))
    if match is None:
        raise ValueError(f"{op}: device is {device!r}, but must be 'cpu', 'cuda' or one such as 'cuda:0'")
    require_cuda(op)
    _hopper.setting()  # A bad setting is raised here, since it is not the device's fault.
    try:
        return _native.context_for_device(int(match[1]) if match[1] else _CURRENT_DEVICE)
    except (RuntimeError, ValueError) as error:
        raise type(error)(f"{op}: device is {str(device)!r}, but {error}") from None


def device_name(context: "_native.Context | None") -> str:
    return "cpu" if context is None else f"cuda:{context.device}"


def stream_handle(op: str, stream: Any) -> int:
    handle = stream
    for attribute in ("cuda_stream", "ptr", "handle"):  # PyTorch's, CuPy's and PyCUDA's.
        if hasattr(stream, attribute):
            handle = getattr(stream, attribute)
            break
    else:
        if hasattr(stream, "__cuda_stream__"):
            handle = stream.__cuda_stream__()[1]
    if (
        isinstance(handle, bool)
        or not hasattr(handle, "__index__")
        or not 0 <= operator.index(handle) < 2**64
    ):
        raise TypeError(
            f"{op}: stream is {stream!r}, but must be a handle, or a CuPy, PyTorch or PyCUDA stream"
        )
    return operator.index(handle) or LEGACY_STREAM


def check_no_stream(op: str, stream: object) -> None:
    if stream is not None:
        raise ValueError(f"{op}: stream is {stream!r}, but work on the CPU takes no stream")


def require_cudnn(op: str) -> None:
    require_cuda(op)
    try:
        load_cudnn()
    except RuntimeError as error:
        raise RuntimeError(f"{op}: engine is 'cudnn', but {error}") from None


def has_cudnn() -> bool:
    try:
        return bool(load_cudnn())
    except RuntimeError:
        return False


@functools.cache
def load_cudnn() -> str:
    """A copy that another library has loaded comes first, then pip's, and then the system's."""
    if chosen := os.environ.get("PYKERNELS_CUDNN"):
        return _native.load_cudnn([(chosen, False)])
    wheels = (os.path.join(folder, "nvidia", "cudnn", "lib", _CUDNN) for folder in sys.path)
    from_pip = [(path, False) for path in wheels if os.path.exists(path)]
    return _native.load_cudnn([(_CUDNN, True), *from_pip, (_CUDNN, False)])
