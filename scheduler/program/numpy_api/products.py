"""NumPy's products, each of which is one contraction."""

import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pykernels._internal import kind_of
from scheduler.ir import View
from scheduler.ir.geometry import as_axes
from scheduler.ops import composed
from scheduler.ops.composed import as_type
from scheduler.program.numpy_api.dispatch import implements, require
from scheduler.program.numpy_api.promotion import as_arrays, as_number_type, promoted


@implements("einsum")
def einsum(*operands: Any, out: Any = None, dtype: Any = None, optimize: Any = False) -> View:
    """It always chooses its own order."""
    subscripts, *given = operands if isinstance(operands[0], str) else _with_letters(operands)
    views = promoted("np.einsum", as_arrays(given), dtype)
    return as_type(composed.einsum(subscripts, *map(as_number_type, views)), views[0].dtype)


def _with_letters(operands: Sequence[Any]) -> list[Any]:
    """From the form in which each operand is followed by a list of numbers."""

    def letters(labels: Sequence[Any]) -> str:
        alphabet = string.ascii_uppercase + string.ascii_lowercase
        return "".join("..." if label is ... else alphabet[label] for label in labels)

    output = f"->{letters(operands[-1])}" if len(operands) % 2 else ""
    return [",".join(map(letters, operands[1::2])) + output, *operands[:-1:2]]


def _tensordot(name: str, a: View, b: View, first: Any, second: Any) -> View:
    a, b = promoted(name, [a, b])
    first, second = as_axes(name, first, a.shape), as_axes(name, second, b.shape)
    if [a.shape[axis] for axis in first] != [b.shape[axis] for axis in second]:
        raise ValueError(
            f"{name}: a is {a.shape} and b is {b.shape}, whose axes {first} and {second} do not match"
        )
    left = range(a.ndim)
    right = [first[second.index(axis)] if axis in second else a.ndim + axis for axis in range(b.ndim)]
    output = [label for label in (*left, *right) if label not in first]
    return as_type(composed.contract([as_number_type(a), as_number_type(b)], [left, right], output), a.dtype)


@implements("tensordot")
def tensordot(a: View, b: View, axes: Any = 2) -> View:
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, (int, np.integer)) else axes
    return _tensordot("np.tensordot", a, b, first, second)


@implements("dot")
def dot(a: View, b: View, out: Any = None) -> View:
    return _tensordot("np.dot", a, b, *((-1, max(b.ndim - 2, 0)) if a.ndim and b.ndim else ((), ())))


@implements("inner")
def inner(a: View, b: View) -> View:
    return _tensordot("np.inner", a, b, *((-1, -1) if a.ndim and b.ndim else ((), ())))


@implements("outer")
def outer(a: View, b: View, out: Any = None) -> Any:
    return np.multiply(a.reshape(a.size, 1), b.reshape(b.size))


@implements("vdot")
def vdot(a: View, b: View) -> View:
    return _tensordot("np.vdot", _conjugate(a).reshape(a.size), b.reshape(b.size), 0, 0)


def _conjugate(x: View) -> View:
    return x.conj() if x.dtype.kind == "c" else x


@implements("kron")
def kron(a: View, b: View) -> Any:
    rank = max(a.ndim, b.ndim)
    a, b = (x[(None,) * (rank - x.ndim)] for x in (a, b))
    tiles = np.multiply(a[(slice(None), None) * rank], b[(None, slice(None)) * rank])
    return tiles.reshape([first * second for first, second in zip(a.shape, b.shape, strict=True)])


@implements("cross", "linalg.cross")
def cross(a: View, b: View, *, axis: int = -1) -> Any:
    u, v = (
        composed.moveaxis(x, as_axes("np.cross", axis, x.shape)[0], -1) for x in promoted("np.cross", [a, b])
    )
    if u.shape[-1] != 3 or v.shape[-1] != 3:
        raise ValueError(f"np.cross: a is {a.shape} and b is {b.shape}, but the vectors must have 3 elements")
    parts = [u[..., i] * v[..., j] - u[..., j] * v[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.stack(parts, axis)


@implements("convolve")
def convolve(a: View, v: View, mode: str = "full") -> View:
    require("convolve", "mode", mode, "full", "same", "valid")
    short, long = sorted(promoted("np.convolve", [a, v]), key=lambda x: x.size)
    if short.ndim != 1 or long.ndim != 1 or not short.size:
        raise ValueError(
            f"np.convolve: a is {a.shape} and v is {v.shape}, but they must be vectors, not empty"
        )
    taps, p = short.size, a.program
    edge = {"full": taps - 1, "same": taps // 2, "valid": 0}[mode]
    result = p.conv2d(long[None, None, None], short[None, None, None, ::-1], padding=(0, edge)).reshape(-1)
    return result[: long.size] if mode == "same" else result


def _matmul(*operands: Any) -> View:
    a, b = promoted("np.matmul", operands)
    if kind_of(a.dtype) == "f":
        return a.program.matmul(a, b)
    rows, columns = "i" * (a.ndim > 1), "k" * (b.ndim > 1)
    return _batched("matmul", f"...{rows}j,...j{columns}->...{rows}{columns}", False, a, b)


def _batched(name: str, subscripts: str, conjugates: bool, a: Any, b: Any) -> View:
    """The sum is along j, which does not broadcast."""
    a, b = promoted(f"np.{name}", [a, b])
    axis = -2 if "jk" in subscripts else -1
    if not a.ndim or b.ndim < -axis or a.shape[-1] != b.shape[axis]:
        raise ValueError(f"np.{name}: a is {a.shape} and b is {b.shape}, whose inner sizes do not match")
    return einsum(subscripts, _conjugate(a) if conjugates else a, b)


def _vecdot(*operands: Any, axis: int = -1) -> View:
    views = promoted("np.vecdot", operands)
    a, b = (composed.moveaxis(x, as_axes("np.vecdot", axis, x.shape)[0], -1) for x in views)
    return _batched("vecdot", "...j,...j->...", True, a, b)


# By name, since older versions of NumPy lack some.
UFUNCS: dict[str, Callable[..., View]] = {
    "matmul": _matmul,
    "vecdot": _vecdot,
    "matvec": partial(_batched, "matvec", "...ij,...j->...i", False),
    "vecmat": partial(_batched, "vecmat", "...j,...jk->...k", True),
}
