"""Pooling, over one side or two."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.frontends.aten.call import Call, Missing, as_images, as_pair, rule
from scheduler.frontends.aten.shapes import along, padded
from scheduler.ir import View


def _max_pool(
    sides: int,
    c: Call,
    x: View,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> View:
    y = c.emit(
        "max_pool2d",
        as_images(x, sides),
        window=as_pair(window, sides, 1),
        stride=as_pair(stride or window, sides, 1),
        padding=as_pair(padding, sides, 0),
        dilation=as_pair(dilation, sides, 1),
        ceil_mode=ceil_mode,
    )
    return y.reshape(c.shape)


def _average_pool(
    sides: int,
    c: Call,
    x: View,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> View:
    """A depthwise convolution with ones."""
    x, taps, border = as_images(x, sides), as_pair(window, sides, 1), as_pair(padding, sides, 0)
    steps, pooled = as_pair(stride or window, sides, 1), as_pair(c.shape[-sides:], sides, 1)
    counts: list[NDArray[Any]] = []
    overhang = []
    for size, count, width, step, edge in zip(x.shape[2:], pooled, taps, steps, border, strict=True):
        starts, counted = np.arange(count) * step - edge, edge * counts_padding
        counts.append(np.minimum(starts + width, size + counted) - np.maximum(starts, -counted))
        overhang.append(max(int(starts[-1]) + width - size - edge, 0))
    shares = np.array(1 / divisor) if divisor else 1 / np.outer(*counts)
    is_even = np.ptp(shares) == 0
    sums = c.p.conv2d(
        padded(c, x, [0, overhang[1], 0, overhang[0]]),
        np.ones((x.shape[1], 1, *taps), x.dtype),
        stride=steps,
        padding=border,
        groups=x.shape[1],
        alpha=shares.flat[0] if is_even else 1,
    )
    return (sums if is_even else sums * shares.astype(x.dtype)).reshape(c.shape)


def _adaptive(sides: int, c: Call, x: View, fold: Any) -> View:
    """One side at a time, and one bin at a time."""
    for axis in range(-sides, 0):
        size, count = x.shape[axis], c.shape[axis]
        pooled = c.p.buffer((*x.shape[:axis], count, *x.shape[axis:][1:]), x.dtype)
        for at in range(count):
            bin_ = along(x, axis, slice(at * size // count, -(-(at + 1) * size // count)))
            fold(bin_, axis, True, out=along(pooled, axis, slice(at, at + 1)))
        x = pooled
    return x


def _even_window(sides: int, c: Call, x: View) -> list[int] | None:
    sizes = [divmod(x.shape[axis], c.shape[axis]) for axis in range(-sides, 0)]
    return None if any(left for _, left in sizes) else [window for window, _ in sizes]


def _adaptive_average_pool(sides: int, c: Call, x: View, sizes: Sequence[int]) -> View:
    if set(sizes) == {1}:
        return c.p.mean(x, range(-sides, 0), keepdims=True)
    window = _even_window(sides, c, x)
    return _average_pool(sides, c, x, window) if window else _adaptive(sides, c, x, c.p.mean)


def _adaptive_max_pool(sides: int, c: Call, x: View, sizes: Sequence[int]) -> list[View | Missing]:
    window = _even_window(sides, c, x)
    if window is None:
        raise ValueError(f"the sizes {sizes} do not divide those of {x.shape}")
    return [_max_pool(sides, c, x, window), Missing("it needs the indices of an adaptive max pool")]


for _sides in (1, 2):
    rule(f"max_pool{_sides}d")(partial(_max_pool, _sides))
    rule(f"avg_pool{_sides}d")(partial(_average_pool, _sides))
    rule(f"adaptive_avg_pool{_sides}d")(partial(_adaptive_average_pool, _sides))
    rule(f"adaptive_max_pool{_sides}d")(partial(_adaptive_max_pool, _sides))
