"""Ops that take rows by their indices. One that is out of range stops the run before the op writes."""

from typing import Any

import numpy as np

from pykernels._internal import native
from scheduler.ir import Backward, Call, Command, Op, Result, View
from scheduler.ir.fields import COUNT, INTEGER, or_null
from scheduler.ir.geometry import as_integers
from scheduler.ir.op import Algebra, Bounds, Epilogue, Flow, Picking, Precision, Signature, register
from scheduler.ir.regions import known_values
from scheduler.ops.bounds import checked_now
from scheduler.ops.checks import elements_touched, shared_dtype


def _rows_of(table: View, command: Command) -> Bounds:
    return Bounds(len(table), padding_index=command.attributes["padding_index"])


def _take_result(call: Call) -> Result:
    a, indices = call.inputs
    shared_dtype("take_rows", [indices], "i")
    if not a.shape:
        raise ValueError(f"take_rows: {a} is 0-d, so it has no rows")
    return as_integers("take_rows", "the result", (*indices.shape, *a.shape[1:])), a.dtype


def _take_reference(command: Command, a: Any, indices: Any) -> Any:
    real = indices != command.attributes["padding_index"]
    result = np.zeros(command.out.shape, a.dtype)
    result[real] = a[indices[real]]
    return result


def _take_simplified(command: Command) -> Command | None:
    """Evenly spaced rows are a slice."""
    a, given = command.inputs
    checked, known = checked_now(command), known_values(given)
    if (
        checked is None
        or known is None
        or not known.size
        or np.any(known == command.attributes["padding_index"])
    ):
        return checked
    indices = known.ravel()
    first, step = int(indices[0]), int(indices[1] - indices[0]) if indices.size > 1 else 1
    if np.any(np.diff(indices) != step):
        return checked
    rows = a[first::step][: indices.size].reshape(command.out.shape) if step else a[first]
    return command.replacement("copy", (rows,), command.out, {"alpha": 1})


def _take_gradient(b: Backward) -> View:
    return b.emit(
        "take_rows_backward", b.dy, b.input(1), rows=len(b.command.inputs[0]), **b.command.attributes
    )


def _add_back_result(call: Call) -> Result:
    dy, indices = call.inputs
    shared_dtype(call.op, [indices], "i")
    if dy.shape[: indices.ndim] != indices.shape:
        raise ValueError(f"{call.op}: dy is {dy.shape}, but must start with the indices' {indices.shape}")
    return (call.attributes["rows"], *dy.shape[indices.ndim :]), shared_dtype(call.op, [dy], "f")


def _add_back_reference(command: Command, dy: Any, indices: Any) -> Any:
    real = indices != command.attributes["padding_index"]
    result = np.zeros(command.out.shape, dy.dtype)
    np.add.at(result, indices[real], dy[real])
    return result


register(
    Op(
        "take_rows",
        Signature([2], {"padding_index": or_null(INTEGER)}),
        _take_result,
        _take_reference,
        lambda c: native.take_rows(False, c.attributes["padding_index"]),
        lambda b: [lambda: _take_gradient(b), None],
        lambda c: c.out.size,
        flow=Flow(can_stop=True, bounds=lambda c: _rows_of(c.inputs[0], c)),
        algebra=Algebra(simplified=_take_simplified),
        precision=Precision("either"),
        # A pass makes the sum part of the gradient's kernel, which then touches only the rows taken.
        picking=Picking(add_back=lambda b, total: b.p.add(total, _take_gradient(b), out=total)),
    ),
    Op(
        "take_rows_backward",
        Signature([2], {"padding_index": or_null(INTEGER), "rows": COUNT}),
        _add_back_result,
        _add_back_reference,
        lambda c: native.take_rows(True, c.attributes["padding_index"], c.beta.real),
        lambda b: [lambda: b.p.take_rows(b.dy, b.input(1), b.command.attributes["padding_index"]), None],
        elements_touched,
        flow=Flow(can_stop=True, bounds=lambda c: _rows_of(c.out, c)),
        algebra=Algebra(simplified=checked_now),
        epilogue=Epilogue(beta_kinds="f", takes_alpha=False),  # Only passes give it a beta.
    ),
)
