"""Runs the pipeline, prepares the kernels, places the buffers and verifies the result."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from scheduler.devices.base import Device, prepare_all
from scheduler.devices.gpu import Gpu
from scheduler.inspection import collector_paused
from scheduler.ir import Listing
from scheduler.ir.geometry import Order
from scheduler.passes.context import Context, MemoryPressure, Recomputation
from scheduler.planner.assembly import Assembly, assemble
from scheduler.planner.budget import Draft, Finished, OverBudget, within
from scheduler.planner.options import Options
from scheduler.planner.pipeline import PIPELINE, RECOMPUTE_AT, PassManager
from scheduler.planner.tuning import Tuner
from scheduler.verify import verify


class Compiled(NamedTuple):
    source: Listing  # The program as it was written.
    options: Options
    listing: Listing  # What the passes made of it.
    assembly: Assembly


@collector_paused()
def compile_listing(
    source: Listing, device: Device, options: Options, state_orders: Mapping[str, Order]
) -> Compiled:
    """Also tries without the options that can cost memory.

    With `saved_dtype`, a narrow copy is alive beside its original for a moment. `fast_math` needs workspace
    and larger weights, but is given up only if a budget cannot be met with it.
    """
    found, refusals, shared = [], [], options.context(device)
    speeds = [options.fast_math] + [False] * (options.fast_math and options.memory_budget is not None)
    for fast_math, saved_dtype in product(speeds, dict.fromkeys([options.saved_dtype, None])):
        context = replace(shared, fast_math=fast_math, saved_dtype=saved_dtype, state_orders=state_orders)
        try:
            found.append(_compiled(source, options, context))
        except OverBudget as refusal:
            refusals.append(refusal)
        if found and options.memory_budget is not None:
            break
    if not found:
        raise min(refusals, key=lambda each: each.enough)
    leanest = min(found, key=lambda each: each.assembly.memory.total)
    verify(leanest.listing, leanest.assembly.arena)
    return leanest


def _compiled(source: Listing, options: Options, context: Context) -> Compiled:
    tuner = Tuner(context.device) if options.tune and isinstance(context.device, Gpu) else None

    def draft_at(level: int) -> Draft:
        own, passes = (
            replace(context, pressure=MemoryPressure(options.memory_budget, level)),
            PassManager(source),
        )
        laid_out = passes.run(PIPELINE[:RECOMPUTE_AT], own)

        def finish(recomputation: Recomputation | None) -> Finished:
            rest = PassManager(laid_out) if recomputation else passes  # Only the first try has none.
            listing = rest.run(PIPELINE[RECOMPUTE_AT:], replace(own, recomputation=recomputation))
            launches = prepare_all(listing.commands, tuner.prepare if tuner else own.prepare)
            if tuner:
                listing = replace(listing, records=(*listing.records, *tuner.records))
            return Finished(listing, assemble(listing, launches, share_memory=options.runs("pack")))

        return Draft(laid_out, own, finish)

    return Compiled(source, options, *within(options.memory_budget, draft_at))
