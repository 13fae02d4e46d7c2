"""Goes through the commands once with a limit on memory, as a cache would that knew the future.

When a result does not fit, it drops the value that costs the least to make again, for its bytes and for how
long it would wait. The cost includes that of the dropped values next to it, since they come back together.
So the values that stay are spread along a chain, as checkpoints. The same holds while values are being made
again, which gives checkpoints within checkpoints, to whatever depth the limit calls for.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from scheduler.passes.recompute.values import Value, Values

# A schedule may repeat so many commands for each that the program has, which is about 8 more forward passes.
# It bounds the search's time too.
_MOST_REPEATS, _FREE_REPEATS = 3, 100
_MOST_CHILDREN = 16  # That are looked at to price a value.
_STALENESS = 1.1  # A price that has risen by less is not put back among the others.


class Step(NamedTuple):
    """One run of a command. A repeat's `results` may be fewer than the command's."""

    at: int
    reads: Sequence[Value]
    results: Sequence[Value]
    copied: Sequence[Value]  # The results that start from a copy, since their previous values must stay.
    now: int  # The command that it runs for. That is `at`, unless it is a repeat.


class Schedule(NamedTuple):
    values: Values
    steps: list[Step]
    peak: int  # An estimate of the arena.
    extra_time: int  # Of the repeats.

    @property
    def time(self) -> int:
        return sum(self.values.times) + self.extra_time

    def rank(self, limit: int) -> tuple[int, int]:
        """The lower the better: how far it passes the limit, and then its time."""
        return max(self.peak - limit, 0), self.time


class Pricing(NamedTuple):
    """The price of dropping a value is `(own time + neighbours * theirs) / (bytes * wait ** patience)`."""

    neighbours: float
    patience: float


def scheduled(values: Values, limit: int, ceiling: int, pricing: Pricing) -> Schedule | None:
    """It passes `limit` where nothing can be dropped. None if it passes `ceiling` or repeats too much."""
    cache = _Cache(values, limit, ceiling, pricing)
    try:
        cache.run()
    except _GaveUp:
        return None
    return Schedule(values, cache.steps, cache.peak, cache.extra_time)


class _GaveUp(Exception):
    pass


@dataclass(eq=False, slots=True)
class _Group:
    """Dropped values that are made from one another, as a node of a union-find forest."""

    time: int
    parent: "_Group | None" = None

    def root(self) -> "_Group":
        group = self
        while group.parent:
            group.parent = group.parent.parent or group.parent
            group = group.parent
        return group


class _Cache:
    def __init__(self, values: Values, limit: int, ceiling: int, pricing: Pricing) -> None:
        self._values, self._limit, self._ceiling, self._pricing = values, limit, ceiling, pricing
        self.steps: list[Step] = []
        self.peak = self.extra_time = self._load = 0
        self._next = 0  # The first of the program's commands that has not begun.
        self._repeats_left = _MOST_REPEATS * len(values.commands) + _FREE_REPEATS
        self._present: set[Value] = set()
        self._locks: dict[Value, int] = defaultdict(int)  # The steps and loops that are waiting to read each.
        self._groups: dict[Value, _Group] = {}
        self._unpriced: dict[Value, None] = {}
        self._heap: list[tuple[float, int, Value]] = []
        self._entries: dict[Value, int] = {}  # The number of each value's latest entry in the heap.
        self._numbers = count()

    def run(self) -> None:
        values = self._values
        for at, reads in enumerate(values.reads):
            self._lock(reads)
            if not self._present.issuperset(reads):
                self._restore(reads)
            if around := values.loop_reads[at]:
                (self._lock if values.commands[at].row.flow.bracket == "open" else self._unlock)(around)
            self._next = at + 1
            self._add(at, reads, values.results[at], at)
            for value in values.ending[at]:
                self._free(value)
                self._leave_group(value)

    def _restore(self, wanted: Iterable[Value]) -> None:
        """In the program's order, so that no more is alive at once than the first time."""
        missing = dict.fromkeys(each for each in wanted if each not in self._present)
        pending = list(missing)
        while pending:
            for operand in pending.pop().operands:
                self._locks[operand] += 1
                if operand not in self._present and operand not in missing:
                    missing[operand] = None
                    pending.append(operand)
        self._repeats_left -= len(missing)
        if self._repeats_left < 0:
            raise _GaveUp
        for value in sorted(missing, key=attrgetter("made_at")):
            if value in self._present:  # It came with another result of its command.
                self._unlock(value.operands)
                continue
            at = value.made_at
            results = [
                each
                for each in self._values.results[at]
                if each is value or (each.is_filled and not each.previous and each not in self._present)
            ]
            self._add(at, value.operands, results, self._next)
            self.extra_time += self._values.times[at]

    def _add(self, at: int, reads: Sequence[Value], results: Sequence[Value], now: int) -> None:
        """Its reads are present and locked."""
        values = self._values
        copied = [each for each in results if each.previous and not self._dies(each.previous)]
        needed = sum(each.nbytes for each in results if not each.previous or each in copied)
        if any(map(self._dies, values.in_place[at])) and values.results[at][0] in results:
            needed -= results[0].nbytes
        self._make_room(needed + values.workspaces[at])
        self.steps.append(Step(at, reads, results, copied, now))
        self._unlock(reads)
        for value in results:
            self._present.add(value)
            self._load += value.nbytes
            self._leave_group(value)
            self._release(value)

    def _dies(self, read: Value) -> bool:
        return read.end < self._next and self._locks[read] == 1

    def _lock(self, values: Iterable[Value]) -> None:
        for value in values:
            self._locks[value] += 1

    def _unlock(self, values: Iterable[Value]) -> None:
        for value in values:
            self._locks[value] -= 1
            self._release(value)

    def _release(self, value: Value) -> None:
        if not self._locks[value]:
            if value.end < self._next:
                self._free(value)
            elif value.deadline >= self._next:
                self._unpriced[value] = None

    def _free(self, value: Value) -> None:
        if value in self._present:
            self._present.remove(value)
            self._load -= value.nbytes

    def _leave_group(self, value: Value) -> None:
        if group := self._groups.pop(value, None):
            group.root().time -= self._values.times[value.made_at]

    def _make_room(self, needed: int) -> None:
        """Prices mostly rise between uses, so one is checked only when it comes to the top of the heap."""
        if self._load + needed > self._limit:
            for value in self._unpriced:
                self._offer(value, self._price(value))
            self._unpriced.clear()
        while self._load + needed > self._limit and self._heap:
            old_price, number, value = heappop(self._heap)
            price = self._price(value) if number == self._entries[value] else None
            if price is not None and price <= _STALENESS * old_price:
                self._drop(value)
            else:
                self._offer(value, price)
        self.peak = max(self.peak, self._load + needed)
        if self.peak > self._ceiling:
            raise _GaveUp

    def _offer(self, value: Value, price: float | None) -> None:
        if price is not None:
            number = self._entries[value] = next(self._numbers)
            heappush(self._heap, (price, number, value))

    def _next_use(self, value: Value) -> int:
        return value.uses[bisect_left(value.uses, self._next)]

    def _price(self, value: Value) -> float | None:
        """None if it cannot be dropped now."""
        if value not in self._present or self._locks[value] or value.end < self._next:
            return None
        if (needed_at := self._next_use(value)) > value.deadline:
            return None
        own, groups = self._to_make_with(value, needed_at)
        times, (neighbours, patience) = self._values.times, self._pricing
        time = sum(times[each.made_at] for each in own) + neighbours * sum(each.time for each in groups)
        return time / value.nbytes / math.pow(needed_at - self._next + 1, patience)

    def _to_make_with(self, value: Value, needed_at: int) -> tuple[list[Value], set[_Group]]:
        """It and its ancestors that will be dead by then, and the groups that those touch."""
        own, seen = [value], {value}
        groups = {self._groups[c].root() for c in value.children[:_MOST_CHILDREN] if c in self._groups}
        for each in own:
            for operand in each.operands:
                if operand in self._groups:
                    groups.add(self._groups[operand].root())
                elif operand.end < needed_at and operand not in seen:
                    seen.add(operand)
                    own.append(operand)
        return own, groups

    def _drop(self, value: Value) -> None:
        own, groups = self._to_make_with(value, self._next_use(value))
        joined = _Group(sum(self._values.times[each.made_at] for each in own))
        for group in groups:
            joined.time += group.time
            group.parent = joined
        self._groups.update(dict.fromkeys(own, joined))
        self._free(value)
