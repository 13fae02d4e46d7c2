"""Makes and copies the views of a GPU's memory that C++ takes, whichever library owns that memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykernels import _native
from pykernels._arrays.pages import is_zero_bits, lasting_zeros
from pykernels._dtypes import DType


def dense_strides(shape: Sequence[int], itemsize: int, order: Sequence[int] | None = None) -> list[int]:
    """`order` lists the axes from the outermost in."""
    strides, stride = [0] * len(shape), itemsize
    for axis in reversed(order or range(len(shape))):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return strides


def order_of(strides: Sequence[int]) -> tuple[int, ...]:
    """The axes from the largest stride to the smallest. An array with no gaps is C-contiguous that way."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


def new_view(
    stream_order: _native.StreamOrder,
    shape: Sequence[int],
    dtype: DType,
    stream: int,
    order: Sequence[int] | None = None,
) -> _native.DeviceView:
    memory = _native.allocate(stream_order, prod(shape) * dtype.itemsize, stream)
    return memory.part(dtype, shape, dense_strides(shape, dtype.itemsize, order), 0)


def copy_on_device(op: str, target: _native.DeviceView, source: _native.DeviceView, stream: int) -> None:
    """It broadcasts, and converts the type."""
    views = [source, target]
    context = _native.context_of(op, ("the source", "the target"), views, None)
    _native.call_on_device(context, _native.map(source.dtype, [("load", 0)]), views, stream)


def compacted(
    op: str,
    view: _native.DeviceView,
    stream: int,
    dtype: DType | None = None,
    order: Sequence[int] | None = None,
) -> _native.DeviceView:
    copy = new_view(_native.StreamOrder(_context_of(view)), view.shape, dtype or view.dtype, stream, order)
    copy_on_device(op, copy, view, stream)
    return copy


def upload(target: _native.DeviceView, source: NDArray[Any], stream: int) -> None:
    """`target` has no gaps. `source` has its type, and broadcasts to it."""
    is_alike = (source.shape, source.strides) == (target.shape, target.strides)
    if not is_alike and not any(source.strides) and is_zero_bits(source):
        source = _host_twin(target, lasting_zeros)  # Its pages are only read, so they take no memory.
    elif not is_alike:
        source, given = _host_twin(target), source
        source[...] = given
    _native.transfer(_context_of(target), target, source, True, stream)


def download(source: _native.DeviceView, stream: int, into: NDArray[Any] | None = None) -> NDArray[Any]:
    """`source` has no gaps."""
    twin = into if into is not None and into.strides == source.strides else _host_twin(source)
    _native.transfer(_context_of(source), source, twin, False, stream)
    if into is not None and twin is not into:
        into[...] = twin
    return twin


def _host_twin(view: _native.DeviceView, new: Callable[..., NDArray[Any]] = np.empty) -> NDArray[Any]:
    shape, order = view.shape, order_of(view.strides)
    return new(tuple(shape[axis] for axis in order), view.dtype).transpose(np.argsort(order))


def _context_of(view: _native.DeviceView) -> _native.Context:
    return _native.context_of("copying", ("the array",), [view], None)
