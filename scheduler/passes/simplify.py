"""Takes out work that need not be done: on constants and zeros, done before, or never seen."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from scheduler.analysis import Timeline
from scheduler.buffers import encloses
from scheduler.commands import Command, Record
from scheduler.history import Position
from scheduler.passes.casts import skip_widening, widens_to_float32
from scheduler.passes.constants import Constants, Evaluator
from scheduler.passes.dead import drop_idle_cycles, drop_if_dead
from scheduler.passes.moves import bypass


def simplify(uses: Timeline, evaluate: Evaluator) -> list[Record]:
    """Dead commands go first too, so that they do not count in the peak that sharing must keep to."""
    records = list(_drop_dead(uses))
    edits, peak = uses.edits, uses.occupancy.peak().arena
    constants, seen = Constants(uses, evaluate), dict[Hashable, Position]()
    for at in uses.positions():
        records += constants.simplify(at)
        if record := skip_widening(uses, at):
            records.append(record)
        if record := _share(uses, at, seen, peak):
            records.append(record)
    return records if uses.edits == edits else [*records, *_drop_dead(uses)]


def _drop_dead(uses: Timeline) -> Iterator[Record]:
    yield from filter(None, (drop_if_dead(uses, at, "simplify") for at in uses.positions(backwards=True)))
    yield from drop_idle_cycles(uses)


def _share(uses: Timeline, at: Position, seen: dict[Hashable, Position], peak: int) -> Record | None:
    """A command that repeats an earlier one takes that one's result.

    All the sharing together may add one such result to `peak`, so recomputing to save memory still does.
    """
    command = uses[at]
    if not command.inputs or command.row.bracket or command.beta or command.is_assignment:
        return None
    if widens_to_float32(command):  # Its reader will most likely take the narrow value.
        return None
    work = _work_of(command)
    first_at, seen[work] = seen.get(work), at
    if first_at is None or first_at not in uses:
        return None
    first = uses[first_at]
    writes = (uses.last_write(view, at) for view in command.inputs)
    if any(write and write.at >= first_at for write in writes) or uses.write_between(first.out, first_at, at):
        return None
    if not encloses(first.scope, command.scope) or not first.out.placement:
        return None

    def edit() -> None:
        uses.put(at, command.copy_beside(first.out, command.out))
        if (reads := uses.readers(at)) is not None:
            bypass(uses, at, reads)

    change = f"{command.op} of {command.out} shares {first.out}"
    if not uses.unless_peak_rises(edit, allowed=peak + first.out.size * first.out.dtype.itemsize):
        refusal = f"keeping {first.out} alive would raise the peak"
        return Record("simplify", change, command.source, refusal, (first.out.buffer.name,))
    seen[work] = first_at
    return Record("simplify", change, command.source)


def _work_of(command: Command) -> Hashable:
    operands = [(view.buffer, view.placement or view.steps) for view in command.inputs]
    return command.op, command.out.shape, command.out.dtype, *operands, *command.attributes.items()
