"""Makes the source and the target of a copy, or of an op that can work in place, the same memory.

A left merge keeps the source's buffer and drops the target's; a right merge does the opposite. The
conditions are those of Kaldi's variable merging, restated over regions so that they hold for any list.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from scheduler.analysis import BEFORE_RUN, Access, Position, Timeline
from scheduler.ir import Buffer, Command, Record, View, encloses
from scheduler.ir.geometry import Placement
from scheduler.ir.regions import covers, has_no_neighbours, is_same, is_scattered, is_whole, moved, overlaps
from scheduler.passes.context import Context, first_refusal


@dataclass(frozen=True)
class Merge:
    at: Position
    command: Command
    source: View
    is_left: bool

    @property
    def target(self) -> View:
        return self.command.out

    @property
    def kept(self) -> View:
        return self.source if self.is_left else self.target

    @property
    def dropped(self) -> View:
        return self.target if self.is_left else self.source


PARTS = ("merge.left", "merge.right", "merge.assignments", "merge.in_place")


def merge_without_growth(timeline: Timeline, context: Context) -> list[Record]:
    """Keeps no buffer alive longer for the sake of a smaller one. `merge` tries again what this refuses."""
    return [record for record in merge(timeline, context, may_grow=False) if not record.refusal]


def merge(timeline: Timeline, context: Context, may_grow: bool = True) -> list[Record]:
    merger = _Merger(timeline, [part for part in PARTS if not context.runs(part)], may_grow)
    while True:
        count = len(merger.done)
        refused = [record for at in timeline.positions() if (record := merger.merge_at(at))]
        merger.merge_groups()
        if len(merger.done) == count:
            return [*merger.done, *refused]


def merge_into(timeline: Timeline, buffers: Collection[Buffer]) -> list[Record]:
    """Only the copies into those buffers. The last goes first, since each may wait for the one after it."""
    merger = _Merger(timeline, ("merge.left", "merge.in_place"), may_grow=False)
    while True:
        count = len(merger.done)
        places = {use.at for each in buffers for use in timeline.of_buffer(each) if use.writes}
        for at in filter(timeline.__contains__, sorted(places, reverse=True)):
            merger.merge_at(at)
        if len(merger.done) == count:
            return merger.done


class _Merger:
    def __init__(self, timeline: Timeline, disabled: Collection[str], may_grow: bool) -> None:
        self._timeline, self._disabled, self._may_grow = timeline, disabled, may_grow
        self.done: list[Record] = []
        self._groups: dict[Buffer, list[Position]] = defaultdict(list)

    def merge_at(self, at: Position, whatever_the_peak: Buffer | None = None) -> Record | None:
        """Returns the record of a refusal."""
        timeline = self._timeline
        command, refusals = timeline[at], []
        for candidate in _candidates(at, command, self._disabled):
            kept, dropped = candidate.kept, candidate.dropped
            refusal = first_refusal(CONDITIONS, candidate, timeline)
            if refusal is None and kept.buffer is not whatever_the_peak and self._costs_too_much(candidate):
                refusal = f"keeping all of {kept.buffer.name} alive for {dropped} would raise the peak"
                self._groups[kept.buffer].append(at)
            if refusal is None:
                _apply(candidate, timeline)
                merged = ((dropped.buffer.name, kept.buffer.name),)
                self.done.append(Record("merge", f"{dropped} lives in {kept}", command.source, merged=merged))
                return None
            refusals.append(refusal)
        if not refusals:
            return None
        change = f"{command.op} writes {command.out} over its input"
        names = tuple(view.buffer.name for view in (command.out, *command.inputs))
        return Record("merge", change, command.source, "; ".join(dict.fromkeys(refusals)), names)

    def merge_groups(self) -> None:
        """The parts of a concatenation may each raise the peak, and yet all together not."""
        groups, self._groups = self._groups, defaultdict(list)
        for kept, places in groups.items():
            count = len(self.done)
            edit = partial(self._merge_all, kept, places)
            if self._may_grow and len(places) > 1 and not self._timeline.unless_peak_rises(edit):
                del self.done[count:]
        self._groups.clear()

    def _merge_all(self, kept: Buffer, places: list[Position]) -> None:
        for at in filter(self._timeline.__contains__, places):
            self.merge_at(at, whatever_the_peak=kept)

    def _costs_too_much(self, merge: Merge) -> bool:
        """`kept` would live for as long as either does now."""
        kept, dropped, load = merge.kept.buffer, merge.dropped.buffer, self._timeline.occupancy
        growth = kept.nbytes - dropped.nbytes
        if kept.role != "temporary" or growth <= 0:
            return False
        own, gained = load.life(kept), load.life(dropped)
        spans = [span for span in ((gained[0], own[0]), (own[1], gained[1])) if span[0] < span[1]]
        return any(not self._may_grow or load.highest(*span).exceeds(load.peak(), growth) for span in spans)


def _candidates(at: Position, command: Command, disabled: Collection[str]) -> Iterator[Merge]:
    kind = "merge.assignments" if command.is_assignment else "merge.in_place"
    target = command.out
    if command.row.operands.in_place is None or kind in disabled or not target.size:
        return
    if any(is_same(view, target) for view in command.inputs):  # It already works in place.
        return
    for source in command.inputs[command.row.operands.in_place]:
        is_alike = (source.shape, source.dtype) == (target.shape, target.dtype)
        if is_alike and source.buffer is not target.buffer:
            for side in ("left", "right"):
                if f"merge.{side}" not in disabled:
                    yield Merge(at, command, source, side == "left")


# The conditions. Each returns the reason for refusing, or None.


def source_is_not_overwritten_too_soon(merge: Merge, timeline: Timeline) -> str | None:
    """An op in place destroys its source."""
    last = timeline.last_access(merge.source)
    if last > merge.at and not merge.command.is_assignment:
        return f"{timeline.describe(last)} still needs {merge.source}"
    return None


def operands_line_up(merge: Merge, timeline: Timeline) -> str | None:
    """In place, each element must depend on nothing that is written at another index."""
    if not _only_in_place(merge.command, merge.source) or _reads(merge.command, merge.target):
        return f"another operand overlaps {merge.source} or {merge.target}"
    return None


def neither_outlives_a_write_to_the_other(merge: Merge, timeline: Timeline) -> str | None:
    """The two names become one place, so a write to either would change the other."""
    for written, other in ((merge.target, merge.source), (merge.source, merge.target)):
        if write := timeline.next_write(written, merge.at, until=timeline.last_access(other)):
            return f"{other} is still needed after {timeline.describe(write.at)} overwrites {written}"
    return None


def dropped_is_a_whole_temporary(merge: Merge, timeline: Timeline) -> str | None:
    buffer = merge.dropped.buffer
    if buffer.role != "temporary":
        return f"{buffer.name} is {buffer.role}"
    return None if is_whole(merge.dropped) else f"{merge.dropped} is only part of its buffer"


def kept_lives_as_long(merge: Merge, timeline: Timeline) -> str | None:
    if not encloses(merge.kept.buffer.scope, merge.dropped.buffer.scope):
        return f"{merge.kept} does not outlive its loop"
    return None


def target_is_idle_while_source_lives(merge: Merge, timeline: Timeline) -> str | None:
    """A fill does not count, since the command overwrites it unseen: it can go, or come earlier."""
    born = timeline.first_access(merge.source)
    for access in _earlier_uses_of_target(merge, timeline):
        command = access.command
        if command and command.row.algebra.constant:
            is_harmless = covers(merge.target, access.view) or _can_hoist(access, born, timeline)
        else:
            is_harmless = command is not None and access.at == born and _feeds_source(access, merge)
        if not is_harmless:
            return f"{timeline.describe(access.at)} uses {merge.target} while {merge.source} holds a value"
    return None


def state_is_not_written_early(merge: Merge, timeline: Timeline) -> str | None:
    """A run that stops must not leave a temporary's value in state."""
    stop = merge.at if merge.command.can_stop else timeline.last_stop(merge.at)
    writes_state = not merge.is_left and merge.kept.buffer.role == "state"
    first = timeline.first_access(merge.source) if writes_state else timeline.after_run
    # A command that meets a bad index stops before it writes.
    if stop > first or (stop == first and timeline[stop].row.flow.bracket):
        return f"{timeline.describe(stop)} may stop the run while {merge.kept} holds {merge.source}"
    return None


