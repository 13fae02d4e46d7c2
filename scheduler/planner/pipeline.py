"""The passes in their order, and what runs them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from scheduler.analysis import Timeline
from scheduler.ir import Listing, Saving
from scheduler.passes.addto import addto
from scheduler.passes.attention import attention
from scheduler.passes.bundle import bundle
from scheduler.passes.caches import write_in_place
from scheduler.passes.check import check
from scheduler.passes.checkpoints import checkpoints
from scheduler.passes.chunk import chunk
from scheduler.passes.context import Context, Pass
from scheduler.passes.fast_math import fast_math
from scheduler.passes.fold_weights import fold_into_weights
from scheduler.passes.fuse import fuse_chains, fuse_products
from scheduler.passes.layout import layout
from scheduler.passes.merge import merge, merge_without_growth
from scheduler.passes.narrow_saved import narrow_saved
from scheduler.passes.pack_weights import pack_weights
from scheduler.passes.padding import pad_rows
from scheduler.passes.recompute import recompute
from scheduler.passes.reorder import reorder
from scheduler.passes.saved_masks import save_masks
from scheduler.passes.simplify import simplify
from scheduler.passes.specialize import specialize
from scheduler.passes.stacking import stack_products
from scheduler.passes.stage import stage
from scheduler.passes.tails import take_tails
from scheduler.passes.workspace import count_workspaces


class Stage(NamedTuple):
    run: Pass
    name: str  # In the table of savings that `explain()` prints.
    switches: tuple[str, ...] = ()  # `disable=` takes these names, and any of them leaves the stage out.
    is_quiet: bool = False  # It is in that table only if it changes a figure.


PIPELINE = (
    Stage(check, "check", is_quiet=True),
    # After check, which needs tables to be indexed by loops' own counts, and before a body is rearranged.
    Stage(checkpoints, "recompute", ("recompute",), is_quiet=True),
    Stage(specialize, "specialize", ("specialize",), is_quiet=True),
    Stage(simplify, "simplify", ("simplify",)),
    # Before any pass moves the copies that it looks for.
    Stage(write_in_place, "merge", ("merge",), is_quiet=True),
    # It needs unread values gone and numbers known, and leaves masks that are unread, or that layers repeat.
    Stage(attention, "attention", ("attention",), is_quiet=True),
    Stage(simplify, "simplify", ("simplify",)),
    # Before fuse, so that an epilogue can take what follows. It needs the constants that simplify finds.
    Stage(fold_into_weights, "layout", ("layout", "simplify"), is_quiet=True),
    # Before the passes that fuse and merge, which then see each chunk as ordinary commands.
    Stage(chunk, "chunk", ("chunk",), is_quiet=True),
    Stage(stack_products, "addto", ("addto",), is_quiet=True),
    # After attention has taken its own dropout, and before narrow_saved would store the same numbers.
    Stage(save_masks, "fuse", ("fuse",), is_quiet=True),
    Stage(narrow_saved, "recompute", is_quiet=True),
    # A bias comes before a residual add and an activation after it, so fuse runs on both sides of addto.
    Stage(fuse_products, "fuse", ("fuse",)),
    Stage(addto, "addto", ("addto",)),
    Stage(fuse_chains, "fuse", ("fuse",)),
    Stage(layout, "layout"),
    Stage(fast_math, "fast_math", is_quiet=True),  # The device needs strides to tell what pays.
    # To meet a memory budget, the stages from here on run again with more values dropped.
    Stage(recompute, "recompute", ("recompute",), is_quiet=True),
    Stage(count_workspaces, "workspace"),
    # A merge that lengthens a large buffer's life is judged against the peak, so it waits until that is low.
    Stage(reorder, "reorder", ("reorder",)),
    Stage(merge_without_growth, "merge", ("merge",)),
    Stage(reorder, "reorder", ("reorder",)),
    Stage(merge, "merge", ("merge",)),
    Stage(reorder, "reorder", ("reorder",)),
    Stage(pad_rows, "layout", ("layout",), is_quiet=True),
    Stage(pack_weights, "layout", ("layout", "simplify"), is_quiet=True),  # Once every stride is final.
    Stage(take_tails, "fuse", ("fuse", "tail"), is_quiet=True),
    Stage(stage, "stage", ("stage",), is_quiet=True),
    Stage(bundle, "bundle", ("bundle", "stage", "fuse"), is_quiet=True),
)
RECOMPUTE_AT = [each.run for each in PIPELINE].index(recompute)


class PassManager:
    """The list as it stands, with what each pass has done to it."""

    def __init__(self, listing: Listing) -> None:
        self._timeline, self._records = Timeline(listing), listing.records
        self._savings = {saving.pass_name: saving for saving in listing.savings}
        self._edits_after: dict[Pass, int] = {}

    def run(self, stages: Iterable[Stage], context: Context) -> Listing:
        timeline = self._timeline
        for run, name, switches, is_quiet in stages:
            is_repeat = self._edits_after.get(run) == timeline.edits  # It would find nothing new.
            if is_repeat or not all(map(context.runs, switches)):
                continue
            commands, peak = len(timeline), timeline.occupancy.peak().arena
            self._records += tuple(run(timeline, context))
            self._edits_after[run] = timeline.edits
            fewer, lower = commands - len(timeline), peak - timeline.occupancy.peak().arena
            if fewer or lower or not is_quiet:
                earlier = self._savings.get(name, Saving(name, 0, 0))
                self._savings[name] = Saving(name, earlier.commands + fewer, earlier.peak_bytes + lower)
        return replace(timeline.listing(), records=self._records, savings=tuple(self._savings.values()))
