"""Constant weights in the form that a CPU kernel reads, and the way back from that."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import native, pages
from scheduler.devices.constants import Held
from scheduler.ir import Buffer, View
from scheduler.ir.regions import last_placed


@dataclass(frozen=True)
class Packing:
    """The origin of a packed constant, which has no values until a plan takes them from `packed`."""

    source: Buffer
    launch: native.Launch
    whole: View  # Where the launch expects the source's elements to lie.
    weights: View  # Its operand, which is a view of that.
    held: Held | None = None  # Where a plan has the packed values already, if that is known.

    @property
    def size(self) -> int:
        return int(self.launch.packed_bytes) // self.source.dtype.itemsize

    def packed(self) -> NDArray[Any]:
        assert self.source.initial is not None
        return self._pack(self.source.initial)

    def undo(self, made: NDArray[Any]) -> NDArray[Any]:
        """The first part has the elements, so packing their numbers shows where each went. Padding has 0."""
        moved = slice(self.launch.moved_bytes // made.itemsize)
        shape, digit = self.source.shape, np.dtype(f"u{made.itemsize}")
        numbers = np.arange(1, self.source.size + 1, dtype=np.min_scalar_type(self.source.size))
        shifts = range(0, 8 * numbers.itemsize, 8 * digit.itemsize)
        digits = [
            self._pack((numbers >> shift if shift else numbers).astype(digit, copy=False).reshape(shape))[
                moved
            ]
            for shift in shifts
        ]
        del numbers
        result = pages.lasting_zeros((self.source.size + 1,), made.dtype)
        for piece, *own in zip(*map(pages.pieces, (made[moved], *digits)), strict=True):
            places = sum(each.view(digit).astype(np.intp) << at for each, at in zip(own, shifts, strict=True))
            result[places] = piece
        return result[1:].reshape(shape)

    def _pack(self, values: NDArray[Any]) -> NDArray[Any]:
        dtype, placement = self.source.dtype, last_placed(self.whole)[1]
        if placement == Buffer("", values.shape, dtype).placement and values.flags.c_contiguous:
            flat = values.view(dtype).reshape(-1)
        else:
            flat = pages.lasting_zeros((self.whole.buffer.size,), dtype)
            strides = [stride * dtype.itemsize for stride in placement.strides]
            np.lib.stride_tricks.as_strided(flat, values.shape, strides)[...] = values.view(dtype)
        packed = pages.zeroed_bytes(self.launch.packed_bytes).view(dtype)
        self.launch.pack(flat[last_placed(self.weights)[1].offset :], packed)
        return packed
