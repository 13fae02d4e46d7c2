"""Packs constant weights once, in the form that their CPU kernels read."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from pykernels._internal import FLOATS, pages
from scheduler.analysis import Position, Timeline
from scheduler.devices import Device
from scheduler.devices.constants import Held
from scheduler.devices.packing import Packing
from scheduler.ir import Buffer, Command, Record, View
from scheduler.ir.regions import is_whole
from scheduler.ir.values import LEAST_SHARED
from scheduler.passes.context import Context


def constant_weights(command: Command) -> View | None:
    weights = command.inputs[1] if command.row.algebra.channel_axes else None
    if weights is None or weights.buffer.role != "constant" or weights.dtype not in FLOATS:
        return None
    return weights if is_whole(weights) and weights.size and weights.ndim > 1 else None


def pack_weights(timeline: Timeline, context: Context) -> Iterator[Record]:
    """Only where the packed form serves every reader, so that no weights are kept twice.

    For the same reason, weights that a plan on the device already holds are read in the form they have there.
    """
    if context.device.context is not None:
        return
    readers: dict[Buffer, list[Position]] = defaultdict(list)
    for at in timeline.positions():
        for buffer in {view.buffer for view in timeline[at].inputs if view.buffer.role == "constant"}:
            readers[buffer].append(at)
    held = context.device.constants.by_digest()
    for buffer, places in readers.items():
        commands = [timeline[at] for at in places]
        if not all(_reads_only_as_weights(command, buffer) for command in commands):
            continue
        form = _packing(buffer, View(_blank(buffer)), commands, context.device) or buffer
        if held and buffer.nbytes >= LEAST_SHARED and (alike := held.get(buffer.digest)):
            # If only one form is held, the order cannot matter, and the plain one needs no packing to try.
            forms = chain(
                [form] if alike[1:] else [buffer, form], _other_forms(buffer, commands, context.device)
            )
            form = next(filter(None, (_if_among(each, alike) for each in forms)), form)
        if isinstance(form, Packing):
            stored = View(Buffer(buffer.name, (form.size,), buffer.dtype, "constant", origin=form))
            for at, command in zip(places, commands, strict=True):
                was = form.whole.through(command.inputs[1].steps)
                timeline.put(at, replace(_with_weights(command, stored), packed_from=was))
            yield Record("layout", f"{buffer.name} is packed", commands[0].source, None, (buffer.name,))
        elif form is not buffer:
            for at, command in zip(places, commands, strict=True):
                timeline.put(at, _with_weights(command, View(form).through(command.inputs[1].steps)))


def _reads_only_as_weights(command: Command, buffer: Buffer) -> bool:
    return [view for view in command.inputs if view.buffer is buffer] == [constant_weights(command)]


def _with_weights(command: Command, weights: View) -> Command:
    return replace(command, inputs=(command.inputs[0], weights, *command.inputs[2:]))


def _blank(buffer: Buffer) -> Buffer:
    return replace(buffer, initial=None, origin=None)


def _packing(buffer: Buffer, whole: View, commands: list[Command], device: Device) -> Packing | None:
    """What all the commands' kernels ask for if the buffer lies as `whole` does, if they agree."""
    found = []
    for command in commands:
        weights = whole.through(command.inputs[1].steps)
        launch = device.prepare(replace(command, packed_from=weights), False)
        if not launch.packed_bytes:
            return None
        found.append(Packing(buffer, launch, whole, weights))
    first = found[0].packed() if len(found) > 1 else None
    is_alike = first is None or all(pages.have_same_bits(first, each.packed()) for each in found[1:])
    return found[0] if is_alike else None


def _other_forms(buffer: Buffer, commands: list[Command], device: Device) -> Iterator[Packing | Buffer]:
    """Those that the commands can also read, and that a plan with other numbers of rows may have chosen."""
    yield buffer
    order = buffer.axes
    turned = replace(buffer, order=order[::-1])  # Packing by columns only transposes.
    if len(order) == 2 and all(View(turned).through(each.inputs[1].steps).placement for each in commands):
        yield turned
    # A kernel reads weights that have gaps only through panels, however few its rows.
    spaced = Buffer(buffer.name, (*buffer.shape, 2), buffer.dtype, order=(*order, len(order)))
    if panels := _packing(buffer, View(spaced)[..., 0], commands, device):
        yield panels


def _if_among(form: Packing | Buffer, held: list[Held]) -> Packing | Buffer | None:
    """A packing is told where it is held, so that the plan need not pack and compare it again."""
    if isinstance(form, Packing):
        stored = form.packed()
    else:
        assert form.initial is not None
        stored = form.initial.transpose(form.axes)
    for each in (each for each in held if each.nbytes == stored.nbytes):
        there = each.block[each.offset :][: each.nbytes].view(stored.dtype).reshape(stored.shape)
        if pages.have_same_bits(there, stored):
            return replace(form, held=each) if isinstance(form, Packing) else form
    return None
