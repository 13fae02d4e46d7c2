"""Indexing by integer views and arrays, and by masks."""

from typing import Any

import numpy as np

from scheduler.ir import View, emit
from scheduler.ir.views import FUNCTIONS, is_index_array
from scheduler.ops import composed
from scheduler.ops.composed.indexing import checked_indices
from scheduler.ops.composed.shapes import with_size
from scheduler.program.numpy_api.dispatch import implements, require
from scheduler.program.numpy_api.promotion import (
    BOOL,
    as_view,
    check_cast,
    common_type,
    editor_for,
)
from scheduler.program.numpy_api.reductions import one_axis

COMBINES: dict[np.ufunc, str] = {
    np.add: "add",
    np.subtract: "add",
    np.multiply: "mul",
    np.maximum: "max",
    np.minimum: "min",
}


def _described(x: View, items: tuple[Any, ...]) -> str:
    return f"{x}[{', '.join(map(str, items))}]"


def _get(x: View, items: tuple[Any, ...]) -> View:
    result = composed.take(x, items)
    if result.ndim and not any(
        item.ndim if isinstance(item, View) else is_index_array(item) for item in items
    ):
        return editor_for(x).snapshots.add(_described(x, items), x, result)
    return result


def _set(x: View, items: tuple[Any, ...], value: Any) -> None:
    editor = editor_for(x)
    (value,) = editor.operands("index", [value], x)
    if any(isinstance(item, View) and item.dtype == BOOL for item in items):
        _set_masked(x, items, value)
    else:
        editor.snapshots.put_back(value, _described(x, items))
        composed.put(x, items, value)


def _set_masked(x: View, items: tuple[Any, ...], value: View) -> None:
    """The number of true elements is not known, so they all get one value."""
    at, *others = (place for place, item in enumerate(items) if is_index_array(item))
    if others or value.size != 1:
        raise TypeError(
            "index: a mask that is a view must be the only array, and be given one value; use np.where"
        )
    mask, before, after = items[at], items[:at], items[at + 1 :]
    target = x[(*before, *[slice(None)] * mask.ndim, *after)]
    is_from_the_end = any(item is ... for item in before)
    kept = sum(item is None or isinstance(item, slice) for item in (after if is_from_the_end else before))
    first = target.ndim - mask.ndim - kept if is_from_the_end else kept
    if target.shape[first : first + mask.ndim] != mask.shape:
        raise IndexError(f"the view is {target.shape}, but the mask at its axis {first} is {mask.shape}")
    mask = mask[(..., *[None] * (target.ndim - first - mask.ndim))]
    x.program.where(mask, value.reshape(()), target, out=target)


FUNCTIONS.update(getitem=_get, setitem=_set)


def _values_for(name: str, x: Any, values: Any) -> View:
    if not isinstance(x, View):
        raise TypeError(f"{name}: the array to write is a {type(x).__name__}, but must be a view")
    check_cast(name, common_type(name, [x, values]), x.dtype, str(x))
    return as_view(name, x, values, x.dtype)


def at(name: str, ufunc: np.ufunc, x: Any, key: Any, values: Any) -> None:
    values = _values_for(name, x, values)
    if any(map(is_index_array, key if isinstance(key, tuple) else [key])):
        composed.put(x, key, -values if ufunc is np.subtract else values, COMBINES[ufunc])
    else:
        ufunc(x[key], values, out=x[key])


def _integers(name: str, indices: Any) -> Any:
    """A bool here is not a mask."""
    indices = indices if isinstance(indices, View) else np.asarray(indices)
    if indices.dtype.kind not in "iu" and indices.size:
        raise TypeError(f"np.{name}: the indices are {indices.dtype}, but must be integers")
    return indices


@implements("take")
def take(a: View, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> View:
    require("take", "mode", mode, "raise", "wrap", "clip")
    (x, axis), indices = one_axis("take", a, axis), _integers("take", indices)
    if mode != "raise":
        indices = indices % x.shape[axis] if mode == "wrap" else np.clip(indices, 0, x.shape[axis] - 1)
    taken = composed.take(x, (*[slice(None)] * axis, indices.reshape(indices.size)))
    return taken.reshape(with_size(x.shape, axis, *indices.shape))


def _along_axis(name: str, a: View, indices: Any, axis: Any) -> tuple[View, View, int]:
    (x, axis), indices = one_axis(name, a, axis), _integers(name, indices)
    if indices.ndim != x.ndim:
        raise ValueError(
            f"np.{name}: {x} is {x.shape} and the indices are {indices.shape}, but need one rank"
        )
    if not isinstance(indices, View):
        indices = x.program.constant(checked_indices(indices, x.shape[axis]))
    return x, checked_indices(indices, x.shape[axis]), axis


@implements("take_along_axis")
def take_along_axis(arr: View, indices: Any, axis: Any = -1) -> View:
    x, indices, axis = _along_axis("take_along_axis", arr, indices, axis)
    sizes = zip(x.shape, indices.shape, strict=True)
    shape = tuple(other if size == 1 and at != axis else size for at, (size, other) in enumerate(sizes))
    return emit("gather", composed.broadcast_to(x, shape), indices, axis=axis, wraps=True)


@implements("put_along_axis")
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    values = _values_for("np.put_along_axis", arr, values)
    x, indices, axis = _along_axis("put_along_axis", arr, indices, axis)
    emit("scatter", x, indices, values, out=x, axis=axis, combine="assign", wraps=True)
