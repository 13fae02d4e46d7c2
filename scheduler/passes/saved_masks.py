"""Makes the backward pass wait for a bool mask, and not for the wider numbers that are made from it.

Dropout multiplies by `where(mask, scale, 0)`, and so does its gradient. Once each reader has a `where` of
its own, `fuse` joins the two, and those numbers never reach memory.
"""

from collections.abc import Iterator

from scheduler.analysis import Position, Timeline
from scheduler.ir import Command, Record
from scheduler.ir.regions import total_bytes
from scheduler.passes.context import Context


def save_masks(timeline: Timeline, context: Context) -> Iterator[Record]:
    for at in timeline.positions():
        command = timeline[at]
        readers = _backward_readers(timeline, at) if _widens_a_mask(command) else []
        for reader in readers:
            _give_own_copy(timeline, command, reader)
        if readers:
            if timeline.readers(at) == []:
                timeline.remove(at)
            change = f"the backward pass makes {command.out} again from its mask"
            yield Record("fuse", change, command.source, None, (command.out.buffer.name,))


def _widens_a_mask(command: Command) -> bool:
    if command.phase == "backward" or not command.row.algebra.expression or command.beta:
        return False
    masks, out = [view for view in command.inputs if view.size > 1], command.out
    is_own = out.buffer.role == "temporary" and not out.steps and not out.buffer.contiguous
    is_wider = 0 < total_bytes(masks) < out.nbytes
    return is_own and is_wider and all(view.dtype == bool and view.buffer is not out.buffer for view in masks)


def _backward_readers(timeline: Timeline, at: Position) -> list[Position]:
    """Empty unless each of them can take the command in."""
    command = timeline[at]
    reads = [read for read in timeline.readers(at) or () if timeline[read.at].phase == "backward"]
    for read in reads:
        reader = timeline[read.at]
        is_fusible = reader.row.algebra.expression and reader.out.size == read.view.size
        is_local = reader.scope == command.scope and reader.out.buffer is not command.out.buffer
        if not (is_fusible and is_local and not read.view.steps):
            return []
    if reads and any(timeline.write_between(view, at, reads[-1].at) for view in command.inputs):
        return []
    return list(dict.fromkeys(read.at for read in reads))


def _give_own_copy(timeline: Timeline, command: Command, at: Position) -> None:
    reader, own = timeline[at], command.scratch_like(command.out)
    inputs = (own if view.buffer is command.out.buffer else view for view in reader.inputs)
    timeline.put(
        timeline.gap_before(at), reader.replacement(command.op, command.inputs, own, command.attributes)
    )
    timeline.put(at, reader.with_inputs(inputs))