def layout_is_kept(merge: Merge, timeline: Timeline) -> str | None:
    buffer = merge.dropped.buffer
    placement = moved(View(buffer), merge.dropped, merge.kept).placement
    users = (access.command for access in timeline.of_buffer(buffer) if access.at != merge.at)
    inner = -1 if all(command and command.row.operands.walks_rows for command in users) else 0
    if placement is None or placement.order[inner:] != buffer.placement.order[inner:]:
        return f"{merge.source} and {merge.target} have their axes in different orders"
    if buffer.contiguous and placement.strides != Placement.dense(buffer.shape).strides:
        return f"{buffer.name} must be contiguous"
    for access in timeline.of_buffer(buffer):
        if access.view.steps and moved(access.view, merge.dropped, merge.kept).placement is None:
            return f"{access.view} would not be a view of {merge.kept}"
    return None


def kernels_stay_quick(merge: Merge, timeline: Timeline) -> str | None:
    """One elementwise pass over a scattered view costs no more than the copy that it replaces.

    Any other kernel may make that copy itself, in workspace that the peak does not yet count.
    """
    if not has_no_neighbours(merge.kept):
        return None
    others = [access.command for access in timeline.of_buffer(merge.dropped.buffer) if access.at != merge.at]
    is_slow = len(others) > 1 and is_scattered(merge.kept)
    if is_slow or not all(command and command.row.operands.elementwise for command in others):
        return f"kernels would go through {merge.kept} one element at a time"
    return None


