"""What NumPy's ufuncs do to views: `np.exp(v)` adds a command, and so do `v > 0` and `array * v`."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from pykernels._internal import as_dtype
from scheduler.ir import OPS, View, emit
from scheduler.ir.views import FUNCTIONS
from scheduler.ops.composed import as_type
from scheduler.program.numpy_api import formulas, indexing, products, reductions
from scheduler.program.numpy_api.promotion import (
    BOOL,
    as_arrays,
    as_number_type,
    as_view,
    dtype_of,
    loop_types,
    stored,
    widened,
)

_ROWS = {row.ufunc: name for name, row in OPS.items() if row.ufunc}
_ELEMENTWISE = {*_ROWS, *formulas.EXACT, *formulas.ROUNDED}
_TAKES_BOOL = {np.maximum, np.minimum, np.equal, np.not_equal, np.invert, np.bitwise_and, np.bitwise_or}
_TAKES_BOOL |= {np.bitwise_xor, np.logical_and, np.logical_or, np.logical_xor, np.logical_not}
_ON_BOOL: dict[np.ufunc, np.ufunc] = {np.add: np.bitwise_or, np.multiply: np.bitwise_and}

# Python turns `np.float64(2) * view` into a call of the ufunc, but it must give what `2 * view` does.
_OPERATORS = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "div", np.matmul: "matmul"}


def _key(ufunc: np.ufunc) -> np.ufunc | str:
    is_special = getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc
    return ufunc.__name__ if is_special else ufunc


def _apply(view: View, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
    name = f"{'np' if _key(ufunc) is ufunc else 'scipy.special'}.{ufunc.__name__}"
    name += "" if method == "__call__" else f".{method}"
    function, allowed = _function(name, view, ufunc, method)
    if function is None:
        raise TypeError(f"{name} cannot take a view: pykernels has no op for it")
    (out,) = keywords.pop("out", (None,))
    for keyword in keywords:
        if keyword not in allowed:
            raise TypeError(f"{name} of a view does not take {keyword}=")
    is_operator = method == "__call__" and ufunc in _OPERATORS and out is None and not keywords
    if is_operator and isinstance(operands[0], (np.ndarray, np.generic)):
        with suppress(TypeError, ValueError):  # The operator refuses these types, so NumPy's rules apply.
            return getattr(view.program, _OPERATORS[ufunc])(*operands)
    if method != "__call__":
        first = operands[0]
        operands = (
            first if method == "at" else as_view(name, view, first, dtype_of(name, first)),
            *operands[1:],
        )
    result = function(*operands, **keywords)
    is_elementwise = method == "__call__" and ufunc.signature is None
    if isinstance(out, View) and not is_elementwise and out.shape != result.shape:
        raise ValueError(f"{name}: out is {out.shape}, but the result is {result.shape}")
    return stored(name, result, out)


def _function(
    name: str, view: View, ufunc: np.ufunc, method: str
) -> tuple[Callable[..., Any] | None, set[str]]:
    """With the keywords that it takes."""
    if method == "reduce" and ufunc in reductions.FOLDS:
        return partial(reductions.FOLDS[ufunc], axis=0), {"axis", "keepdims"} | (
            {"dtype"} if ufunc in reductions.SCANS else set()
        )
    if method == "accumulate" and ufunc in reductions.SCANS:
        return partial(reductions.SCANS[ufunc], axis=0), {"axis", "dtype"}
    if method == "at" and ufunc in indexing.COMBINES:
        return partial(indexing.at, name, ufunc), set()
    if method == "__call__" and ufunc.__name__ in products.UFUNCS and ufunc is getattr(np, ufunc.__name__):
        return products.UFUNCS[ufunc.__name__], {"axis"} if ufunc.__name__ == "vecdot" else set()
    if method in ("__call__", "outer") and _key(ufunc) in _ELEMENTWISE:
        return partial(_call if method == "__call__" else _outer, name, view, ufunc), {"dtype"}
    return None, set()


def _call(name: str, view: View, ufunc: np.ufunc, *operands: Any, dtype: Any = None) -> View:
    *types, result = loop_types(name, ufunc, operands, dtype)
    result = as_dtype(name, "the result", result)
    if (
        ufunc is np.power
        and result.kind == "i"
        and not isinstance(operands[1], View)
        and np.any(np.less(operands[1], 0))
    ):
        raise ValueError(f"{name}: integers cannot be raised to a negative power; convert them with astype")
    views = [as_view(name, view, each, own) for each, own in zip(operands, types, strict=True)]
    ufunc = _ON_BOOL.get(ufunc, ufunc) if types[0] == BOOL else ufunc
    if types[0] != BOOL or ufunc not in _TAKES_BOOL:
        views = list(map(widened if _key(ufunc) in formulas.ROUNDED else as_number_type, views))
    tables = formulas.COMPLEX if types[0].kind == "c" else {}, formulas.EXACT, formulas.ROUNDED
    formula = next((table[_key(ufunc)] for table in tables if _key(ufunc) in table), None)
    return as_type(formula(*views) if formula else emit(_ROWS[ufunc], *views), result)


def _outer(name: str, view: View, ufunc: np.ufunc, a: View, b: Any, dtype: Any = None) -> View:
    (b,) = as_arrays([b])
    return _call(name, view, ufunc, a[(..., *[None] * np.ndim(b))], b, dtype=dtype)


FUNCTIONS["ufunc"] = _apply
