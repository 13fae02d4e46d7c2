"""The rule that no write lands on bytes that hold another buffer's value while it is still needed.

A sweep over whole buffers and whole lifetimes clears nearly every plan. Buffers that meet in it are not yet
at fault, so those are replayed byte by byte.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scheduler.ir.buffers import Buffer
from scheduler.ir.commands import Command
from scheduler.verify.accesses import Accesses
from scheduler.verify.arena import Arena
from scheduler.verify.coverage import Event, first_bad_read
from scheduler.verify.faults import describe, fault
from scheduler.verify.footprints import Footprint
from scheduler.verify.loops import Loops


class Allocation(NamedTuple):
    """May need the bytes `[start, stop)` from command `first` through `last`."""

    first: int
    last: int
    start: int
    stop: int
    buffer: Buffer | None  # None for the workspace of command `first`.


def check_sharing(commands: Sequence[Command], accesses: Accesses, loops: Loops, arena: Arena) -> None:
    allocations = []
    for buffer, events in accesses.items():
        if buffer.role == "temporary":
            first, start = events[0][0], arena.buffer_offsets[buffer]
            last = loops.held_until(first, events[-1][0])
            allocations.append(Allocation(first, last, start, start + buffer.nbytes, buffer))
    for at, nbytes in enumerate(arena.workspace_sizes):
        if nbytes:
            start = arena.workspace_offsets[at]
            allocations.append(Allocation(at, at, start, start + nbytes, None))

    for allocation, neighbours in _contested(allocations):
        if allocation.buffer is not None:
            _check_survives(commands, allocation.buffer, *_history(allocation, neighbours, accesses, loops))


def _contested(allocations: list[Allocation]) -> Iterator[tuple[Allocation, list[Allocation]]]:
    """Each allocation that meets others in both time and bytes, with those others."""
    clashes = _clashes(allocations)
    if not clashes:
        return
    firsts, lasts, starts, stops = np.array([allocation[:4] for allocation in allocations]).T

    def neighbours(number: int) -> list[int]:
        first, last, start, stop, _ = allocations[number]
        meets = (firsts <= last) & (lasts >= first) & (starts < stop) & (stops > start)
        return [other for other in np.flatnonzero(meets).tolist() if other != number]

    done = set()
    for clash in clashes:
        for number in (*neighbours(clash), clash):
            if number not in done:
                done.add(number)
                yield allocations[number], [allocations[other] for other in neighbours(number)]


def _clashes(allocations: list[Allocation]) -> list[int]:
    """The numbers of allocations without which no two would meet."""
    edges = sorted({each.start for each in allocations} | {each.stop for each in allocations})
    rank = {edge: number for number, edge in enumerate(edges)}
    taken = bytearray(len(edges))  # One for each stretch between edges.
    arrivals = sorted(range(len(allocations)), key=[each.first for each in allocations].__getitem__)
    departures = sorted(range(len(allocations)), key=[each.last for each in allocations].__getitem__)
    clashes: dict[int, None] = {}
    gone = 0
    for number in arrivals:
        allocation = allocations[number]
        while (leaver := allocations[departures[gone]]).last < allocation.first:
            if departures[gone] not in clashes:
                low, high = rank[leaver.start], rank[leaver.stop]
                taken[low:high] = bytes(high - low)
            gone += 1
        low, high = rank[allocation.start], rank[allocation.stop]
        if taken.find(1, low, high) < 0:
            taken[low:high] = b"\1" * (high - low)
        else:
            clashes[number] = None
    return list(clashes)


def _history(
    allocation: Allocation, neighbours: list[Allocation], accesses: Accesses, loops: Loops
) -> tuple[list[Event], list[Allocation]]:
    """What happens to the allocation's bytes over a run, counted from the arena's start, and who does it."""

    def events_of(owner: Allocation) -> list[Event]:
        if owner.buffer is None:
            return [(owner.first, "write", Footprint.run(owner.start, owner.stop - owner.start))]
        itemsize = owner.buffer.dtype.itemsize
        events = accesses[owner.buffer]
        return [(at, effect, footprint.in_bytes(itemsize, owner.start)) for at, effect, footprint in events]

    # Another buffer's write, or a workspace, can land before the command has read its operands.
    by_command: dict[int, list[tuple[Event, Allocation]]] = defaultdict(list)
    for neighbour in neighbours:
        for at, effect, footprint in events_of(neighbour):
            if effect == "write":
                by_command[at].append(((at, "spoil", footprint), neighbour))
    for event in events_of(allocation):
        at, effect, footprint = event
        steps = by_command[at]
        steps.append((event, allocation))
        if effect == "write":  # A workspace, or another result, can also land after this one has.
            steps += [step for step in steps if step[1] is not allocation]
            steps.append(((at, "read", footprint), allocation))
    for exit_at, event in _read_at_exits(events_of(allocation), loops):
        by_command[exit_at].append((event, allocation))
    # Only a neighbour's write is at fault here, so the bytes start good even if a copy reads them unwritten.
    run: list[tuple[Event, Allocation]]
    run = [((0, "write", Footprint.run(allocation.start, allocation.stop - allocation.start)), allocation)]
    run += [step for at in loops.unrolled() for step in by_command.get(at, ())]
    return [event for event, _ in run], [owner for _, owner in run]


def _read_at_exits(events: list[Event], loops: Loops) -> Iterator[tuple[int, Event]]:
    """An exit skips its loop's later writes, so a read outside it may see the bytes as they are there."""
    for exit_at, opened in loops.exits.items():
        body = range(opened, loops.closes[opened] + 1)
        if events[0][0] <= exit_at and any(at in body and effect == "write" for at, effect, _ in events):
            yield from ((exit_at, event) for event in events if event[1] == "read" and event[0] not in body)


def _check_survives(
    commands: Sequence[Command], buffer: Buffer, events: list[Event], owners: list[Allocation]
) -> None:
    strides = [stride * buffer.dtype.itemsize for stride in buffer.placement.strides]
    bad = first_bad_read(events, strides)
    if bad is None:
        return

    def is_spoiled_by_first(count: int) -> bool:
        writes = [event for event in events[count:bad] if event[1] == "write"]
        earlier = [event for event in events[:count] if event[1] != "read"]
        return first_bad_read([*earlier, *writes, events[bad]], strides) is not None

    culprit = bisect_left(range(bad + 1), True, key=is_spoiled_by_first) - 1
    at, reader, neighbour = events[culprit][0], events[bad][0], owners[culprit].buffer
    between = [event[0] for event in events[culprit:bad]]
    if reader == at and set(between) == {at}:
        need = "which the same command uses"
    else:
        need = f"which {describe(commands, reader)} is still to read{' in a later round' * (reader <= at)}"
    written = "its workspace" if neighbour is None else neighbour.name
    raise fault(commands, at, f"writes {written} over the bytes of {buffer.name}, {need}")
