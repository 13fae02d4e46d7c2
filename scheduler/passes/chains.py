"""Joins an elementwise command to the one elementwise command that reads it."""

from collections.abc import Iterator

from pykernels._internal import wide_type
from scheduler.analysis import Position, Timeline
from scheduler.ir import Command, Record, View
from scheduler.ir.regions import overlaps, steps_between
from scheduler.ops.elementwise import working_type
from scheduler.ops.fused import chained, ends_in_a_test, is_discontinuous
from scheduler.passes.casts import widens_to_float32
from scheduler.passes.moves import fusion_record, join, only_read


def extend_chain(timeline: Timeline, at: Position) -> Iterator[Record]:
    while at in timeline and (read := only_read(timeline, at)):
        first, second = timeline[at], timeline[read.at]
        seen = _seen_through(first, read.view) if _types_allow(first, second) else None
        if seen is None:
            return
        joined = _joined(seen, second, read.view)
        refusal = joined if isinstance(joined, str) else join(timeline, at, read.at, joined)
        yield fusion_record(first, second, refusal)
        if refusal:
            return


def _types_allow(first: Command, second: Command) -> bool:
    """A chain works in one type, and stores nothing until its end."""
    if first.is_assignment or second.is_assignment:
        return True
    dtype = working_type(second)
    if widens_to_float32(first):
        return dtype == first.out.dtype
    if working_type(first) != dtype:
        return False
    if first.out.dtype != dtype:  # A cast ends a chain. A test does not, since it gives 1 or 0.
        return first.out.dtype == bool and ends_in_a_test(first)
    # A 16-bit value is then not rounded, so nothing may follow that would make much of that.
    return wide_type(dtype) == dtype or (second.out.dtype == dtype and not is_discontinuous(second))


def _seen_through(first: Command, read: View) -> Command | None:
    """The command that gives just `read`, in that shape. Several inputs would each pay for its strides."""
    steps = steps_between(first.out, read)
    if not steps:
        return first
    large = [view for view in first.inputs if view.size > 1]
    if len(large) != 1 or large[0].shape != first.out.shape or not large[0].through(steps).placement:
        return None
    return first.on(tuple(v.through(steps) if v.size > 1 else v.reshape(()) for v in first.inputs), read)


def _joined(first: Command, second: Command, link: View) -> Command | str:
    """A plain copy at either end leaves the other op as it is."""

    def is_link(view: View) -> bool:
        return overlaps(view, link)

    joined: Command | str
    if second.is_assignment:
        joined = first.on(first.inputs, second.out)
    elif first.is_assignment:
        joined = second.on(tuple(first.inputs[0] if is_link(v) else v for v in second.inputs), second.out)
    else:
        joined = chained(first, second, is_link)
    return joined.credited_to(first, second) if isinstance(joined, Command) else joined