CONDITIONS = (
    source_is_not_overwritten_too_soon,
    operands_line_up,
    neither_outlives_a_write_to_the_other,
    dropped_is_a_whole_temporary,
    kept_lives_as_long,
    target_is_idle_while_source_lives,
    state_is_not_written_early,
    layout_is_kept,
    kernels_stay_quick,
)


def _reads(command: Command, view: View) -> bool:
    return any(overlaps(read, view) for read in command.reads)


def _only_in_place(command: Command, view: View) -> bool:
    """Apart from `out`, only inputs that may be `out` overlap `view`, and each is that very view."""
    allowed = range(len(command.inputs))[command.row.operands.in_place or slice(0)]
    others = enumerate((*command.reads, *command.other_outs))
    return all(index in allowed and is_same(each, view) for index, each in others if overlaps(each, view))


def _earlier_uses_of_target(merge: Merge, timeline: Timeline) -> Iterator[Access]:
    born = timeline.first_access(merge.source)
    return takewhile(lambda access: access.at >= born, timeline.before(merge.target, merge.at))


def _feeds_source(access: Access, merge: Merge) -> bool:
    """As in `w[...] = w - step`: the command that makes the source can itself work in place."""
    command = access.command
    if command is None or access.writes:
        return False
    return is_same(command.out, merge.source) and _only_in_place(command, merge.target)


def _can_hoist(fill: Access, born: Position, timeline: Timeline) -> bool:
    if born == BEFORE_RUN or timeline[born].scope != timeline[fill.at].scope:
        return False
    previous = next(timeline.before(fill.view, fill.at), None)
    return previous is None or previous.at < born


def _apply(merge: Merge, timeline: Timeline) -> None:
    born = timeline.first_access(merge.source)
    for access in list(_earlier_uses_of_target(merge, timeline)):
        if access.writes:
            fill = timeline.remove(access.at)
            if not covers(merge.target, fill.out):
                timeline.put(timeline.gap_before(born), fill)
    if merge.command.is_assignment:
        timeline.remove(merge.at)
    timeline.substitute(merge.dropped, merge.kept)
    if born in timeline and timeline[born].is_assignment and is_same(*timeline[born].views):
        timeline.remove(born)  # The source began as a copy of the target.
