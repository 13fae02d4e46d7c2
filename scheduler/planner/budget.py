"""Finds the quickest plan that meets a `memory_budget`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from scheduler.ir import Listing, Record
from scheduler.ops.loops import rounds_by_scope
from scheduler.passes.context import Context, Recomputation
from scheduler.passes.recompute import Schedule, Search, rewritten
from scheduler.planner.assembly import Assembly

_MOST_ATTEMPTS = 4  # With ever lower limits, when the arena comes out larger than its estimate.
_MODEST_SHARE = 1 / 4  # Repeats that add less to the time are not worth laying the program out again.


class OverBudget(ValueError):
    """`enough` is the total of the leanest plan. Any budget from there up is met."""

    def __init__(self, budget: int, enough: int) -> None:
        super().__init__(
            f"compile: no plan was found within memory_budget={budget} bytes, which state, constants "
            f"and outputs count towards; memory_budget={enough} is known to work"
        )
        self.budget, self.enough = budget, enough

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.budget, self.enough), vars(self)


class Finished(NamedTuple):
    listing: Listing
    assembly: Assembly

    @property
    def total(self) -> int:
        return self.assembly.memory.total


class Draft(NamedTuple):
    """A program after the passes up to `layout`. `finish` runs the rest, and places the buffers."""

    listing: Listing
    context: Context
    finish: Callable[[Recomputation | None], Finished]


def within(budget: int | None, draft_at: Callable[[int], Draft]) -> Finished:
    """`draft_at` takes a level of `MemoryPressure`."""
    drafts = cache(draft_at)
    plain = drafts(0).finish(None)
    if budget is None:
        return plain
    found = plain if plain.total <= budget else _Fitting(drafts).plan_within(budget, plain)
    records = (_cost_of(budget, plain, found), *found.listing.records)
    return found._replace(listing=replace(found.listing, records=records))


class _Fitting:
    """Schedules are compared by their estimates, since finishing one takes far longer than finding it."""

    def __init__(self, drafts: Callable[[int], Draft]) -> None:
        self._drafts = drafts
        self._search = cache(lambda level: Search(drafts(level).listing, drafts(level).context))

    def plan_within(self, budget: int, plain: Finished) -> Finished:
        arena, estimate = plain.assembly.memory.arena, self._search(0).unlimited.peak
        limit = arena - (plain.total - budget)
        if estimate < arena:  # The estimates leave out padding, which takes about the same share of any plan.
            limit = limit * estimate // arena
        for attempt in range(_MOST_ATTEMPTS):
            if not (best := self._quickest(limit)):
                break
            if (found := self._finished(*best)).total <= budget:
                return found
            if best[1].peak > limit:
                break
            limit = best[1].peak - (found.total - budget) * 2**attempt
        # These do not depend on the budget, so the refusal's figure works when it is given.
        enough, level = plain.total, max(self._levels())
        for schedule in self._search(level).leanest():
            if (found := self._finished(level, schedule)).total <= budget:
                return found
            enough = min(enough, found.total)
        raise OverBudget(budget, enough)

    def _finished(self, level: int, schedule: Schedule) -> Finished:
        return self._drafts(level).finish(rewritten(schedule))

    def _levels(self) -> Iterator[int]:
        yield (level := 0)
        while self._drafts(level).context.pressure.has_next_level:
            yield (level := level + 1)

    def _quickest(self, limit: int) -> tuple[int, Schedule] | None:
        best: tuple[int, Schedule] | None = None
        for level in self._levels() if limit > 0 else ():
            schedule = self._search(level).within(limit)
            if schedule and (not best or schedule.rank(limit) < best[1].rank(limit)):
                best = level, schedule
                if schedule.peak <= limit and schedule.extra_time <= _MODEST_SHARE * schedule.time:
                    break
            elif best:
                break
        return best


def _cost_of(budget: int, plain: Finished, found: Finished) -> Record:
    before, after = (_operations(each.listing) for each in (plain, found))
    total, extra = plain.total, max(after - before, 0)
    may_end_early = extra and any(each.row.flow.bracket == "exit" for each in found.listing.commands)
    cost = f"up to {extra:,}" if may_end_early else f"{extra:,}"
    change = (
        f"memory_budget is {budget:,} bytes, and without it the plan takes {total:,}; "
        f"it costs {cost} more arithmetic operations in a run ({extra / max(before, 1):.1%})"
    )
    figures = {"budget": budget, "total_without": total, "operations_without": before, "operations": extra}
    return Record("budget", change, "compile", figures=figures)


def _operations(listing: Listing) -> int:
    rounds = rounds_by_scope(listing.commands)
    return sum(each.row.cost(each) * rounds[each.scope] for each in listing.commands)
