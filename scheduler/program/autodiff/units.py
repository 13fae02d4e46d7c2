"""A command list as a tree, in which a loop that has ended holds its body."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from scheduler.ir import Command, Scope, View, encloses


@dataclass
class Read:
    view: View
    # Each view of `wrt` that it reads, by index, with the regions in which `y` uses a later version.
    sources: dict[int, tuple[View, ...]] = field(default_factory=dict)
    carries_on: bool = False  # Part of it was computed from `wrt`.

    @property
    def is_active(self) -> bool:
        return self.carries_on or bool(self.sources)


@dataclass(eq=False)
class Unit:
    """One command, or the whole of a loop that has ended, which has all its body's reads and writes."""

    command: Command
    at: int
    end: int  # The place of its last command.
    reads: list[Read]
    writes: list[View]
    body: list[Unit] = field(default_factory=list)  # Its last is the end of the loop.
    is_needed: bool = False

    @property
    def is_active(self) -> bool:
        return any(read.is_active for read in self.reads)

    @property
    def is_exit(self) -> bool:
        return self.command.row.flow.bracket == "exit"


def units_of(commands: Sequence[Command], scope: Scope) -> list[Unit]:
    """The loops of `scope` are still open, so their commands so far count as a straight list."""
    top: list[Unit] = []
    loops: list[Unit] = []
    for at, command in enumerate(commands):
        bracket = command.row.flow.bracket
        reads = [] if bracket else list(map(Read, command.reads))
        unit = Unit(command, at, at, reads, [] if bracket == "exit" else list(command.outs))
        (loops[-1].body if loops else top).append(unit)
        for loop in loops:
            loop.end = at
            loop.reads += unit.reads
            loop.writes += unit.writes
        if bracket == "open" and not encloses((*command.scope, command.attributes["loop"]), scope):
            loops.append(unit)
        elif bracket == "close":
            loops.pop()
    return top


def leaves(units: Sequence[Unit]) -> Iterator[Unit]:
    """Those that are one command, at any depth."""
    for unit in units:
        yield from leaves(unit.body) if unit.body else [unit]
