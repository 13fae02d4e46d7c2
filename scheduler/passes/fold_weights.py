"""Folds batch norm, or any other scale and shift for each channel, into a product's constant weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import FLOATS, pages
from scheduler.analysis import Position, Timeline
from scheduler.ir import Command, Record, View
from scheduler.ir.geometry import Reshape, broadcasts
from scheduler.ir.regions import constant_view, is_same, known_values, steps_between
from scheduler.passes.context import Context
from scheduler.passes.moves import only_read
from scheduler.passes.origins import folded_constant
from scheduler.passes.pack_weights import constant_weights


def fold_into_weights(timeline: Timeline, context: Context) -> list[Record]:
    """A product whose result is only scaled and shifted, by a constant for each channel, does that itself."""
    return [record for at in timeline.positions() for record in _fold(timeline, at)]


def _fold(timeline: Timeline, at: Position) -> Iterator[Record]:
    product = timeline[at]
    weights = constant_weights(product)
    if (
        weights is None
        or weights.dtype not in FLOATS[2:]
        or product.beta
        or product.attributes.get("activation")
    ):
        return
    read = only_read(timeline, at)
    if read is None or read.view.size != product.out.size:
        return
    reader = timeline[read.at]
    affine = reader.row.algebra.affine and reader.row.algebra.affine(reader)
    if not affine or not is_same(affine.view, read.view):
        return
    slope, offset = (_by_channel(each, product, read.view) for each in (affine.slope, affine.offset))
    bias = known_values(product.inputs[2]) if product.has_bias else 0
    if slope is None or offset is None or bias is None:
        return
    change, names = f"{reader.op} of {reader.out} is folded into {weights}", (weights.buffer.name,)
    if sum(access.command is not None for access in timeline.of_buffer(weights.buffer)) > 1:
        yield Record("layout", change, reader.source, f"{weights} has other readers", names)
        return
    assert product.row.algebra.channel_axes is not None
    spread = slope.reshape(-1, *[1] * (-product.row.algebra.channel_axes[0] - 1))
    values, scaled = known_values(weights), pages.lasting_zeros(weights.shape, weights.dtype)
    assert values is not None
    with np.errstate(all="ignore"):
        np.multiply(values, spread, out=scaled)
        shifted = (bias * slope + offset).astype(weights.dtype)
    if not (np.isfinite(scaled).all() and np.isfinite(shifted).all()):
        yield Record("layout", change, reader.source, "the results would not be finite", names)
        return
    inputs = [product.inputs[0], folded_constant(f"{weights.buffer.name}*", scaled, weights, spread)]
    inputs += [constant_view(f"{weights.buffer.name}+", shifted)] if shifted.any() else []
    timeline.put(at, product.with_inputs(inputs))
    timeline.put(read.at, reader.copy_beside(read.view, reader.out))
    yield Record("layout", change, reader.source, None, names)


def _by_channel(values: NDArray[Any], product: Command, read: View) -> NDArray[Any] | None:
    """`values` broadcast to `read`. None if they vary within a channel of the product."""
    steps, shape = steps_between(product.out, read) or (), product.out.shape
    if not all(isinstance(step, Reshape) for step in steps) or not Reshape(shape).keeps_axes_of(read.shape):
        return None
    if not broadcasts(values.shape, read.shape):  # The reader's result is larger than the product's.
        return None
    assert product.row.algebra.channel_axes is not None
    spread = np.broadcast_to(values, read.shape).reshape(shape)
    rows = np.moveaxis(spread, product.row.algebra.channel_axes[1], -1)
    if not rows.size or any(
        size > 1 and stride for size, stride in zip(rows.shape[:-1], rows.strides, strict=False)
    ):
        return None
    return np.asarray(rows[(0,) * (rows.ndim - 1)])
