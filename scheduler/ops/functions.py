"""The elementary and special functions of real floats, and powers."""

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from scheduler.ir import Backward, Command, Expression, Op, Partials, View, emit
from scheduler.ir.op import register
from scheduler.ir.regions import known_number
from scheduler.ops.elementwise import elementwise_row, own_opcode

_MOST_FACTORS = 8  # Each adds a rounding.


def _special(name: str) -> Callable[[Command, Any], Any]:
    """SciPy takes long to import, and a run never needs a reference."""
    return lambda c, x: getattr(import_module("scipy.special"), name)(np.asarray(x, float))


def _function(name: str, reference: Callable[..., Any], gradient: Callable[[Backward], View]) -> Op:
    return elementwise_row(name, reference, lambda b: [lambda: gradient(b)])


def _one_less_square(x: View) -> View:
    """This way it is accurate beside 1 and -1."""
    return (1 - x) * (1 + x)


def _erf_gradient(b: Backward, sign: int) -> View:
    return b.dy * b.scaled(b.p.exp(-(b.input(0) * b.input(0))), sign * 2 / math.sqrt(math.pi))


def _unless_zero(b: Backward, test: View, value: View) -> View:
    return b.p.where(b.p.cast(test, bool), value, 0)


def _atan2_gradient(b: Backward) -> Partials:
    def share(side: View) -> View:
        size = b.emit("hypot", b.input(0), b.input(1))
        return _unless_zero(b, size, b.dy * (side / size / size))

    return [lambda: share(b.input(1)), lambda: -share(b.input(0))]


def _hypot_gradient(b: Backward) -> Partials:
    """It is 0 at the origin, as a norm's is."""

    def share(index: int) -> View:
        return _unless_zero(b, b.output(), b.dy * (b.input(index) / b.output()))

    return [lambda: share(0), lambda: share(1)]


def _power_gradient(b: Backward) -> Partials:
    """As in PyTorch, that of x ** 0 is 0 in x, and that of 0 ** y is 0 in y unless y is negative."""

    def for_base() -> View:
        x, known = b.input(0), known_number(b.command.inputs[1])
        if known is None:
            return _unless_zero(b, b.input(1), b.dy * (b.input(1) * b.emit("pow", x, b.input(1) - 1)))
        if known == 0:
            return b.p.fill(b.p.buffer(b.dy.shape, b.dy.dtype), 0)
        return b.dy * b.scaled(emit("pow", x, known - 1), known)

    def for_exponent() -> View:
        x, y = b.input(0), b.input(1)
        return _unless_zero(b, b.emit("abs", x) + b.p.relu(-y), b.dy * (b.output() * b.p.log(x)))

    return [for_base, for_exponent]


def _power_expression(command: Command) -> Expression:
    """A small whole exponent is multiplied out. As in NumPy and PyTorch, a half is a square root."""
    exponent = known_number(command.inputs[1])
    size = 0 if exponent is None else abs(exponent)
    is_whole = size in range(1, _MOST_FACTORS + 1)
    if (
        exponent is None
        or not (is_whole or size == 0.5)
        or (exponent != size and command.out.dtype.kind == "i")
    ):
        return own_opcode(command)
    if exponent != size and size > 1:  # x ** size could overflow where its reciprocal is still subnormal.
        return own_opcode(command) if size > 2 else [("constant", 1), ("load", 0), ("div", 0), ("square", 0)]
    program: list[tuple[str, complex]] = [("load", 0)] if is_whole else [("load", 0), ("sqrt", 0)]
    for bit in f"{int(size):b}"[1:]:
        program += [("square", 0), ("load", 0), ("mul", 0)] if bit == "1" else [("square", 0)]
    return program if exponent == size else [("constant", 1), *program, ("div", 0)]


register(
    _function("sqrt", np.sqrt, lambda b: b.scaled(b.dy / b.output(), 0.5)),
    _function("exp", np.exp, lambda b: b.dy * b.output()),
    _function("exp2", np.exp2, lambda b: b.scaled(b.dy * b.output(), math.log(2))),
    _function("expm1", np.expm1, lambda b: b.dy * b.p.exp(b.input(0))),
    _function("log", np.log, lambda b: b.dy / b.input(0)),
    _function("log2", np.log2, lambda b: b.scaled(b.dy / b.input(0), 1 / math.log(2))),
    _function("log10", np.log10, lambda b: b.scaled(b.dy / b.input(0), 1 / math.log(10))),
    _function("log1p", np.log1p, lambda b: b.dy / (b.input(0) + 1)),
    _function("sin", np.sin, lambda b: b.dy * b.emit("cos", b.input(0))),
    _function("cos", np.cos, lambda b: -(b.dy * b.emit("sin", b.input(0)))),
    _function("tan", np.tan, lambda b: b.dy * (b.output() * b.output() + 1)),
    _function("asin", np.arcsin, lambda b: b.dy / b.p.sqrt(_one_less_square(b.input(0)))),
    _function("acos", np.arccos, lambda b: -(b.dy / b.p.sqrt(_one_less_square(b.input(0))))),
    _function("atan", np.arctan, lambda b: b.dy / (b.input(0) * b.input(0) + 1)),
    _function("sinh", np.sinh, lambda b: b.dy * b.emit("cosh", b.input(0))),
    _function("cosh", np.cosh, lambda b: b.dy * b.emit("sinh", b.input(0))),
    _function("asinh", np.arcsinh, lambda b: b.dy / b.emit("cosh", b.output())),
    _function("acosh", np.arccosh, lambda b: b.dy / (b.p.sqrt(b.input(0) - 1) * b.p.sqrt(b.input(0) + 1))),
    _function("atanh", np.arctanh, lambda b: b.dy / _one_less_square(b.input(0))),
    _function("erf", _special("erf"), lambda b: _erf_gradient(b, 1)),
    _function("erfc", _special("erfc"), lambda b: _erf_gradient(b, -1)),
    elementwise_row("lgamma", _special("gammaln"), None),
    elementwise_row("atan2", np.arctan2, _atan2_gradient),
    elementwise_row("hypot", np.hypot, _hypot_gradient),
    elementwise_row("pow", np.power, _power_gradient, "if", _power_expression),
)
