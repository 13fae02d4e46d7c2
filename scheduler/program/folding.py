"""Works out, while a program is being built, what a view holds if that follows from constants alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.ir import Buffer, Command, View
from scheduler.ir.regions import known_values, seen_as


def folded_values(commands: Sequence[Command], view: View) -> NDArray[Any] | None:
    """What it holds after those commands. They run on their NumPy references, so this suits light work."""
    if (makers := _makers_of(commands, view)) is None:
        return None
    memory: dict[Buffer, NDArray[Any]] = {}

    def read(each: View) -> NDArray[Any]:
        known = known_values(each)
        return np.array(seen_as(each, memory[each.buffer])) if known is None else known

    for command in makers:
        assert command.row.reference is not None
        with np.errstate(all="ignore"):
            found = command.row.reference(command, *map(read, command.reads))
        for out, values in zip(command.outs, found if command.other_outs else [found], strict=True):
            whole = memory.setdefault(out.buffer, np.zeros(out.buffer.shape, out.dtype))
            whole.reshape(-1)[seen_as(out, np.arange(whole.size).reshape(whole.shape))] = values
    return read(view)


def _makers_of(commands: Sequence[Command], view: View) -> list[Command] | None:
    """The commands that it depends on, in order, or None if it depends on more than constants."""
    if view.buffer.role != "temporary":
        return [] if view.buffer.role == "constant" else None
    needed, makers = {view.buffer}, []
    for command in reversed(commands):
        if needed.isdisjoint(out.buffer for out in command.outs):
            continue
        if command.scope or any(each.buffer.role not in ("constant", "temporary") for each in command.reads):
            return None
        needed.update(each.buffer for each in command.reads)
        makers.append(command)
    written = {out.buffer for command in makers for out in command.outs}
    return makers[::-1] if all(each in written or each.role == "constant" for each in needed) else None
