"""Concatenation and padding: copies into the parts of one buffer, most of which `merge` removes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from scheduler.ir import View
from scheduler.ir.geometry import as_axes
from scheduler.ops.checks import shared_dtype
from scheduler.ops.composed.shapes import along, with_size

PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def concatenate(pieces: Sequence[View], axis: int = 0) -> View:
    op, first = "concatenate", pieces[0]
    (axis,) = as_axes(op, axis, first.shape)
    for piece in pieces:
        if piece.ndim != first.ndim or with_size(piece.shape, axis) != with_size(first.shape, axis):
            raise ValueError(
                f"{op}: {first} is {first.shape} and {piece} is {piece.shape}, "
                f"but they may differ only along axis {axis}"
            )
    shape = with_size(first.shape, axis, sum(piece.shape[axis] for piece in pieces))
    whole, start = first.program.buffer(shape, shared_dtype(op, pieces, "bqifc")), 0
    for piece in pieces:
        along(whole, axis, slice(start, start + piece.shape[axis]))[...] = piece
        start += piece.shape[axis]
    return whole


def pad(x: View, widths: Sequence[Sequence[int]], mode: str = "constant", value: Any = 0) -> View:
    """`widths` has a pair for each axis, and a negative one cuts the padded result. The modes are NumPy's.

    `value` is a number, a 0-d view, or a list with a pair of numbers for each axis.
    """
    if mode not in PAD_MODES:
        raise TypeError(f"pad: mode is {mode!r}, but must be one of {', '.join(PAD_MODES)}")
    sides = [
        (max(before, 0), size, max(after, 0)) for size, (before, after) in zip(x.shape, widths, strict=True)
    ]
    whole = x.program.buffer([sum(side) for side in sides], x.dtype)
    middle = [slice(before, before + size) for before, size, _ in sides]
    whole[tuple(middle)] = x
    for axis, (before, size, after) in enumerate(sides):
        slab = whole[(*[slice(None)] * (axis + 1), *middle[axis + 1 :])]
        if mode != "constant" and before + after and not size:
            raise ValueError(f"pad: {x} is {x.shape}, and an empty axis has nothing to repeat")
        for side, (start, count) in enumerate([(0, before), (before + size, after)]):
            if not count:
                continue
            border = along(slab, axis, slice(start, start + count))
            if mode == "constant":
                border[...] = value[axis][side] if isinstance(value, list) else value
                continue
            sources = np.pad(np.arange(size), (before, after), mode)[start : start + count]  # type: ignore[call-overload]
            for target, source in _runs(sources.tolist()):
                along(border, axis, target)[...] = along(along(slab, axis, middle[axis]), axis, source)
    ends = zip(whole.shape, widths, strict=True)
    return whole[
        tuple(slice(max(-before, 0), max(size + min(after, 0), 0)) for size, (before, after) in ends)
    ]


def _runs(sources: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Splits a list of indices into evenly spaced runs. Gives each one's place, and what it reads."""
    start = 0
    while start < len(sources):
        first, end = sources[start], start + 1
        step = sources[end] - first if end < len(sources) else 0
        while end < len(sources) and sources[end] - sources[end - 1] == step:
            end += 1
        stop = sources[end - 1] + (step or 1)
        yield slice(start, end), slice(first, stop if stop >= 0 else None, step or 1)
        start = end
