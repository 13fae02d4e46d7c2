"""Moves independent commands to lower the peak. This says what may move; the search is in C++."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from operator import attrgetter
from typing import TypeAlias

from pykernels._internal import native
from scheduler.analysis import Position, Timeline, counts_as_value
from scheduler.ir import Buffer, Command, Listing, Record
from scheduler.ir.regions import covers
from scheduler.passes.context import Context
from scheduler.passes.workspace import workspace_bytes

Earlier: TypeAlias = dict[Position, set[Position]]  # For each command, those that must run before it.
Shared: TypeAlias = tuple[int, set[int]]  # A buffer's bytes, and the numbers of the commands that use it.

_MOST_DEPENDENCES = 32


def reorder(timeline: Timeline, context: Context) -> list[Record]:
    places, workspaces = list(timeline.positions()), workspace_bytes(timeline, context)
    numbers = {at: number for number, at in enumerate(places)}
    numbers[timeline.after_run] = len(places)
    arena = [(size, {number}) for number, size in enumerate(workspaces) if size]
    others: list[Shared] = []
    for buffer in timeline.buffers():
        if counts_as_value(buffer):
            users = {numbers[access.at] for access in timeline.of_buffer(buffer) if access.at >= 0}
            (arena if buffer.role == "temporary" else others).append((buffer.nbytes, users))

    before_each = [[numbers[at] for at in each] for each in (*prerequisites(timeline).values(), places)]
    order = native.order_commands(before_each, arena, others)[:-1]  # The last stands for the caller.
    if start := _with_late_terms(timeline, numbers, before_each):
        other_order = _ordered_from(start, before_each, arena, others)[:-1]
        order = min(order, other_order, key=lambda each: _peak(each, arena))
    if order == sorted(order):
        return []
    commands = tuple(timeline[places[number]] for number in order)
    timeline.reset(Listing(commands, timeline.listing().named))
    timeline.occupancy.add_workspaces(workspaces[number] for number in order)
    return _records(commands, order)


def _with_late_terms(
    timeline: Timeline, numbers: Mapping[Position, int], before_each: list[list[int]]
) -> list[int] | None:
    """Another order to start from, in which the terms of the largest sum wait for its last one.

    That pays if their operands are smaller than the sum, as with a tied embedding and a small batch. The
    search moves one buffer's users at a time, and does not find it.
    """
    temporaries = (each for each in timeline.buffers() if each.role == "temporary")
    largest = max(temporaries, key=attrgetter("nbytes"), default=None)
    users = dict.fromkeys(use.at for use in timeline.of_buffer(largest) if use.command) if largest else {}
    terms = list(takewhile(lambda at: timeline[at].out.buffer is largest, users))
    if not largest or len(terms) < 3 or not timeline[terms[-1]].beta:
        return None
    operands = {view.buffer for at in terms[:-1] for view in timeline[at].inputs}
    if sum(each.nbytes for each in operands if each.role == "temporary") >= largest.nbytes:
        return None
    *early, last = (numbers[at] for at in terms)
    moved = set(early)
    staying = [number for number in range(last) if number not in moved]
    if early[0] == len(staying) or any(not moved.isdisjoint(before_each[number]) for number in staying):
        return None
    return [*staying, *early, *range(last, len(before_each))]


def _ordered_from(
    start: list[int], before_each: list[list[int]], arena: list[Shared], others: list[Shared]
) -> list[int]:
    places = {number: place for place, number in enumerate(start)}
    earlier = [[places[other] for other in before_each[number]] for number in start]
    buffers = ([(size, {places[user] for user in users}) for size, users in each] for each in (arena, others))
    return [start[place] for place in native.order_commands(earlier, *buffers)]


def _peak(order: list[int], arena: list[Shared]) -> int:
    places = {number: place for place, number in enumerate(order)}
    lives = (([places[user] for user in users], size) for size, users in arena if users)
    return native.peak_bytes([(min(life), max(life) + 1, size) for life, size in lives])


def prerequisites(timeline: Timeline) -> Earlier:
    """Any order that respects these gives the same results, and the same state when a run stops."""
    places = list(timeline.positions())
    earlier: Earlier = {at: set() for at in places}
    for buffer in timeline.buffers():
        if not buffer.is_read_only:
            _keep_accesses_in_order(timeline, buffer, earlier)
    _keep_to_stops(timeline, places, earlier)
    return earlier


def _keep_accesses_in_order(timeline: Timeline, buffer: Buffer, earlier: Earlier) -> None:
    """An access with very many before it becomes a fence, so that later ones need look no further back."""
    accesses = [access for access in timeline.of_buffer(buffer) if access.command]
    fence = 0
    for index, access in enumerate(accesses):
        fence_at, found = accesses[fence].at if fence else -1, []
        for other in timeline.before(access.view, access.at, only_writes=not access.writes) if index else ():
            if other.at <= fence_at or other.command is None:  # An end of a loop is a fence too.
                break
            found.append(other.at)
            if other.writes and covers(other.view, access.view):
                break
        if fence:
            found.append(fence_at)
        if len(found) > _MOST_DEPENDENCES:
            found, fence = [other.at for other in accesses[fence:index]], index
        earlier[access.at].update(at for at in found if at != access.at)


def _keep_to_stops(timeline: Timeline, places: list[Position], earlier: Earlier) -> None:
    """Nothing crosses an end of a loop. A write to state, or a stop, crosses no stop."""
    bracket: list[Position] = []
    stop: list[Position] = []
    since_bracket: list[Position] = []
    since_stop: list[Position] = []
    for at in places:
        command = timeline[at]
        earlier[at].update(bracket)
        if command.row.flow.bracket:
            earlier[at].update(since_bracket)
            bracket, since_bracket = [at], []
        since_bracket.append(at)
        if command.can_stop:
            earlier[at].update(stop, since_stop)
            stop, since_stop = [at], []
        elif command.writes_state:
            earlier[at].update(stop)
            since_stop.append(at)
        elif command.indices_checked:  # Perhaps by that stop.
            earlier[at].update(stop)


def _records(commands: Sequence[Command], order: list[int]) -> list[Record]:
    """One for each run of commands that has a new neighbour before it."""
    return [
        Record(
            "reorder",
            f"{command.op} of {command.out} runs {'earlier' if was > now else 'later'}",
            command.source,
        )
        for now, (command, was) in enumerate(zip(commands, order, strict=True))
        if was != now and (not now or was != order[now - 1] + 1)
    ]
