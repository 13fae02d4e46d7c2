"""Comparisons, logic, and the largest and smallest elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pykernels._dtypes import DType, kind_of
from scheduler.frontends.aten.call import Call, rule
from scheduler.frontends.aten.statistics import largest
from scheduler.views import View

_FLOAT64 = np.dtype(np.float64)


def _comparable(c: Call, *operands: Any) -> list[View]:
    """In the widest floating type among them. Integers go in float64, which is exact up to 2**53."""
    floats = [each.dtype for each in operands if isinstance(each, View) and kind_of(each.dtype) == "f"]
    dtype: DType = max(floats, key=lambda each: each.itemsize, default=_FLOAT64)
    return [c.typed(each, dtype) if isinstance(each, View) else c.new(each, (), dtype) for each in operands]


def _compared(name: str, c: Call, a: View, b: Any) -> View:
    """1 or 0. The larger of two is NaN if either is, and NaN equals nothing."""
    a, b = _comparable(c, *((b, a) if name in ("lt", "le") else (a, b)))
    if name in ("eq", "ne"):
        return c.emit("equal", a, b) if name == "eq" else 1 - c.emit("equal", a, b)
    is_at_least = c.emit("equal", c.emit("maximum", a, b), a)
    return is_at_least if name in ("ge", "le") else is_at_least - c.emit("equal", a, b)


for _name in ("eq", "ne", "ge", "gt", "le", "lt"):
    rule(_name)(partial(_compared, _name))


def _logic(name: str, c: Call, a: View, b: Any = None) -> View:
    if c.dtype != bool:
        raise ValueError(f"it works on the bits of {c.dtype}")
    if_true, if_false = {"and": (b, False), "or": (True, b), "not": (False, True)}[name]
    return c.p.where(c.typed(a), c.typed(if_true), c.typed(if_false))


for _name in ("and", "or"):
    rule(f"__{_name}__", f"bitwise_{_name}", f"logical_{_name}")(partial(_logic, _name))
rule("bitwise_not", "logical_not")(partial(_logic, "not"))


@rule("maximum", "max.other")
def maximum(c: Call, a: View, b: View) -> View:
    return c.emit("maximum", *_comparable(c, a, b))


@rule("minimum", "min.other")
def minimum(c: Call, a: View, b: View) -> View:
    return -maximum(c, -a, -b)


@rule("amin", "min.default")
def smallest(c: Call, x: View, *rest: Any) -> View:
    return -largest(c, -x, *rest)


def _first_extreme(sign: int, c: Call, x: View, axis: int | None, keeps_axis: bool) -> Sequence[View]:
    """Its value, which alone gets the gradient, and its index."""
    x, axis = (x.reshape(-1), 0) if axis is None or not x.ndim else (x, axis % x.ndim)
    (signed,), size = _comparable(c, c.emit("detach", x, alpha=sign)), x.shape[axis]
    wins = c.emit("equal", signed, c.p.max(signed, axis, True)) + (1 - c.emit("equal", signed, signed))
    countdown = c.p.constant(np.arange(size, 0, -1.0).reshape(-1, *(1,) * (x.ndim - axis - 1)))
    first = c.p.max(c.typed(wins, _FLOAT64) * countdown, axis, True)
    value = c.p.sum(c.p.where(c.p.cast(c.emit("equal", first, countdown), bool), x, 0), axis)
    return [value.reshape(c.shape), c.p.cast(size - first, np.int64).reshape(c.shape)]


for _name, _sign in (("max", 1), ("min", -1)):
    rule(f"{_name}.dim")(partial(_first_extreme, _sign))
    rule(f"arg{_name}")(partial(lambda *arguments: _first_extreme(*arguments)[1], _sign))
