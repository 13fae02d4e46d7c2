"""Dense matrix products."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from pykernels._internal import native
from scheduler.ir import Backward, Call, Command, Op, Partials, Result, View
from scheduler.ir.op import Precision, Signature, Subscripts, Total, register
from scheduler.ops.axes import aligned
from scheduler.ops.products import (
    ACTIVATION,
    PRODUCT_FIELDS,
    Attributes,
    product_row,
    with_bias_along,
    with_quantized_row,
)


def _matmul(attributes: Attributes) -> native.Operation:
    alpha, beta, tf32 = attributes["alpha"], attributes["beta"], attributes["tf32"]
    return native.matmul(alpha, beta, attributes.get("activation"), attributes.get("out_dtype"), tf32)


def _matrix_product(command: Command, a: Any, b: Any) -> Any:
    return a @ b


def flipped(matrix: View) -> View:
    return matrix.transpose(*range(matrix.ndim - 2), -1, -2)


def _as_rows(matrices: View) -> View:
    return matrices.reshape(math.prod(matrices.shape[:-1]), matrices.shape[-1])


def _matmul_partials(b: Backward, dz: View) -> Partials:
    a, w = b.command.inputs[:2]
    a_shape, w_shape = a.shape if a.ndim > 1 else (1, *a.shape), w.shape if w.ndim > 1 else (*w.shape, 1)
    dz = dz.reshape(*np.broadcast_shapes(a_shape[:-2], w_shape[:-2]), a_shape[-2], w_shape[-1])
    options = {key: b.command.attributes[key] for key in ("alpha", "tf32")}

    def product_like(operand: View, left: View, right: View) -> View:
        """Stored as `operand` is, so that an update runs along both."""
        strides = operand.placement.strides[-2:] if operand.placement else ()
        if len(strides) == 2 and 0 < abs(strides[0]) < abs(strides[1]):
            return flipped(b.p.matmul(flipped(right), flipped(left), **options))
        return b.p.matmul(left, right, **options)

    def for_a() -> View:
        return b.summed_to(product_like(a, dz, flipped(b.input(1).reshape(w_shape))), a_shape).reshape(
            a.shape
        )

    def for_w() -> View:
        left, right = b.input(0).reshape(a_shape), dz
        if len(w_shape) == 2:  # One product over all batches needs no sum afterwards.
            left, right = _as_rows(left), _as_rows(right)
        return b.summed_to(product_like(w, flipped(left), right), w_shape).reshape(w.shape)

    return [for_a, for_w]


def _matmul_with_bias(command: Command, term: View) -> Command | None:
    """A bias runs along b's columns, so a matrix times a vector is turned round."""
    a, b = command.inputs
    if b.ndim > 1:
        return with_bias_along(command, term, -1)
    return with_bias_along(command.on((b, flipped(a)), command.out), term, -1) if a.ndim > 1 else None


def _matmul_subscripts(command: Command) -> Subscripts:
    """Any inputs after the second run along the columns."""
    if min(view.ndim for view in command.inputs[:2]) < 2:
        return ()
    a, b, *vectors, out = (list(names[:-2]) for names in aligned(command))
    return [[*a, "m", "k"], [*b, "k", "n"], *["n"] * len(vectors), [*out, "m", "n"]]


def _matmul_cost(command: Command) -> int:
    return 2 * command.out.size * command.inputs[0].shape[-1]


def _dot_total(command: Command) -> Total | None:
    """An alpha of 0 would skip the reads."""
    is_plain = not command.beta and command.alpha and not command.attributes.get("activation")
    is_dot = [view.ndim for view in command.inputs] == [1, 1] and command.packed_from is None
    return Total(command.inputs, command.alpha.real) if is_plain and is_dot else None


def _dot_row() -> Op:
    signature = Signature([2], PRODUCT_FIELDS)
    matmul = product_row(
        "dot", signature, _matmul, _matrix_product, _matmul_partials, _matmul_cost, total=_dot_total
    )

    def result(call: Call) -> Result | list[Result]:
        a, b = call.inputs
        if a.ndim != 1 or a.shape != b.shape:
            raise ValueError(
                f"dot: a is {a.shape} and b is {b.shape}, but they must be vectors of one length"
            )
        return matmul.result(call)

    return replace(matmul, result=result, precision=Precision("wide"))


register(
    *with_quantized_row(
        product_row(
            "matmul",
            Signature([2, 3], PRODUCT_FIELDS | ACTIVATION),
            _matmul,
            _matrix_product,
            _matmul_partials,
            _matmul_cost,
            with_bias=_matmul_with_bias,
            subscripts=_matmul_subscripts,
            computes="matrix_product",
            total=_dot_total,
        ),
        _matmul,
        _matrix_product,
    ),
    _dot_row(),
)
