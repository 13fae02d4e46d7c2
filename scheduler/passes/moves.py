"""Two edits that several passes make: reading past a copy, and running two commands as one.

`bypass` and `join` return the reason for refusing, or None once it is done.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from scheduler.analysis import Timeline
from scheduler.commands import Command, Record
from scheduler.history import Access, Position
from scheduler.regions import is_same, moved, overlaps
from scheduler.views import View

_SLIGHT_SHARE, _SLIGHT_BYTES = 1024, 2**15  # A value for each channel is not worth a pass over the images.


def bypass(uses: Timeline, at: Position, reads: Sequence[Access]) -> str | None:
    """Drops the assignment at `at`. `reads`, which are all its readers, take its source instead."""
    copy = uses[at]
    (source,), target = copy.inputs, copy.out
    if target.buffer.contiguous:
        return f"{target.buffer.name} must be contiguous"
    if reads and (write := uses.write_between(source, at, reads[-1].at)):
        return f"{uses.describe(write.at)} overwrites {source} while {target} is still needed"

    def change(view: View) -> View:
        return moved(view, target, source) if overlaps(view, target) else view

    changed, protected = {}, 0
    for place in dict.fromkeys(read.at for read in reads):
        reader = uses[place]
        if reader.beta and overlaps(reader.out, target):
            return f"{reader.label} adds onto {target}"
        changed[place] = reader.on(tuple(map(change, reader.inputs)), reader.out)
        if not all(view.placement for view in changed[place].inputs):
            return f"{reader.label} reads a reshape that needs a copy"
        protected += protected_bytes(changed[place]) - protected_bytes(reader)
    if refusal := _too_much_to_protect(protected, target):
        return refusal

    def edit() -> None:
        uses.remove(at)
        for place, reader in changed.items():
            uses.put(place, reader)

    if not uses.unless_peak_rises(edit):
        return f"keeping {source.buffer.name} alive would raise the peak"
    return None


def join(uses: Timeline, first_at: Position, second_at: Position, joined: Command) -> str | None:
    """Replaces a command and its only reader by `joined`, in the place of one or the other."""
    first, second = uses[first_at], uses[second_at]
    protected = protected_bytes(joined) - protected_bytes(first) - protected_bytes(second)
    if refusal := _too_much_to_protect(protected, first.out):
        return refusal
    place, refusal = second_at, _why_not_later(uses, first_at, second_at)
    if refusal:
        if not _can_go_earlier(uses, first_at, second_at):
            return refusal
        place = first_at
    uses.remove(second_at if place == first_at else first_at)
    uses.put(place, joined)
    return None


def only_read(uses: Timeline, at: Position) -> Access | None:
    """The one view through which one elementwise command reads all that is seen of this one's result."""
    reads = uses.readers(at)
    if not reads or reads[0].at != reads[-1].at or uses[at].out.buffer.contiguous:
        return None
    read = reads[0]
    if not uses[read.at].row.expression or read.view.size != uses[read.at].out.size:
        return None
    return read if all(is_same(other.view, read.view) for other in reads[1:]) else None


def fusion_record(first: Command, second: Command, refusal: str | None) -> Record:
    change = f"{first.op} and {second.op} run as one, without {first.out}"
    return Record("fuse", change, second.source, refusal, (first.out.buffer.name,))


def protected_bytes(command: Command) -> int:
    """What its kernel must copy before it starts, because `out` overlaps it."""
    out, may_be_out = command.out, command.row.in_place is not None
    return sum(
        _nbytes(view)
        for view in command.inputs
        if view.buffer is out.buffer and overlaps(view, out) and not (may_be_out and is_same(view, out))
    )


def _nbytes(view: View) -> int:
    return view.size * view.dtype.itemsize


def _too_much_to_protect(protected: int, saved: View) -> str | None:
    if protected > _nbytes(saved):
        return f"a protective copy of {protected} bytes would cost more than the {_nbytes(saved)} of {saved}"
    return None


def _why_not_later(uses: Timeline, first_at: Position, second_at: Position) -> str | None:
    first = uses[first_at]
    for view in first.inputs:
        if write := uses.write_between(view, first_at, second_at):
            return f"{uses.describe(write.at)} overwrites {view} between the two"
    kept = _unused_at(uses, first.inputs, first_at, second_at)
    return _why_too_full(uses, first_at, second_at, kept)


def _can_go_earlier(uses: Timeline, first_at: Position, second_at: Position) -> bool:
    link, second = uses[first_at].out, uses[second_at]
    for view in second.inputs:
        write = uses.last_write(view, second_at)
        if write and write.at > first_at:
            return False
    use = next(uses.before(second.out, second_at), None)
    if (use and use.at > first_at) or uses.may_stop_with(second.out, first_at, second_at):
        return False
    born = 0 if second.out.buffer is link.buffer else _unused_at(uses, [second.out], first_at, second_at)
    return _why_too_full(uses, first_at, second_at, born) is None


def _unused_at(uses: Timeline, views: Iterable[View], first_at: Position, second_at: Position) -> int:
    """The bytes of those temporaries that are not alive all the way from one command to the other."""
    total = 0
    for buffer in {view.buffer for view in views if view.buffer.role == "temporary"}:
        accesses = uses.of_buffer(buffer)
        total += buffer.nbytes if accesses[0].at > first_at or accesses[-1].at < second_at else 0
    return total


def _why_too_full(uses: Timeline, first_at: Position, second_at: Position, added: int) -> str | None:
    """The commands in between may need no more than the busiest of them, or of the two, needs now."""
    if not added or second_at - first_at <= 1:
        return None
    link = uses[first_at].out.buffer
    accesses = uses.of_buffer(link)
    goes = link.role == "temporary" and (accesses[0].at, accesses[-1].at) == (first_at, second_at)
    growth, highest = added - link.nbytes * goes, uses.occupancy.highest
    limit = highest(first_at, second_at + 1)
    is_slight = growth <= min(limit.arena // _SLIGHT_SHARE, _SLIGHT_BYTES)
    if not is_slight and highest(first_at + 1, second_at).exceeds(limit, growth):
        return "it would keep more memory alive than it frees"
    return None
