"""Footprints as boxes, and boxes on the smallest grid that tells them apart.

A *frame* is a list of falling widths. It gives a position the coordinates that dividing by each in turn
leaves, as a dense array's strides do, though a width need not divide the one before it.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import gcd, lcm
from typing import TypeAlias

from scheduler.verify.footprints import Axes

Frame: TypeAlias = tuple[int, ...]  # Without the last width, which is always 1.
Box: TypeAlias = tuple[tuple[int, int, int], ...]  # For each coordinate (first, one past the last, step).


def boxes_of(start: int, axes: Axes, frame: Frame) -> Iterator[Box]:
    """Their union is exactly the footprint."""
    width = frame[0] if frame else 1
    pending = [(start, axes)]
    while pending:
        start, axes = pending.pop()
        row, column = divmod(start, width)
        across, within, reach = [], [], column
        for axis in axes:
            if axis[0] % width:
                within.append(axis)
                reach += axis[0] * (axis[1] - 1)
            else:
                across.append(axis)
        if reach >= width:
            pending += _split_at_edge(start, axes, within[-1], reach, width)
        elif len(across) > 1:
            stride, count = shortest = min(across, key=lambda axis: axis[1])
            rest = _replaced(axes, shortest)
            for index in range(count):
                yield from boxes_of(start + index * stride, rest, frame)
        else:
            step, count = (across[0][0] // width, across[0][1]) if across else (1, 1)
            rows = (row, row + step * (count - 1) + 1, step)
            if frame:
                for box in boxes_of(column, tuple(within), frame[1:]):
                    yield rows, *box
            else:
                yield (rows,)


def _split_at_edge(
    start: int, axes: Axes, axis: tuple[int, int], reach: int, width: int
) -> list[tuple[int, Axes]]:
    """Parts of a footprint whose `axis` runs past the end of a row, up to the column `reach`."""
    stride, count = axis
    period = width // gcd(width, stride)  # After so many steps it is back in the same column.
    if count > period and start % width < stride:
        taken = count - count % period
        head = _replaced(axes, axis, (stride, period), (stride * period, count // period))
    else:
        taken = max(1, count - 1 - (reach - width) // stride)
        head = _replaced(axes, axis, (stride, taken))
    if taken == count:
        return [(start, head)]
    return [(start + taken * stride, _replaced(axes, axis, (stride, count - taken))), (start, head)]


def _replaced(axes: Axes, old: tuple[int, int], *new: tuple[int, int]) -> Axes:
    result = [*axes, *(axis for axis in new if axis[1] > 1)]
    result.remove(old)
    return tuple(sorted(result))


def squeezed(boxes: Sequence[Box]) -> tuple[list[int], list[Box]]:
    """A small grid's shape, and boxes on it that overlap and cover each other just as these do.

    Where no box starts or stops, the pattern repeats with the steps' common multiple, so one repeat is kept.
    """
    shape, columns = [], []
    for spans in zip(*boxes, strict=True):
        firsts, stops, steps = zip(*spans, strict=True)
        period, edges = lcm(*set(steps)), sorted({*firsts, *stops})
        moved, length = {edges[0]: 0}, 0
        for left, right in pairwise(edges):
            gap = right - left
            length += gap if gap < period else period + gap % period
            moved[right] = length
        shape.append(length)
        columns.append(zip(map(moved.get, firsts), map(moved.get, stops), steps, strict=True))
    return shape, list(zip(*columns, strict=True))


def clipped(box: Box, axis: int, low: int, high: int) -> Box | None:
    """The part whose coordinate on `axis` is in `[low, high)`."""
    first, stop, step = box[axis]
    if low <= first and stop <= high:
        return box
    kept = range(max(first, low + (first - low) % step), min(stop, high), step)
    return (*box[:axis], (kept[0], kept[-1] + 1, step), *box[axis + 1 :]) if kept else None
