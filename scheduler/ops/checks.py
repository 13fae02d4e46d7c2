"""What many shape rules and costs share."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from pykernels._internal import INT8, kind_of, wide_type
from scheduler.ir import Call, Command, View
from scheduler.ir.geometry import Shape

_KIND_NAMES = {
    "b": "bool",
    "i": "an integer type",
    "f": "a floating type",
    "c": "a complex type",
    "q": "int8",
}


def shared_dtype(op: str, operands: Sequence[View], kinds: str) -> np.dtype[Any]:
    first = operands[0]
    for other in operands[1:]:
        if other.dtype != first.dtype:
            raise TypeError(
                f"{op}: {first} is {first.dtype} but {other} is {other.dtype}; convert one with cast"
            )
    if kind_of(first.dtype) not in kinds:
        needed = " or ".join(_KIND_NAMES[kind] for kind in kinds)
        needed = needed.replace("an integer type", "a wider integer type") if first.dtype == INT8 else needed
        advice = "" if first.dtype.kind == "c" else "; convert it with cast"  # A cast keeps it complex.
        raise TypeError(f"{op}: {first} is {first.dtype}, but must be of {needed}{advice}")
    return first.dtype


def made_by_compile(call: Call) -> NoReturn:
    raise ValueError(f"{call.op} is made by compile, and cannot be part of a program")


def broadcast_shape(op: str, operands: Sequence[View]) -> Shape:
    shapes = {operand.shape for operand in operands if operand.shape} or {()}
    try:
        return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(f"{operand} is {operand.shape}" for operand in operands)
        raise ValueError(f"{op}: {listed}, which do not broadcast") from None


def fits_epilogue(factor: complex, dtype: np.dtype[Any]) -> bool:
    """As an alpha or a beta. Zero would skip a read and so lose a NaN. A subnormal would lose digits."""
    wide = wide_type(dtype)
    if wide.kind == "i":
        return 0 < abs(factor) <= np.iinfo(wide).max and factor == int(factor.real)
    return float(np.finfo(wide).tiny) <= abs(factor) <= float(np.finfo(wide).max)


def elements_touched(command: Command) -> int:
    return max(view.size for view in command.views)
