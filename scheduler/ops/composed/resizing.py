"""PyTorch's `interpolate`, one axis at a time: a weighted sum of gathered neighbours."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import FLOAT32, DType, wide_type
from scheduler.ir import View, as_type, emit
from scheduler.ops.checks import shared_dtype
from scheduler.ops.composed.shapes import broadcast_to, with_size

_MODES = ("nearest", "nearest-exact", "linear", "cubic")
_CUBIC = -0.75  # The slope of Keys' kernel at 1, as PyTorch and OpenCV have it.


def resize(
    x: View,
    sizes: Sequence[int],
    mode: str = "nearest",
    align_corners: bool = False,
    scales: Sequence[float | None] | None = None,
) -> View:
    """Gives the last axes those sizes. A scale, if given, replaces the ratio of the new size to the old."""
    if mode not in _MODES:
        raise ValueError(f"resize: mode is {mode!r}, but must be one of {', '.join(_MODES)}")
    first, is_nearest, given = x.ndim - len(sizes), mode.startswith("nearest"), x
    if first < 0 or min((*sizes, *x.shape[first:]), default=0) < 1:
        raise ValueError(f"resize: {x} is {x.shape}, whose last axes cannot be resized to {tuple(sizes)}")
    if is_nearest and align_corners:
        raise ValueError(f"resize: mode is {mode!r}, which does not take align_corners")
    if not is_nearest:
        x = as_type(x, wide_type(shared_dtype("resize", [x], "f")))
    real = x.dtype if x.dtype == np.float64 else FLOAT32  # Rounding in it decides which element is nearest.
    repeats = [1] * x.ndim
    axes = zip(range(first, x.ndim), sizes, scales or [None] * len(sizes), strict=True)
    # The last axis is the slowest to gather along, so it goes when the array is smallest.
    for axis, new, scale in sorted(
        axes, key=lambda each: (1, -each[0]) if each[1] > given.shape[each[0]] else (0, each[0])
    ):
        old = x.shape[axis]
        if new == old and (mode == "linear" or not scale or scale == 1):
            continue
        taps = _taps(mode, old, new, align_corners, scale, real)
        if is_nearest and new % old == 0 and np.array_equal(taps[0][0], np.arange(new) // (new // old)):
            repeats[axis] = new // old
            continue
        terms, shape = [], with_size((1,) * x.ndim, axis, new)
        for indices, weights in taps:
            term = emit("gather", x, indices.clip(0, old - 1).reshape(shape), axis=axis, wraps=False)
            terms.append(term if is_nearest else term * weights.astype(real).reshape(shape))
        x = reduce(x.program.add, terms)
    if max(repeats) > 1:
        pairs = list(zip(x.shape, repeats, strict=True))
        tiles = broadcast_to(x[(slice(None), None) * x.ndim], tuple(size for pair in pairs for size in pair))
        x = tiles.reshape([size * count for size, count in pairs])
    return x.program.copy(x) if x is given else as_type(x, given.dtype)


def _taps(
    mode: str, old: int, new: int, align_corners: bool, scale: float | None, real: DType
) -> list[tuple[NDArray[Any], Any]]:
    """For each neighbour, its index and its weight at every new element."""
    at, number = np.arange(new, dtype=real), real.type
    if align_corners:
        source = at * (number(old - 1) / number(max(new - 1, 1)))
    else:
        step = number(1 / scale) if scale else number(old) / number(new)
        if mode.startswith("nearest"):
            centres = at if mode == "nearest" else at + 0.5
            return [(np.floor((centres * step).astype(FLOAT32)).astype(np.int64), 1)]
        source = (at + 0.5) * step - 0.5
    source = np.maximum(source, 0) if mode == "linear" else source
    left = np.minimum(np.floor(source), old - 1)
    t, index = np.clip(source - left, 0, 1), left.astype(np.int64)
    if mode == "linear":
        return [(index, 1 - t), (index + 1, t)]
    near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [_CUBIC * (d - 1) * (d - 2) ** 2 for d in (1 + t, 2 - t)]
    return [(index - 1, far[0]), (index, near[0]), (index + 1, near[1]), (index + 2, far[1])]
