"""A row of the op table: all that anyone needs to know of one op. The rows themselves are in `ops/`."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import native
from scheduler.ir.backward import Backward
from scheduler.ir.fields import FieldType
from scheduler.ir.geometry import Shape
from scheduler.ir.views import View

if TYPE_CHECKING:
    from scheduler.ir.commands import Command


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


class Total(NamedTuple):
    """`factor` times the sum of all the elements of the views' product."""

    views: tuple[View, ...]
    factor: float


class Tail(NamedTuple):
    """Work that follows a product, and that its kernel may take over. See csrc/core/operation.h."""

    gradient_of: Literal["", "relu", "gelu"] = ""
    sums: Literal["", "moments", "centred", "dot"] = ""

    @property
    def inputs(self) -> int:
        return bool(self.gradient_of) + 2 * (self.sums == "centred") + (self.sums == "dot")


class Bounds(NamedTuple):
    """The indices that a command accepts as its second input."""

    size: int
    wraps: bool = False  # A negative one counts from the end.
    padding_index: int | None = None

    def is_within(self, other: Bounds) -> bool:
        is_padded_alike = self.padding_index in (None, other.padding_index)
        return self.size <= other.size and self.wraps <= other.wraps and is_padded_alike


# Names the axes of each of a command's views, as the letters of an einsum do. None is an axis that
# broadcasts, or that the op needs whole. The op sums over a name that `out` lacks.
Subscripts: TypeAlias = Sequence[Sequence[int | str | None]]
# The parts of attention, spelled or as the kernel. "product" is elementwise, and "choice" is by a bool.
Computes: TypeAlias = Literal[
    "matrix_product",
    "softmax",
    "softmax_gradient",
    "sum",
    "product",
    "quotient",
    "choice",
    "dropout_mask",
    "attention",
    "attention_gradient",
    "attention_mask_gradient",
]
Expression: TypeAlias = Sequence[tuple[str, complex]]  # Postfix: each an opcode and its argument.
Result: TypeAlias = tuple[Shape, np.dtype[Any]]
# One for each of a command's reads, called only if needed. The sweep sums over broadcast axes.
Partials: TypeAlias = Sequence[Callable[[], View] | None]


class Signature(NamedTuple):
    """What a plan file may give the op, which its shape rule then trusts. A released one may only grow."""

    inputs: Container[int]  # The numbers of inputs that it takes.
    attributes: Mapping[str, FieldType] = {}


@dataclass(frozen=True, slots=True)
class Flow:
    """For the analysis: how the op steers a run."""

    can_stop: bool = False  # It can end a run, on a bad index or an interrupt.
    bounds: Callable[[Command], Bounds] | None = None  # Set if it stops only on an index outside these.
    gives_indices: Callable[[Command], Bounds] | None = None  # Set if its last result is within these.
    # Set for the two ends of a loop, and for an exit between them. No command is moved across one.
    bracket: Literal["open", "exit", "close"] | None = None
    counts_at: int | None = None  # For `table[loop.index]`: where the loops' counts start among its inputs.
    is_tape: bool = False  # It declares a table in which a loop saves values for its gradient.
    counts_down: bool = False  # It gives the round that a backward loop is undoing, which can index a table.


@dataclass(frozen=True, slots=True)
class Operands:
    """For layout and merge: what its kernel accepts."""

    elementwise: bool = False  # Its inputs broadcast to `out`.
    in_place: slice | None = None  # The inputs that may be the very same view as `out`.
    channels_last: bool = False  # It is fastest when its four-dimensional operands are.
    lie_as_out: tuple[int, ...] = ()  # It is fastest when these inputs have their axes in the order of `out`.
    takes_any_strides: bool = False  # It reads an input where it lies.
    walks_rows: bool = False  # It is as fast with its operands' outer axes in any order.
    reads_only_pattern: bool = False  # The values of its sparse matrix do not matter.
    reads_narrow: bool = False  # For a float32 result, it can read 16-bit inputs as they are.
    writes_narrow: bool = False  # From float32 inputs, it can round its result to 16 bits as it stores it.
    widens: slice | None = None  # The inputs of its result's type, if in 16 bits it computes in float32.


