"""Carries values that are known at compile time to their readers, and works out what follows from them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.analysis import Position, Timeline
from scheduler.devices.cpu import evaluate
from scheduler.ir import Buffer, Command, Record, View
from scheduler.ir.regions import (
    constant_view,
    covers,
    is_whole,
    known_number,
    known_values,
    moved,
    steps_between,
    total_bytes,
)
from scheduler.passes.origins import folded_constant

_SMALL = 4096  # Bytes. A larger result is kept only if it is no larger than what it is made from.
_MOST_OPERATIONS = 2**28  # Folding is done on the CPU, whatever the plan's device.


class Constants:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._sources: set[Buffer] = set()  # Those that a fill or a copy of a constant has written.
        self._numbers: dict[tuple[np.dtype[Any], str], View] = {}

    def simplify(self, at: Position) -> Iterator[Record]:
        timeline = self._timeline
        original = command = timeline[at]
        if not self._sources.isdisjoint(view.buffer for view in command.inputs):
            inputs = tuple(self._known(view, at) for view in command.inputs)
            if any(new is not old for new, old in zip(inputs, command.inputs, strict=True)):
                command = command.with_inputs(inputs)
        if any(view.buffer.role == "constant" for view in command.inputs):
            command = (command.row.algebra.simplified and command.row.algebra.simplified(command)) or command
        if command.beta and adds_onto_zeros(timeline, at):
            command = command.with_attributes(beta=0)
        commands = _folded(command) or [command]
        self._sources.update(
            c.out.buffer for c in commands if c.row.algebra.constant or _copies_a_constant(c)
        )
        if commands[0] is not original:
            timeline.put_all(at, commands)
            yield Record("simplify", f"{original.op} becomes {'; '.join(map(str, commands))}", command.source)

    def _known(self, view: View, at: Position) -> View:
        """A constant that holds what the view does, or else the view."""
        write = self._timeline.last_write(view, at) if view.buffer in self._sources else None
        maker = write and write.command
        if maker is None:
            return view
        if maker.row.algebra.constant and (self._timeline[at].row.operands.elementwise or view.size == 1):
            return self._number(maker, view) if covers(maker.out, view) else view
        if _copies_a_constant(maker) and steps_between(maker.out, view) is not None:
            known = moved(view, maker.out, maker.inputs[0])
            return known if known.placement else view
        return view

    def _number(self, fill: Command, view: View) -> View:
        """What the fill writes. It has the view's shape only if that is one element."""
        assert fill.row.algebra.constant is not None
        key = view.dtype, repr(fill.row.algebra.constant(fill))
        if key not in self._numbers:
            self._numbers[key] = constant_view(key[1], evaluate(fill.on((), _scratch((), view)))[0])
        return self._numbers[key].reshape(view.shape) if view.size == 1 else self._numbers[key]


def _folded(command: Command) -> list[Command] | None:
    """A fill or a copy of a constant for each result, if the command reads only constants."""
    if not command.inputs or not all(view.buffer.role == "constant" for view in command.reads):
        return None
    if command.can_stop or not command.out.size or command.attributes.get("engine") == "cudnn":
        return None
    if not command.row.operands.elementwise and command.row.cost(command) > _MOST_OPERATIONS:
        return None
    is_uniform = command.row.operands.elementwise and all(view.size == 1 for view in command.inputs)
    grows = total_bytes(command.outs) > max(total_bytes(command.inputs), _SMALL)
    if not is_uniform and (grows or _gains_nothing(command)):
        return None
    inputs = [np.asarray(known_values(view), order="C") for view in command.inputs]
    operands = tuple(constant_view("", values.reshape(()) if is_uniform else values) for values in inputs)
    scratch = (_scratch(() if is_uniform else out.shape, out) for out in command.outs)
    folded = []
    for out, values in zip(command.outs, evaluate(command.on(operands, *scratch)), strict=True):
        number = known_number(known := _result(command, f"{out.buffer.name}*", values))
        folded.append(command.copy_beside(known, out) if number is None else command.fill_beside(out, number))
    return folded


def _result(command: Command, name: str, values: NDArray[Any]) -> View:
    """If the command only moves or scales a constant, the plan need not keep that as well."""
    algebra = command.row.algebra
    if command.is_assignment:
        return folded_constant(name, values, command.inputs[0])
    if scaling := algebra.scaling and algebra.scaling(command):
        return folded_constant(name, values, scaling[0], scaling[1].real)
    if (affine := algebra.affine and algebra.affine(command)) and not affine.offset.any():
        return folded_constant(name, values, affine.view, affine.slope)
    return constant_view(name, values)


def adds_onto_zeros(timeline: Timeline, at: Position) -> bool:
    """Whether the command's beta could be 0."""

    def holds_zeros(out: View) -> bool:
        write = timeline.last_write(out, at)
        fill = write and write.command
        value = fill and fill.row.algebra.constant
        return bool(fill and value and value(fill) == 0 and covers(fill.out, out))

    command = timeline[at]
    return all(map(holds_zeros, command.accumulators)) and all(beta * 0 == 0 for beta in command.betas)


def _copies_a_constant(command: Command) -> bool:
    source = command.inputs[0] if len(command.inputs) == 1 else None
    if source is None or source.buffer.role != "constant" or not command.is_assignment:
        return False
    return source.shape == command.out.shape and not command.out.buffer.contiguous


def _gains_nothing(command: Command) -> bool:
    """A copy is worth doing early only if it rearranges a constant into a buffer that then goes."""
    if not command.is_assignment:
        return False
    out = command.out
    is_plain = not command.inputs[0].steps and command.inputs[0].shape == out.shape
    return is_plain or out.buffer.role != "temporary" or not is_whole(out)


def _scratch(shape: tuple[int, ...], like: View) -> View:
    return View(Buffer("", shape, like.dtype))
