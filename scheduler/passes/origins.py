"""The ways back from a folded constant to the one that the program had."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import FLOATS, pages
from scheduler.ir import View
from scheduler.ir.regions import constant_view, is_whole, known_values, steps_between
from scheduler.ir.values import LEAST_SHARED


def folded_constant(name: str, values: NDArray[Any], source: View, slope: Any = None) -> View:
    """A constant whose `values` are those of `source`, or about `slope` times them."""
    view = constant_view(name, values)
    if values.nbytes < LEAST_SHARED or not is_whole(source) or source.shape != values.shape:
        return view
    if source.dtype != values.dtype or (slope is not None and values.dtype not in FLOATS[2:]):
        return view
    if np.size(slope) == values.size:  # It would take as much memory as the source.
        return view
    origin = _Rearranged(source) if slope is None else _Scaled(source, slope, values)
    return View(replace(view.buffer, origin=origin))


class _Rearranged:
    def __init__(self, view: View) -> None:
        self.source, self._steps_back = view.buffer, steps_between(view, View(view.buffer)) or ()

    def undo(self, made: NDArray[Any]) -> NDArray[Any]:
        for step in self._steps_back:
            made = step.of(made)
        return made


class _Scaled(_Rearranged):
    """Dividing gives an element back, or else its neighbour. So two bits are kept for each.

    They say whether to add 1 to the quotient's bits, or to take 1. Both are set for an element that is kept
    whole, such as one that was multiplied by 0.
    """

    def __init__(self, view: View, slope: Any, made: NDArray[Any]) -> None:
        super().__init__(view)
        original = known_values(view)
        assert original is not None
        self._slope = np.broadcast_to(np.array(slope, made.dtype), made.shape)
        self._bits = np.dtype(f"i{made.itemsize}")
        self._corrections = [
            self._correction(*each)
            for each in zip(*map(pages.pieces, (original, made, self._slope)), strict=True)
        ]

    def undo(self, made: NDArray[Any]) -> NDArray[Any]:
        result = pages.lasting_zeros(made.shape, made.dtype)
        pieces = map(pages.pieces, (result, made, self._slope))
        for out, piece, slope, (planes, kept) in zip(*pieces, self._corrections, strict=True):
            adds, takes = np.unpackbits(planes, count=2 * out.size).reshape(2, *out.shape)
            out.view(self._bits)[...] = self._quotient(piece, slope) + adds - takes
            out[(adds & takes).view(bool)] = kept
        return super().undo(result)

    def _quotient(self, made: NDArray[Any], slope: NDArray[Any]) -> NDArray[Any]:
        with np.errstate(all="ignore"):
            return np.asarray(made / slope).view(self._bits)

    def _correction(
        self, original: NDArray[Any], made: NDArray[Any], slope: NDArray[Any]
    ) -> tuple[NDArray[np.uint8], NDArray[Any]]:
        quotient = self._quotient(made, slope)
        error = original.view(self._bits) - quotient
        is_kept = (error > 1) | (error < -1)
        # The processor may be told to flush subnormal numbers between now and the saving.
        for bits in (quotient, made.view(self._bits), slope.view(self._bits)):
            size = bits & np.iinfo(self._bits).max
            is_kept |= (size != 0) & (size <= 1 << np.finfo(made.dtype).nmant)
        return np.packbits([is_kept | (error == 1), is_kept | (error == -1)]), original[is_kept]
