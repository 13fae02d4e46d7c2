"""Running sums and products along one axis."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pykernels._internal import kind_of, native, wide_type
from scheduler.ir import Backward, Call, Command, Op, Result, View, as_type, emit
from scheduler.ir.backward import zeros_like
from scheduler.ir.op import Operands, Signature, register
from scheduler.ops.axes import AXIS, axis_of, flipped
from scheduler.ops.checks import elements_touched, shared_dtype


def _scan(name: str, ufunc: np.ufunc, gradient: Callable[[Backward], View]) -> Op:
    def result(call: Call) -> Result:
        axis_of(call)
        return call.inputs[0].shape, shared_dtype(name, call.inputs, "ifc")

    def reference(command: Command, x: Any) -> Any:
        working = {"f": np.float64, "c": np.complex128}.get(kind_of(x.dtype), x.dtype)
        return ufunc.accumulate(x.astype(working), axis_of(command), working)

    return Op(
        name,
        Signature([1], {"axis": AXIS}),
        result,
        reference,
        lambda c: native.scan(axis_of(c), ufunc is np.multiply),
        lambda b: [lambda: gradient(b)],
        elements_touched,
        operands=Operands(in_place=slice(None)),
    )


def _sums_from_end(b: Backward, view: View) -> View:
    axis, sums = axis_of(b.command), b.p.buffer(view.shape, view.dtype)
    b.emit("cumsum", flipped(view, axis), out=flipped(sums, axis), axis=axis)
    return sums


def _cumprod_gradient(b: Backward) -> View:
    """Each later result is divided by the element. For a 0 they are made again without it.

    Past the first 0 the gradient is 0, and past the second so is its own.
    """
    axis = axis_of(b.command)
    x, dy = (as_type(view, wide_type(b.dy.dtype)) for view in (b.input(0), b.dy))
    y = b.output() if x.dtype == b.dy.dtype else b.emit("cumprod", x, axis=axis)
    is_zero = b.emit("equal", x, zeros_like(b.p, x))
    zeros_so_far = is_zero * b.emit("cumsum", is_zero, axis=axis)
    gradient = _sums_from_end(b, dy * y) / (x + is_zero)
    for number in (1, 2):
        is_this_zero = emit("eq", zeros_so_far, number)
        without = b.emit("cumprod", b.p.where(is_this_zero, 1, x), axis=axis)
        gradient = b.p.where(is_this_zero, _sums_from_end(b, dy * without), gradient)
    return as_type(gradient, b.dy.dtype)


register(
    _scan("cumsum", np.add, lambda b: _sums_from_end(b, b.dy)),
    _scan("cumprod", np.multiply, _cumprod_gradient),
)
