"""NumPy's functions that make, rearrange, join or split arrays. Where NumPy gives a view, so do these."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from pykernels._internal import as_dtype
from scheduler.ir import View
from scheduler.ir.geometry import as_axes, as_integers
from scheduler.ir.literals import as_integer
from scheduler.ir.views import FUNCTIONS
from scheduler.ops import composed
from scheduler.ops.composed.shapes import with_size
from scheduler.program.numpy_api.dispatch import implements, require
from scheduler.program.numpy_api.promotion import (
    as_arrays,
    as_view,
    copied,
    dtype_of,
    editor_for,
    first_view,
    promoted,
)
from scheduler.program.numpy_api.reductions import one_axis
from scheduler.program.rounds import whole_of

# NumPy's own code for these needs only what a view has: its shape, its type, slicing and transposing.
_AS_THEY_ARE = (
    "shape ndim size result_type can_cast common_type iscomplexobj isrealobj transpose moveaxis "
    "rollaxis flip split array_split hsplit vsplit dsplit unstack linalg.matmul linalg.vecdot "
    "tril_indices_from triu_indices_from diag_indices_from"
)


def _as_it_is(name: str, view: View, /, *arguments: Any, **keywords: Any) -> Any:
    return attrgetter(name)(np).__wrapped__(*arguments, **keywords)


FUNCTIONS.update({f"np.{name}": partial(_as_it_is, name) for name in _AS_THEY_ARE.split()})


@implements("swapaxes")
def swapaxes(a: View, axis1: int, axis2: int) -> View:
    (first,), (second,) = (as_axes("np.swapaxes", axis, a.shape) for axis in (axis1, axis2))
    return a.transpose([{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


implements("matrix_transpose", "linalg.matrix_transpose")(lambda x: swapaxes(x, -1, -2))
implements("flipud")(lambda m: m[::-1])
implements("fliplr")(lambda m: m[:, ::-1])


@implements("reshape")
def reshape(a: View, shape: Any, order: str = "C") -> View:
    """Unlike the method, it copies where NumPy would."""
    require("reshape", "order", order, "C")
    result = a.reshape(shape)
    return result if whole_of(result).placement else result.copy()


@implements("ravel")
def ravel(a: View, order: str = "C") -> View:
    require("ravel", "order", order, "C")
    flat = a.reshape(a.size)
    placement = whole_of(flat).placement
    return flat if placement and placement.strides[-1] in (0, 1) else flat.copy()


@implements("squeeze")
def squeeze(a: View, axis: Any = None) -> View:
    ones = [at for at, size in enumerate(a.shape) if size == 1]
    axes = ones if axis is None else as_axes("np.squeeze", axis, a.shape)
    if not set(axes) <= set(ones):
        raise ValueError(f"np.squeeze: {a} is {a.shape}, whose axis {axis} does not have one element")
    return a.reshape([size for at, size in enumerate(a.shape) if at not in axes])


@implements("expand_dims")
def expand_dims(a: View, axis: Any) -> View:
    return a.reshape(np.expand_dims(np.broadcast_to(0, a.shape), axis).shape)


def _at_least(function: Callable[..., Any], *arrays: Any) -> Any:
    """NumPy's function says what shape a view of each shape should get."""
    found = [
        a.reshape(function(np.broadcast_to(0, a.shape)).shape) if isinstance(a, View) else function(a)
        for a in arrays
    ]
    return tuple(found) if found[1:] else found[0]


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    implements(_function.__name__)(partial(_at_least, _function))


@implements("broadcast_to")
def broadcast_to(array: View, shape: Any) -> View:
    result = composed.broadcast_to(array, as_integers("np.broadcast_to", "shape", shape))
    if result.buffer is array.buffer:
        return result
    return editor_for(array).snapshots.add(f"np.broadcast_to of {array}", array, result)


@implements("diagonal")
def diagonal(a: View, offset: int = 0, axis1: int = 0, axis2: int = 1) -> View:
    return composed.diagonal(a, as_integer("np.diagonal", "offset", offset), axis1, axis2)


