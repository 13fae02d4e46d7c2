"""What `compile` and `load` check of `share_state`, before any planning."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from pykernels._internal import device_name
from scheduler.devices import Device, open_device
from scheduler.ir import Buffer, Listing
from scheduler.ir.geometry import Order
from scheduler.runtime.executor import Executor


def device_for(op: str, name: object, shared: Executor | None) -> Device:
    device = open_device(op, name)
    if shared is None:
        return device
    own, theirs = device_name(device.context), device_name(shared.device.context)
    if own != theirs:
        raise TypeError(f"{op}: device is {own!r}, but share_state is on {theirs!r}; they must match")
    return shared.device


def with_state(listing: Listing, constants: Collection[Buffer]) -> Listing:
    """A module's weights that only another plan trains must not stay as they were when it was imported."""
    state = {old: replace(old, role="state") for old in listing.buffers() if old in constants}
    for old in state:
        old.forget_initial()
    return replace(listing.with_buffers(state), named=(*listing.named, *state.values()))


def _has_equal_constants(buffers: Iterable[Buffer], shared: Executor) -> bool:
    """Values that are all alike, such as a number or a norm's first ones, do not count."""
    theirs = {each.buffer.digest for each in shared.all_weights.values() if each.buffer.role == "constant"}
    own = (each.digest for each in buffers if each.role == "constant")
    return bool(theirs) and any(digest in theirs and not digest.is_uniform for digest in own)


def check_names(imported: Collection[Buffer], named: Iterable[str], shared: Executor) -> None:
    """Under other names a module's weights could not follow state, though equal constants can be shared."""
    if any(name in shared.all_state for name in named) or any(
        each.name in shared.all_state or each.name in shared.all_weights for each in imported
    ):
        return
    if shared.all_state or not _has_equal_constants(imported, shared):
        theirs = list(shared.all_state) or [
            name for name, each in shared.all_weights.items() if each.is_named
        ]
        raise ValueError(
            f"compile: the module has names like {min(each.name for each in imported)!r}, and "
            f"share_state has {theirs[:3]}, so nothing would be shared; wrap them alike"
        )


def shared_orders(prefix: str, listing: Listing, shared: Executor | None) -> dict[str, Order]:
    """The layout that the shared state already has, by name."""
    if shared is None:
        return {}
    orders, state = {}, [buffer for buffer in listing.named if buffer.role == "state"]
    for own in state:
        if theirs := shared.all_state.get(own.name):
            if (own.shape, own.dtype) != (theirs.shape, theirs.dtype):
                raise (ValueError if own.dtype == theirs.dtype else TypeError)(
                    f"{prefix}the state {own.name!r} is {own.shape} {own.dtype} here, "
                    f"but {theirs.shape} {theirs.dtype} in share_state"
                )
            orders[own.name] = theirs.axes
    if state and not orders and not _has_equal_constants(listing.buffers(), shared):
        raise ValueError(
            f"{prefix}share_state has the state {list(shared.all_state)} and this program has "
            f"{[own.name for own in state]}, so nothing would be shared"
        )
    return orders
