"""Each buffer's reads and writes, and the rules that one of them can break on its own."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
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
        if command.scope and command.row.flow.bracket in (
            "exit",
            "close",
        ):  # It keeps the count, or adds one.
            note(at, "read", command.out)
        for out in command.outs:
            role = out.buffer.role
            if out.size and (role == "constant" or (role == "input" and not out.buffer.donated)):
                raise fault(commands, at, f"writes the {role} {out.buffer.name}, which is read-only")
            note(at, "write", out)
        if command.other_outs:
            for first, second in _meetings(enumerate(command.outs), enumerate(command.outs), footprints):
                raise fault(commands, at, f"writes {first}, which is not outside its result {second}")
        if jobs := command.attributes.get("jobs"):  # They run at the same time.
            outs = [(number, out) for number, job in enumerate(jobs) for out in job.outs]
            reads = [(number, view) for number, job in enumerate(jobs) for view in job.reads]
            for first, second in _meetings(outs, reads, footprints):
                raise fault(commands, at, f"writes {first} while another of its jobs reads {second}")

    for buffer in dict.fromkeys([*listing.named, *accesses]):
        if buffer.role == "output" and buffer.size:
            accesses[buffer].append((len(commands), "read", Footprint.run(0, buffer.size)))
    return dict(accesses)


def _meetings(
    writes: Iterable[tuple[int, View]],
    others: Iterable[tuple[int, View]],
    footprints: dict[Placement, Footprint],
) -> Iterator[tuple[View, View]]:
    """Each view has its owner's number. It gives the pairs of different owners that share an element."""
    by_buffer: dict[Buffer, list[tuple[int, View, Footprint]]] = defaultdict(list)
    for owner, view in others:
        if view.size and view.placement:
            by_buffer[view.buffer].append((owner, view, footprints[view.placement]))
    for writer, out in writes:
        if out.size and out.placement:
            a = footprints[out.placement]
            for owner, view, b in by_buffer[out.buffer]:
                if owner != writer and a.start < b.stop and b.start < a.stop:
                    events: list[Event] = [(0, "write", a), (0, "spoil", b), (0, "read", a)]
                    if first_bad_read(events, out.buffer.placement.strides):
                        yield out, view
