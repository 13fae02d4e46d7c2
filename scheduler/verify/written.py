"""The rule that nothing reads what nothing wrote.

One pass in listed order is exact. That is each loop's first round, and later rounds find no less written.
A write after an exit counts only up to the end of its loop.
"""

from collections.abc import Iterator, Mapping, Sequence

from scheduler.ir.buffers import Buffer
from scheduler.ir.commands import Command
from scheduler.verify.accesses import Accesses
from scheduler.verify.coverage import Event, first_bad_read
from scheduler.verify.faults import unwritten_read
from scheduler.verify.footprints import Footprint
from scheduler.verify.holes import check_holes, is_plain_copy
from scheduler.verify.loops import Loops


def check_written(commands: Sequence[Command], accesses: Accesses, loops: Loops) -> None:
    copied_with_holes, skipped = [], loops.skipped()
    for buffer, events in accesses.items():
        if buffer.role in ("input", "state", "constant"):
            continue
        for history in _histories(events, skipped) if skipped else (events,):
            doubtful = _in_doubt(buffer, history)
            if doubtful and (bad := first_bad_read(doubtful, buffer.placement.strides)) is not None:
                at = doubtful[bad][0]
                if at == len(commands) or not is_plain_copy(commands[at]):
                    raise unwritten_read(commands, at, buffer)
                copied_with_holes.append(buffer)
    if copied_with_holes:
        check_holes(commands, loops, copied_with_holes)


def _histories(events: list[Event], skipped: Mapping[int, int]) -> Iterator[list[Event]]:
    """All the events, and then for each loop that may skip a write, those of a run in which it does."""
    yield events
    for end in sorted({skipped[at] for at, effect, _ in events if effect == "write" and at in skipped}):
        yield [event for event in events if skipped.get(event[0], end + 1) > end]


def _in_doubt(buffer: Buffer, events: list[Event]) -> list[Event]:
    """Leaves out repeated footprints, all after a write of the whole, and the writes after the last read."""
    whole = ((1, buffer.size),) if buffer.size > 1 else ()
    seen: set[Footprint] = set()
    kept, needed = [], 0
    for event in events:
        _, effect, footprint = event
        if effect == "write" and footprint.axes == whole:
            break
        if footprint not in seen:
            seen.add(footprint)
            kept.append(event)
            if effect == "read":
                needed = len(kept)
    return kept[:needed]