@implements("diag")
def diag(v: View, k: int = 0) -> View:
    if v.ndim not in (1, 2):
        raise ValueError(f"np.diag: {v} is {v.shape}, but must be a vector or a matrix")
    if v.ndim == 2:
        return diagonal(v, k)
    matrix = composed.full(v.program, [len(v) + abs(k)] * 2, v.dtype, 0)
    diagonal(matrix, k)[...] = v
    return matrix


@implements("fill_diagonal")
def fill_diagonal(a: View, val: Any) -> None:
    if a.ndim != 2:
        raise TypeError(f"np.fill_diagonal of a view takes a matrix, but {a} is {a.shape}")
    diagonal(a)[...] = val


def _triangle(part: Callable[[View, int], View], m: View, k: int = 0) -> View:
    rows = composed.broadcast_to(m, m.shape * 2) if m.ndim == 1 else m
    return part(rows, as_integer(f"np.{part.__name__}", "k", k))


for _part in (composed.tril, composed.triu):
    implements(_part.__name__)(partial(_triangle, _part))


@implements("full_like")
def full_like(a: View, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> View:
    result = empty_like(a, dtype, shape=shape)
    if isinstance(fill_value, (bool, int, float, complex)):
        return a.program.fill(result, fill_value)
    value = as_view("np.full_like", a, fill_value, dtype_of("np.full_like", fill_value))
    return a.program.cast(value, result.dtype, out=result)


@implements("empty_like")
def empty_like(prototype: View, dtype: Any = None, *, shape: Any = None) -> View:
    dtype = prototype.dtype if dtype is None else as_dtype("np.empty_like", "dtype", dtype)
    return prototype.program.buffer(prototype.shape if shape is None else shape, dtype)


implements("zeros_like")(lambda a, dtype=None, *, shape=None: full_like(a, 0, dtype, shape=shape))
implements("ones_like")(lambda a, dtype=None, *, shape=None: full_like(a, 1, dtype, shape=shape))


def _pieces(name: str, arrays: Any, dtype: Any = None) -> list[View]:
    return promoted(f"np.{name}", as_arrays(list(arrays)), dtype)


@implements("concatenate")
def concatenate(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> View:
    pieces = [one_axis("concatenate", piece, axis) for piece in _pieces("concatenate", arrays, dtype)]
    return composed.concatenate([piece for piece, _ in pieces], pieces[0][1])


@implements("stack")
def stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None) -> View:
    pieces = _pieces("stack", arrays, dtype)
    if len(shapes := dict.fromkeys(piece.shape for piece in pieces)) > 1:
        raise ValueError(
            f"np.stack: the arrays must have one shape, but are {' and '.join(map(str, shapes))}"
        )
    return composed.concatenate([expand_dims(piece, axis) for piece in pieces], axis)


def _stacked(name: str, shaped: Callable[[View], View], axis: int, tup: Any, *, dtype: Any = None) -> View:
    pieces = list(map(shaped, _pieces(name, tup, dtype)))
    return composed.concatenate(pieces, min(axis, pieces[0].ndim - 1))


for _name, _shaped, _axis in (
    ("vstack", partial(_at_least, np.atleast_2d), 0),
    ("hstack", partial(_at_least, np.atleast_1d), 1),
    ("dstack", partial(_at_least, np.atleast_3d), 2),
    ("column_stack", lambda x: x if x.ndim > 1 else x.reshape(x.size, 1), 1),
):
    implements(_name)(partial(_stacked, _name, _shaped, _axis))

implements("append")(lambda arr, values, axis=None: concatenate([arr, values], axis))


@implements("pad")
def pad(array: View, pad_width: Any, mode: str = "constant", *, constant_values: Any = None) -> View:
    require("pad", "mode", mode, *composed.joining.PAD_MODES)
    widths = _pairs("pad_width", pad_width, array.ndim)
    if not all(isinstance(width, int) and width >= 0 for pair in widths for width in pair):
        raise ValueError(f"np.pad: pad_width is {pad_width}, but must be integers, none negative")
    if constant_values is None:
        return composed.pad(array, widths, mode)
    if mode != "constant":
        raise ValueError(f"np.pad: mode is {mode!r}, which does not take constant_values")
    if isinstance(constant_values, View) and not constant_values.ndim:
        return composed.pad(array, widths, mode, composed.as_type(constant_values, array.dtype))
    return composed.pad(array, widths, mode, _pairs("constant_values", constant_values, array.ndim))


def _pairs(argument: str, given: Any, rank: int) -> Any:
    try:
        return np.broadcast_to(np.asarray(given), (rank, 2)).tolist()
    except ValueError:
        raise ValueError(f"np.pad: {argument} is {given}, but must broadcast to {(rank, 2)}") from None


@implements("roll")
def roll(a: View, shift: Any, axis: Any = None) -> View:
    x, axis = (a.reshape(a.size), 0) if axis is None else (a, axis)
    shifts = [0] * x.ndim
    for by, each in np.broadcast(
        as_integers("np.roll", "shift", shift), as_integers("np.roll", "axis", axis)
    ):
        shifts[as_axes("np.roll", each, x.shape)[0]] += int(by)
    result = a.program.buffer(x.shape, x.dtype)
    for blocks in itertools.product(*map(_rolled, shifts, x.shape)):
        result[tuple(target for _, target in blocks)] = x[tuple(source for source, _ in blocks)]
    return result.reshape(a.shape)


def _rolled(shift: int, size: int) -> list[tuple[slice, slice]]:
    """Each part of an axis, and where it goes."""
    shift %= max(size, 1)
    return [(slice(size - shift), slice(shift, None)), (slice(size - shift, None), slice(shift))][
        : 1 + bool(shift)
    ]


def _repeated(x: View, before: Sequence[int], after: Sequence[int]) -> View:
    """Each axis is repeated as a whole `before` times, and each of its elements `after` times."""
    sides = list(zip(before, x.shape, after, strict=True))
    if min((*before, *after), default=0) < 0:
        raise ValueError(f"{x} cannot be repeated a negative number of times")
    axes = [(size if at == 1 else 1, size) for side in sides for at, size in enumerate(side) if size != 1]
    tiles = composed.broadcast_to(x.reshape([own for own, _ in axes]), tuple(size for _, size in axes))
    return copied(tiles, x).reshape([first * size * last for first, size, last in sides])


@implements("tile")
def tile(A: View, reps: Any) -> View:
    counts = as_integers("np.tile", "reps", reps)
    x = A[(None,) * (len(counts) - A.ndim)]
    return _repeated(x, (1,) * (x.ndim - len(counts)) + counts, (1,) * x.ndim)


@implements("repeat")
def repeat(a: View, repeats: Any, axis: Any = None) -> View:
    x, axis = one_axis("repeat", a, axis)
    if np.ndim(repeats):
        return composed.take(x, (*[slice(None)] * axis, np.repeat(np.arange(x.shape[axis]), repeats)))
    ones = (1,) * x.ndim
    return _repeated(x, ones, with_size(ones, axis, as_integer("np.repeat", "repeats", repeats)))


@implements("meshgrid")
def meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False) -> tuple[View, ...]:
    require("meshgrid", "indexing", indexing, "xy", "ij")
    beside = first_view("np.meshgrid", xi)
    lines = [as_view("np.meshgrid", beside, x, dtype_of("np.meshgrid", x)) for x in xi]
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and xi[1:] else range(len(xi))
    lines = [x.reshape(with_size((1,) * len(xi), axis, x.size)) for x, axis in zip(lines, axes, strict=True)]
    shape = np.broadcast_shapes(*(x.shape for x in lines))
    return tuple(copied(x if sparse else composed.broadcast_to(x, shape), x) for x in lines)
