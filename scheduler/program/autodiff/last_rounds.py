"""Finds the commands of a loop whose results `y` does not use in the last rounds.

The backward loop undoes them there too, with a gradient of zero. But zero times an infinite derivative is
NaN, where the loop written out would have no term at all.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from scheduler.ir import Buffer, View
from scheduler.ir.regions import covers, overlaps
from scheduler.program.autodiff.units import Unit


class Milestone(NamedTuple):
    """A point that the loop may reach, seen from some round. It reaches a lesser one first."""

    rounds_later: int
    exits_passed: int  # In that later round.


def milestones(body: Sequence[Unit], results: Sequence[View]) -> dict[Unit, Milestone]:
    """How far the loop must get for `y` to use what each unit writes. It uses `results` after the loop."""
    found: dict[Unit, Milestone] = {}
    while True:
        before = found.copy()
        _go_back(body, results, found)
        if found == before:
            return found


def _go_back(body: Sequence[Unit], results: Sequence[View], found: dict[Unit, Milestone]) -> None:
    """Through two rounds, since a value's reader may be in the next."""
    uses: dict[Buffer, list[tuple[View, Milestone]]] = defaultdict(list)
    for rounds_later in 1, 0:
        exits = sum(unit.is_exit for unit in body)
        for unit in reversed(body):
            exits -= unit.is_exit
            for view in results if not rounds_later and (unit.is_exit or unit is body[-1]) else ():
                uses[view.buffer].append((view, Milestone(0, 0)))
            readers = [when for out in unit.writes for view, when in uses[out.buffer] if overlaps(view, out)]
            if readers and not rounds_later:
                found[unit] = max(Milestone(0, exits), min(readers))
            for out in () if unit.body else unit.writes:  # An inner loop may leave before it writes.
                uses[out.buffer] = [use for use in uses[out.buffer] if not covers(out, use[0])]
            if own := found.get(unit):
                when = own._replace(rounds_later=own.rounds_later + rounds_later)
                for read in (read for read in unit.reads if read.carries_on):
                    uses[read.view.buffer].append((read.view, when))
