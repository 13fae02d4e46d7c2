"""Each buffer's reads and writes, and the rules that one of them can break on its own."""

from collections import defaultdict
from itertools import combinations
from typing import TypeAlias

from scheduler.ir.buffers import Buffer
from scheduler.ir.commands import Listing
from scheduler.ir.geometry import Placement
from scheduler.ir.views import View
from scheduler.verify.coverage import Effect, Event, first_bad_read
from scheduler.verify.faults import fault
from scheduler.verify.footprints import Footprint

Accesses: TypeAlias = dict[Buffer, list[Event]]  # In elements, in order, and without empty views.


def checked_accesses(listing: Listing) -> Accesses:
    commands = listing.commands
    accesses: Accesses = defaultdict(list)
    footprints: dict[Placement, Footprint] = {}

    def note(at: int, effect: Effect, view: View) -> None:
        buffer, placement = view.buffer, view.placement
        if placement is None:
            raise fault(commands, at, f"uses {view}, which no strides describe")
        footprint = footprints.get(placement)
        if footprint is None:
            if 0 in placement.shape:
                return
            footprint = footprints[placement] = Footprint.of(*placement)
        if footprint.start < 0 or footprint.stop > buffer.size:
            raise fault(commands, at, f"uses {view}, which reaches outside its buffer {buffer.name}")
        if buffer.scope and commands[at].scope[: len(buffer.scope)] != buffer.scope:
            raise fault(commands, at, f"uses {buffer.name} outside the loop that it was made in")
        accesses[buffer].append((at, effect, footprint))

    for at, command in enumerate(commands):
        for view in command.reads:
            note(at, "read", view)
        if command.scope and command.row.flow.bracket == "close":  # It adds one to the count of rounds.
            note(at, "read", command.out)
        for out in command.outs:
            role = out.buffer.role
            if out.size and (role == "constant" or (role == "input" and not out.buffer.donated)):
                raise fault(commands, at, f"writes the {role} {out.buffer.name}, which is read-only")
            note(at, "write", out)
        for first, second in combinations(command.outs, 2) if command.other_outs else ():
            if first.buffer is second.buffer and first.size and second.size:
                a, b = (footprints[each.placement] for each in (first, second) if each.placement)
                events: list[Event] = [(at, "write", a), (at, "spoil", b), (at, "read", a)]
                if first_bad_read(events, first.buffer.placement.strides):
                    raise fault(commands, at, f"writes {first}, which is not outside its result {second}")

    for buffer in dict.fromkeys([*listing.named, *accesses]):
        if buffer.role == "output" and buffer.size:
            accesses[buffer].append((len(commands), "read", Footprint.run(0, buffer.size)))
    return dict(accesses)
