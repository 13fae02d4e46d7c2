"""Chooses what to drop: at the peak, whatever costs the least time for the bytes that it frees."""

from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from math import sqrt
from typing import NamedTuple

from scheduler.ir import Buffer, Command
from scheduler.ir.regions import total_bytes
from scheduler.passes.context import Gap
from scheduler.passes.recompute.rewriting import BufferUses, CannotRepeat, Replay, overwrites

_OPERATIONS_A_BYTE = 8  # What a processor computes in the time that it moves one.
_SPACINGS = (0.5, 1, 2, 8)
_GROUP_SHARE = 64  # A trial rewrites the whole list, so it drops as much as this share of the peak at once.


class Leaner(NamedTuple):
    dropped: Sequence[Gap]
    peak: int  # An estimate of the arena.


class _Trial(NamedTuple):
    gaps: list[Gap]
    loads: list[int]  # The most bytes in use around each of the original commands.
    time: int
    most_at_once: int  # The most bytes that are made again for one command.


def leaner_choices(commands: Sequence[Command]) -> Iterator[Leaner]:
    """The first drops nothing, and each later one more. None has a higher peak than the one before."""
    search = _Search(BufferUses(commands))
    peak = max(search.best.loads, default=0)
    yield Leaner((), peak)
    # Values that are made from one another all come back at once, so some must stay as checkpoints. They are
    # best spaced by about the square root of their number.
    largest = max((gap.buffer.nbytes for gap in _gaps(search.uses)), default=0)
    for spacing in _SPACINGS:
        for best in search.drops(allowed=spacing * sqrt(peak * largest)):
            yield Leaner(best.gaps, max(best.loads))


class _Search:
    def __init__(self, uses: BufferUses) -> None:
        self.uses, self.best = uses, _trial(uses, [])
        self._prices = {gap: _least_time(uses, gap) / gap.buffer.nbytes for gap in _gaps(uses)}

    def drops(self, allowed: float) -> Iterator[_Trial]:
        untried = dict.fromkeys(self._prices)
        alone: set[Gap] = set()  # Those whose group did not help.
        while untried:
            best, peak = self.best, max(self.best.loads)
            peak_at = best.loads.index(peak)
            across = sorted(
                (gap for gap in untried if gap.start < peak_at < gap.end), key=self._prices.__getitem__
            )
            if not across:
                return
            group = across[:1] if across[0] in alone else self._group(across, peak // _GROUP_SHARE)
            try:
                trial = _trial(self.uses, best.gaps + group)
            except CannotRepeat:
                trial = best
            price = (trial.time - best.time) / sum(gap.buffer.nbytes for gap in group)
            helps = trial.loads[peak_at] < peak and max(trial.loads) <= peak and trial.most_at_once <= allowed
            is_dearer = price > 2 * self._prices[group[-1]]  # Its operands have to be made again too.
            is_mixed = self._prices[group[0]] != self._prices[group[-1]]
            if group[1:] and ((is_dearer and is_mixed) or not helps):
                alone.update(group)
            elif not helps:
                del untried[group[0]]
            elif is_dearer:
                self._prices.update(dict.fromkeys(group, price))
            else:
                for gap in group:
                    del untried[gap], self._prices[gap]
                self.best = trial
                yield trial

    def _group(self, cheapest_first: list[Gap], nbytes: int) -> list[Gap]:
        """Of those that cost the same it takes ones far apart, as neighbours are made from each other."""
        count = max(1, bisect(list(accumulate(gap.buffer.nbytes for gap in cheapest_first)), nbytes))
        equals = sum(self._prices[gap] == self._prices[cheapest_first[0]] for gap in cheapest_first)
        return cheapest_first[:: max(1, equals // count)][:count]


def _gaps(uses: BufferUses) -> Iterator[Gap]:
    """A buffer that a loop carries, or that a loop inside its own uses next, is left alone."""
    for buffer, accesses in uses.accesses.items():
        for start, end in pairwise(accesses) if buffer.role == "temporary" and buffer.nbytes else ():
            ends = uses.commands[start], uses.commands[end]
            if end > start + 1 and all(c.scope == buffer.scope and not c.row.flow.bracket for c in ends):
                yield Gap(buffer, start, end)


def _least_time(uses: BufferUses, gap: Gap) -> int:
    if overwrites(uses.commands[gap.end], gap.buffer):
        return 0
    return _time_of(uses.commands[at] for at in uses.producers(gap.buffer, gap.end))


def _time_of(commands: Iterable[Command]) -> int:
    return sum(c.row.cost(c) + _OPERATIONS_A_BYTE * total_bytes((*c.reads, *c.outs)) for c in commands)


def _trial(uses: BufferUses, gaps: list[Gap]) -> _Trial:
    replay, loads = Replay(uses, gaps), [0] * len(uses.commands)
    for origin, load in zip(replay.origins, _loads(replay.commands), strict=True):
        loads[origin] = max(loads[origin], load)
    return _Trial(gaps, loads, _time_of(replay.repeats), max(replay.recomputed_bytes.values(), default=0))


def _loads(commands: list[Command]) -> list[int]:
    """It counts on `merge` to put a result where an operand dies."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    spans: dict[int, list[int]] = {}  # The two ends of each loop.
    for at, command in enumerate(commands):
        if command.row.flow.bracket in ("open", "close"):
            spans.setdefault(command.attributes["loop"], []).append(at)
    for at, command in enumerate(commands):
        for buffer in (view.buffer for view in command.views if view.buffer.role == "temporary"):
            start, end = (
                spans[command.scope[len(buffer.scope)]] if command.scope != buffer.scope else (at, at)
            )
            first.setdefault(buffer, start)
            last[buffer] = end
    changes = [0] * (len(commands) + 1)
    for buffer, start in first.items():
        producer = commands[start]
        operands = (view.buffer for view in producer.inputs[producer.row.operands.in_place or slice(0)])
        is_in_place = any(last.get(each) == start and each.nbytes == buffer.nbytes for each in operands)
        changes[start + is_in_place] += buffer.nbytes
        changes[last[buffer] + 1] -= buffer.nbytes
    return list(accumulate(changes[:-1]))
