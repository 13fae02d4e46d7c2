"""Comparisons, tests of a value's class, the larger and smaller of two, and operations on bits."""

from collections.abc import Callable

import numpy as np

from scheduler.ir import Backward, Call, Command, Expression, Op, Partials, Result, View
from scheduler.ir.op import register
from scheduler.ops.elementwise import elementwise_row, same_type

_X: tuple[str, complex] = "load", 0
_Y: tuple[str, complex] = "load", 1


def _test(name: str, ufunc: np.ufunc, kinds: str, expression: Callable[[Command], Expression]) -> Op:
    def result(call: Call) -> Result:
        return same_type(kinds)(call)[0], np.dtype(bool)

    return elementwise_row(name, ufunc, None, result, expression)


def _is_inexact(command: Command) -> bool:
    return command.inputs[0].dtype.kind not in "bi"


def _is_infinite(command: Command) -> Expression:
    return [_X, ("isinf", 0)] if _is_inexact(command) else [_X, _X, ("not_equal", 0)]


def _sign_bit(command: Command) -> Expression:
    signed = [("constant", 1), _X, ("copysign", 0)] if _is_inexact(command) else [_X]
    return [*signed, ("constant", 0), ("less", 0)]


def _inverted(command: Command) -> Expression:
    return [_X, ("constant", 1 if command.out.dtype == bool else -1), ("bitwise_xor", 0)]


def _shares(b: Backward) -> Partials:
    """The operand that was chosen gets it. A tie is shared equally."""

    def share(index: int) -> View:
        is_tie = b.emit("equal", b.input(0), b.input(1))
        return b.dy * b.p.sub(b.emit("equal", b.input(index), b.output()), is_tie, 0.5)

    return [lambda: share(0), lambda: share(1)]


register(
    _test("eq", np.equal, "bqifc", lambda c: [_X, _Y, ("equal", 0)]),
    _test("ne", np.not_equal, "bqifc", lambda c: [_X, _Y, ("not_equal", 0)]),
    _test("lt", np.less, "bqif", lambda c: [_X, _Y, ("less", 0)]),
    _test("le", np.less_equal, "bqif", lambda c: [_X, _Y, ("less_equal", 0)]),
    _test("gt", np.greater, "bqif", lambda c: [_Y, _X, ("less", 0)]),
    _test("ge", np.greater_equal, "bqif", lambda c: [_Y, _X, ("less_equal", 0)]),
    _test("isnan", np.isnan, "bqifc", lambda c: [_X, _X, ("not_equal", 0)]),
    _test("isinf", np.isinf, "bqifc", _is_infinite),
    _test("isfinite", np.isfinite, "bqifc", lambda c: [_X, ("isfinite", 0)]),
    _test("signbit", np.signbit, "bqif", _sign_bit),
    # 1 or 0, in the operands' type.
    elementwise_row("equal", lambda c, x, y: x == y, lambda b: [None, None]),
    elementwise_row("maximum", np.maximum, _shares, "bif"),
    elementwise_row("minimum", np.minimum, _shares, "bif"),
    elementwise_row("bitwise_and", np.bitwise_and, None, "bi"),
    elementwise_row("bitwise_or", np.bitwise_or, None, "bi"),
    elementwise_row("bitwise_xor", np.bitwise_xor, None, "bi"),
    elementwise_row("bitwise_not", np.invert, None, "bi", _inverted),
    elementwise_row("bitwise_left_shift", np.left_shift, None, "i"),
    elementwise_row("bitwise_right_shift", np.right_shift, None, "i"),
)
