"""Shortens the tapes of a loop's gradient, by keeping checkpoints and running rounds again.

The rounds are cut into segments. The forward loop saves only what it carries into each segment. The backward
loop starts each from that checkpoint, runs it forward to fill a short tape, and then undoes it. Both new
pairs of loops have the form of the old one, so they can be cut again, at the cost of one more forward pass.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

from scheduler.analysis import Timeline
from scheduler.ir import Command, Listing, Record
from scheduler.passes.checkpoints.rewriting import with_checkpoints
from scheduler.passes.checkpoints.segments import Segmentation, segmentations
from scheduler.passes.checkpoints.taped import tape_bytes
from scheduler.passes.context import Context

_MOST_LEVELS = 8  # By then little is left to gain.


def checkpoints(timeline: Timeline, context: Context) -> tuple[Record, ...]:
    budget, plain = context.pressure.budget, timeline.listing()
    if budget is None or not (leaner := list(_leaner_listings(plain))):
        return ()
    # The first and the last are offered whatever the budget, so that a refusal's figure can be met.
    promising = [each for each in leaner[:-1] if tape_bytes(each.commands) <= budget]
    chosen = context.pressure.choose([plain, *promising, leaner[-1]])
    if chosen is not plain:
        timeline.reset(chosen)
    return chosen.records


def _leaner_listings(listing: Listing) -> Iterator[Listing]:
    """Each costs at most one more forward pass than the one before."""
    for _ in range(_MOST_LEVELS):
        if not (loops := _loops_to_cut(listing)):
            return
        yield reduce(partial(_cut, may_pool=True), loops, listing)
        listing = reduce(partial(_cut, may_pool=False), loops, listing)


def _loops_to_cut(listing: Listing) -> list[Command]:
    """The one that gains most, and those apart from it that gain about as much."""
    chosen: list[Segmentation] = []
    for each in sorted(segmentations(listing.commands), key=lambda each: -each.gain):
        if not chosen or (
            2 * each.gain >= chosen[0].gain and not any(each.taped.meets(other.taped) for other in chosen)
        ):
            chosen.append(each)
    return [each.taped.forward.opening for each in chosen]


def _cut(listing: Listing, loop: Command, may_pool: bool) -> Listing:
    found = (each for each in segmentations(listing.commands) if each.taped.forward.opening is loop)
    if (best := max(found, key=lambda each: each.gain, default=None)) is None:
        return listing
    best = best.pooled() if may_pool else best
    change = (
        f"a loop of {loop.attributes['rounds']} rounds keeps a checkpoint at {len(best.spacing.ends)} of "
        "them, and its gradient runs the rounds again"
    )
    records = (*listing.records, Record("recompute", change, loop.source))
    return replace(listing, commands=with_checkpoints(listing.commands, best), records=records)
