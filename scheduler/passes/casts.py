"""Takes out casts that change nothing."""

from pykernels._internal import FLOAT32, is_widening
from scheduler.analysis import Position, Timeline
from scheduler.ir import Command, Record
from scheduler.ir.regions import moved, overlaps, steps_between


def widens_to_float32(command: Command) -> bool:
    return command.row.algebra.is_cast and command.out.dtype == FLOAT32 and _widens(command)


def _widens(cast: Command) -> bool:
    return is_widening(cast.inputs[0].dtype, cast.out.dtype)


def skip_widening(timeline: Timeline, at: Position) -> Record | None:
    """A cast of a cast reads the original, unless the first one rounded it."""
    second = timeline[at]
    write = timeline.last_write(second.inputs[0], at) if second.row.algebra.is_cast else None
    first = write and write.command
    if write is None or first is None or not first.row.algebra.is_cast or not _widens(first):
        return None
    (original,), (read,) = first.inputs, second.inputs
    if original.shape != first.out.shape or steps_between(first.out, read) is None:
        return None
    source = moved(read, first.out, original)
    if timeline.write_between(original, write.at, at) or overlaps(source, second.out):
        return None
    is_round_trip = source.dtype == second.out.dtype
    timeline.put(
        at, second.copy_beside(source, second.out) if is_round_trip else second.with_inputs([source])
    )
    return Record("simplify", f"cast of {read} reads {source}", second.source)
