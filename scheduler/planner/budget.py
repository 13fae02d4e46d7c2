"""`memory_budget`: reading one, and finding the plan with the least recomputation that meets it."""

import numbers
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeVar

from scheduler.ir import Command
from scheduler.passes.context import Gap
from scheduler.passes.recompute import leaner_choices

_Finished = TypeVar("_Finished")
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


class OverBudget(ValueError):
    def __init__(self, budget: int, enough: int) -> None:
        super().__init__(
            f"compile: no plan was found within memory_budget={budget} bytes, which state, constants and "
            f"outputs count towards; memory_budget={enough} is known to work"
        )
        self.enough = enough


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
    commands: Sequence[Command],
    finish: Callable[[Sequence[Gap]], tuple[_Finished, int]],
    may_recompute: bool,
) -> _Finished:
    """`finish` runs the remaining passes with some values dropped, and also gives the total memory.

    The first and last choices are tried whatever the budget, so the error's figure works when it is given.
    """
    finished, total = finish(())
    if budget is None or total <= budget:
        return finished
    plain_total, choices = total, leaner_choices(commands)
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
