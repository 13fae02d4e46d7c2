"""`memory_budget`: reading one, and finding the plan with the least recomputation that meets it."""

import numbers
import re
from collections import deque
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeVar

from scheduler.ir import Listing
from scheduler.passes.context import Gap
from scheduler.passes.recompute import leaner_choices
from scheduler.planner.floor import least_total

_Finished = TypeVar("_Finished")
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


# The search's time grows with the square of the commands. Up to so many, it takes about a second.
_MOST_COMMANDS_TO_SEARCH_IN_VAIN = 300


class OverBudget(ValueError):
    """`known` is a budget that works. With `search`, the least such budget is found only when asked for."""

    def __init__(self, budget: int, known: int, search: Callable[[], int] | None = None) -> None:
        self.budget = budget
        self._set(known, search)

    def _set(self, known: int, search: Callable[[], int] | None) -> None:
        self.known, self.search = known, search
        self.args = (
            f"compile: no plan was found within memory_budget={self.budget} bytes, which state, constants "
            f"and outputs count towards; memory_budget={known} is known to work"
            + ", and reading this error's `enough` searches for a smaller one"
            * (search is not None),
        )

    @property
    def enough(self) -> int:
        """The least budget that the search can meet."""
        if self.search:
            self._set(min(self.known, self.search()), None)
        return self.known

    def __reduce__(self) -> tuple[Any, ...]:
        """The search needs the program, which must not go with the error."""
        return type(self), (self.budget, self.known), vars(self) | {"search": None}


def leanest_refusal(refusals: Sequence[OverBudget]) -> OverBudget:
    is_open = any(each.search for each in refusals)
    search = (lambda: min(each.enough for each in refusals)) if is_open else None
    return OverBudget(refusals[0].budget, min(each.known for each in refusals), search)


def as_bytes(budget: object) -> int:
    if isinstance(budget, str):
        match = re.fullmatch(r"\s*(\d{1,30}(?:\.\d{1,30})?)\s*([a-z]*)\s*", budget.lower())
        if not match or match[2] not in _UNITS:
            raise ValueError(f"compile: memory_budget is {budget!r}, but must be like '400MiB' or '1.5 GB'")
        budget = Fraction(match[1]) * _UNITS[match[2]]
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"compile: memory_budget is {budget!r}, but must be bytes, or text such as '400MiB'")
    if not 0 <= float(budget) < 2**63:
        raise ValueError(f"compile: memory_budget is {budget} bytes, but must be from 0 to 2**63")
    return int(budget) if isinstance(budget, numbers.Integral) else int(float(budget))


def within(
    budget: int | None,
    listing: Listing,
    finish: Callable[[Sequence[Gap]], tuple[_Finished, int]],
    may_recompute: bool,
) -> _Finished:
    """`finish` runs the remaining passes with some values dropped, and also gives the total memory.

    The first and last choices are tried whatever the budget, so the error's figure works when it is given.
    """
    finished, total = finish(())
    if budget is None or total <= budget:
        return finished
    plain_total, choices = total, leaner_choices(listing.commands)
    is_long = len(listing.commands) > _MOST_COMMANDS_TO_SEARCH_IN_VAIN
    if may_recompute and is_long and budget < least_total(listing):

        def search() -> int:
            dropped = deque(leaner_choices(listing.commands), maxlen=1)[0].dropped
            return finish(dropped)[1] if dropped else plain_total

        raise OverBudget(budget, plain_total, search)
    tried = latest = next(choices)
    while may_recompute:
        wanted = tried.peak - (total - budget)
        while latest.peak > wanted and (leaner := next(choices, None)):
            latest = leaner
        if latest is tried:
            break
        (finished, total), tried = finish(latest.dropped), latest
        if total <= budget:
            return finished
    raise OverBudget(budget, min(plain_total, total))
