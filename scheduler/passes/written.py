"""Which elements of a buffer hold a value."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.ir import Buffer, View
from scheduler.ir.boxes import Box, meet, without
from scheduler.ir.geometry import Reshape, Step
from scheduler.ir.regions import box_of, covers, fills_its_box, is_whole, seen_as

_MOST_GAPS = 64


class Written:
    """The elements of one buffer that hold a value. A mask is made only when boxes do not settle it."""

    def __init__(self, buffer: Buffer) -> None:
        self._gaps: list[Box] = [] if buffer.is_filled_before_run else [box_of(View(buffer))]
        self._gaps_are_exact = True  # If not, they hold every unwritten element, and others too.
        self._unmarked: list[View] = []
        self._mask: NDArray[np.bool_] | None = None

    def copy(self) -> "Written":
        other = object.__new__(Written)
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        return other

    def add(self, view: View) -> None:
        if not self._gaps or is_whole(view):
            self._gaps = []
        elif view.size:
            self._unmarked.append(view)
            if fills_its_box(view) and len(self._gaps) <= _MOST_GAPS:
                self._gaps = [piece for gap in self._gaps for piece in without(gap, box_of(view))]
            else:
                self._gaps_are_exact = False

    def has(self, view: View) -> bool:
        if not self._gaps or not view.size or not any(meet(gap, box_of(view)) for gap in self._gaps):
            return True
        if self._gaps_are_exact and fills_its_box(view):
            return False
        if any(covers(done, view) for done in self._unmarked[-4:]):
            return True
        if (self._mask is None and not self._unmarked) or self.missing(view).any():
            return False
        self.add(view)
        return True

    def missing(self, view: View) -> NDArray[np.bool_]:
        """Of a buffer that is not wholly written."""
        if self._mask is None:
            self._mask = np.zeros(view.buffer.shape, bool)
        while self._unmarked:
            assign(self._mask, self._unmarked.pop().steps, True)
        return np.asarray(~seen_as(view, self._mask))


def assign(whole: NDArray[Any], steps: Sequence[Step], values: Any) -> None:
    """Writes through the steps. Where NumPy's reshape copies, the copy is put back."""
    part, copies = whole, []
    for step in steps:
        before, part = part, step.of(part)
        if isinstance(step, Reshape) and not np.may_share_memory(part, before):
            copies.append((before, part))
    part[...] = values
    for original, reshaped in reversed(copies):
        original[...] = reshaped.reshape(original.shape)
