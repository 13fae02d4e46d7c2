"""Comparisons, logic, and the largest and smallest elements."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pykernels._internal import FLOAT32, kind_of
from scheduler.frontends.aten.call import Call, rule
from scheduler.frontends.aten.statistics import axes_of
from scheduler.ir import View

_FLOAT64 = np.dtype(np.float64)


def _comparable(c: Call, *operands: Any) -> list[View]:
    """In the floating type that PyTorch promotes them to, or else in float64, which is exact up to 2**53."""
    floats = [each for each in operands if isinstance(each, View) and kind_of(each.dtype) == "f"]
    types = {each.dtype for each in floats if each.ndim} or {each.dtype for each in floats} or {_FLOAT64}
    dtype = types.pop() if len(types) == 1 else _FLOAT64 if _FLOAT64 in types else FLOAT32
    return [
        c.typed(each if isinstance(each, View) else c.new(each, (), _FLOAT64), dtype) for each in operands
    ]


def _compared(name: str, c: Call, a: View, b: Any) -> View:
    """1 or 0. The larger of two is NaN if either is, and NaN equals nothing."""
    a, b = _comparable(c, *((b, a) if name in ("lt", "le") else (a, b)))
    if name in ("eq", "ne"):
        return c.emit("equal", a, b) if name == "eq" else 1 - c.emit("equal", a, b)
    is_at_least = c.emit("equal", c.emit("maximum", a, b), a)
    return is_at_least if name in ("ge", "le") else is_at_least - c.emit("equal", a, b)


for _names in ("eq", "ne not_equal", "ge greater_equal", "gt greater", "le less_equal", "lt less"):
    rule(*_names.split())(partial(_compared, _names[:2]))


@rule("isnan")
def is_nan(c: Call, x: View) -> View:
    return _compared("ne", c, x, x)


@rule("isinf")
def is_infinite(c: Call, x: View) -> View:
    return _compared("eq", c, x, np.inf) + _compared("eq", c, x, -np.inf)


@rule("isfinite")
def is_finite(c: Call, x: View) -> View:
    return c.p.isfinite(x)


def _logic(name: str, c: Call, a: View, b: Any = None) -> View:
    if c.dtype != bool:
        raise ValueError(f"it works on the bits of {c.dtype}")
    if name == "xor":
        return _compared("ne", c, c.typed(a), c.typed(b))
    if_true, if_false = {"and": (b, False), "or": (True, b), "not": (False, True)}[name]
    return c.p.where(c.typed(a), c.typed(if_true), c.typed(if_false))


for _name in ("and", "or", "xor"):
    rule(f"__{_name}__", f"bitwise_{_name}", f"logical_{_name}")(partial(_logic, _name))
rule("bitwise_not", "logical_not")(partial(_logic, "not"))


def _signed(sign: int, *views: View) -> list[View]:
    """The smallest is the largest of the negatives."""
    return [each if sign > 0 else -each for each in views]


def _extreme_of_two(sign: int, c: Call, a: View, b: View) -> View:
    if kind_of(c.dtype) != "f":  # So that it is one of the two, however large they are.
        is_first = c.p.cast(_compared("ge" if sign > 0 else "le", c, a, b), bool)
        return c.p.where(is_first, c.typed(a), c.typed(b))
    return _signed(sign, c.emit("maximum", *_signed(sign, c.typed(a), c.typed(b))))[0]


def _extreme(sign: int, c: Call, x: View, axes: Any = None, *ignored: object) -> View:
    if kind_of(x.dtype) == "i" and sign < 0:  # Unlike -x, this cannot overflow.
        return -1 - _extreme(1, c, -1 - x, axes)
    (x,) = [x] if kind_of(x.dtype) == "i" else _signed(sign, *_comparable(c, x))
    return _signed(sign, c.p.max(x, axes_of(x, axes)).reshape(c.shape))[0]


def _any_or_all(sign: int, c: Call, x: View, axes: Any = None, *ignored: object) -> View:
    return _extreme(sign, c, c.typed(x), [axes] if isinstance(axes, int) else axes)


def _first_extreme(sign: int, c: Call, x: View, axis: int | None, keeps_axis: bool) -> Sequence[View]:
    """Its value, which alone gets the gradient, and its index."""
    x, axis = (x.reshape(-1), 0) if axis is None or not x.ndim else (x, axis % x.ndim)
    (signed,), size = _signed(sign, *_comparable(c, c.emit("detach", x, alpha=1))), x.shape[axis]
    wins = c.emit("equal", signed, c.p.max(signed, axis, True)) + (1 - c.emit("equal", signed, signed))
    countdown = c.p.constant(np.arange(size, 0, -1.0).reshape(-1, *(1,) * (x.ndim - axis - 1)))
    first = c.p.max(c.typed(wins, _FLOAT64) * countdown, axis, True)
    terms = x if kind_of(x.dtype) in "if" else c.typed(x, np.dtype(np.int32))
    value = c.p.sum(c.p.where(c.p.cast(c.emit("equal", first, countdown), bool), terms, 0), axis)
    return [c.typed(value, x.dtype).reshape(c.shape), c.p.cast(size - first, np.int64).reshape(c.shape)]


for _name, _of_truths, _sign in (("max", "any", 1), ("min", "all", -1)):
    rule(f"{_name}imum", f"{_name}.other")(partial(_extreme_of_two, _sign))
    rule(f"a{_name}", f"{_name}.default")(partial(_extreme, _sign))
    rule(_of_truths)(partial(_any_or_all, _sign))
    rule(f"{_name}.dim")(partial(_first_extreme, _sign))
    rule(f"arg{_name}")(partial(lambda *arguments: _first_extreme(*arguments)[1], _sign))
