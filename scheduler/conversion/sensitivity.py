"""What rounding would ruin, as far as that can be told without running the program.

Rounding changes a value by a small share of itself, which activations and weights bear. A position, a count,
an angle or a masked score does not: 4097 becomes 4096, and -1e9 becomes infinite.
"""

from math import inf, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import INT8, DType, epsilon_of, kind_of, pages, wide_type
from scheduler.conversion.fitting import why_unfit
from scheduler.conversion.keeping import may_convert
from scheduler.ir import Buffer, Command, View
from scheduler.ir.regions import is_whole, known_values
from scheduler.program import Program, editor_of

_PERIODIC = ("sin", "cos", "tan", "fmod", "remainder")
_BOUNDED = ("sin", "cos", "tanh", "sigmoid", "softmax")  # Their results lie within -1 to 1.
# Besides sums, products and copies, these give whole numbers from whole numbers.
_INTEGRAL = (
    "cast",
    "abs",
    "maximum",
    "minimum",
    "remainder",
    "fmod",
    "floor_divide",
    "floor",
    "ceil",
    "round",
)
_LARGEST_BIAS = 16  # Adding more would take the last bits from a 16-bit activation of ordinary size.
_LARGEST_FLOAT16 = 65504
_LARGEST_COUNT = 2**24  # Beyond this every float32 is a whole number, so being one tells nothing.


class _Values(NamedTuple):
    """What is known of a buffer's contents."""

    largest: float = inf  # An estimate of their largest finite magnitude.
    are_integers: bool = False
    are_rounded: bool = False  # They come from a converted product.
    are_offset: bool = False  # They hold a large term that was never rounded, such as a mask.

    def joined(self, other: "_Values") -> "_Values":
        return _Values(
            max(self.largest, other.largest),
            self.are_integers and other.are_integers,
            self.are_rounded or other.are_rounded,
            self.are_offset or other.are_offset,
        )


class Sensitivity:
    """`products` must stay in their own type, each for the reason given, and so must `buffers`."""

    def __init__(self, p: Program, dtype: DType, keep: frozenset[str]) -> None:
        self._p, self._dtype, self._keep = p, dtype, keep
        self._exact_up_to = 128 if dtype == INT8 else 2 / epsilon_of(dtype)
        commands = editor_of(p).commands
        self._angles, self._activations = _angles(commands), _activations(commands)
        self._caches = _caches(commands)
        self._written_state = {out.buffer for each in commands if each.phase != "update" for out in each.outs}
        self._values: dict[Buffer, _Values] = {}
        self._carried = {
            out.buffer for each in commands for out in each.outs if each.scope != out.buffer.scope
        }
        for _ in range(2 if self._carried else 1):  # A later round reads what an earlier one wrote.
            self.products: dict[Command, str] = {}
            self.buffers: set[Buffer] = set()
            for command in commands:
                self._follow(command)

    def _follow(self, command: Command) -> None:
        is_convertible = may_convert(self._p, command, self._keep)
        is_product = command.row.precision.width == "narrow"
        if is_product and is_convertible and (reason := self._why_left(command)):
            self.products[command], is_convertible = reason, False
        for out in command.outs:
            values = self._result(command, out)
            values = values._replace(are_rounded=is_convertible and (is_product or values.are_rounded))
            if command.phase != "backward" and self._needs_its_digits(command, values):
                self.buffers.add(out.buffer)
            if not is_whole(out) or out.buffer in self._carried:
                values = self._values.get(out.buffer, values).joined(values)
            may_grow = command.scope != out.buffer.scope
            self._values[out.buffer] = values._replace(largest=inf) if may_grow else values

    def _why_left(self, product: Command) -> str | None:
        operands = product.inputs[: product.row.precision.operands]
        if any(self._are_counts(self._of(view)) for view in operands):
            return f"an operand holds whole numbers that {self._dtype} may round"
        if (reads := product.row.precision.reads_cache) and not self._caches.isdisjoint(
            v.buffer for v in reads(product)
        ):
            return "converting its whole cache would take longer than it does"
        if not self._activations.isdisjoint(view.buffer for view in operands):
            return None
        if product.out.buffer in self._angles:
            return f"its result is an angle, which needs more digits than {self._dtype} has"
        return "it only pools values that nothing has rounded" if _is_pooling(product) else None

    def _are_counts(self, values: _Values) -> bool:
        return values.are_integers and values.largest > self._exact_up_to

    def _needs_its_digits(self, command: Command, values: _Values) -> bool:
        if command.row.algebra.constant:
            return False
        return values.are_offset or (
            self._are_counts(values) if values.are_integers else not values.are_rounded
        )

    def _result(self, command: Command, out: View) -> _Values:
        row, kind = command.row, kind_of(out.dtype)
        if kind == "b":
            return _Values(1, True)
        if row.algebra.constant:
            return self._stored(np.array(row.algebra.constant(command)))
        # Indices and conditions only choose among the values.
        data = [self._of(v) for v in command.reads if row.algebra.is_cast or kind_of(v.dtype) == kind]
        are_rounded = any(each.are_rounded for each in data)
        if command.op in _BOUNDED:
            return _Values(1, False, are_rounded)
        factors = row.algebra.factors(command) if row.algebra.factors else [1] * len(data)
        sizes = [
            abs(factor) * each.largest if factor else 0 for factor, each in zip(factors, data, strict=True)
        ]
        passes_on = row.operands.elementwise or row.precision.width == "either"
        reads_integers = bool(data) and all(each.are_integers for each in data)
        are_integers = kind in "qi" or (reads_integers and _is_integral(command))
        if row.precision.width == "narrow" or (are_integers and not (passes_on and data)):
            largest = inf
        elif row.algebra.factors:
            largest = sum(sizes)
        elif row.algebra.scaling:
            largest = prod(max(size, 1) for size in sizes)
        else:
            largest = max(sizes, default=1)
        exact = [0 if each.are_rounded else size for each, size in zip(data, sizes, strict=True)]
        meets_rounding = are_rounded or row.precision.width == "narrow"
        are_offset = meets_rounding and _has_large_term(command, exact)
        are_offset |= passes_on and any(each.are_offset for each in data)
        return _Values(largest, are_integers, are_rounded, are_offset)

    def _of(self, view: View) -> _Values:
        buffer = view.buffer
        if buffer not in self._values:
            kind = kind_of(buffer.dtype)
            if buffer.role == "constant" and buffer.initial is not None:
                self._values[buffer] = self._stored(buffer.initial)
            elif kind == "f" and buffer.initial is not None and buffer not in self._written_state:
                self._values[buffer] = _Values(self._stored(buffer.initial).largest)
            else:
                self._values[buffer] = _Values({"b": 1, "q": 128}.get(kind, inf), kind in "bqi")
        return self._values[buffer]

    def _stored(self, array: NDArray[Any]) -> _Values:
        if pages.is_zero_bits(array):
            return _Values(0.0, True)
        is_float = kind_of(array.dtype) in "fc"
        sizes = np.abs(array.astype(wide_type(array.dtype) if is_float else float, copy=False))
        largest = float(sizes.max(initial=0, where=np.isfinite(sizes)))
        if not is_float:
            return _Values(largest, True)
        are_integers = largest <= _LARGEST_COUNT and bool(np.all(sizes == np.rint(sizes)))
        if are_integers and largest > self._exact_up_to and self._dtype != INT8:
            # One that does not fit is an error, and one that is exact needs no care.
            are_integers = not why_unfit(sizes, self._dtype) and bool(
                np.any(sizes.astype(self._dtype) != sizes)
            )
        return _Values(largest, are_integers)