@dataclass(frozen=True, slots=True)
class Algebra:
    """For the passes that rewrite arithmetic: what it computes. A function may give None for "not now"."""

    factors: Callable[[Command], Sequence[complex]] | None = None  # Set if it is a weighted sum of inputs.
    constant: Callable[[Command], complex] | None = None  # Set if it only writes one value everywhere.
    expression: Callable[[Command], Expression] | None = None  # Set if the map kernel runs it.
    scaling: Callable[[Command], tuple[View, complex] | None] | None = None  # It is `view * number`.
    affine: Callable[[Command], Affine | None] | None = None  # Its slope and offset are constants.
    total: Callable[[Command], Total | None] | None = None
    activation: str | None = None  # Its name as a product's activation.
    tail: tuple[int, Tail] | None = None  # Set if it is one: the input that the product gives, and which.
    is_cast: bool = False
    computes: Computes | None = None
    simplified: Callable[[Command], Command | None] | None = None  # A cheaper form, given constant inputs.
    subscripts: Callable[[Command], Subscripts] | None = None  # Set if it can run in parts.
    # Set if it divides by the number of its rows: the place among its views of one that it is linear in.
    averaged_at: int | None = None
    reads_logits: bool = False  # Its first input has a score for each class, along the last axis.
    # Set if its second input is weights: the axis of those, and of `out`, that the channels run along.
    channel_axes: tuple[int, int] | None = None


@dataclass(frozen=True, slots=True)
class Epilogue:
    """For fuse and addto: what its kernel can do to a result while storing it."""

    beta_kinds: str = ""  # The kinds of type for which it takes beta.
    bias_at: int | None = None  # The place among its inputs of a bias, if it is given one.
    takes_activation: bool = False
    takes_residual: bool = False  # A last input to add, if beta is 0.
    with_bias: Callable[[Command, View], Command | None] | None = None  # The view broadcasts to `out`.
    # The command, changed to store its result as the second command would convert it.
    with_conversion: Callable[[Command, Command], Command | None] | None = None
    takes_alpha: bool = True  # Where it takes beta.
    sums_keep: int | None = None  # Set if it takes a tail: the axis of `out` that has the channels.
    takes_dot: bool = False  # Its tail is the dot product of `out` with another vector.


@dataclass(frozen=True, slots=True)
class Precision:
    """For `convert` and `saved_dtype`."""

    # It is given 16-bit operands, may work in them, or stays in float32.
    width: Literal["narrow", "either", "wide"] = "wide"
    operands: int = 0  # How many of its first inputs a "narrow" op is given in 16 bits.
    wide_results: tuple[int, ...] = ()  # Those that it never gives in 16 bits.
    # The inputs that it reads once at most, so that a pass to narrow them would cost more than it saves.
    reads_cache: Callable[[Command], Sequence[View]] | None = None
    takes_narrow_logits: bool = False  # They, and their gradient, may be 16-bit while the loss is not.
    quantized_as: str | None = None  # The op that does the same on int8 operands, with a scale.
    needs_exact_inputs: bool = False  # `saved_dtype` must not round them, as where it picks the largest.


@dataclass(frozen=True, slots=True)
class Picking:
    """For gradients in loops: it reads or writes part of its first input, and a round pays for only that."""

    # For a read: adds `dy` to those places of the given gradient of the first input.
    add_back: Callable[[Backward, View], object] | None = None
    # For a write in place: gives the gradient of the values, and changes `dy` to that of the first input.
    take_back: Callable[[Backward], View | None] | None = None  # None is "not now".


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    signature: Signature | None  # None if a file cannot hold it as a command.
    result: Callable[[Call], Result | list[Result]]  # The shape rule. It gives a list for several results.
    reference: Callable[..., Any] | None  # In NumPy, from the command and an array for each of its reads.
    kernel: Callable[[Command], native.Operation] | None
    gradient: Callable[[Backward], Partials] | None
    cost: Callable[[Command], int]  # Arithmetic operations.
    _: KW_ONLY
    is_tunable: bool = False  # A GPU has several kernels for it.
    ufunc: np.ufunc | None = None  # Calling this on views adds the op. PyTorch has it under the same name.
    formula: Callable[[Command], str] | None = None  # How to show it, if its name would say too little.
    flow: Flow = Flow()
    operands: Operands = Operands()
    algebra: Algebra = Algebra()
    epilogue: Epilogue = Epilogue()
    precision: Precision = Precision()
    picking: Picking | None = None


OPS: dict[str, Op] = {}


def register(*rows: Op) -> None:
    for row in rows:
        assert row.name not in OPS
        OPS[row.name] = row
