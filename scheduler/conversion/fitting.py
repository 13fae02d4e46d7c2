"""Stored arrays in a type with less range."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import DType, kind_of, pages


def why_unfit(array: NDArray[Any], dtype: DType) -> str | None:
    """Why it cannot be stored as `dtype`: a value is too large, or nothing would be left of any."""
    if kind_of(array.dtype) in "bc" or kind_of(dtype) in "bc" or pages.is_zero_bits(array):
        return None
    finite = np.isfinite(array)
    if kind_of(dtype) != "f" and not finite.all():
        return f"holds {array[~finite][0]}, which {dtype} has no value for"
    values = array[finite]
    ends = np.array([values.min(), values.max()], array.dtype) if values.size else values
    with np.errstate(all="ignore"):
        stored = ends.astype(dtype)
    for end, rounded in zip(ends.tolist(), stored.tolist(), strict=True):
        if not np.isfinite(rounded) or (kind_of(dtype) != "f" and int(end) != rounded):
            return f"holds {end:g}, which is outside the range of {dtype}"
    if ends.any() and not stored.any():
        return f"holds nothing larger than {max(map(abs, ends.tolist())):g}, which is 0 in {dtype}"
    return None


def clipped(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Infinities stay."""
    if pages.is_zero_bits(array):
        return pages.lasting_zeros(array.shape, dtype)
    most = float(np.nextafter(np.array(np.inf, dtype), np.zeros((), dtype)))
    wide = array.astype(np.promote_types(np.float32, np.dtype(f"f{array.itemsize}")))
    return np.where(np.isfinite(wide), np.clip(wide, -most, most), wide).astype(dtype)
