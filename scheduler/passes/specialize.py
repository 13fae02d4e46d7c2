"""Generates code for a small sparse matrix that a loop multiplies by, where `specialize="auto"` allows it."""

from collections.abc import Iterator

from pykernels._internal import options_of
from scheduler.analysis import Timeline
from scheduler.ir import Record
from scheduler.ops.loops import rounds_by_scope
from scheduler.passes.context import Context

_FEWEST_ROUNDS = 1000  # Compiling takes as long as some hundred thousand products, so it must be run often.


def specialize(timeline: Timeline, context: Context) -> Iterator[Record]:
    rounds, specialized = rounds_by_scope(timeline.listing().commands), context.device.specialized
    for at in timeline.positions():
        command = timeline[at]
        matrix = command.attributes.get("matrix")
        is_candidate = command.scope and command.out.ndim <= 1 and not command.row.operands.reads_only_pattern
        if matrix is None or not is_candidate or options_of(matrix)["specialize"] != "auto":
            continue
        is_often = rounds[command.scope] >= _FEWEST_ROUNDS
        found = specialized(matrix) if is_often else f"its loop has under {_FEWEST_ROUNDS} rounds"
        refusal = found if isinstance(found, str) else None
        if not refusal:
            timeline.put(at, command.with_attributes(matrix=found))
        yield Record("specialize", f"code is generated for {matrix}", command.source, refusal)
