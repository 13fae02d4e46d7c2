"""What the table says about an op, and the checks that many shape rules share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pykernels import _native
from pykernels._dtypes import INT8, kind_of, wide_type
from scheduler.geometry import Shape, Slice
from scheduler.views import View

if TYPE_CHECKING:
    from scheduler.autodiff.backward import Backward
    from scheduler.commands import Command


class Call(NamedTuple):
    """A command that has not been checked, and may have no `out` yet."""

    op: str
    inputs: tuple[View, ...]
    attributes: Mapping[str, Any]
    out: View | None


class Affine(NamedTuple):
    """`view * slope + offset`, with broadcasting."""

    view: View
    slope: NDArray[Any]
    offset: NDArray[Any]


Expression: TypeAlias = Sequence[tuple[str, complex]]  # Postfix: each an opcode and its argument.
Result: TypeAlias = tuple[Shape, np.dtype[Any]]
# One for each of a command's reads, called only if needed. The sweep sums over broadcast axes.
Partials: TypeAlias = Sequence[Callable[[], View] | None]


@dataclass(frozen=True)
class Op:
    name: str
    result: Callable[[Call], Result]
    reference: Callable[..., Any] | None  # In NumPy, from the command and an array for each of its reads.
    kernel: Callable[[Command], _native.Operation] | None
    gradient: Callable[[Backward], Partials] | None
    cost: Callable[[Command], int]  # Arithmetic operations.
    elementwise: bool = False  # Its inputs broadcast to `out`.
    in_place: slice | None = None  # The inputs that may be the very same view as `out`.
    beta_kinds: str = ""  # The kinds of type for which it takes alpha and beta.
    bias_at: int | None = None  # The place among its inputs of a bias, if it is given one.
    is_tunable: bool = False  # A GPU has several kernels for it.
    can_stop: bool = False  # It can end a run, on a bad index or an interrupt.
    bracket: Literal["open", "close"] | None = None  # Set for the two ends of a loop.
    # Set if it works on one round of a table, its first input: the place of the loops' counts among them.
    counts_at: int | None = None
    channels_last: bool = False  # It is fastest when its four-dimensional operands are.
    factors: Callable[[Command], Sequence[complex]] | None = None  # Set if it is a weighted sum of inputs.
    constant: Callable[[Command], complex] | None = None  # Set if it only writes one value everywhere.
    expression: Callable[[Command], Expression] | None = None  # Set if the map kernel runs it.
    formula: Callable[[Command], str] | None = None  # How to show it, if its name would say too little.
    # The same result for less, now that some inputs are constants, or else None.
    simplified: Callable[[Command], Command | None] | None = None
    # What an epilogue can take over: the input that it multiplies and by what, or the activation that it is.
    scaling: Callable[[Command], tuple[View, complex] | None] | None = None
    affine: Callable[[Command], Affine | None] | None = None  # What constant weights can take over.
    # Set if its second input is weights: the axis of those, and of `out`, that the channels run along.
    channel_axes: tuple[int, int] | None = None
    activation: str | None = None
    takes_activation: bool = False
    takes_residual: bool = False  # A last input to add, scaled by the attribute `residual`, if beta is 0.
    with_bias: Callable[[Command, View], Command | None] | None = (
        None  # Adds a view that broadcasts to `out`.
    )
    part: Callable[[Command, Slice], Command | None] | None = None  # Computes only that slice of `out`.
    takes_any_strides: bool = False  # It reads an input where it lies.
    # What `convert` does with it: gives it 16-bit operands, lets it work in them, or keeps it in float32.
    precision: Literal["narrow", "either", "wide"] = "wide"
    quantized_as: str | None = None  # The op that does the same on int8 operands, with a scale.
    picks_largest: bool = False  # Rounding a saved input would change the elements that it picks.
    is_cast: bool = False
    reads_narrow: bool = False  # For a float32 result, it can read 16-bit inputs as they are.
    # The command, changed to store its result as the second command would convert it, or else None.
    with_conversion: Callable[[Command, Command], Command | None] | None = None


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
        raise TypeError(f"{op}: {first} is {first.dtype}, but must be of {needed}; convert it with cast")
    return first.dtype


def made_by_compile(call: Call) -> NoReturn:
    raise ValueError(f"{call.op} is made by compile, and cannot be part of a program")


def broadcast_shape(op: str, operands: Sequence[View]) -> Shape:
    shapes = {operand.shape for operand in operands}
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
    return max(view.size for view in (*command.inputs, command.out))
