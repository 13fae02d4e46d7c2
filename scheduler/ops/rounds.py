"""The ops behind `view[loop.index]`. A table has a leading axis for each loop, as long as that has rounds.

`write_round` takes the table as an input too, so that passes see an ordinary update in place.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pykernels import _native
from scheduler.ops.row import Call, Op, Partials, Result, made_by_compile, shared_dtype
from scheduler.regions import is_same
from scheduler.views import View

if TYPE_CHECKING:
    from scheduler.autodiff.backward import Backward
    from scheduler.commands import Command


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


def _zeros_like(b: Backward, view: View) -> View:
    return b.p.fill(b.p.buffer(view.shape, view.dtype), 0)


def _read_gradient(b: Backward) -> Partials:
    table, *counts = b.command.inputs
    return [lambda: _with_round(b, _zeros_like(b, table), b.dy), *[None] * len(counts)]


def _write_gradient(b: Backward) -> Partials:
    _, part, *counts = b.command.inputs
    return [
        lambda: _with_round(b, b.p.copy(b.dy), _zeros_like(b, part)),
        lambda: b.emit("read_round", b.dy, *counts),
        *[None] * len(counts),
    ]


def _at_counts(command: Command) -> str:
    return f"[{', '.join(map(str, command.counts))}]"


ROWS = [
    Op(
        "read_round",
        _read_result,
        lambda c, table, *counts: table[counts],
        lambda c: _native.round_copy(False),
        _read_gradient,
        lambda c: c.out.size,
        counts_at=1,
        formula=lambda c: f"{c.inputs[0]}{_at_counts(c)}",
    ),
    Op(
        "write_round",
        _write_result,
        _write_reference,
        lambda c: _native.round_copy(True),
        _write_gradient,
        lambda c: c.inputs[1].size,
        in_place=slice(1),
        counts_at=2,
        takes_any_strides=True,
        formula=lambda c: f"{c.inputs[0]} with {c.inputs[1]} at {_at_counts(c)}",
    ),
    # Stands for the first write of a table that loops fill, and does nothing. `check` adds it.
    Op("reserve", made_by_compile, None, lambda c: _native.reserve(), None, lambda c: 0),
]
