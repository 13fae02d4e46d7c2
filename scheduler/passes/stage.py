"""Marks the elementwise work that repays generating code, and joins neighbours of one shape into one pass.

It comes late, since the code has strides and overlap built in. What it leaves is interpreted.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from math import prod

from pykernels._internal import native
from scheduler.analysis import Position, Timeline
from scheduler.ir import Command, Record, View
from scheduler.ir.regions import covers, is_same, overlaps
from scheduler.ops.loops import rounds_by_scope
from scheduler.ops.staged import can_stage, can_stage_round, joined, members_of, shape_of, staged, total_of
from scheduler.passes.context import Context
from scheduler.passes.moves import why_not_across

# Elements in a run. Code saves about 20 microseconds on these, and takes about 20 milliseconds to compile.
_LEAST_WORK = 2**15
_ELEMENTS_A_LAUNCH = 16  # What starting a kernel costs, in each round of a loop.
_LOOKAHEAD = 8  # The commands that may lie between two that are joined.
MOST_BUNDLED = 2**22  # Elements. A launch is then a small part of even the lightest pass over them.
MOST_STEPS = 256  # A longer body runs out of registers, and compiles slowly.


def stage(timeline: Timeline, context: Context) -> Iterator[Record]:
    rounds, places = rounds_by_scope(timeline.listing().commands), list(timeline.positions())
    why_no_staging = cache(context.device.why_no_staging)
    bundles = context.runs("bundle") and context.device.bundle_words() > 0

    def has_code(command: Command) -> bool:
        return can_stage(command) or (context.device.stages_copies() and _is_plain_round(command))

    for number, at in enumerate(places):
        if at not in timeline or (command := timeline[at]).staging:
            continue
        size = prod(shape_of(command))
        if (
            (size + _ELEMENTS_A_LAUNCH) * rounds[command.scope] < _LEAST_WORK
            or not size
            or not has_code(command)
        ):
            continue
        refusal = why_too_wide(command) or why_not_together(command.inputs, command.outs) or why_no_staging()
        if not refusal:
            timeline.put(at, staged(command))
            if context.runs("fuse"):
                later = (places[each] for each in range(number + 1, len(places)))
                at = _grow(timeline, at, later, has_code, bundles and size <= MOST_BUNDLED)
            is_move = command.is_assignment or command.counts or not command.inputs
            is_shared = command.scope and size >= _LEAST_WORK and context.device.stages_copies()
            if is_move and not is_shared and "members" not in timeline[at].attributes:
                timeline.put(at, command)  # A copy or a fill has a kernel of its own.
                continue
        ops = ", ".join(each.op for each in members_of(timeline[at]))
        yield Record("stage", f"code is generated for {ops}", command.source, refusal)


def _grow(
    timeline: Timeline,
    at: Position,
    later: Iterator[Position],
    has_code: Callable[[Command], bool],
    may_be_bundled: bool,
) -> Position:
    """Joins what it can to the staged command, and gives the place where that then is."""
    between = 0
    for other in filter(timeline.__contains__, later):
        group, command = timeline[at], timeline[other]
        if command.row.flow.bracket or between > _LOOKAHEAD:
            break
        # An update can wait for a launch to share, unless it is tied to work that is needed at once.
        can_wait = may_be_bundled and command.phase == "update" != group.phase
        if not can_wait and _can_join(group, command, has_code(command)):
            if _join(timeline, at, other, at):
                continue
            if _join(timeline, at, other, other):
                at, between = other, 0
                continue
        between += 1
    return at


def _can_join(group: Command, command: Command, has_code: bool) -> bool:
    assert group.staging is not None
    shape = group.staging.shape
    sums = group.outs[len(group.staging.stored) :]
    if any(overlaps(each, view) for each in sums for view in command.views):  # It is known only at the end.
        return False
    writes: Sequence[View] = ()
    if total := total_of(command, shape):
        reads = total.views
        if sums or any(overlaps(command.out, out) for out in group.outs):
            return False
    elif has_code and not command.staging and shape_of(command) == shape:
        reads, writes = command.inputs, command.outs
    else:
        return False
    large = {view.buffer for view in group.views if view.size == prod(shape)}
    # A table's row is taken in for the sake of the command that reads it, which may then join too.
    return (
        (bool(command.counts) or any(view.buffer in large for view in (*reads, *writes)))
        and len(group.views) + len(command.views) <= native.MAX_STAGED_OPERANDS
        and len(group.staging.steps) < MOST_STEPS
        and not why_not_together((*group.views, *reads), writes)
        and not why_not_together(reads, group.outs)
        and _tables_stay_apart([*members_of(group), command])
    )


def _is_plain_round(command: Command) -> bool:
    return can_stage_round(command) and _tables_stay_apart([command])


def _tables_stay_apart(members: Sequence[Command]) -> bool:
    """Code finds a table's row once, before it starts, and reaches the table in no other way."""
    for member in (each for each in members if each.counts):
        table, *others = member.inputs
        others += [view for each in members if each is not member for view in each.views]
        if not member.row.operands.in_place:
            others.append(member.out)
        elif not is_same(member.out, table):
            return False
        outs = [out for each in members for out in each.outs]
        if any(overlaps(view, table) for view in others):
            return False
        if any(overlaps(count, out) for count in member.counts for out in outs):
            return False
    return True


def why_too_wide(command: Command) -> str | None:
    """Such as the sum of a weight's gradients over a long sequence."""
    if len(command.views) > native.MAX_STAGED_OPERANDS:
        return f"it has {len(command.views)} operands, and generated code takes {native.MAX_STAGED_OPERANDS}"
    return None


def why_not_together(views: Sequence[View], writes: Sequence[View]) -> str | None:
    """Each element must be read and written only at its own index."""
    for out in writes:
        for view in views:
            if overlaps(view, out) and not is_same(view, out):
                return f"{out} overlaps {view}, which must be copied first"
    return None


def _join(timeline: Timeline, first_at: Position, second_at: Position, place: Position) -> bool:
    def is_seen(out: View) -> bool:
        for access in timeline.after(out, first_at):
            if access.at != second_at and not access.writes:
                return True
            if access.writes and access.command is not None and covers(access.view, out):
                return timeline.may_stop_with(out, first_at, access.at)
        return False

    def edit() -> None:
        timeline.remove(second_at if place == first_at else first_at)
        timeline.put(place, both)

    if why_not_across(timeline, timeline[second_at if place == first_at else first_at], first_at, second_at):
        return False
    both = joined(timeline[first_at], timeline[second_at], is_seen)
    # A sum's one number is now alive beside all the operands, which is no reason for another pass over them.
    slack = (
        both.outs[-1].nbytes
        if timeline[second_at].row.algebra.total and not can_stage(timeline[second_at])
        else 0
    )
    return timeline.unless_peak_rises(edit, allowed=timeline.occupancy.peak().arena + slack)
