"""The pools that have no kernel of their own. Each pools the last axes of `x`, and gives them `sizes`."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.ir import View, emit
from scheduler.ir.geometry import Shape
from scheduler.ops.composed.indexing import take
from scheduler.ops.composed.joining import pad
from scheduler.ops.composed.shapes import along, broadcast_to, with_size


def average_pool(
    x: View,
    sizes: Shape,
    window: Shape,
    stride: Shape,
    padding: Shape,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> View:
    """Over two axes it is a depthwise convolution with ones. A last window may overhang the padding."""
    shape = (*x.shape[: -len(sizes)], *sizes)
    if len(sizes) == 3:  # Each image, and then along the depth.
        y = average_pool(x, sizes[1:], window[1:], stride[1:], padding[1:], counts_padding, divisor)
        y, area = y.reshape(prod(shape[:-3]), 1, x.shape[-3], prod(sizes[1:])), prod(sizes[1:])
        depths = (sizes[0], area), (window[0], 1), (stride[0], 1), (padding[0], 0)
        return average_pool(y, *depths, counts_padding, divisor and 1).reshape(shape)
    x, counts, sides = x.reshape(prod(x.shape[:-3]), *x.shape[-3:]), [], []
    for size, count, width, step, edge in zip(x.shape[2:], sizes, window, stride, padding, strict=True):
        starts, counted = np.arange(count) * step - edge, edge * counts_padding
        counts.append(np.minimum(starts + width, size + counted) - np.maximum(starts, -counted))
        if count == 1:  # Its one window may be far larger than the image.
            width, step, edge = min(width - edge, size), size, 0
        sides.append((width, step, edge, (0, max((count - 1) * step + width - size - 2 * edge, 0))))
    taps, steps, border, overhang = zip(*sides, strict=True)
    shares = np.array(1 / divisor) if divisor else 1 / np.outer(*counts)
    is_even = np.ptp(shares) == 0
    sums = x.program.conv2d(
        pad(x, [(0, 0), (0, 0), *overhang]) if np.any(overhang) else x,
        np.ones((x.shape[1], 1, *taps), x.dtype),
        stride=steps,
        padding=border,
        groups=x.shape[1],
        alpha=shares.flat[0] if is_even else 1,
    )
    return (sums if is_even else sums * shares.astype(x.dtype)).reshape(shape)


def even_window(x: View, sizes: Shape) -> Shape | None:
    """The window of an adaptive pool, if its bins are all alike."""
    pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    is_even = all(count and size % count == 0 for size, count in pairs)
    return tuple(size // count for size, count in pairs) if is_even else None


def _bins(size: int, count: int) -> list[slice]:
    return [slice(at * size // count, -(-(at + 1) * size // count)) for at in range(count)]


def adaptive_average_pool(x: View, sizes: Shape) -> View:
    p, axes = x.program, range(x.ndim - len(sizes), x.ndim)
    if set(sizes) == {1}:
        return p.mean(x, axes, keepdims=True)
    if len(sizes) == 2 and (window := even_window(x, sizes)):
        return average_pool(x, sizes, window, window, (0, 0))
    for axis, count in zip(axes, sizes, strict=True):
        pooled = p.buffer(with_size(x.shape, axis, count), x.dtype)
        for at, bin_ in enumerate(_bins(x.shape[axis], count)):
            p.mean(along(x, axis, bin_), axis, True, out=along(pooled, axis, slice(at, at + 1)))
        x = pooled
    return x


def max_pool_with_indices(
    x: View, sizes: Shape, window: Shape, stride: Shape, padding: Shape, dilation: Shape
) -> list[View]:
    """An index counts through the pooled axes, in C order. The first of equals is taken."""
    sides, windows = zip(x.shape[-len(sizes) :], sizes, window, stride, padding, dilation, strict=True), []
    for size, count, taps, step, edge, gap in sides:
        positions = np.arange(count)[:, None] * step - edge + np.arange(taps) * gap
        is_inside = (positions >= 0) & (positions < size)
        if not is_inside.any(1).all():
            raise ValueError(f"max_pool: {x} is {x.shape}, and a window would hold only padding")
        windows.append(np.where(is_inside, positions, positions[range(count), is_inside.argmax(1)][:, None]))
    return _largest(x, windows)


def adaptive_max_pool_with_indices(x: View, sizes: Shape) -> list[View]:
    windows = []
    for size, count in zip(x.shape[-len(sizes) :], sizes, strict=True):
        bins = _bins(size, count)
        taps = np.arange(max((each.stop - each.start for each in bins), default=1))
        rows = [np.minimum(each.start + taps, each.stop - 1) for each in bins]
        windows.append(np.array(rows, np.int64).reshape(count, len(taps)))
    return _largest(x, windows)


def _largest(x: View, windows: Sequence[NDArray[Any]]) -> list[View]:
    """One axis at a time. For each, `windows` has a row for each result, of the positions that it sees."""
    shape = x.shape[-len(windows) :]
    indices = x.program.constant(np.arange(prod(shape)).reshape((1,) * (x.ndim - len(shape)) + shape))
    for axis, positions in zip(range(x.ndim)[::-1], windows[::-1], strict=False):
        seen, places = (take(each, (*[slice(None)] * axis, positions)) for each in (x, indices))
        best = emit("argmax", seen, axis=axis + 1)
        x, indices = (
            along(emit("gather", each, best, axis=axis + 1, wraps=False), axis + 1, 0)
            for each in (seen, broadcast_to(places, seen.shape))
        )
    return [x, indices]
