"""Takes out of a backward pass the work on gradients that are known to be zero, as for an unused result."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from scheduler.ir import Buffer, Command, View
from scheduler.ir.regions import is_whole
from scheduler.ops.fused import with_zero_terms


def overwrites(command: Command, buffer: Buffer) -> bool:
    is_read = any(view.buffer is buffer for view in command.reads)
    return not is_read and any(out.buffer is buffer and is_whole(out) for out in command.outs)


def without_zeros(
    commands: Sequence[Command], absent: Sequence[Buffer], present: Collection[Buffer]
) -> tuple[list[Command], set[Buffer]]:
    """Also gives the buffers that are zero at the end. The commands must be linear in those two together.

    So one that reads only absent gradients gives zeros, even where it would have multiplied 0 by infinity.
    """
    zeros, others = set(absent), set(present)
    kept = [commands[0].fill_beside(View(each), 0) for each in absent]
    for command in commands:
        read, written = ({view.buffer for view in views} for views in (command.reads, command.outs))
        if not read.isdisjoint(others):
            left = [command] if read.isdisjoint(zeros) else [*_partly_zero(command, zeros, others)]
            kept += left
            # Of several results, perhaps only some add onto a gradient that is present.
            reached = [each for each in left if any(view.buffer in others for view in each.reads)]
            others.update(out.buffer for each in reached for out in each.outs)
            zeros = (zeros | written) - others
        elif not read.isdisjoint(zeros):
            kept += (command.fill_beside(out, 0) for out in command.outs)
            zeros |= written - others
        else:
            kept.append(command)
            zeros -= {each for each in written if overwrites(command, each)}
    return kept, zeros


def _partly_zero(command: Command, zeros: set[Buffer], others: set[Buffer]) -> Iterator[Command]:
    operands = command.inputs[: len(command.inputs) - len(command.residual)]
    buffers = {view.buffer for view in operands}
    if buffers.isdisjoint(others) and not buffers.isdisjoint(zeros):  # Only what it adds onto is left.
        terms = [(each, command.residual_factor) for each in command.residual]
        terms = terms or [*zip(command.outs, command.betas, strict=True)]
        for out, (term, factor) in zip(command.outs, terms, strict=True):
            scaled = command.copy_beside(term, out).with_attributes(alpha=factor)
            yield scaled if factor else command.fill_beside(out, 0)
    elif any(view.buffer in zeros for view in command.residual):
        yield replace(command, inputs=operands, residual_factor=0)
    elif command.row.algebra.expression and not command.beta:
        yield with_zero_terms(command, zeros, others)
    else:
        yield command
