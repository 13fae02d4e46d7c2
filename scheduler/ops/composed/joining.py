"""Concatenation and padding: copies into the parts of one buffer, most of which `merge` removes."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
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
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    whole = _with_border(x, added, value) if mode == "constant" else _extended(x, added, mode)
    cuts = zip(whole.shape, widths, strict=True)
    return whole[tuple(slice(max(-first, 0), max(size + min(last, 0), 0)) for size, (first, last) in cuts)]


def _with_border(x: View, widths: Sequence[tuple[int, int]], value: Any) -> View:
    middle = [slice(before, before + size) for size, (before, _) in zip(x.shape, widths, strict=True)]
    whole = x.program.buffer([size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)], x.dtype)
    whole[tuple(middle)] = x
    for axis, inside in enumerate(middle):
        for side, edge in enumerate([slice(inside.start), slice(inside.stop, None)]):
            if widths[axis][side]:
                border = whole[(*[slice(None)] * axis, edge, *middle[axis + 1 :])]
                border[...] = value[axis][side] if isinstance(value, list) else value
    return whole


def _extended(x: View, widths: Sequence[tuple[int, int]], mode: Any) -> View:
    """Each axis gets a buffer of its own. Copying within one would make the gradient need a second."""
    if not any(map(any, widths)):
        return x.program.copy(x)
    for axis, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        if not before + after:
            continue
        if not size:
            raise ValueError(f"pad: {x} is {x.shape}, and an empty axis has nothing to repeat")
        sources = np.pad(np.arange(size), (before, after), mode).tolist()
        whole = x.program.buffer(with_size(x.shape, axis, len(sources)), x.dtype)
        for start, end in pairwise([0, before, before + size, len(sources)]):
            for target, source in _runs(sources, start, end):
                along(whole, axis, target)[...] = along(x, axis, source)
        x = whole
    return x


def _runs(sources: Sequence[int], start: int, last: int) -> Iterator[tuple[slice, slice]]:
    """Splits `sources[start:last]` into evenly spaced runs. Gives each one's place, and what it reads."""
    while start < last:
        first, end = sources[start], start + 1
        step = sources[end] - first if end < last else 0
        while end < last and sources[end] - sources[end - 1] == step:
            end += 1
        stop = sources[end - 1] + (step or 1)
        yield slice(start, end), slice(first, stop if stop >= 0 else None, step or 1)
        start = end