def _is_integral(command: Command) -> bool:
    """Whether it gives whole numbers from whole numbers. Any reduction is taken to."""
    row = command.row
    if "matrix" in command.attributes or command.alpha.real % 1:
        return False
    return row.precision.width == "either" or not row.operands.elementwise or command.op in _INTEGRAL


def _has_large_term(command: Command, sizes: list[float]) -> bool:
    """`sizes` has the magnitude of each float that it reads, or 0 for one that is rounded anyway."""
    if command.row.precision.width == "narrow":
        bias_at = command.row.epilogue.bias_at
        return bias_at is not None and max(sizes[bias_at:], default=0) > _LARGEST_BIAS
    if not command.row.operands.elementwise:
        return False
    if command.is_sum or any(view.dtype == bool for view in command.inputs):
        return max(sizes, default=0) > _LARGEST_BIAS
    return any(_LARGEST_FLOAT16 < size < inf for size in (*sizes, abs(command.alpha)))


def _is_pooling(product: Command) -> bool:
    """An average pool is a depthwise convolution with ones."""
    is_depthwise = product.row.operands.channels_last and product.inputs[1].shape[1] == 1
    weights = known_values(product.inputs[1]) if is_depthwise else None
    return weights is not None and bool(np.all(weights == 1))


def _angles(commands: list[Command]) -> set[Buffer]:
    """What reaches a periodic function without passing a product or a reduction."""
    angles: set[Buffer] = set()
    for command in reversed(commands):
        passes_on = command.row.operands.elementwise or command.row.precision.width == "either"
        if command.op in _PERIODIC or (
            passes_on and command.out.buffer in angles and command.op not in _BOUNDED
        ):
            angles.update(view.buffer for view in command.inputs if kind_of(view.dtype) == "f")
    return angles


def _caches(commands: list[Command]) -> set[Buffer]:
    """Inputs and state, and the copies that new rows are written into."""
    found = {
        view.buffer for each in commands for view in each.inputs if view.buffer.role in ("input", "state")
    }
    for command in commands:
        is_copy = (
            command.row.operands.in_place and command.inputs and command.inputs[0].shape == command.out.shape
        )
        if is_copy and command.inputs[0].buffer in found and (command.is_assignment or command.can_stop):
            found.add(command.out.buffer)
    return found


def _activations(commands: list[Command]) -> set[Buffer]:
    """What comes after a product. A network with sines between its layers is still converted."""
    found: set[Buffer] = set()
    for command in commands:
        if command.row.precision.width == "narrow" or any(view.buffer in found for view in command.inputs):
            found.update(out.buffer for out in command.outs if out.buffer.role == "temporary")
    return found
