"""Moves each weight's update up to its gradient, as `reorder` would, so that the search sees true loads."""

from collections import defaultdict

from scheduler.analysis import Position, Timeline
from scheduler.ir import Command, Listing
from scheduler.passes.reorder import prerequisites


def with_early_updates(listing: Listing) -> list[Command]:
    """A write to state or an output after the backward pass goes as early as it can, with what it needs."""
    commands = listing.commands
    movable = _after_gradients(commands)
    if not movable:
        return list(commands)
    earlier = prerequisites(Timeline(listing))
    slots: dict[Position, Position] = {}  # The command that each goes after. It is itself, if it stays.
    for at in range(len(commands)):
        slots[at] = max(map(slots.__getitem__, earlier[at]), default=-1) if at in movable else at
    needed_by: dict[Position, list[Position]] = defaultdict(list)
    for at in reversed(range(len(commands))):
        if at in movable and all(out.buffer.role == "temporary" for out in commands[at].outs):
            slots[at] = min(needed_by[at], default=at)
        for other in earlier[at]:
            needed_by[other].append(slots[at] if at in movable else at - 1)
    return [commands[at] for at in sorted(range(len(commands)), key=lambda at: (slots[at], at))]


def _after_gradients(commands: tuple[Command, ...]) -> set[int]:
    """Those after the last backward command of the program, or of a loop's body."""
    found: set[int] = set()
    latest: list[int] | None = []  # None once a backward command is met.
    for at, command in reversed(list(enumerate(commands))):
        if command.row.flow.bracket:
            latest = []
        elif command.phase == "backward":
            found.update(latest or ())
            latest = None
        elif latest is not None:
            latest.append(at)
    return found
