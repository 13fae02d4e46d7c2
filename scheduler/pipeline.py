"""The order of the passes."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import replace

from scheduler.analysis import Timeline
from scheduler.assembly import Preparer, prepare
from scheduler.commands import Listing, Record, Saving
from scheduler.devices.cpu import evaluate
from scheduler.geometry import Order
from scheduler.options import Options
from scheduler.passes.addto import addto
from scheduler.passes.fuse import fuse_chains, fuse_products
from scheduler.passes.layout import layout
from scheduler.passes.merge import merge
from scheduler.passes.narrow_saved import narrow_saved
from scheduler.passes.reorder import reorder
from scheduler.passes.simplify import simplify
from scheduler.passes.weights import fold_into_weights


def laid_out(
    source: Listing, options: Options, state_orders: Mapping[str, Order], prepare_one: Preparer
) -> Draft:
    draft = Draft(source, prepare_one)
    if options.runs("simplify"):
        draft.note("simplify", simplify(draft.uses, evaluate))
    if options.works_on_weights and (folds := fold_into_weights(draft.uses)):
        draft.note("layout", folds)
    if options.saved_dtype is not None:
        listing = narrow_saved(draft.uses.listing(), options.saved_dtype)
        draft.uses = Timeline(listing)
        draft.note("recompute", list(listing.records))
    if options.runs("fuse"):
        draft.note("fuse", fuse_products(draft.uses))
    if options.runs("addto"):
        draft.note("addto", addto(draft.uses, options.max_inplace_grad_add))
    if options.runs("fuse"):
        folds_pairs = options.runs("addto") and options.max_inplace_grad_add > 2
        draft.note("fuse", fuse_chains(draft.uses, adds_residuals=folds_pairs))
    listing, records = layout(draft.uses.listing(), state_orders, options.runs("layout"))
    draft.uses = Timeline(listing)
    draft.note("layout", records)
    return draft


def with_memory_shared(draft: Draft, options: Options) -> Listing:
    draft.count_workspaces()
    draft.note("workspace", [])

    # A merge that lengthens a large buffer's life is judged against the peak, so it waits until that is low.
    draft.reorder_if(options.runs("reorder"))
    for may_grow in (False, True) if options.runs("merge") else ():
        edits = draft.uses.edits
        records = merge(draft.uses, options.disable, may_grow)
        draft.note("merge", [each for each in records if may_grow or not each.refusal])
        draft.reorder_if(options.runs("reorder") and draft.uses.edits > edits)
    return draft.listing()


class Draft:
    """The list as it stands, with what each pass has done to it."""

    def __init__(self, listing: Listing, prepare_one: Preparer) -> None:
        self.uses, self._prepare_one = Timeline(listing), prepare_one
        self._records = list(listing.records)
        self._savings: dict[str, Saving] = {}
        self._commands, self._peak = len(self.uses), self.uses.occupancy.peak().arena

    def continued(self, listing: Listing) -> Draft:
        """Another, which goes on from what `recompute` has made of this one."""
        draft = copy(self)
        draft.uses, draft._records, draft._savings = (
            Timeline(listing),
            list(self._records),
            dict(self._savings),
        )
        if listing.records:
            draft.note("recompute", list(listing.records))
        return draft

    def count_workspaces(self) -> None:
        """Only once commands have their strides, and only for a new timeline."""
        self.uses.occupancy.add_workspaces(self._workspaces())

    def reorder_if(self, is_wanted: bool) -> None:
        if is_wanted:
            found = reorder(self.uses, self._workspaces())
            if found:
                self.uses = Timeline(found[0])
                self.count_workspaces()
            self.note("reorder", found[1] if found else [])

    def note(self, name: str, records: list[Record]) -> None:
        self._records += records
        commands, peak = len(self.uses), self.uses.occupancy.peak().arena
        _, fewer, lower = self._savings.get(name, (name, 0, 0))
        self._savings[name] = Saving(name, fewer + self._commands - commands, lower + self._peak - peak)
        self._commands, self._peak = commands, peak

    def listing(self) -> Listing:
        savings = tuple(self._savings.values())
        return replace(self.uses.listing(), records=tuple(self._records), savings=savings)

    def _workspaces(self) -> list[int]:
        launches = prepare(self.uses.listing(), self._prepare_one)
        return [launch.workspace_bytes if launch else 0 for launch in launches]
