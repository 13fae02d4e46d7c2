"""Copies of any library's array, on the host or on a GPU."""

from typing import Any

from numpy.typing import NDArray

from pykernels import _native
from pykernels._arrays.device import DeviceArray
from pykernels._arrays.device_memory import compacted, download, new_view, order_of, upload
from pykernels._arrays.host import Array, is_on_gpu, is_tensor, readable
from pykernels._arrays.libraries import current_stream, device_view
from pykernels._arrays.pages import broadcast_zeros, is_zero_bits, lasting_zeros
from pykernels._cuda import LEGACY_STREAM, context_for
from pykernels._dtypes import as_dtype


def to_device(array: Array, device: str = "cuda") -> DeviceArray:
    """A copy of `array` on a GPU, with its axes in the same order in memory."""
    op = "to_device"
    context = context_for(op, device)
    if context is None:
        raise ValueError(f"{op}: device is 'cpu', but must be a GPU; use .numpy() to copy back")
    if is_on_gpu(array):
        stream = current_stream(op, array) or LEGACY_STREAM
        view = device_view(op, "array", array, stream)
        if _native.context_of(op, ("array",), [view], None) is context:
            return DeviceArray(compacted(op, view, stream, order=_order_for_copy(view.strides)))
    source = on_host(op, "array", array)
    dtype = as_dtype(op, "array", source.dtype.newbyteorder("="))
    target = new_view(
        _native.StreamOrder(context), source.shape, dtype, LEGACY_STREAM, _order_for_copy(source.strides)
    )
    upload(target, source.astype(dtype, copy=False), LEGACY_STREAM)
    return DeviceArray(target)


def _order_for_copy(strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """A broadcast axis has no place of its own, so then it is C order."""
    return None if 0 in strides else order_of(strides)


def on_host(op: str, argument: str, array: Array) -> NDArray[Any]:
    """The array itself if it is there, and otherwise a copy."""
    if not is_on_gpu(array):
        return readable(op, argument, array)
    stream = current_stream(op, array) or LEGACY_STREAM
    view = device_view(op, argument, array, stream)
    return download(view if view.is_dense else compacted(op, view, stream), stream)


def host_copy(op: str, argument: str, array: Array) -> NDArray[Any]:
    """A private, read-only copy: a broadcast for zeros, and otherwise in C order.

    A tensor that requires grad is copied as it stands.
    """
    view = on_host(op, argument, array.detach() if is_tensor(array) else array)
    dtype = as_dtype(op, argument, view.dtype.newbyteorder("="))
    if view.size > 1 and is_zero_bits(view):
        return broadcast_zeros(view.shape, dtype)
    copy = lasting_zeros(view.shape, dtype)
    copy[...] = view
    copy.flags.writeable = False
    return copy
