"""The ops behind `view[loop.index]`. A table has a leading axis for each loop, as long as that has rounds.

`write_round` takes the table as an input too, so that passes see an ordinary update in place.
"""

from typing import Any

from pykernels._internal import native
from scheduler.ir import Backward, Call, Command, Op, Partials, Result, View
from scheduler.ir.backward import zeros_like
from scheduler.ir.op import Flow, Operands, Signature, register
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


def _with_round(b: Backward, table: View, part: View) -> View:
    return b.emit("write_round", table, part, *b.command.counts, out=table)


def _read_gradient(b: Backward) -> Partials:
    table, *counts = b.command.inputs
    return [lambda: _with_round(b, zeros_like(b.p, table), b.dy), *[None] * len(counts)]


def _write_gradient(b: Backward) -> Partials:
    _, part, *counts = b.command.inputs
    return [
        lambda: _with_round(b, b.p.copy(b.dy), zeros_like(b.p, part)),
        lambda: b.emit("read_round", b.dy, *counts),
        *[None] * len(counts),
    ]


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
        operands=Operands(in_place=slice(1), takes_any_strides=True),
        formula=lambda c: f"{c.inputs[0]} with {c.inputs[1]} at {_at_counts(c)}",
    ),
    # Stands for the first write of a table that loops fill, and does nothing. `check` adds it.
    Op("reserve", None, made_by_compile, None, lambda c: native.reserve(), None, lambda c: 0),
)
