"""Which reads lie on a path from a view of `wrt` to `y`. Only those get a gradient."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pykernels._internal import kind_of
from scheduler.ir import Buffer, Command, Scope, View, encloses
from scheduler.ir.regions import covers, overlaps


@dataclass
class Read:
    view: View
    # Each view of `wrt` that it reads, by index, with the regions in which `y` uses a later version.
    sources: dict[int, tuple[View, ...]] = field(default_factory=dict)
    carries_on: bool = False  # Part of it was computed from `wrt`.

    @property
    def is_active(self) -> bool:
        return self.carries_on or bool(self.sources)


@dataclass
class Unit:
    """One command, or the whole of a loop that has ended."""

    at: int
    reads: list[Read]
    writes: list[View]
    is_needed: bool = False

    @property
    def is_active(self) -> bool:
        return any(read.is_active for read in self.reads)


class Regions:
    """A set of regions. It forgets one only when a single write covers it."""

    def __init__(self) -> None:
        self._views: dict[Buffer, list[View]] = defaultdict(list)

    def add(self, view: View) -> None:
        known = self._views[view.buffer]
        if not any(covers(other, view) for other in known):
            known.append(view)

    def discard(self, view: View) -> None:
        self._views[view.buffer] = [other for other in self._views[view.buffer] if not covers(view, other)]

    def meets(self, view: View) -> bool:
        return any(overlaps(other, view) for other in self._views[view.buffer])


def trace(commands: Sequence[Command], scope: Scope, y: View, wrt: Sequence[View]) -> list[Unit]:
    """The last unit stands for the reading of `y`."""
    units = [*_units(commands, scope), Unit(len(commands), [Read(y)], [], is_needed=True)]
    _find_sources(units, wrt)
    derived = Regions()
    for unit in units:
        for read in unit.reads if unit.is_needed else ():
            read.carries_on = _is_float(read.view) and derived.meets(read.view)
        for view in unit.writes:
            (derived.add if unit.is_active else derived.discard)(view)
    return units


def _units(commands: Sequence[Command], scope: Scope) -> Iterable[Unit]:
    units: list[Unit] = []
    for at, command in enumerate(commands):
        if encloses(command.scope, scope):
            units.append(Unit(at, [], []))
        units[-1].reads += map(Read, command.reads)
        units[-1].writes += command.outs
    return units


def _find_sources(units: Sequence[Unit], wrt: Sequence[View]) -> None:
    by_buffer: dict[Buffer, list[int]] = defaultdict(list)
    for index, view in enumerate(wrt):
        by_buffer[view.buffer].append(index)

    def targets(view: View) -> Iterator[int]:
        return (index for index in by_buffer.get(view.buffer, ()) if overlaps(wrt[index], view))

    needed, used = Regions(), Regions()
    settled: list[tuple[View, ...]] = [() for _ in wrt]
    for unit in reversed(units):
        unit.is_needed |= any(map(needed.meets, unit.writes))
        for view in unit.writes:
            needed.discard(view)
            for index in targets(view) if used.meets(view) else ():
                settled[index] += (view,)
        for read in unit.reads if unit.is_needed else ():
            if not _is_float(read.view):
                continue
            needed.add(read.view)
            for index in targets(read.view):
                if not any(covers(late, read.view) or covers(late, wrt[index]) for late in settled[index]):
                    read.sources[index] = settled[index]
                    used.add(read.view)


def _is_float(view: View) -> bool:
    return kind_of(view.dtype) in "fc"
