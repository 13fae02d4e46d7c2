"""The accesses to one buffer, in order."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from heapq import merge
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from scheduler.ir import Command, View
from scheduler.ir.regions import box_of, is_whole, native_operand

# A command's number. One that a pass puts between two others gets a fraction, so that no number changes.
Position: TypeAlias = int | Fraction
Moment: TypeAlias = tuple[Position, int]  # The second is READS, WRITE or PAST.
READS, WRITE, PAST = range(3)

_SHORT = 32  # A history of this length is quicker to scan than to index.
_MOST_CELLS = 64
_MOST_MISSES = 64
_order = itemgetter(0, 1, 2)


class Access(NamedTuple):
    """`command` is None for an access that stands for something outside the straight run of the list.

    The caller writes inputs, constants and state before the run, and afterwards reads all that must be
    intact. And whatever a loop's body does to an outer buffer is echoed at both ends of the loop, since
    other rounds do it before and after. What it writes there is also read at each of the loop's exits, since
    all that follows the loop may see it. So a rule that is right for a straight list is right with loops.
    """

    at: Position
    writes: bool
    origin: Position  # Of the command that an echo stands for. Otherwise it is `at`.
    view: View
    command: Command | None


class History:
    __slots__ = ("_grid", "_writes", "accesses")

    def __init__(self) -> None:
        self.accesses: list[Access] = []
        self._writes: list[Access] | None = None  # This and the grid are made when first needed.
        self._grid: _Grid | None = None

    def sort(self) -> None:
        self.accesses.sort(key=_order)

    def add(self, access: Access) -> None:
        for accesses in self._lists_holding(access):
            _insert(accesses, access)

    def remove(self, access: Access) -> None:
        for accesses in self._lists_holding(access):
            del accesses[_index(accesses, access)]

    def replace(self, old: Access, new: Access) -> None:
        """For two at one moment. It spares shifting the rest of a long list twice."""
        for source, target in zip(self._lists_holding(old), self._lists_holding(new), strict=True):
            if source is target:
                source[_index(source, old)] = new
            else:
                del source[_index(source, old)]
                _insert(target, new)

    def forward(self, view: View, start: Moment, only_writes: bool = False) -> Iterator[Access]:
        """Those that may overlap `view`, from `start` on."""
        if len(self.accesses) <= _SHORT:
            return _forward(self.accesses, view, start, only_writes)
        scans = [_forward(each, view, start, only_writes) for each in self._lists(view, only_writes)]
        return scans[0] if len(scans) == 1 else merge(*scans, key=_order)

    def backward(self, view: View, end: Moment, only_writes: bool = False) -> Iterator[Access]:
        """Those that may overlap `view` and are before `end`, latest first."""
        if len(self.accesses) <= _SHORT:
            return _backward(self.accesses, view, end, only_writes)
        scans = [_backward(each, view, end, only_writes) for each in self._lists(view, only_writes)]
        return scans[0] if len(scans) == 1 else merge(*scans, key=_order, reverse=True)

    def _lists(self, view: View, only_writes: bool) -> list[list[Access]]:
        if not is_whole(view):
            if self._grid is None or len(self.accesses) > 2 * self._grid.made_for:
                self._grid = _Grid(self.accesses)
            if (near := self._grid.near(view, only_writes)) is not None:
                return near
        if not only_writes:
            return [self.accesses]
        if self._writes is None:
            self._writes = [access for access in self.accesses if access.writes]
        return [self._writes]

    def _lists_holding(self, access: Access) -> list[list[Access]]:
        lists = [self.accesses]
        if access.writes and self._writes is not None:
            lists.append(self._writes)
        if self._grid:
            lists.append(self._grid.cell(access))
        return lists


def _insert(accesses: list[Access], access: Access) -> None:
    index = bisect_left(accesses, access[:3])
    accesses[index:index] = (access,)  # In a long list, this is three times as quick as insert().


def _index(accesses: list[Access], access: Access) -> int:
    return accesses.index(access, bisect_left(accesses, access[:3]))


def _scan(accesses: list[Access], indices: range, view: View, only_writes: bool) -> Iterator[Access]:
    """After many misses it stops looking and takes all the rest to overlap, which is always safe."""
    if not view.size:
        return
    misses, meets = 0, None if is_whole(view) else native_operand(view).overlaps
    for index in indices:
        access = accesses[index]
        if access.writes or not only_writes:
            other = access.view
            if misses > _MOST_MISSES or (
                meets(other.operand or native_operand(other)) if meets else other.size
            ):
                yield access
            else:
                misses += 1


def _forward(accesses: list[Access], view: View, start: Moment, only_writes: bool) -> Iterator[Access]:
    return _scan(accesses, range(bisect_left(accesses, start), len(accesses)), view, only_writes)


def _backward(accesses: list[Access], view: View, end: Moment, only_writes: bool) -> Iterator[Access]:
    return _scan(accesses, range(bisect_left(accesses, end) - 1, -1, -1), view, only_writes)


class _Grid:
    """Files accesses by where they start on one axis, in cells at least as wide as they are.

    So a question about one of a buffer's thousands of slices looks only at that slice's neighbours.
    """

    def __init__(self, accesses: list[Access]) -> None:
        self.made_for = len(accesses)
        self._cells: dict[tuple[bool, int], dict[int, list[Access]]] = defaultdict(lambda: defaultdict(list))
        boxes = [box_of(access.view) for access in accesses]
        starts = [len({first for first, _ in spans}) for spans in zip(*boxes, strict=True)]
        self._axis = starts.index(max(starts)) if starts else None
        for access in accesses:
            self.cell(access).append(access)

    def cell(self, access: Access) -> list[Access]:
        first, end = self._span(access.view)
        level = (end - first - 1).bit_length()
        return self._cells[access.writes, level][first >> level]

    def near(self, view: View, only_writes: bool) -> list[list[Access]] | None:
        """None if the view is so wide that the cells would not help."""
        first, end = self._span(view)
        found: list[list[Access]] = []
        for (writes, level), cells in self._cells.items():
            if writes or not only_writes:
                numbers = range((first + 1 >> level) - 1, (end - 1 >> level) + 1)
                if len(numbers) > _MOST_CELLS:
                    return None
                found += filter(None, map(cells.get, numbers))
        return found

    def _span(self, view: View) -> tuple[int, int]:
        return (0, 1) if self._axis is None else box_of(view)[self._axis]
