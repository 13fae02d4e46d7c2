"""Follows unwritten elements through copies, with a mask for each buffer that has some.

To use part of a reshape that no strides describe, a plan copies all of it out and back, written or not. So a
plain copy may move a *hole*, an element that holds nothing, as long as nothing else reads it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from scheduler.ir.buffers import Buffer
from scheduler.ir.commands import Command
from scheduler.ir.views import View
from scheduler.verify.faults import unwritten_read
from scheduler.verify.loops import Loops

_Holes: TypeAlias = dict[Buffer, NDArray[np.bool_]]


def is_plain_copy(command: Command) -> bool:
    return command.op == "copy" and command.attributes["alpha"] == 1 and len(command.reads) == 1


def _unite(holes: _Holes, others: _Holes) -> None:
    for buffer, mask in others.items():
        holes[buffer] = mask | holes.get(buffer, False)


def check_holes(commands: Sequence[Command], loops: Loops, sources: Iterable[Buffer]) -> None:
    """Only `sources` are read where no command wrote, so any other buffer gets its holes from a copy."""
    holes = {buffer: np.ones(buffer.size, bool) for buffer in sources}
    at_exits: dict[int, _Holes] = defaultdict(dict)  # By where their loop opens.

    def part(view: View) -> NDArray[np.bool_]:
        assert view.placement is not None
        shape, strides, offset = view.placement
        return np.ndarray(shape, bool, holes[view.buffer], offset, strides)

    def play(at: int) -> None:
        command, out = commands[at], commands[at].out
        holed = [view for view in command.reads if view.buffer in holes and view.size and part(view).any()]
        if holed and not is_plain_copy(command):
            raise unwritten_read(commands, at, holed[0].buffer)
        if holed and out.buffer not in holes:
            holes[out.buffer] = np.zeros(out.buffer.size, bool)
        for each in (each for each in command.outs if each.buffer in holes and each.size):
            part(each)[...] = part(holed[0]).copy() if holed else False

    def play_all(at: int, stop: int) -> None:
        while at < stop:
            play(at)
            if at in loops.exits:
                _unite(at_exits[loops.exits[at]], holes)
            if (close := loops.closes.get(at)) is not None:
                play_rounds(at + 1, close + 1)
                _unite(holes, at_exits.pop(at, {}))
                at = close
            at += 1

    def play_rounds(start: int, stop: int) -> None:
        """Each starts with the holes that any before it started with, until one leaves no new hole."""
        targets = {out.buffer for command in commands[start:stop] for out in command.outs}
        while True:
            before = {buffer: holes[buffer].copy() for buffer in targets if buffer in holes}
            play_all(start, stop)
            if not any((holes[each] > before.get(each, False)).any() for each in targets if each in holes):
                return
            _unite(holes, before)

    play_all(0, len(commands))
    for buffer, mask in holes.items():
        if buffer.role in ("output", "state") and mask.any():
            raise unwritten_read(commands, len(commands), buffer)
