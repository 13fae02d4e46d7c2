"""Shortens the tapes of a loop's gradient, by keeping checkpoints and running rounds again.

The rounds are cut into segments. The forward loop saves only what it carries into each segment. The backward
loop starts each from that checkpoint, runs it forward to fill a short tape, and then undoes it. Both new
pairs of loops have the form of the old one, so they can be cut again, at the cost of one more forward pass.
"""

from collections.abc import Iterator
from dataclasses import replace

from scheduler.analysis import Timeline
from scheduler.ir import Listing, Record
from scheduler.passes.checkpoints.rewriting import with_checkpoints
from scheduler.passes.checkpoints.segments import segmentations
from scheduler.passes.checkpoints.taped import tape_bytes
from scheduler.passes.context import Context

_MOST_CUTS = 64  # Each adds a copy of a body to compile.


def checkpoints(timeline: Timeline, context: Context) -> tuple[Record, ...]:
    budget, plain = context.thrift.budget, timeline.listing()
    if budget is None or not (leaner := list(_leaner_listings(plain))):
        return ()
    # The first and the last are offered whatever the budget, so that a refusal's figure can be met.
    promising = [each for each in leaner[:-1] if tape_bytes(each.commands) <= budget]
    chosen = context.thrift.choose([plain, *promising[:2], leaner[-1]])
    if chosen is not plain:
        timeline.reset(chosen)
    return chosen.records


def _leaner_listings(listing: Listing) -> Iterator[Listing]:
    """Each cuts the loop that gains most, and those that gain about as much."""
    most = 0
    for _ in range(_MOST_CUTS):
        best = max(segmentations(listing.commands), key=lambda each: each.gain, default=None)
        if best is None:
            break
        if 2 * best.gain < most:
            yield listing
            most = 0
        most, loop = max(most, best.gain), best.taped.forward.opening
        change = (
            f"a loop of {loop.attributes['rounds']} rounds keeps a checkpoint every {best.length}, "
            "and its gradient runs the rounds again"
        )
        records = (*listing.records, Record("recompute", change, loop.source))
        listing = replace(listing, commands=with_checkpoints(listing.commands, best), records=records)
    if most:
        yield listing
