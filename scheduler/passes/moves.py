"""Two edits that several passes make: reading past a copy, and running two commands as one.

`bypass` and `join` return the reason for refusing, or None once it is done.
"""

from collections.abc import Iterable, Sequence

from scheduler.analysis import Access, Position, Timeline
from scheduler.ir import Command, Record, View
from scheduler.ir.regions import is_same, moved, overlaps, total_bytes

_SLIGHT_SHARE, _SLIGHT_BYTES = 1024, 2**15  # A value for each channel is not worth a pass over the images.


def bypass(timeline: Timeline, at: Position, reads: Sequence[Access]) -> str | None:
    """Drops the assignment at `at`. `reads`, which are all its readers, take its source instead."""
    copy = timeline[at]
    (source,), target = copy.inputs, copy.out
    if target.buffer.contiguous:
        return f"{target.buffer.name} must be contiguous"
    if reads and (write := timeline.write_between(source, at, reads[-1].at)):
        return f"{timeline.describe(write.at)} overwrites {source} while {target} is still needed"

    def change(view: View) -> View:
        return moved(view, target, source) if overlaps(view, target) else view

    changed, protected = {}, 0
    for place in dict.fromkeys(read.at for read in reads):
        reader = timeline[place]
        if any(overlaps(out, target) for out in reader.accumulators):
            return f"{reader.label} adds onto {target}"
        changed[place] = reader.with_inputs(map(change, reader.inputs))
        if not all(view.placement for view in changed[place].inputs):
            return f"{reader.label} reads a reshape that needs a copy"
        protected += protected_bytes(changed[place]) - protected_bytes(reader)
    if refusal := _too_much_to_protect(protected, target):
        return refusal

    def edit() -> None:
        timeline.remove(at)
        for place, reader in changed.items():
            timeline.put(place, reader)

    if not timeline.unless_peak_rises(edit):
        return f"keeping {source.buffer.name} alive would raise the peak"
    return None


def join(timeline: Timeline, first_at: Position, second_at: Position, joined: Command) -> str | None:
    """Replaces a command and its only reader by `joined`, in the place of one or the other."""
    first, second = timeline[first_at], timeline[second_at]
    protected = protected_bytes(joined) - protected_bytes(first) - protected_bytes(second)
    if refusal := _too_much_to_protect(protected, first.out):
        return refusal
    place, refusal = second_at, _why_not_later(timeline, first_at, second_at)
    if refusal:
        if not _can_go_earlier(timeline, first_at, second_at):
            return refusal
        place = first_at
    timeline.remove(second_at if place == first_at else first_at)
    timeline.put(place, joined)
    return None


def why_not_across(timeline: Timeline, command: Command, first: Position, second: Position) -> str | None:
    """Why a command that cannot stop the run may not move from one of those places to the other."""
    for view in command.reads:
        if write := timeline.write_between(view, first, second):
            return f"{timeline.describe(write.at)} overwrites {view} between the two"
    for out in command.outs:
        use = next(timeline.after(out, first), None)
        if (use and use.at < second) or timeline.may_stop_with(out, first, second):
            return f"{out} is used between the two"
    return None


def only_read(timeline: Timeline, at: Position) -> Access | None:
    """The one view through which one elementwise command reads all that is seen of this one's result."""
    reads = timeline.readers(at)
    if not reads or reads[0].at != reads[-1].at or timeline[at].out.buffer.contiguous:
        return None
    read = reads[0]
    if not timeline[read.at].row.algebra.expression or read.view.size != timeline[read.at].out.size:
        return None
    return read if all(is_same(other.view, read.view) for other in reads[1:]) else None


def fusion_record(first: Command, second: Command, refusal: str | None) -> Record:
    change = f"{first.op} and {second.op} run as one, without {first.out}"
    return Record("fuse", change, second.source, refusal, (first.out.buffer.name,))


def protected_bytes(command: Command) -> int:
    """What its kernel must copy before it starts, because a result overlaps it."""
    same_as = command.out if command.row.operands.in_place is not None else None
    return total_bytes(
        view
        for view in command.inputs
        for out in command.outs
        if view.buffer is out.buffer and overlaps(view, out) and not (out is same_as and is_same(view, out))
    )


def _too_much_to_protect(protected: int, saved: View) -> str | None:
    if protected > saved.nbytes:
        return f"a protective copy of {protected} bytes would cost more than the {saved.nbytes} of {saved}"
    return None


def _why_not_later(timeline: Timeline, first_at: Position, second_at: Position) -> str | None:
    if refusal := why_not_across(timeline, timeline[first_at], first_at, second_at):
        return refusal
    kept = _unused_at(timeline, timeline[first_at].inputs, first_at, second_at)
    return _why_too_full(timeline, first_at, second_at, kept)


def _can_go_earlier(timeline: Timeline, first_at: Position, second_at: Position) -> bool:
    link, second = timeline[first_at].out, timeline[second_at]
    if why_not_across(timeline, second, first_at, second_at):
        return False
    born = 0 if second.out.buffer is link.buffer else _unused_at(timeline, [second.out], first_at, second_at)
    return _why_too_full(timeline, first_at, second_at, born) is None


def _unused_at(timeline: Timeline, views: Iterable[View], first_at: Position, second_at: Position) -> int:
    """The bytes of those temporaries that are not alive all the way from one command to the other."""
    total = 0
    for buffer in {view.buffer for view in views if view.buffer.role == "temporary"}:
        accesses = timeline.of_buffer(buffer)
        total += buffer.nbytes if accesses[0].at > first_at or accesses[-1].at < second_at else 0
    return total


def _why_too_full(timeline: Timeline, first_at: Position, second_at: Position, added: int) -> str | None:
    """The commands in between may need no more than the busiest of them, or of the two, needs now."""
    if not added or second_at - first_at <= 1:
        return None
    link = timeline[first_at].out.buffer
    accesses = timeline.of_buffer(link)
    goes = link.role == "temporary" and (accesses[0].at, accesses[-1].at) == (first_at, second_at)
    growth, highest = added - link.nbytes * goes, timeline.occupancy.highest
    limit = highest(first_at, second_at + 1)
    is_slight = growth <= min(limit.arena // _SLIGHT_SHARE, _SLIGHT_BYTES)
    if not is_slight and highest(first_at + 1, second_at).exceeds(limit, growth):
        return "it would keep more memory alive than it frees"
    return None
