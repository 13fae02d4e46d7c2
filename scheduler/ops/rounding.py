"""Signs, rounding, and division with a remainder. Integer division by 0 gives 0, as in NumPy."""

from dataclasses import replace
from typing import Any

import numpy as np

from scheduler.ir import Backward, Command, Expression, Op, Partials
from scheduler.ir.backward import zeros_like
from scheduler.ir.op import register
from scheduler.ops.elementwise import elementwise_row, own_opcode


def _flat(b: Backward) -> Partials:
    """Zeros and not None, since an optimizer decays a parameter that has a gradient."""
    return [lambda: zeros_like(b.p, b.dy)] * len(b.command.inputs)


def _rounding(name: str, ufunc: np.ufunc) -> Op:
    def expression(command: Command) -> Expression:
        return [("load", 0)] if command.out.dtype.kind == "i" else own_opcode(command)

    row = elementwise_row(name, ufunc, _flat, "if", expression)
    return replace(row, reference=lambda c, x: x if x.dtype.kind == "i" else ufunc(x))


def _truncated_quotient(command: Command, x: Any, y: Any) -> Any:
    return np.floor_divide(x - np.fmod(x, y), y)


def _copysign_gradient(b: Backward) -> Partials:
    return [lambda: b.dy * b.emit("sign", b.input(0)) * b.emit("sign", b.output()), _flat(b)[1]]


register(
    _rounding("floor", np.floor),
    _rounding("ceil", np.ceil),
    _rounding("trunc", np.trunc),
    _rounding("round", np.rint),
    elementwise_row("sign", np.sign, _flat, "if"),
    elementwise_row("copysign", np.copysign, _copysign_gradient),
    elementwise_row("floor_divide", np.floor_divide, _flat, "if"),
    elementwise_row("trunc_divide", _truncated_quotient, None, "i"),
    elementwise_row(
        "remainder",
        np.remainder,
        lambda b: [lambda: b.dy, lambda: -(b.dy * b.emit("floor_divide", b.input(0), b.input(1)))],
        "if",
    ),
    elementwise_row(
        "fmod",
        np.fmod,
        lambda b: [lambda: b.dy, lambda: -(b.dy * b.emit("trunc", b.input(0) / b.input(1)))],
        "if",
    ),
)
