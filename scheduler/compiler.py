"""From a program to a plan."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from numpy.typing import DTypeLike

from pykernels._cuda import device_name
from scheduler.assembly import Assembly, assemble, prepare
from scheduler.budget import OverBudget, within
from scheduler.buffers import Buffer
from scheduler.commands import Listing
from scheduler.devices import Device, open_device
from scheduler.devices.gpu import Gpu
from scheduler.geometry import Order
from scheduler.options import Options, checked_options
from scheduler.passes.check import check
from scheduler.passes.specialize import specialize
from scheduler.passes.weights import pack_weights
from scheduler.pipeline import laid_out, with_memory_shared
from scheduler.plan import Plan
from scheduler.program import Program
from scheduler.residence import Residence
from scheduler.tuning import Tuner
from scheduler.verify import Arena, verify

_Planned = tuple[Listing, Assembly, list[int]]  # The last has each command's bytes of workspace.


def compile(
    program: Program,
    device: str = "cpu",
    *,
    optimize: bool = True,
    disable: str | Iterable[str] = (),
    max_inplace_grad_add: int = 8,
    memory_budget: int | str | None = None,
    saved_dtype: DTypeLike | None = None,
    share_state: Plan | None = None,
    tune: bool = False,
) -> Plan:
    """Plans the program's memory and prepares its kernels. The program is not changed.

    `optimize=False` gives every buffer its own memory, and `disable` names passes to leave out. A sum of
    `max_inplace_grad_add` terms or more stays one add. `share_state` is a plan whose state of the same
    names is used in place of the program's initial state. On a GPU, `tune` chooses each product's kernel
    by timing it. `memory_budget` bounds `plan.memory.total`, by computing some values twice. `saved_dtype`
    is a 16-bit type for the values that wait for the backward pass.
    """
    if not isinstance(program, Program):
        raise TypeError(f"compile: program is a {type(program).__name__}, but must be a scheduler.Program")
    if share_state is not None and not isinstance(share_state, Plan):
        raise TypeError(f"compile: share_state is a {type(share_state).__name__}, but must be a plan")
    options = checked_options(optimize, disable, max_inplace_grad_add, tune, memory_budget, saved_dtype)
    lender = share_state._residence if share_state else None
    if lender and (frozen := program._provenance.frozen_state.intersection(lender.family)):
        raise ValueError(
            f"compile: converting made constants of {sorted(frozen)}, so they cannot come from "
            "share_state; build the program from the trained arrays, and convert that"
        )
    listing = program._listing()
    if lender and (imported := program._provenance.imported):
        shared = {buffer for buffer in imported if buffer.name in lender.family}
        if not shared and lender.family.keys().isdisjoint(program._named):
            raise ValueError(
                f"compile: the module has names like {min(each.name for each in imported)!r}, and "
                f"share_state has {list(lender.family)[:3]}, so nothing would be shared; wrap them alike"
            )
        listing = _with_state(listing, shared)
    return compile_listing(listing, _device(device, lender), options, lender)


def _with_state(listing: Listing, constants: set[Buffer]) -> Listing:
    """A module's weights that only another plan trains must not stay as they were when it was imported."""
    state = {old: replace(old, role="state") for old in listing.buffers() if old in constants}
    return replace(listing.with_buffers(state), named=(*listing.named, *state.values()))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The many short-lived objects would set off scans of the whole program, which outweigh the passes."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def compile_listing(source: Listing, place: Device, options: Options, lender: Residence | None) -> Plan:
    listing = check(source)
    if options.runs("specialize"):
        listing = specialize(listing, place.specialized)
    lent = _lent_orders(listing, lender) if lender else {}
    listing, assembly, sizes = _leanest(lambda each: _planned(listing, place, each, lent), options)
    verify(listing, Arena(assembly.memory.arena, assembly.buffer_offsets, assembly.workspace_offsets, sizes))
    residence = Residence(listing, assembly, place, lender, use_graphs=options.runs("graph"))
    for buffer in set(assembly.blocks).difference(source.buffers()):
        if buffer.role == "constant":
            buffer.forget_initial()
    return Plan(source, options, listing, assembly, residence)


def _leanest(planned: Callable[[Options], _Planned], options: Options) -> _Planned:
    """A narrow copy is alive beside its original for a moment, so `saved_dtype` can raise the peak."""
    found, refusals = [], []
    for each in dict.fromkeys([options, replace(options, saved_dtype=None)]):
        try:
            found.append(planned(each))
        except OverBudget as refusal:
            refusals.append(refusal)
        if found and options.memory_budget is not None:
            break
    if not found:
        raise min(refusals, key=lambda refusal: refusal.enough)
    return min(found, key=lambda each: each[1].memory.total)


def _planned(listing: Listing, place: Device, options: Options, lent: dict[str, Order]) -> _Planned:
    prepare_once = cache(place.prepare)
    tuner = Tuner(place) if options.tune and isinstance(place, Gpu) else None
    draft = laid_out(listing, options, lent, prepare_once)

    def finish(listing: Listing) -> tuple[_Planned, int]:
        listing = with_memory_shared(
            draft if options.memory_budget is None else draft.continued(listing), options
        )
        if options.works_on_weights:
            listing = pack_weights(listing, place.packed_weights)
        launches = prepare(listing, tuner.prepare if tuner else prepare_once)
        if tuner:
            listing = replace(listing, records=(*listing.records, *tuner.records))
        assembly = assemble(listing, launches, share_memory=options.runs("pack"))
        sizes = [launch.workspace_bytes if launch else 0 for launch in launches]
        return (listing, assembly, sizes), assembly.memory.total

    return within(options.memory_budget, draft.uses.listing(), finish, options.runs("recompute"))


def _device(name: object, lender: Residence | None) -> Device:
    device = open_device("compile", name)
    if lender is None:
        return device
    own, lent = device_name(device.context), device_name(lender.device.context)
    if own != lent:
        raise TypeError(f"compile: device is {own!r}, but share_state is on {lent!r}; they must match")
    return lender.device


def _lent_orders(listing: Listing, lender: Residence) -> dict[str, Order]:
    """The layout that the shared state already has, by name."""
    orders, state = {}, [buffer for buffer in listing.named if buffer.role == "state"]
    for own in state:
        if lent := lender.family.get(own.name):
            if (own.shape, own.dtype) != (lent.shape, lent.dtype):
                raise (ValueError if own.dtype == lent.dtype else TypeError)(
                    f"compile: the state {own.name!r} is {own.shape} {own.dtype} here, "
                    f"but {lent.shape} {lent.dtype} in share_state"
                )
            orders[own.name] = lent.order or tuple(range(len(lent.shape)))
    if state and not orders:
        raise ValueError(
            f"compile: share_state has the state {list(lender.family)} and this program has "
            f"{[own.name for own in state]}, so nothing would be shared"
        )
    return orders
