"""Sparse products: with the matrix's own values, with others on its pattern, and the gradient in those."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykernels import SparseMatrix
from pykernels._internal import native, pattern_operation, rows_of, spmv_operation
from scheduler.ir import Backward, Command, Op, Partials, View
from scheduler.ir.fields import COUNT, NUMBER
from scheduler.ir.op import Signature, register
from scheduler.ops.products import Attributes, product_row

_FIELDS = {"alpha": NUMBER, "beta": NUMBER, "matrix": COUNT}  # A file numbers its matrices.


def _entries(matrix: SparseMatrix) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The row, the column and the value of each."""
    data, columns, starts = rows_of(matrix).arrays()
    return np.repeat(np.arange(matrix.shape[0]), np.diff(starts)), columns, data


def _product(command: Command, x: Any, values: Any = None) -> Any:
    rows, columns, own = _entries(command.attributes["matrix"])
    result = np.zeros(command.out.shape, x.dtype)
    np.add.at(result, rows, ((own if values is None else values) * x[columns].T).T)
    return result


def _values_gradient(command: Command, dy: Any, x: Any) -> Any:
    rows, columns, _ = _entries(command.attributes["matrix"])
    return (dy[rows] * x[columns]).sum(axis=tuple(range(1, x.ndim)))


def _partials(b: Backward, dz: View) -> Partials:
    return [lambda: b.p.spmv(b.command.attributes["matrix"].T, dz, alpha=b.command.alpha)]


def _times_transpose(b: Backward, x: View, values: View) -> View:
    """The transpose has the entries by column, and those of one column in their first order."""
    matrix = b.command.attributes["matrix"]
    columns = rows_of(matrix).arrays()[1]
    order = b.p.constant(np.argsort(columns, kind="stable").astype(columns.dtype))
    moved = b.emit("gather", values, order, axis=0, wraps=False)
    return b.p.spmv(matrix.T, x, values=moved, alpha=b.command.alpha)


def _partials_with_values(b: Backward, dz: View) -> Partials:
    options = {"matrix": b.command.attributes["matrix"], "alpha": b.command.alpha, "beta": 0}
    return [
        lambda: _times_transpose(b, dz, b.input(1)),
        lambda: b.emit("spmv_values_backward", dz, b.input(0), **options),
    ]


def _partials_of_gradient(b: Backward, dz: View) -> Partials:
    return [
        lambda: b.p.spmv(b.command.attributes["matrix"], b.input(1), values=dz, alpha=b.command.alpha),
        lambda: _times_transpose(b, b.input(0), dz),
    ]


def _sparse_row(
    name: str,
    operands: int,
    operation: Callable[..., native.Operation],
    product: Callable[..., Any],
    partials: Callable[[Backward, View], Partials],
    takes_dot: bool = True,
) -> Op:
    def bound(given: Attributes) -> native.Operation:
        return operation(given["matrix"], given["alpha"], given["beta"])

    def cost(command: Command) -> int:
        return int(2 * command.attributes["matrix"].nnz * math.prod(command.inputs[0].shape[1:]))

    row = product_row(
        name, Signature([operands], _FIELDS), bound, product, partials, cost, operands, is_dense=False
    )
    return replace(
        row,
        operands=replace(row.operands, reads_only_pattern=operands > 1),
        epilogue=replace(row.epilogue, takes_dot=takes_dot),
    )


register(
    _sparse_row("spmv", 1, spmv_operation, _product, _partials),
    _sparse_row("spmv_values", 2, pattern_operation, _product, _partials_with_values),
    _sparse_row(
        "spmv_values_backward",
        2,
        partial(pattern_operation, gradient=True),
        _values_gradient,
        _partials_of_gradient,
        takes_dot=False,
    ),
)
