"""Stores in 16 bits the values that wait for the backward pass. The forward pass does not change."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from pykernels._dtypes import DType, is_widening
from scheduler.buffers import Buffer
from scheduler.commands import Command, Listing, Record
from scheduler.ops import Op
from scheduler.regions import is_whole
from scheduler.views import View

_SMALL = 4096  # Bytes. Statistics and the like stay exact.


def narrow_saved(listing: Listing, dtype: DType) -> Listing:
    users: dict[Buffer, list[Command]] = defaultdict(list)
    for command in listing.commands:
        for buffer in dict.fromkeys(view.buffer for view in (*command.inputs, command.out)):
            if buffer.role == "temporary" and buffer.nbytes > _SMALL and is_widening(dtype, buffer.dtype):
                users[buffer].append(command)
    saved_after: dict[Command, list[Buffer]] = defaultdict(list)
    for buffer, commands in users.items():
        if last := _last_forward_use(buffer, commands):
            saved_after[last].append(buffer)

    narrow: dict[Buffer, View] = {}
    rewritten: list[Command] = []
    records = list(listing.records)
    for command in listing.commands:
        wide = {
            view.buffer: View(replace(view.buffer, name=f"{view.buffer.name}'", scope=command.scope))
            for view in command.inputs
            if view.buffer in narrow
        }
        rewritten += (_cast(command, narrow[buffer], view) for buffer, view in wide.items())
        inputs = (
            wide[view.buffer].through(view.steps) if view.buffer in wide else view for view in command.inputs
        )
        rewritten.append(command.on(tuple(inputs), command.out))
        for buffer in saved_after.get(command, ()):
            narrow[buffer] = View(replace(buffer, name=f"{buffer.name}:{dtype}", dtype=dtype))
            rewritten.append(_cast(command, View(buffer), narrow[buffer]))
            records.append(Record("recompute", f"{buffer.name} is saved as {dtype}", command.source))
    return replace(listing, commands=tuple(rewritten), records=tuple(records))


def _last_forward_use(buffer: Buffer, users: list[Command]) -> Command | None:
    """If only gradients read it after that, and none that would make much of its rounding."""
    forward = [at for at, command in enumerate(users) if command.phase != "backward"]
    if not forward or users[forward[-1]].scope != buffer.scope or users[forward[-1]].row.bracket:
        return None
    before, after = users[: forward[-1] + 1], users[forward[-1] + 1 :]
    is_filled = any(each.out.buffer is buffer and is_whole(each.out) for each in before)
    is_only_read = all(each.out.buffer is not buffer and _bears_rounding(each.row) for each in after)
    return before[-1] if is_filled and after and is_only_read else None


def _bears_rounding(row: Op) -> bool:
    return (row.precision != "wide" or row.reads_narrow) and not row.picks_largest


def _cast(beside: Command, source: View, target: View) -> Command:
    return beside.copy_beside(source, target).doing("cast", (source,), target, {"dtype": target.dtype})
