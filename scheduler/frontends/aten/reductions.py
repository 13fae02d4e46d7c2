"""Reductions, scans, sorting and softmax."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from pykernels._internal import kind_of, wide_type
from scheduler.frontends.aten.call import Call, rule
from scheduler.ir import View
from scheduler.ops.composed import moveaxis, root


def _axes_of(x: View, given: Any) -> tuple[int, ...]:
    """None and an empty list mean all. The overloads that have no axes give a type or a flag here."""
    given = [given] if type(given) is int else given
    if not x.ndim or not isinstance(given, Sequence) or not given:
        return tuple(range(x.ndim))
    return tuple(axis % x.ndim for axis in given)


def with_axis(x: View, axis: int | None) -> tuple[View, int]:
    """A 0-d tensor counts as a vector, and None means along all the elements."""
    return (x.reshape(x.size), 0) if axis is None or not x.ndim else (x, axis % x.ndim)


def _reduced(op: str, c: Call, x: View, axes: Any = None, *ignored: object) -> View:
    return c.emit(op, c.number(c.typed(x)), axis=_axes_of(x, axes)).reshape(c.shape)


def _truth(op: str, c: Call, x: View, axes: Any = None, *ignored: object) -> View:
    if axes == [] or not x.size:
        return x if axes == [] else c.new(op == "min")
    return c.emit(op, c.typed(x), axis=_axes_of(x, axes)).reshape(c.shape)


def _index_of(op: str, c: Call, x: View, axis: int | None, keeps_axis: bool) -> View:
    x, axis = with_axis(x, axis)
    return c.emit(op, x, axis=axis).reshape(c.shape)


def _first_extreme(op: str, c: Call, x: View, axis: int, keeps_axis: bool) -> list[View]:
    """Its value, which alone gets the gradient, and its index."""
    x, axis = with_axis(x, axis)
    index = c.emit(f"arg{op}", x, axis=axis)
    return [each.reshape(c.shape) for each in (c.emit("gather", x, index, axis=axis, wraps=False), index)]


def _scanned(op: str, c: Call, x: View, axis: int, dtype: object) -> View:
    x, axis = with_axis(c.number(c.typed(x)), axis)
    return c.emit(op, x, axis=axis).reshape(c.shape)


for _op in ("sum", "mean", "prod"):
    rule(_op)(partial(_reduced, _op))
for _op, _of_truths in (("max", "any"), ("min", "all")):
    rule(f"a{_op}", f"{_op}.default")(partial(_reduced, _op))
    rule(_of_truths)(partial(_truth, _op))
    rule(f"{_op}.dim")(partial(_first_extreme, _op))
    rule(f"arg{_op}")(partial(_index_of, f"arg{_op}"))
for _op in ("cumsum", "cumprod"):
    rule(_op)(partial(_scanned, _op))


@rule("sort.default")
def sort(c: Call, x: View, axis: int, descending: bool) -> list[View]:
    x, axis = with_axis(x, axis)
    results = c.emit_all("sort", x, axis=axis, descending=descending, count=(c.shape or (1,))[axis])
    return [each.reshape(c.shape) for each in results]


rule("sort.stable")(lambda c, x, stable, axis, descending: sort(c, x, axis, descending))
rule("topk")(lambda c, x, count, axis, largest, is_sorted: sort(c, x, axis, largest))


@rule("var")
def variance(c: Call, x: View, axes: Any = None, correction: Any = None, *ignored: object) -> View:
    correction = axes if isinstance(axes, bool) else 1 if correction is None else correction
    axes = _axes_of(x, axes)
    count = prod(x.shape[axis] for axis in axes)
    _, biased = c.emit_all("moments", c.typed(x, wide_type(x.dtype)), axis=axes)
    return (biased * count / max(count - correction, 0)).reshape(c.shape)


rule("std")(lambda c, *arguments: root(variance(c, *arguments), 2))
rule("var_mean")(lambda *arguments: [variance(*arguments), _reduced("mean", *arguments)])
rule("std_mean")(lambda *arguments: [root(variance(*arguments), 2), _reduced("mean", *arguments)])


@rule("linalg_vector_norm")
def vector_norm(c: Call, x: View, order: float, axes: Any, *ignored: object) -> Any:
    if order in (0, 1, np.inf, -np.inf):
        return NotImplemented
    x = c.wide(x if order == 2 and kind_of(x.dtype) == "f" else c.p.relu(c.emit("abs", x)))
    total = c.p.sum(x * x if order == 2 else c.emit("pow", x, order), _axes_of(x, axes))
    return root(total, order).reshape(c.shape)


def _along_last(op: str, c: Call, x: View, axis: int, *ignored: object) -> View:
    x, axis = with_axis(c.typed(x), axis)
    return moveaxis(c.emit(op, moveaxis(x, axis, -1)), -1, axis).reshape(c.shape)


for _op in ("softmax", "log_softmax"):
    rule(_op, f"_{_op}")(partial(_along_last, _op))
