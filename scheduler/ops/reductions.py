"""Ops that fold axes. A reduction's command keeps each folded axis, with size 1."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from pykernels._internal import native
from scheduler.ir import Backward, Call, Op, Partials, Result, View
from scheduler.ir.fields import COUNTS
from scheduler.ir.geometry import as_axes
from scheduler.ir.op import Epilogue, Operands, Signature, register
from scheduler.ops.checks import elements_touched, shared_dtype


def _reduction(name: str, kinds: str, fold: Callable[..., Any], gradient: Callable[[Backward], View]) -> Op:
    def result(call: Call) -> Result:
        (a,), axes = call.inputs, call.attributes["axis"]
        axes = as_axes(name, axes, a.shape)
        if name == "max" and any(a.shape[axis] == 0 for axis in axes):
            raise ValueError(f"max: {a} is {a.shape}, and an empty axis has no largest element")
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(a.shape))
        return shape, shared_dtype(name, [a], kinds)

    return Op(
        name,
        Signature([1], {"axis": COUNTS}),
        result,
        lambda c, a: fold(a, axis=c.attributes["axis"], keepdims=True),
        lambda c: native.reduce(name, c.alpha.real, c.beta.real),
        lambda b: [lambda: gradient(b)],
        elements_touched,
        operands=Operands(reads_narrow=True),
        epilogue=Epilogue(beta_kinds="" if name == "max" else "f"),  # Only passes give it a beta.
    )


def _mean(a: Any, axis: tuple[int, ...], keepdims: Any) -> Any:
    return np.sum(a, axis=axis, keepdims=keepdims) / prod(a.shape[each] for each in axis)


def _spread(b: Backward, alpha: float) -> View:
    a = b.command.inputs[0]
    return b.p.copy(b.dy, alpha=alpha, out=b.p.buffer(a.shape, a.dtype))


def _mean_gradient(b: Backward) -> View:
    return _spread(b, b.dy.size / max(b.command.inputs[0].size, 1))


def _max_gradient(b: Backward) -> View:
    """Elements that tie share it equally."""
    is_largest = b.emit("equal", b.input(0), b.output())
    return is_largest * (b.dy / b.p.sum(is_largest, b.command.attributes["axis"], keepdims=True))


def _softmax_result(call: Call) -> Result:
    first, last = call.inputs[0], call.inputs[-1]
    if not first.shape:
        raise ValueError(f"{call.op}: {first} is 0-d, but needs an axis to normalise")
    if first.shape != last.shape:
        raise ValueError(f"{call.op}: dy is {first.shape} but y is {last.shape}; they must match")
    return first.shape, shared_dtype(call.op, call.inputs, "f")


def log_softmax(x: Any) -> Any:
    shifted = x - x.max(axis=-1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _log_softmax_backward_gradient(b: Backward) -> Partials:
    weighted = b.dy * b.p.exp(b.input(1))
    return [
        lambda: b.dy - b.p.sum(weighted, -1, keepdims=True),
        lambda: -weighted * b.p.sum(b.input(0), -1, keepdims=True),
    ]


register(
    _reduction("sum", "ifc", np.sum, lambda b: _spread(b, 1)),
    _reduction("mean", "fc", _mean, _mean_gradient),
    _reduction("max", "if", np.max, _max_gradient),
    Op(
        "log_softmax",
        Signature([1]),
        _softmax_result,
        lambda c, x: log_softmax(x),
        lambda c: native.softmax(c.op),
        lambda b: [lambda: b.p.log_softmax_backward(b.dy, b.output())],
        elements_touched,
        operands=Operands(in_place=slice(None)),
    ),
    Op(
        "log_softmax_backward",
        Signature([2]),
        _softmax_result,
        lambda c, dy, y: dy - np.exp(y) * dy.sum(axis=-1, keepdims=True),
        lambda c: native.softmax(c.op),
        _log_softmax_backward_gradient,
        elements_touched,
        operands=Operands(in_place=slice(None)),
    ),
)
