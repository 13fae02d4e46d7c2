"""NumPy's functions that work on each element alone, but are not ufuncs."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from pykernels._internal import as_dtype, kind_of
from scheduler.ir import View, emit
from scheduler.ir.literals import as_integer
from scheduler.ops.composed import as_type, full
from scheduler.program.numpy_api.dispatch import implements, require
from scheduler.program.numpy_api.promotion import (
    BOOL,
    as_view,
    copied,
    dtype_of,
    editor_for,
    first_view,
    inexact,
    promoted,
    stored,
    widened,
)


@implements("astype")
def astype(x: View, dtype: Any, *, copy: bool = True) -> View:
    dtype = as_dtype("astype", "dtype", dtype)
    return x.program.cast(x, dtype) if copy else as_type(x, dtype)


@implements("copy")
def copy(a: View, order: str = "K") -> View:
    require("copy", "order", order, "K", "C")
    return a.program.copy(a)


@implements("copyto")
def copyto(dst: Any, src: Any, *, where: Any = True) -> None:
    beside = first_view("np.copyto", [dst, src, where])
    if type(src) in (int, float, complex) and isinstance(dst, View):
        src = promoted("np.copyto", [src, dst.program.buffer((), dst.dtype)])[0]
    src = as_view("np.copyto", beside, src, dtype_of("np.copyto", src))
    stored("np.copyto", src if where is True else choose(where, src, dst), dst)


@implements("where")
def choose(condition: Any, x: Any = None, y: Any = None) -> View:
    name = "np.where"
    if x is None or y is None:
        raise TypeError(f"{name} of a view needs x and y: the number of true elements is not known yet")
    beside = first_view(name, [condition, x, y])
    return beside.program.where(
        as_view(name, beside, condition, BOOL), *promoted(name, [x, y], beside=beside)
    )


@implements("select")
def select(condlist: Any, choicelist: Any, default: Any = 0) -> View:
    if len(condlist) != len(choicelist):
        raise ValueError(f"np.select: there are {len(condlist)} conditions but {len(choicelist)} choices")
    beside = first_view("np.select", [*condlist, *choicelist])
    result, *choices = promoted("np.select", [default, *choicelist], beside=beside)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = choose(condition, choice, result)
    return result


@implements("clip")
def clip(
    a: View, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> View:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ValueError("np.clip: give a_min and a_max, or min and max, but not both")
    ends: dict[Any, Any] = {
        np.maximum: min if a_min is None else a_min,
        np.minimum: max if a_max is None else a_max,
    }
    ends = {limit: end for limit, end in ends.items() if end is not None}
    x, *views = promoted("np.clip", [a, *ends.values()])
    if len(ends) == 2 and kind_of(x.dtype) == "f" and all(type(end) in (int, float) for end in ends.values()):
        return emit("clamp", x, low=ends[np.maximum], high=ends[np.minimum], closed=True)
    for limit, end in zip(ends, views, strict=True):
        x = limit(x, end)
    return copied(x, a)


@implements("real")
def real(val: View) -> View:
    return _part("real", val) if val.dtype.kind == "c" else val


@implements("imag")
def imag(val: View) -> View:
    return _part("imag", val) if val.dtype.kind == "c" else full(val.program, val.shape, val.dtype, 0)


def _part(op: str, z: View) -> View:
    return editor_for(z).snapshots.add(f"the {op} part of {z}", z, emit(op, z))


@implements("angle")
def angle(z: View, deg: bool = False) -> Any:
    radians = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return np.degrees(radians) if deg else radians


@implements("round", "around")
def rounded(a: View, decimals: int = 0, out: Any = None) -> Any:
    decimals = as_integer("np.round", "decimals", decimals)
    if a.dtype.kind == "i" and decimals >= 0:
        return a.copy()
    if not decimals:
        return np.rint(a)
    x: Any = inexact(a)
    scale = 10.0 ** abs(decimals)
    return as_type(np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale, a.dtype)


@implements("sinc")
def sinc(x: View) -> Any:
    x = inexact(x)
    is_zero = np.equal(x, 0)
    angle = widened(x) * math.pi
    y = choose(is_zero, 1, angle)
    return as_type(choose(is_zero, 1 - angle * angle / 6, np.sin(y) / y), x.dtype)


@implements("nan_to_num")
def nan_to_num(x: View, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> View:
    def finite(part: View) -> View:
        most, p = float(ml_dtypes.finfo(part.dtype).max), part.program  # type: ignore[no-untyped-call]
        result = p.where(emit("isnan", part), nan, part)
        result = p.where(emit("eq", part, math.inf), most if posinf is None else posinf, result)
        return p.where(emit("eq", part, -math.inf), -most if neginf is None else neginf, result)

    if x.dtype.kind in "bi":
        return astype(x, x.dtype, copy=copy)
    result = emit("complex", finite(x.real), finite(x.imag)) if x.dtype.kind == "c" else finite(x)
    return result if copy else x.program.copy(result, out=x)


@implements("isclose")
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    b = inexact(b) if isinstance(b, View) else np.multiply(b, 1.0) if np.ndim(b) else b
    a, b = promoted("np.isclose", [a, b, 1.0])[:2]
    close = (abs(a - b) <= np.add(atol, np.multiply(rtol, abs(b)))) & np.isfinite(b) | np.equal(a, b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements("allclose")
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return isclose(a, b, rtol, atol, equal_nan).all()


@implements("array_equal")
def array_equal(a1: View, a2: View) -> Any:
    return np.equal(a1, a2).all() if a1.shape == a2.shape else full(a1.program, (), BOOL, 0)


@implements("polyval")
def polyval(p: View, x: View) -> Any:
    result: Any = full(x.program, x.shape, x.dtype, 0)
    for power in range(len(p)):
        result = np.add(np.multiply(result, x), p[power])
    return result
