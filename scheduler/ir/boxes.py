"""Rectangular parts of a buffer, as a half-open range on each of its axes."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import TypeAlias

from scheduler.ir.geometry import Placement

Box: TypeAlias = tuple[tuple[int, int], ...]


def box_around(part: Placement, whole: Placement) -> Box:
    """A box in the dense array `whole` that holds every element of `part`. It is tight for a plain slice."""
    spans = [(abs(stride), size - 1) for size, stride in zip(part.shape, part.strides, strict=True) if stride]
    lowest = part.offset + sum(
        stride * (size - 1) for size, stride in zip(part.shape, part.strides, strict=True) if stride < 0
    )
    box = []
    for size, unit in zip(whole.shape, whole.strides, strict=True):
        period = size * unit or 1
        low = lowest % period
        high = low + sum(stride % period * steps for stride, steps in spans)
        box.append((low // unit, high // unit + 1) if unit and high < period else (0, size))
    return tuple(box)


def volume(box: Box) -> int:
    return prod(end - first for first, end in box)


def meet(first: Box, second: Box) -> bool:
    return all(a[0] < b[1] and b[0] < a[1] for a, b in zip(first, second, strict=True))


def holds(outer: Box, inner: Box) -> bool:
    return all(a[0] <= b[0] and b[1] <= a[1] for a, b in zip(outer, inner, strict=True))


def without(box: Box, hole: Box) -> Iterator[Box]:
    if not meet(box, hole):
        yield box
        return
    for axis, (low, high) in enumerate(hole):
        first, end = box[axis]
        for piece in ((first, low), (high, end)):
            if piece[0] < piece[1]:
                yield (*box[:axis], piece, *box[axis + 1 :])
        box = (*box[:axis], (max(first, low), min(end, high)), *box[axis + 1 :])


def hull(boxes: Sequence[Box]) -> Box:
    return tuple(
        (min(first for first, _ in spans), max(end for _, end in spans)) for spans in zip(*boxes, strict=True)
    )
