"""Python numbers as arguments. They have no type of their own, and must fit the one they are given."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import BFLOAT16, as_dtype, native


def is_literal(value: object) -> bool:
    return isinstance(value, (numbers.Number, np.bool_, list, tuple))


def literal_array(op: str, value: Any, dtype: np.dtype[Any], argument: str = "an operand") -> NDArray[Any]:
    """A number, or nested lists of numbers."""
    dtype, items = as_dtype(op, argument, dtype), np.array(value, dtype=object)
    for item in items.flat:
        if isinstance(item, (list, tuple)):
            raise ValueError(f"{op}: {argument} is ragged: its lists must all have the same length")
        native.check_scalar(op, f"a value in {argument}" if items.ndim else "a number", item, dtype)
    return (items.astype(float) if dtype == BFLOAT16 else items).astype(dtype)


def as_number(op: str, argument: str, value: Any) -> complex:
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        value = value.item()
    if isinstance(value, (int, float, complex)):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(
        f"{op}: {argument} is {value!r}, but must be a number that is fixed at compile time; "
        "for one that changes, multiply by a 0-d input or state"
    )


def as_integer(op: str, argument: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or abs(int(value)) >= 2**63:
        raise TypeError(f"{op}: {argument} is {value!r}, but must be an integer that fits int64")
    return int(value)
