"""Other libraries' host arrays, seen as NumPy's without a copy, and results handed back in their type."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pykernels import _native
from pykernels._arrays.immutable import is_immutable
from pykernels._dtypes import BFLOAT16, DType, as_dtype

Array: TypeAlias = Any  # NumPy, CuPy, PyCUDA, PyTorch, or anything with DLPack or the CUDA array interface.

PLAIN_VALUES = (list, tuple, int, float, complex, np.generic)
DLPACK_CPU = (1, 3)  # Plain memory, and memory pinned for CUDA.
_TENSOR_TYPES: dict[object, DType] = {}  # Those that have been met.


def is_tensor(array: object) -> bool:
    torch = sys.modules.get("torch")  # If it is not imported, nothing is a tensor.
    return torch is not None and isinstance(array, torch.Tensor)


def is_on_gpu(array: Array) -> bool:
    if isinstance(array, (np.ndarray, *PLAIN_VALUES)):
        return False
    if is_tensor(array):
        return bool(array.is_cuda)
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] not in DLPACK_CPU
    return hasattr(array, "__cuda_array_interface__")


def readable(op: str, argument: str, array: Array) -> NDArray[Any]:
    if type(array) is np.ndarray:
        return array
    if isinstance(array, PLAIN_VALUES):
        return np.asarray(array)
    if is_tensor(array):
        return _view_tensor(op, argument, array.resolve_conj().resolve_neg())
    return _view_other(op, argument, array)


def writable(op: str, argument: str, array: Array) -> NDArray[Any]:
    """Call `mark_written` once the result has been written to."""
    if type(array) is np.ndarray:
        view = array
    elif is_tensor(array):
        view = _view_tensor(op, argument, array)
    else:
        view = _view_other(op, argument, array, written=True)
    if not view.flags.writeable:
        raise ValueError(f"{op}: {argument} is read-only")
    return view


def mark_written(array: Array) -> None:
    """Lets autograd notice if a tensor that it saved has changed."""
    if type(array) is not np.ndarray and is_tensor(array) and not array.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(array)


def in_library_of(example: Array, result: NDArray[Any]) -> Array:
    if type(example) is np.ndarray or not is_tensor(example):
        return result
    torch = sys.modules["torch"]
    if result.dtype == BFLOAT16:
        return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(result)


def checked_tensor_type(op: str, argument: str, tensor: Any) -> DType:
    """Refuses a tensor, on any device, whose memory does not simply hold its values."""
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"{op}: {argument} requires grad, which this call would not record; use .detach()")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{op}: {argument} is {tensor.layout}, but must be a dense tensor")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            f"{op}: {argument} is lazily conjugated or negated; use .resolve_conj().resolve_neg()"
        )
    if not tensor.data_ptr() and tensor.numel():
        raise TypeError(f"{op}: {argument} is a tensor with no memory of its own")
    if tensor.dtype not in _TENSOR_TYPES:
        _TENSOR_TYPES[tensor.dtype] = as_dtype(op, argument, tensor.dtype)
    return _TENSOR_TYPES[tensor.dtype]


def dlpack_capsule(array: Any, **keywords: object) -> object:
    try:
        return array.__dlpack__(max_version=(1, 0), **keywords)
    except TypeError:  # It is older than version 1.
        return array.__dlpack__(**keywords)


def _view_tensor(op: str, argument: str, tensor: Any) -> NDArray[Any]:
    if not tensor.is_cpu:
        raise TypeError(f"{op}: {argument} is on {tensor.device}, but must be on the CPU")
    dtype = checked_tensor_type(op, argument, tensor)
    # Unlike .numpy(), this leaves the tensor's storage resizable.
    return _native.view_memory(
        tensor, tensor.data_ptr(), dtype, tensor.shape, tensor.stride(), dtype.itemsize
    )


def _view_other(op: str, argument: str, array: Any, *, written: bool = False) -> NDArray[Any]:
    if isinstance(array, np.ndarray):
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{op}: {argument} is a masked array, whose mask would be ignored; use .filled()")
        return np.asarray(array)
    if is_on_gpu(array):
        raise TypeError(f"{op}: {argument} is on a GPU, but must be on the CPU")
    if not hasattr(array, "__dlpack__"):
        raise not_an_array(op, argument, array)
    keeper, address, dtype, shape, strides, is_read_only = _native.read_capsule(
        op, argument, dlpack_capsule(array)
    )
    view = _native.view_memory(keeper, address, dtype, shape, strides, 1)
    if is_read_only or (written and is_immutable(array, view, is_old=is_read_only is None)):
        view.flags.writeable = False
    return view


def not_an_array(op: str, argument: str, given: object) -> TypeError:
    return TypeError(
        f"{op}: {argument} is a {type(given).__name__}, but must be an array: "
        "NumPy, CuPy, PyCUDA, PyTorch, or one with DLPack or __cuda_array_interface__"
    )
