"""The rule that nothing reads what nothing wrote.

One pass in listed order is exact. That is each loop's first round, and later rounds find no less written.
"""

from collections.abc import Sequence

from scheduler.ir.buffers import Buffer
from scheduler.ir.commands import Command
from scheduler.verify.accesses import Accesses
from scheduler.verify.coverage import Event, first_bad_read
from scheduler.verify.faults import unwritten_read
from scheduler.verify.footprints import Footprint
from scheduler.verify.holes import check_holes, is_plain_copy
from scheduler.verify.loops import Loops


def check_written(commands: Sequence[Command], accesses: Accesses, loops: Loops) -> None:
    copied_with_holes = []
    for buffer, events in accesses.items():
        if buffer.role in ("input", "state", "constant") or not (doubtful := _in_doubt(buffer, events)):
            continue
        bad = first_bad_read(doubtful, buffer.placement.strides)
        if bad is not None:
            at = doubtful[bad][0]
            if at == len(commands) or not is_plain_copy(commands[at]):
                raise unwritten_read(commands, at, buffer)
            copied_with_holes.append(buffer)
    if copied_with_holes:
        check_holes(commands, loops, copied_with_holes)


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
