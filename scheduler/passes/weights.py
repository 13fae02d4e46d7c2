"""The part of layout that works on constant weights, once: it folds batch norm into them, and packs them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pykernels._dtypes import FLOATS
from scheduler.analysis import Timeline
from scheduler.buffers import Buffer
from scheduler.commands import Command, Listing, Record
from scheduler.geometry import Reshape
from scheduler.history import Position
from scheduler.passes.moves import only_read
from scheduler.regions import is_same, is_whole, known_values, steps_between
from scheduler.views import View

# A product's second input in the form that its kernel reads, or None if the device has no such form.
Packer: TypeAlias = Callable[[Command], "NDArray[Any] | None"]


def _constant_weights(command: Command) -> View | None:
    weights = command.inputs[1] if command.row.channel_axes else None
    if weights is None or weights.buffer.role != "constant" or weights.dtype not in FLOATS[2:]:
        return None
    return weights if is_whole(weights) and weights.size and weights.ndim > 1 else None


def _constant(name: str, values: NDArray[Any]) -> View:
    return View(Buffer(name, values.shape, values.dtype, "constant", initial=values))


def fold_into_weights(uses: Timeline) -> list[Record]:
    """A product whose result is only scaled and shifted, by a constant for each channel, does that itself."""
    return [record for at in uses.positions() for record in _fold(uses, at)]


def _fold(uses: Timeline, at: Position) -> Iterator[Record]:
    product = uses[at]
    weights = _constant_weights(product)
    if weights is None or product.beta or product.attributes.get("activation"):
        return
    read = only_read(uses, at)
    if read is None or read.view.size != product.out.size:
        return
    reader = uses[read.at]
    affine = reader.row.affine and reader.row.affine(reader)
    if not affine or not is_same(affine.view, read.view):
        return
    slope, offset = (_by_channel(each, product, read.view) for each in (affine.slope, affine.offset))
    bias = known_values(product.inputs[2]) if product.has_bias else 0
    if slope is None or offset is None or bias is None:
        return
    change, names = f"{reader.op} of {reader.out} is folded into {weights}", (weights.buffer.name,)
    if sum(access.command is not None for access in uses.of_buffer(weights.buffer)) > 1:
        yield Record("layout", change, reader.source, f"{weights} has other readers", names)
        return
    assert product.row.channel_axes is not None
    spread = slope.reshape(-1, *[1] * (-product.row.channel_axes[0] - 1))
    with np.errstate(all="ignore"):
        scaled, shifted = known_values(weights) * spread, (bias * slope + offset).astype(weights.dtype)
    if not (np.isfinite(scaled).all() and np.isfinite(shifted).all()):
        yield Record("layout", change, reader.source, "the results would not be finite", names)
        return
    inputs = [product.inputs[0], _constant(f"{weights.buffer.name}*", scaled)]
    inputs += [_constant(f"{weights.buffer.name}+", shifted)] if shifted.any() else []
    uses.put(at, product.on(tuple(inputs), product.out))
    uses.put(read.at, reader.copy_beside(read.view, reader.out))
    yield Record("layout", change, reader.source, None, names)


def _by_channel(values: NDArray[Any], product: Command, read: View) -> NDArray[Any] | None:
    """`values` broadcast to `read`. None if they vary within a channel of the product."""
    steps, shape = steps_between(product.out, read) or (), product.out.shape
    if not all(isinstance(step, Reshape) for step in steps) or not Reshape(shape).keeps_axes_of(read.shape):
        return None
    assert product.row.channel_axes is not None
    rows = np.moveaxis(np.broadcast_to(values, read.shape).reshape(shape), product.row.channel_axes[1], -1)
    if not rows.size or any(
        size > 1 and stride for size, stride in zip(rows.shape[:-1], rows.strides, strict=False)
    ):
        return None
    return np.asarray(rows[(0,) * (rows.ndim - 1)])


def pack_weights(listing: Listing, pack: Packer) -> Listing:
    """Only where the packed form serves every reader, so that no weights are kept twice.

    The attribute `packed` keeps the shape and strides that the kernel is chosen for.
    """
    readers: dict[Buffer, list[Command]] = defaultdict(list)
    for command in listing.commands:
        for buffer in {view.buffer for view in command.inputs if view.buffer.role == "constant"}:
            readers[buffer].append(command)
    changed: dict[Command, Command] = {}
    records = list(listing.records)
    for buffer, commands in readers.items():
        packed = _packed_alike(buffer, commands, pack)
        if packed is None:
            continue
        stored, blank = _constant(buffer.name, packed), View(replace(buffer, initial=None))
        for command in commands:
            first, weights, *rest = command.inputs
            changed[command] = command.on((first, stored, *rest), command.out).with_attributes(
                packed=blank.through(weights.steps)
            )
        records.append(Record("layout", f"{buffer.name} is packed", commands[0].source, None, (buffer.name,)))
    commands = [changed.get(command, command) for command in listing.commands]
    return replace(listing, commands=tuple(commands), records=tuple(records))


def _packed_alike(buffer: Buffer, commands: list[Command], pack: Packer) -> NDArray[Any] | None:
    first = None
    for command in commands:
        weights = _constant_weights(command)
        is_only_weights = [view for view in command.inputs if view.buffer is buffer] == [weights]
        packed = pack(command) if is_only_weights else None
        if packed is None or (first is not None and first.tobytes() != packed.tobytes()):
            return None
        first = packed
    return first
