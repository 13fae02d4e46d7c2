"""Host memory that lasts: a program's arrays, and a plan's.

`malloc` keeps much of what is freed, so a large array has a mapping of its own. Its pages take no memory
until they are written, and go back to the system with it.
"""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykernels._dtypes import DType

_ALIGNMENT = 256
_LEAST_MAPPED = 2**17  # Rounding up to whole pages then wastes little.
_HUGE_PAGE = 2**21
_PIECE = 2**16  # Elements that are looked at together.


def zeroed_bytes(nbytes: int) -> NDArray[np.bool_]:
    """Aligned for any kernel. bool is the one type of a byte that the C++ knows."""
    if nbytes < _LEAST_MAPPED:
        memory = np.zeros(nbytes + _ALIGNMENT, np.bool_)
        start = -memory.ctypes.data % _ALIGNMENT
        return memory[start : start + nbytes]
    spare = _HUGE_PAGE * (nbytes >= _HUGE_PAGE)
    try:
        pages = mmap.mmap(-1, nbytes + spare, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"could not allocate {nbytes} bytes") from None
    memory = np.frombuffer(pages, np.bool_)
    start = -memory.ctypes.data % (spare or _ALIGNMENT)
    if spare:
        with suppress(OSError, AttributeError):  # Not every system has huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % _HUGE_PAGE)
    return memory[start : start + nbytes]


def lasting_zeros(shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
    """A writable array in C order."""
    nbytes = prod(shape) * dtype.itemsize
    return (
        np.zeros(shape, dtype) if nbytes < _LEAST_MAPPED else zeroed_bytes(nbytes).view(dtype).reshape(shape)
    )


def broadcast_zeros(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Read-only zeros that take no memory, since all their strides are 0."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def is_zero_bits(array: NDArray[Any]) -> bool:
    """So -0.0 is not. It stops at the first other value, and reads a broadcast element only once."""
    distinct = array[(..., *(slice(None if stride else 1) for stride in array.strides))]
    return not any(map(np.count_nonzero, map(bytes_of, pieces(distinct))))


def have_same_bits(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """And the same shape and type. It stops at the first difference."""
    return (first.shape, first.dtype) == (second.shape, second.dtype) and all(
        one.tobytes() == other.tobytes() for one, other in zip(pieces(first), pieces(second), strict=True)
    )


def pieces(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Small views that cover it in C order, so that work on a large array needs no large temporary."""
    if array.size <= _PIECE:
        yield array
    elif rows := _PIECE * len(array) // array.size:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from pieces(row)


def bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    """In C order. It is a copy unless the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
