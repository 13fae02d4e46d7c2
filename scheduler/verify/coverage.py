"""Replays reads and writes on a mask, exactly: by position if that is cheap, and otherwise by boxes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice, starmap
from math import prod
from typing import Literal, TypeAlias

import numpy as np

from scheduler.verify.boxes import Box, Frame, boxes_of, clipped, squeezed
from scheduler.verify.footprints import Footprint

# A write makes positions good to read, and a spoil undoes that.
Effect: TypeAlias = Literal["read", "write", "spoil"]
Event: TypeAlias = tuple[int, Effect, Footprint]  # It starts with the command's number.
Piece: TypeAlias = tuple[int, Box]  # It starts with the event's number.

MASK_LIMIT = 2**24  # Cells in one mask, which bounds the memory that verifying takes.
CELLS_PER_BOX = 4096  # NumPy marks about this many cells in the time that Python takes over one box.
BOXES_PER_EVENT = 4  # The first budget, enough for a run that starts and ends in the middle of a row.
FRAME_RANK = 6  # Each further width splits some boxes, and multiplies the grid.


def first_bad_read(events: Sequence[Event], strides: Iterable[int]) -> int | None:
    """The number of the first event to read a position that is not good. `strides` are the buffer's."""
    extent = max([footprint.stop for _, _, footprint in events])
    cells = extent + sum([footprint.size for _, _, footprint in events]) if extent <= MASK_LIMIT else None
    budget = BOXES_PER_EVENT * len(events)
    while cells is None or cells > budget * CELLS_PER_BOX:
        # Reshaped views suit a frame of their own strides. In the buffer's, any plain slice is one box.
        for frame in (_frame(_main_strides(events)), _frame(strides)):
            found = (
                (number, box)
                for number, (_, _, footprint) in enumerate(events)
                for box in boxes_of(footprint.start, footprint.axes, frame)
            )
            pieces = list(islice(found, budget + 1))
            if len(pieces) <= budget:
                return _replay_boxes(events, pieces)
        budget *= 4
    return _replay_positions(events, extent)


def _main_strides(events: Sequence[Event]) -> list[int]:
    weights: Counter[int] = Counter()
    for _, _, footprint in events:
        for stride, count in footprint.axes:
            weights[stride] += count
    return [stride for stride, _ in weights.most_common(FRAME_RANK)]


def _frame(strides: Iterable[int]) -> Frame:
    return tuple(sorted({stride for stride in strides if stride > 1}, reverse=True))


def _replay_positions(events: Sequence[Event], extent: int) -> int | None:
    good = np.zeros(extent, bool)
    for number, (_, effect, (start, _, axes)) in enumerate(events):
        strides, shape = zip(*axes, strict=True) if axes else ((), ())
        part = np.ndarray(shape, bool, good, start, strides)
        if effect != "read":
            part.fill(effect == "write")
        elif not part.all():
            return number
    return None


def _replay_boxes(events: Sequence[Event], pieces: Sequence[Piece]) -> int | None:
    if not any(events[number][1] == "read" for number, _ in pieces):
        return None
    numbers, boxes = zip(*pieces, strict=True)
    shape, small_boxes = squeezed(boxes)
    on_grid: Iterable[Piece] = zip(numbers, small_boxes, strict=True)
    if prod(shape) > MASK_LIMIT:
        return _replay_halves(events, list(on_grid), shape)
    good = np.zeros(shape, bool)
    for number, box in on_grid:
        effect, index = events[number][1], tuple(starmap(slice, box))
        if effect != "read":
            good[index] = effect == "write"
        elif not good[index].all():
            return number
    return None


def _replay_halves(events: Sequence[Event], pieces: Sequence[Piece], shape: list[int]) -> int | None:
    """Each half has fewer edges, and so squeezes further."""
    length = max(shape)
    axis, bad = shape.index(length), []
    for low, high in ((0, length // 2), (length // 2, length)):
        half = [(number, part) for number, box in pieces if (part := clipped(box, axis, low, high))]
        bad.append(_replay_boxes(events, half))
    return min((number for number in bad if number is not None), default=None)
