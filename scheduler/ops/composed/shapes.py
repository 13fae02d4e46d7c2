"""Small steps that the other composed ops are written in, and the parts of a matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pykernels._internal import DType
from scheduler.ir import Builder, View, emit
from scheduler.ir.geometry import Shape, as_axes, broadcasts


def along(x: View, axis: int, key: int | slice) -> View:
    return x[(*[slice(None)] * (axis % x.ndim), key)]


def moveaxis(x: View, source: int, target: int) -> View:
    axes = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    axes.insert(target % x.ndim, source % x.ndim)
    return x.transpose(axes)


def with_size(shape: Shape, axis: int, *sizes: int) -> Shape:
    """The shape with `sizes` in the place of that axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def full(p: Builder, shape: Sequence[int], dtype: DType, value: complex) -> View:
    return p.fill(p.buffer(shape, dtype), value)


def broadcast_to(x: View, shape: Shape) -> View:
    """A copy, unless the shape only adds axes of one element: no view repeats an element."""
    if not broadcasts(x.shape, shape):
        raise ValueError(f"broadcast_to: {x} is {x.shape}, which does not broadcast to {shape}")
    if (1,) * (len(shape) - x.ndim) + x.shape == shape:
        return x.reshape(shape)
    return x.program.copy(x, out=x.program.buffer(shape, x.dtype))


def diagonal(x: View, offset: int = 0, first: int = 0, second: int = 1) -> View:
    """A view, whose last axis runs along the diagonal of those two."""
    first, second = as_axes("diagonal", (first, second), x.shape)
    if first > second:  # In their own order, the two axes can more often be joined without a copy.
        first, second, offset = second, first, -offset
    x = x.transpose(*(axis for axis in range(x.ndim) if axis not in (first, second)), first, second)
    rows, columns = x.shape[-2:]
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(rows - row, columns - column), 0)
    return x.reshape(*x.shape[:-2], rows * columns)[..., row * columns + column :: columns + 1][..., :length]


def _triangle(op: str, comparison: str, x: View, offset: int) -> View:
    if x.ndim < 2:
        raise ValueError(f"{op}: {x} is {x.shape}, but needs at least two axes")
    rows, columns = x.shape[-2:]
    diagonals: Any = np.arange(rows)[:, None] + min(max(offset, -rows), columns)
    return x.program.where(emit(comparison, x.program.constant(np.arange(columns)), diagonals), x, 0)


def tril(x: View, offset: int = 0) -> View:
    """Zeros above that diagonal of the last two axes."""
    return _triangle("tril", "le", x, offset)


def triu(x: View, offset: int = 0) -> View:
    """Zeros below that diagonal of the last two axes."""
    return _triangle("triu", "ge", x, offset)
