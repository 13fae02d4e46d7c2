"""The ops behind `view[loop.index]`. A table has a leading axis for each loop, as long as that has rounds.

`write_round` takes the table as an input too, so that passes see an ordinary update in place.

The gradient of a loop adds two more: `tape` declares a table for saved values, and `count_down` gives the
rounds from last to first.
"""

from typing import Any

import numpy as np

from pykernels._internal import native
from scheduler.ir import Backward, Call, Command, Op, Partials, Result, View
from scheduler.ir.backward import zeros_like
from scheduler.ir.fields import COUNT
from scheduler.ir.op import Flow, Operands, Picking, Signature, register
from scheduler.ir.regions import is_same
from scheduler.ops.checks import made_by_compile, shared_dtype


def _read_result(call: Call) -> Result:
    table, *counts = call.inputs
    return table.shape[len(counts) :], table.dtype


def _write_result(call: Call) -> Result:
    table, part, *counts = call.inputs
    if part.shape != table.shape[len(counts) :] or call.out is None or not is_same(call.out, table):
        raise ValueError(f"{call.op}: {part} is {part.shape}, but must be one round of out, the first input")
    return table.shape, shared_dtype(call.op, [table, part], "bqifc")


def _write_reference(command: Command, table: Any, part: Any, *counts: Any) -> Any:
    table = table.copy()
    table[counts] = part
    return table


def _counts(b: Backward) -> list[View]:
    return [b.recall(count, False) for count in b.command.counts]


def _with_round(b: Backward, table: View, part: View) -> View:
    return b.emit("write_round", table, part, *_counts(b), out=table)


def _read_gradient(b: Backward) -> Partials:
    table, *counts = b.command.inputs
    return [lambda: _with_round(b, zeros_like(b.p, table), b.dy), *[None] * len(counts)]


def _write_gradient(b: Backward) -> Partials:
    _, part, *counts = b.command.inputs
    return [
        lambda: _with_round(b, b.p.copy(b.dy), zeros_like(b.p, part)),
        lambda: b.emit("read_round", b.dy, *_counts(b)),
        *[None] * len(counts),
    ]


def _add_back(b: Backward, total: View) -> View:
    return _with_round(b, total, b.emit("read_round", total, *_counts(b)) + b.dy)


def _take_back(b: Backward) -> View:
    part = b.emit("read_round", b.dy, *_counts(b))
    _with_round(b, b.dy, zeros_like(b.p, part))
    return part


def _tape_result(call: Call) -> Result:
    if call.out is None or call.out.steps or call.out.buffer.role != "temporary":
        raise ValueError(f"{call.op}: out must be a whole temporary")
    return call.out.shape, call.out.dtype


def _count_down_result(call: Call) -> Result:
    if any(view.shape or view.dtype != np.int64 for view in call.inputs) or call.attributes["rounds"] < 1:
        raise ValueError(f"{call.op}: it takes two 0-d int64 counts, and at least one round")
    return (), np.dtype(np.int64)


def _count_down_kernel(command: Command) -> native.Operation:
    """Whatever it is given, the result is a row of a table with `rounds` rows."""
    left = [("load", 1), ("load", 0), ("sub", 0), ("constant", 1), ("sub", 0)]
    last = command.attributes["rounds"] - 1
    return native.map(
        command.out.dtype, [*left, ("constant", last), ("minimum", 0), ("constant", 0), ("maximum", 0)]
    )


def _at_counts(command: Command) -> str:
    return f"[{', '.join(map(str, command.counts))}]"


register(
    Op(
        "read_round",
        Signature(range(2, 2**63)),
        _read_result,
        lambda c, table, *counts: table[counts],
        lambda c: native.round_copy(False),
        _read_gradient,
        lambda c: c.out.size,
        flow=Flow(counts_at=1),
        picking=Picking(add_back=_add_back),
        formula=lambda c: f"{c.inputs[0]}{_at_counts(c)}",
    ),
    Op(
        "write_round",
        Signature(range(3, 2**63)),
        _write_result,
        _write_reference,
        lambda c: native.round_copy(True),
        _write_gradient,
        lambda c: c.inputs[1].size,
        flow=Flow(counts_at=2),
        picking=Picking(take_back=_take_back),
        operands=Operands(in_place=slice(1), takes_any_strides=True),
        formula=lambda c: f"{c.inputs[0]} with {c.inputs[1]} at {_at_counts(c)}",
    ),
    # Stands for the first write of a table that loops fill, and does nothing. `check` adds it.
    Op("reserve", None, made_by_compile, None, lambda c: native.reserve(), None, lambda c: 0),
    # The same, in a program. A backward loop reads only the rows that the forward loop reached.
    Op(
        "tape",
        Signature([0]),
        _tape_result,
        lambda c: 0,
        lambda c: native.reserve(),
        None,
        lambda c: 0,
        flow=Flow(is_tape=True),
    ),
    Op(
        "count_down",
        Signature([2], {"rounds": COUNT}),
        _count_down_result,
        lambda c, count, total: np.clip(total - 1 - count, 0, c.attributes["rounds"] - 1),
        _count_down_kernel,
        None,
        lambda c: 1,
        flow=Flow(counts_down=True),
    ),
)
