"""From a program to a plan."""

from collections.abc import Iterable
from dataclasses import replace

from numpy.typing import DTypeLike

from pykernels._internal import device_name
from scheduler.devices import Device, open_device
from scheduler.ir import Buffer, Listing
from scheduler.ir.geometry import Order
from scheduler.plan import Plan, executor_of
from scheduler.planner import compile_listing
from scheduler.planner.options import checked_options
from scheduler.program import Program, editor_of
from scheduler.runtime.executor import Executor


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
    editor, shared = editor_of(program), executor_of(share_state) if share_state else None
    if shared and (frozen := editor.provenance.frozen_state.intersection(shared.all_state)):
        raise ValueError(
            f"compile: converting made constants of {sorted(frozen)}, so they cannot come from "
            "share_state; build the program from the trained arrays, and convert that"
        )
    listing = editor.listing()
    if shared and (imported := editor.provenance.imported):
        weights = {buffer for buffer in imported if buffer.name in shared.all_state}
        if not weights and shared.all_state.keys().isdisjoint(editor.named):
            raise ValueError(
                f"compile: the module has names like {min(each.name for each in imported)!r}, and "
                f"share_state has {list(shared.all_state)[:3]}, so nothing would be shared; wrap them alike"
            )
        listing = _with_state(listing, weights)
    place, orders = _device(device, shared), _shared_orders(listing, shared) if shared else {}
    return Plan(compile_listing(listing, place, options, orders), place, shared)


def _with_state(listing: Listing, constants: set[Buffer]) -> Listing:
    """A module's weights that only another plan trains must not stay as they were when it was imported."""
    state = {old: replace(old, role="state") for old in listing.buffers() if old in constants}
    return replace(listing.with_buffers(state), named=(*listing.named, *state.values()))


def _device(name: object, shared: Executor | None) -> Device:
    device = open_device("compile", name)
    if shared is None:
        return device
    own, theirs = device_name(device.context), device_name(shared.device.context)
    if own != theirs:
        raise TypeError(f"compile: device is {own!r}, but share_state is on {theirs!r}; they must match")
    return shared.device


def _shared_orders(listing: Listing, shared: Executor) -> dict[str, Order]:
    """The layout that the shared state already has, by name."""
    orders, state = {}, [buffer for buffer in listing.named if buffer.role == "state"]
    for own in state:
        if theirs := shared.all_state.get(own.name):
            if (own.shape, own.dtype) != (theirs.shape, theirs.dtype):
                raise (ValueError if own.dtype == theirs.dtype else TypeError)(
                    f"compile: the state {own.name!r} is {own.shape} {own.dtype} here, "
                    f"but {theirs.shape} {theirs.dtype} in share_state"
                )
            orders[own.name] = theirs.order or tuple(range(len(theirs.shape)))
    if state and not orders:
        raise ValueError(
            f"compile: share_state has the state {list(shared.all_state)} and this program has "
            f"{[own.name for own in state]}, so nothing would be shared"
        )
    return orders
