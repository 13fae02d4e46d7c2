"""Which reads lie on a path from a view of `wrt` to `y`. Only those get a gradient.

A loop's body is gone through again until nothing more is found, since a path may run through any number of
rounds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count

from pykernels._internal import kind_of
from scheduler.ir import Buffer, View
from scheduler.ir.regions import covers, overlaps
from scheduler.program.autodiff.units import Read, Unit


class Regions:
    """A set of regions. It forgets one only when a single write covers it."""

    def __init__(self) -> None:
        self._views: dict[Buffer, tuple[View, ...]] = {}

    def add(self, view: View) -> None:
        known = self._views.get(view.buffer, ())
        if not any(covers(other, view) for other in known):
            self._views[view.buffer] = (*known, view)

    def discard(self, view: View) -> None:
        if known := self._views.pop(view.buffer, None):
            self._views[view.buffer] = tuple(other for other in known if not covers(view, other))

    def meets(self, view: View) -> bool:
        return any(overlaps(other, view) for other in self._views.get(view.buffer, ()))

    def update(self, other: Regions) -> None:
        for buffer, views in other._views.items():
            for view in () if self._views.setdefault(buffer, views) is views else views:
                self.add(view)

    def copy(self) -> Regions:
        twin = Regions()
        twin._views = self._views.copy()
        return twin


def trace(units: Sequence[Unit], y: View, wrt: Sequence[View]) -> Read:
    """Marks the units' reads, and gives the reading of `y`."""
    last, search, derived = Read(y), _SourceSearch(wrt), Regions()
    search.take_read(last)
    search.go_back(units)
    _go_forward(units, derived, None)
    last.carries_on = derived.meets(y)
    return last


def _go_forward(units: Sequence[Unit], derived: Regions, at_exits: Regions | None) -> None:
    for unit in units:
        if unit.body:
            _go_round(unit, derived)
        elif unit.is_exit and at_exits is not None:
            at_exits.update(derived)
        else:
            for read in unit.reads if unit.is_needed else ():
                read.carries_on = _is_float(read.view) and derived.meets(read.view)
            for view in unit.writes:
                (derived.add if unit.is_active else derived.discard)(view)


def _go_round(loop: Unit, derived: Regions) -> None:
    at_start, at_exits, found = derived.copy(), Regions(), -1
    while True:
        _go_forward(loop.body, derived, at_exits)
        found, before = sum(read.carries_on for read in loop.reads), found
        if found == before:
            derived.update(at_exits)
            return
        at_start.update(derived)
        derived.update(at_start)


class _SourceSearch:
    """Goes back from `y`, and finds the reads of each view of `wrt` in the last value that `y` used."""

    def __init__(self, wrt: Sequence[View]) -> None:
        self._wrt = wrt
        self._by_buffer: dict[Buffer, list[int]] = defaultdict(list)
        for index, view in enumerate(wrt):
            self._by_buffer[view.buffer].append(index)
        self._needed, self._used, self._marked = Regions(), Regions(), 0
        self._settled: list[tuple[View, ...]] = [() for _ in wrt]
        self._loops: list[Unit] = []
        self._skippable: list[tuple[View, Unit]] = []  # Settled by a write that this loop may exit before.

    def go_back(self, units: Sequence[Unit], after_loop: Regions | None = None) -> None:
        for unit in reversed(units):
            if unit.body:
                self._go_round(unit)
            elif unit.is_exit and after_loop is not None:
                self._needed.update(after_loop)
                loop = self._loops[-1]
                self._skippable += [(view, loop) for view in loop.writes if self._is_settled(view)]
            else:
                self._take(unit)

    def _go_round(self, loop: Unit) -> None:
        after = self._needed.copy()
        self._loops.append(loop)
        for passes in count():
            marked = self._marked
            self._needed.update(after)
            self.go_back(loop.body, after)
            if passes and marked == self._marked:
                break
        self._loops.pop()

    def _take(self, unit: Unit) -> None:
        if not unit.is_needed and any(map(self._needed.meets, unit.writes)):
            unit.is_needed, self._marked = True, self._marked + 1
        for view in unit.writes:
            self._needed.discard(view)
            self._skippable = [each for each in self._skippable if not covers(view, each[0])]
            for index in self._targets(view) if self._used.meets(view) else ():
                self._settled[index] += (view,) * (view not in self._settled[index])
        for read in unit.reads if unit.is_needed else ():
            self.take_read(read)

    def take_read(self, read: Read) -> None:
        if not _is_float(read.view):
            return
        self._needed.add(read.view)
        for index in self._targets(read.view):
            wanted, settled = self._wrt[index], self._settled[index]
            doubtful = self._skippable.copy()
            if not any(covers(late, read.view) or covers(late, wanted) for late in settled):
                read.sources[index] = settled
                self._used.add(read.view)
                for loop in self._loops[:1]:
                    doubtful += [(w, loop) for w in loop.writes if not any(covers(s, w) for s in settled)]
            for written, loop in doubtful:
                if overlaps(written, read.view) and overlaps(written, wanted):
                    raise ValueError(
                        f"gradients: {wanted} is in wrt, but the {loop.command.label} overwrites it, so y "
                        "uses one value of it in each round; for the gradient in its first value, let the "
                        "loop work on a copy"
                    )

    def _targets(self, view: View) -> Iterator[int]:
        return (index for index in self._by_buffer.get(view.buffer, ()) if overlaps(self._wrt[index], view))

    def _is_settled(self, view: View) -> bool:
        return any(view in self._settled[index] for index in self._targets(view))


def _is_float(view: View) -> bool:
    return kind_of(view.dtype) in "fc"
