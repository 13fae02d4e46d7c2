"""Gather and scatter along one axis. An index that is out of range stops the run before the op writes."""

from math import prod
from typing import Any

import numpy as np

from pykernels._internal import kind_of, native, wide_type
from scheduler.ir import Backward, Call, Command, Op, Partials, Result, View, as_type
from scheduler.ir.backward import zeros_like
from scheduler.ir.fields import FLAG, one_of
from scheduler.ir.geometry import Shape, broadcasts
from scheduler.ir.op import Algebra, Bounds, Flow, Operands, Picking, Precision, Signature, register
from scheduler.ops.axes import AXIS, across_axis, axis_of, resized
from scheduler.ops.bounds import checked_now
from scheduler.ops.checks import shared_dtype

_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "max": np.maximum, "min": np.minimum, "mul": np.multiply}
_KINDS = {"assign": "bqifc", "add": "ifc", "max": "if", "min": "if", "mul": "ifc"}
_COMBINES = tuple(_KINDS)


def _indexed_shape(call: Call | Command) -> Shape:
    """That of what the indices pick: x's, with their own size on the axis."""
    (x, indices), axis = call.inputs[:2], axis_of(call)
    shared_dtype(call.op, [indices], "i")
    shape = resized(x.shape, axis, indices.shape[axis]) if indices.ndim == x.ndim else None
    if shape is None or not broadcasts(indices.shape, shape):
        raise ValueError(
            f"{call.op}: {x} is {x.shape} and the indices are {indices.shape}, but they need as many axes, "
            f"and on each but axis {axis} the indices must have the same size, or 1"
        )
    return shape


def _scatter_result(call: Call) -> Result:
    x, _, values = call.inputs
    shape, combine = _indexed_shape(call), call.attributes["combine"]
    if combine not in _COMBINES:
        raise ValueError(f"scatter: combine is {combine!r}, but must be one of {_COMBINES}")
    if not broadcasts(values.shape, shape):
        raise ValueError(f"scatter: the values are {values.shape}, but the indices pick {shape} of {x}")
    return x.shape, shared_dtype("scatter", [x, values], _KINDS[combine])


def _places(command: Command, indices: Any) -> tuple[Any, ...]:
    """As an index for NumPy."""
    places = list(np.indices(_indexed_shape(command), sparse=True))
    places[axis_of(command)] = indices
    return tuple(np.broadcast_arrays(*places))


def _scatter_reference(command: Command, x: Any, indices: Any, values: Any) -> Any:
    working = wide_type(x.dtype) if kind_of(x.dtype) == "f" else x.dtype
    result, places = x.astype(working), _places(command, indices)
    values = np.broadcast_to(values.astype(working), places[0].shape)
    if ufunc := _UFUNCS.get(command.attributes["combine"]):
        ufunc.at(result, places, values)
    else:
        result[tuple(place.ravel() for place in places)] = values.ravel()  # Flat, so that the last wins.
    return result


def _bounds(command: Command) -> Bounds:
    return Bounds(command.inputs[0].shape[axis_of(command)], command.attributes["wraps"])


def _gathered(b: Backward, view: View) -> View:
    given = b.command.attributes
    return b.emit("gather", view, b.input(1), axis=given["axis"], wraps=given["wraps"])


def _scattered(b: Backward, view: View, values: View, combine: str, out: View | None = None) -> View:
    return b.emit(
        "scatter", view, b.input(1), values, out=out, **{**b.command.attributes, "combine": combine}
    )


def _scatter_gradient(b: Backward) -> Partials:
    """As in PyTorch, a value gets its place's gradient even if a later assignment replaced it."""
    combine = b.command.attributes["combine"]
    if combine in ("max", "min"):
        return _extreme_gradient(b)
    if combine == "mul":
        return [lambda: _scattered(b, b.dy, b.input(2), "mul"), None, lambda: _factor_gradient(b)]

    def for_x() -> View:
        if combine == "add":
            return b.dy
        return _scattered(b, b.dy, b.p.fill(b.p.buffer((), b.dy.dtype), 0), "assign")

    return [for_x, None, lambda: _gathered(b, b.dy)]


def _take_back(b: Backward) -> View | None:
    combine = b.command.attributes["combine"]
    if combine not in ("assign", "add"):
        return None
    part = _gathered(b, b.dy)
    if combine == "assign":
        _scattered(b, b.dy, b.p.fill(b.p.buffer((), b.dy.dtype), 0), "assign", out=b.dy)
    return part


def _extreme_gradient(b: Backward) -> Partials:
    """Those that tie share it equally."""
    x_wins = b.emit("equal", b.input(0), b.output())
    value_wins = b.emit("equal", b.input(2), _gathered(b, b.output()))
    share = b.dy / _scattered(b, x_wins, value_wins, "add")
    return [lambda: x_wins * share, None, lambda: value_wins * _gathered(b, share)]


def _factor_gradient(b: Backward) -> View:
    """The product of a place's other factors is that of all with zeros left out, unless one of them is 0."""
    x, values, dy = (as_type(view, wide_type(b.dy.dtype)) for view in (b.input(0), b.input(2), b.dy))
    is_zero = b.emit("equal", values, zeros_like(b.p, values))
    nonzero = values + is_zero
    zeros = _gathered(b, _scattered(b, zeros_like(b.p, x), is_zero, "add"))
    others = _gathered(b, dy * _scattered(b, x, nonzero, "mul")) / nonzero
    return as_type(b.p.where(b.p.cast(zeros - is_zero, "bool"), 0, others), b.dy.dtype)


register(
    Op(
        "gather",
        Signature([2], {"axis": AXIS, "wraps": FLAG}),
        lambda call: (_indexed_shape(call), call.inputs[0].dtype),
        lambda c, x, indices: x[_places(c, indices)],
        lambda c: native.gather(axis_of(c), c.attributes["wraps"]),
        lambda b: [lambda: _scattered(b, zeros_like(b.p, b.command.inputs[0]), b.dy, "add"), None],
        lambda c: c.out.size,
        flow=Flow(can_stop=True, bounds=_bounds),
        operands=Operands(lie_as_out=(0,)),
        algebra=Algebra(simplified=checked_now, subscripts=across_axis),
        precision=Precision("either"),
        picking=Picking(add_back=lambda b, total: _scattered(b, total, b.dy, "add", out=total)),
    ),
    Op(
        "scatter",
        Signature([3], {"axis": AXIS, "wraps": FLAG, "combine": one_of("way to combine", _COMBINES)}),
        _scatter_result,
        _scatter_reference,
        lambda c: native.scatter(axis_of(c), c.attributes["wraps"], c.attributes["combine"]),
        _scatter_gradient,
        lambda c: prod(_indexed_shape(c)),
        flow=Flow(can_stop=True, bounds=_bounds),
        operands=Operands(in_place=slice(1), lie_as_out=(0, 2)),
        algebra=Algebra(simplified=checked_now, subscripts=across_axis),
        precision=Precision("either", needs_exact_inputs=True),
        picking=Picking(take_back=_take_back),
    ),
)
