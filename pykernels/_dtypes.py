"""The element types, however a user spells them."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS: tuple[DType, ...] = (np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64"))
_INTEGERS, _COMPLEX = (np.dtype("int32"), np.dtype("int64")), (np.dtype("complex64"), np.dtype("complex128"))
NUMBERS: tuple[DType, ...] = (*_INTEGERS, *FLOATS, *_COMPLEX)
INT8, FLOAT32 = np.dtype("int8"), np.dtype("float32")
DTYPES: tuple[DType, ...] = (np.dtype("bool"), INT8, *NUMBERS)
_TORCH_DTYPES = {f"torch.{dtype}": dtype for dtype in DTYPES}


def as_dtype(op: str, argument: str, dtype: Any, allowed: tuple[DType, ...] = DTYPES) -> DType:
    """A supported type, given by name, or as NumPy or PyTorch spell it."""
    try:
        given = dtype if isinstance(dtype, np.dtype) else _TORCH_DTYPES.get(str(dtype), dtype)  # str is slow.
        found = None if dtype is None else np.dtype(given)
    except TypeError:
        found = None
    if found is None or found not in allowed:
        shown = repr(dtype) if found is None else found
        raise TypeError(f"{op}: {argument} is {shown}, but must be one of {', '.join(map(str, allowed))}")
    return found


def optional_dtype(op: str, out_dtype: Any) -> DType | None:
    return None if out_dtype is None else as_dtype(op, "out_dtype", out_dtype)


def kind_of(dtype: DType) -> str:
    """NumPy's letter for it, which does not know that bfloat16 is a float.

    int8 is "q", since it is only stored, cast and multiplied in products.
    """
    return "f" if dtype == BFLOAT16 else "q" if dtype == INT8 else dtype.kind


def wide_type(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return FLOAT32 if dtype in FLOATS[:2] else dtype


def is_widening(source: DType, target: DType) -> bool:
    """From one floating type to another that holds all its values."""
    return source in FLOATS and target in FLOATS and source.itemsize < target.itemsize


def epsilon_of(dtype: DType) -> float:
    return 2**-7 if dtype == BFLOAT16 else float(np.finfo(dtype).eps)
