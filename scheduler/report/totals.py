"""Where all of `memory.total` goes, at the command where most is live."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from scheduler.ir import Listing
from scheduler.planner import Compiled
from scheduler.planner.assembly import lifetimes
from scheduler.report.values import Holder, Kind

# The title of each kind of memory, and what it is or what would make it smaller.
KINDS: dict[Kind, tuple[str, str]] = {
    "state": ("Weights and other state", "Kept from run to run. A budget cannot lower it."),
    "optimizer": ("Optimizer state", "State that only the update uses. A budget cannot lower it."),
    "constant": ("Constants", "Never written, such as frozen weights. A budget cannot lower them."),
    "output": ("Outputs", "The results of a run. A budget cannot lower them."),
    "forward": ("Forward values", "A budget can drop those kept for the backward pass."),
    "recomputed": ("Recomputed values", "Forward values that were dropped, and are needed again."),
    "backward": ("Gradients", "Gradients, and other values of the backward pass."),
    "update": ("Values of the update", "Made after the gradients."),
    "workspace": ("Kernel workspace", "What one kernel needs while it runs."),
    "gaps": ("Gaps in the arena", "Bytes between buffers, which hold nothing at the peak."),
}


class Totals(NamedTuple):
    live: list[int]  # The bytes in use in the arena, at each command.
    peak: int  # The first command with most.
    by_kind: dict[Kind, int]  # They add up to `memory.total`.


def totals_of(compiled: Compiled, holders: Sequence[Holder]) -> Totals:
    in_arena = (each for each in compiled.assembly.buffers if each.offset is not None)
    live = _live_bytes(((b.start, b.end, b.nbytes) for b in in_arena), compiled.listing)
    peak = max(range(len(live)), key=live.__getitem__, default=0)
    sums = Counter[Kind]()
    for holder in (each for each in holders if each.is_live(peak)):
        sums[holder.value_at(peak).kind] += holder.planned.nbytes
    sums["gaps"] = compiled.assembly.memory.arena - max(live, default=0)
    return Totals(live, peak, {kind: sums[kind] for kind in KINDS if sums[kind]})


def peak_as_written(source: Listing) -> int:
    """What an allocator needs that frees each temporary after its last use. Workspace is not counted."""
    lives = lifetimes(source).items()
    blocks = ((*life, buffer.nbytes) for buffer, life in lives if buffer.role == "temporary")
    return max(_live_bytes(blocks, source), default=0)


def _live_bytes(blocks: Iterable[tuple[int, int, int]], listing: Listing) -> list[int]:
    changes = [0] * (len(listing.commands) + 1)
    for start, end, nbytes in blocks:
        changes[start] += nbytes
        changes[end] -= nbytes
    return list(accumulate(changes[:-1]))
