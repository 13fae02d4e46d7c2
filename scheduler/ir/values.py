"""What is known of the values that state or a constant starts with, once a plan has let go of the array."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import pages

if TYPE_CHECKING:
    from scheduler.ir.buffers import Buffer

LEAST_SHARED = 4096  # Bytes. A smaller array is not worth sharing, letting go of, or making again.


class Digest(NamedTuple):
    """Of the elements' bits. It is the same in any order, and for a float32 array widened to float64."""

    size: int
    total: int
    least: int
    greatest: int

    @property
    def is_uniform(self) -> bool:
        return self.least == self.greatest

    @property
    def is_zero(self) -> bool:
        return self.greatest == 0


def digest_of(values: NDArray[Any]) -> Digest:
    if pages.is_zero_bits(values):
        return Digest(values.size, 0, 0, 0)
    found = []
    with np.errstate(all="ignore"):
        for piece in pages.pieces(values):
            narrow = piece.astype(np.float32) if piece.dtype == np.float64 else piece
            words = pages.bytes_of(narrow).view(f"u{min(narrow.itemsize, 8)}")
            found.append((int(words.sum(dtype=np.uint32)), int(words.min()), int(words.max())))
    totals, least, greatest = zip(*found, strict=True)
    return Digest(values.size, sum(totals) % 2**32, min(least), max(greatest))


class Origin(Protocol):
    """How a pass made one constant from another. A plan keeps only the first, but saves the second."""

    @property
    def source(self) -> Buffer: ...

    def undo(self, made: NDArray[Any]) -> NDArray[Any]:
        """The source's values, to the bit."""
