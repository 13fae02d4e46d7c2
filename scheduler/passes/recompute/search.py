"""Finds the quickest schedule under a limit, or the lowest limit that has one."""

from collections.abc import Iterator
from math import isqrt

from scheduler.devices.base import prepare_all
from scheduler.ir import Listing
from scheduler.passes.context import Context
from scheduler.passes.recompute.eviction import Pricing, Schedule, scheduled
from scheduler.passes.recompute.updates import with_early_updates
from scheduler.passes.recompute.values import Values

# None is best for all programs and limits, and each takes only one pass over the commands.
_PRICINGS = (
    Pricing(neighbours=1, patience=1),  # Segments grow with the wait, which suits many levels.
    Pricing(neighbours=1, patience=0.5),  # They grow with its square root, which suits one level.
    Pricing(neighbours=0.1, patience=0.1),  # Nearly by cost alone, which suits a roomy limit.
)
_PRECISION = 1.03  # Of the lowest limit.
_DOUBT = 4 / 3  # The later passes may lower a peak that no dropping can, by up to about this factor.
_RUNGS = 3  # Limits that are tried within that doubt.
_NO_LIMIT = 2**63


class Search:
    """For one list that is laid out. Limits are on the arena, in bytes."""

    def __init__(self, listing: Listing, context: Context) -> None:
        commands = with_early_updates(listing) if context.runs("reorder") else list(listing.commands)
        workspaces = [each.workspace_bytes if each else 0 for each in prepare_all(commands, context.prepare)]
        self._values = Values(commands, workspaces, may_drop=context.runs("recompute"))
        unlimited = scheduled(self._values, _NO_LIMIT, _NO_LIMIT, _PRICINGS[0])
        assert unlimited is not None
        self.unlimited = unlimited

    def within(self, limit: int) -> Schedule | None:
        """Its estimate may be over the limit, if no more can be dropped there."""
        if limit >= self.unlimited.peak:
            return self.unlimited
        found = (scheduled(self._values, limit, int(limit * _DOUBT), each) for each in _PRICINGS)
        return min(filter(None, found), key=lambda each: each.rank(limit), default=None)

    def leanest(self) -> Iterator[Schedule]:
        """That of the lowest limit that can be kept, and then some that drop more wherever they can.

        The later passes save more on some than on others, so their estimates cannot choose among them.
        """
        best, too_low = self.unlimited, 1
        while best.peak > _PRECISION * too_low + 1:
            limit = max(isqrt(best.peak * too_low), best.peak // 4)
            if found := scheduled(self._values, limit, limit, _PRICINGS[0]):
                best = found
            else:
                too_low = limit + 1
        yield min(best, self.within(best.peak) or best, key=lambda each: each.rank(best.peak))
        limits = (int(best.peak / _DOUBT ** (rung / _RUNGS)) for rung in range(1, _RUNGS + 1))
        squeezed = (scheduled(self._values, limit, _NO_LIMIT, _PRICINGS[0]) for limit in limits)
        distinct = {each.extra_time: each for each in squeezed if each and each.extra_time > best.extra_time}
        yield from (distinct[time] for time in sorted(distinct))
