"""NumPy's functions that fold an axis or run along one."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pykernels._internal import INT8, as_dtype
from scheduler.ir import View, emit, emit_all
from scheduler.ir.geometry import Shape, as_axes
from scheduler.ir.literals import as_integer
from scheduler.ops.composed import along, as_type, broadcast_to, concatenate, diagonal, full, moveaxis, root
from scheduler.ops.composed.shapes import with_size
from scheduler.program.numpy_api.dispatch import implements, require
from scheduler.program.numpy_api.promotion import (
    BOOL,
    INT64,
    as_arrays,
    as_number_type,
    inexact,
    promoted,
    widened,
)
from scheduler.program.rounds import whole_of


def _axes(name: str, a: View, axis: Any) -> Shape:
    return tuple(range(a.ndim)) if axis is None else as_axes(f"np.{name}", axis, a.shape)


def one_axis(name: str, a: View, axis: Any) -> tuple[View, int]:
    """With no axis, the view is flattened."""
    if axis is None:
        return a.reshape(a.size), 0
    return a, as_axes(f"np.{name}", as_integer(f"np.{name}", "axis", axis), a.shape)[0]


def _shape_after(a: View, axes: Shape, keepdims: bool) -> Shape:
    return tuple(1 if at in axes else size for at, size in enumerate(a.shape) if keepdims or at not in axes)


def _fold(op: str, a: View, axis: Any, keepdims: bool) -> View:
    axes = _axes(op, a, axis)
    x = a if op in ("max", "min") and a.dtype != INT8 else as_number_type(a)
    return as_type(emit(op, x, axis=axes), a.dtype).reshape(_shape_after(a, axes, keepdims))


def _accumulating(name: str, a: View, dtype: Any) -> View:
    """Bools and integers are added up in int64."""
    if dtype is not None:
        return as_type(a, as_dtype(f"np.{name}", "dtype", dtype))
    return as_type(a, INT64) if a.dtype.kind in "bi" else a


def _total(
    op: str, a: View, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> View:
    return _fold(op, _accumulating(op, a, dtype), axis, keepdims)


def _extreme(op: str, a: View, axis: Any = None, out: Any = None, keepdims: bool = False) -> View:
    return _fold(op, a, axis, keepdims)


def _truth(op: str, a: View, axis: Any = None, out: Any = None, keepdims: bool = False) -> View:
    axes = _axes("any" if op == "max" else "all", a, axis)
    if not a.size:
        return full(a.program, _shape_after(a, axes, keepdims), BOOL, op == "min")
    return _fold(op, as_type(a, BOOL), axes, keepdims)


def _place(op: str, a: View, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> View:
    x, along_axis = one_axis(op, a, axis)
    return emit(op, x, axis=along_axis).reshape(_shape_after(a, _axes(op, a, axis), keepdims))


def _scan(op: str, a: View, axis: Any = None, dtype: Any = None, out: Any = None) -> View:
    x, axis = one_axis(op, _accumulating(op, a, dtype), axis)
    return as_type(emit(op, as_number_type(x), axis=axis), x.dtype)


def _sorted(which: int, a: View, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> View:
    """It is always stable, which every kind of sort may be."""
    x, axis = one_axis("sort", a, axis)
    return emit_all("sort", x, axis=axis, descending=False, count=x.shape[axis])[which]


total, product = (implements(op)(partial(_total, op)) for op in ("sum", "prod"))
largest, least = (implements(op, f"a{op}")(partial(_extreme, op)) for op in ("max", "min"))
some, every = (implements(name)(partial(_truth, op)) for name, op in (("any", "max"), ("all", "min")))
cumsum, cumprod = (implements(op)(partial(_scan, op)) for op in ("cumsum", "cumprod"))
argmax, argmin = (implements(op)(partial(_place, op)) for op in ("argmax", "argmin"))
sort, argsort = (implements(name)(partial(_sorted, which)) for which, name in enumerate(("sort", "argsort")))


@implements("mean")
def mean(a: View, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> View:
    return _fold("mean", _floats("mean", a, dtype), axis, keepdims)


@implements("average")
def average(a: View, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    x, weights = promoted("np.average", [inexact(a), *as_arrays([weights])])
    if weights.shape != x.shape:
        axes = _axes("average", x, axis)
        if len(axes) != 1 or weights.shape != (x.shape[axes[0]],):
            raise ValueError(
                f"np.average: weights is {weights.shape}, but must fit {x.shape}, or its one axis"
            )
        weights = weights.reshape(with_size((1,) * x.ndim, axes[0], len(weights)))
    return total(x * weights, axis, keepdims=keepdims) / total(weights, axis, keepdims=keepdims)


@implements("trapezoid")
def trapezoid(y: View, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y, axis = one_axis("trapezoid", y, as_integer("np.trapezoid", "axis", axis))
    if x is not None:
        dx = (
            np.diff(x).reshape(with_size((1,) * y.ndim, axis, -1))
            if np.ndim(x) == 1
            else np.diff(x, axis=axis)
        )
    heights = np.add(along(y, axis, slice(1, None)), along(y, axis, slice(-1)))
    return np.divide(np.multiply(dx, heights), 2.0).sum(axis)


def _floats(name: str, a: View, dtype: Any) -> View:
    x = inexact(a) if dtype is None else as_type(a, as_dtype(f"np.{name}", "dtype", dtype))
    if x.dtype.kind in "bi":
        raise TypeError(f"np.{name} of a view does not take dtype={x.dtype}")
    return x


def _squared(x: View) -> View:
    """The square of each magnitude."""
    return _squared(x.real) + _squared(x.imag) if x.dtype.kind == "c" else x * x


def _spread(
    name: str,
    a: View,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> View:
    a, axes = _floats(name, a, dtype), _axes(name, a, axis)
    x, count = widened(a), math.prod(a.shape[each] for each in axes)
    result = _fold("sum", _squared(x - _fold("mean", x, axes, True)), axes, keepdims) / max(count - ddof, 0)
    return _as_real_type(root(result) if name == "std" else result, a)


def _as_real_type(result: View, a: View) -> View:
    return result if a.dtype.kind == "c" else as_type(result, a.dtype)


var, std = (implements(name)(partial(_spread, name)) for name in ("var", "std"))


@implements("count_nonzero")
def count_nonzero(a: View, axis: Any = None, *, keepdims: bool = False) -> View:
    return total(as_type(a, BOOL), axis, keepdims=keepdims)


@implements("ptp")
def ptp(a: View, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return np.subtract(largest(a, axis, keepdims=keepdims), least(a, axis, keepdims=keepdims))


@implements("trace")
def trace(
    a: View, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> View:
    return total(diagonal(a, as_integer("np.trace", "offset", offset), axis1, axis2), -1, dtype)


def _log_sum_exp(a: View, axis: Any = None, keepdims: bool = False) -> View:
    axes, dtype = _axes("logaddexp.reduce", a, axis), np.logaddexp(a, a).dtype
    x, p = widened(as_type(a, dtype)), a.program
    top = emit("detach", _fold("max", x, axes, True), alpha=1)
    shift = p.where(p.isfinite(top), top, 0)
    result = p.log(_fold("sum", p.exp(x - shift), axes, True)) + shift
    return as_type(result, dtype).reshape(_shape_after(a, axes, keepdims))


@implements("linalg.norm")
def norm(x: View, ord: Any = None, axis: Any = None, keepdims: bool = False) -> View:
    a = inexact(x)
    x, axes = widened(a), _axes("linalg.norm", x, axis)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise ValueError(f"np.linalg.norm: {a} is {a.shape}, but a norm is along one or two axes")
    if ord is None or ord == (2 if len(axes) == 1 else "fro"):
        flat = x.reshape(x.size)
        is_one_dot = len(axes) == x.ndim and x.dtype.kind == "f" and whole_of(flat).placement
        result = root(x.program.dot(flat, flat) if is_one_dot else _fold("sum", _squared(x), axes, True))
    elif len(axes) == 2:
        if ord not in (1, -1, math.inf, -math.inf):
            raise TypeError(f"np.linalg.norm of a view does not take ord={ord!r} for a matrix")
        summed, other = axes if abs(ord) == 1 else axes[::-1]
        result = _fold("max" if ord > 0 else "min", _fold("sum", abs(x), summed, True), other, True)
    elif isinstance(ord, str):
        require("linalg.norm", "ord", ord)
    elif math.isinf(ord):
        result = _fold("max" if ord > 0 else "min", abs(x), axes, True)
    elif ord == 0:
        result = _fold("sum", as_type(as_type(x, BOOL), x.real.dtype), axes, True)
    else:
        result = root(_fold("sum", emit("relu", abs(x)) ** float(ord), axes, True), float(ord))
    return _as_real_type(result, a).reshape(_shape_after(a, axes, keepdims))


@implements("diff")
def diff(a: View, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> View:
    a, axis = one_axis("diff", a, as_integer("np.diff", "axis", axis))
    if as_integer("np.diff", "n", n) < 0:
        raise ValueError(f"np.diff: n is {n}, but may not be negative")
    pieces = [each for each in (prepend, a, append) if each is not None]
    if n and pieces[1:]:
        views, edge = promoted("np.diff", as_arrays(pieces)), with_size(a.shape, axis, 1)
        a = concatenate([view if view.ndim else broadcast_to(view, edge) for view in views], axis)
    difference: Any = np.not_equal if a.dtype == BOOL else np.subtract
    for _ in range(n):
        a = difference(along(a, axis, slice(1, None)), along(a, axis, slice(-1)))
    return a


@implements("gradient")
def gradient(f: View, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """For evenly spaced points."""
    require("gradient", "edge_order", edge_order, 1, 2)
    f, axes = inexact(f), _axes("gradient", f, axis)
    if len(spacings) not in (0, 1, len(axes)) or any(np.ndim(each) for each in spacings):
        raise TypeError("np.gradient of a view takes one spacing, or one for each axis, and no coordinates")
    results = []
    for each, step in zip(axes, spacings if spacings[1:] else (spacings or (1,)) * len(axes), strict=True):
        if f.shape[each] <= edge_order:
            raise ValueError(
                f"np.gradient: {f} is {f.shape}, but needs {edge_order + 1} points along axis {each}"
            )
        results.append(f.program.buffer(f.shape, f.dtype))
        x: Any = moveaxis(f, each, 0)
        slope: Any = moveaxis(results[-1], each, 0)
        np.divide(x[2:] - x[:-2], 2 * step, out=slope[1:-1])
        for end, inward in ((0, 1), (-1, -1)):
            rise = x[end + inward] - x[end]
            rise = rise if edge_order == 1 else 2 * rise - (x[end + 2 * inward] - x[end]) / 2
            np.divide(rise, inward * step, out=slope[end])
    return tuple(results) if len(results) != 1 else results[0]


FOLDS: dict[np.ufunc, Callable[..., View]] = {
    np.add: total,
    np.multiply: product,
    np.maximum: largest,
    np.minimum: least,
    np.logical_or: some,
    np.logical_and: every,
    np.logaddexp: _log_sum_exp,
}
SCANS: dict[np.ufunc, Callable[..., View]] = {np.add: cumsum, np.multiply: cumprod}
