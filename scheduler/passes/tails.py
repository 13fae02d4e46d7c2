"""Gives a product its tail: the activation's gradient that follows it, and then batch norm's sums.

A sparse product's tail is a dot product with its result, as most iterative solvers have.

It comes once strides are final, since the device decides by them whether its kernel can do the work.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from scheduler.analysis import Access, Position, Timeline
from scheduler.ir import Command, Record, View
from scheduler.ir.op import Tail
from scheduler.ir.regions import is_same, moved, overlaps, steps_between, total_bytes
from scheduler.passes.context import CannotRewrite, Context
from scheduler.passes.moves import why_not_across


def take_tails(timeline: Timeline, context: Context) -> Iterator[Record]:
    for at in timeline.positions():
        epilogue = timeline[at].row.epilogue
        if (epilogue.sums_keep is None and not epilogue.takes_dot) or timeline[at].tail:
            continue
        while read := _next_part(timeline, at):
            product, follower = timeline[at], timeline[read.at]
            change = f"{follower.op} runs in the epilogue of {product.op}"
            record = partial(Record, "fuse", change, follower.source, buffers=(product.out.buffer.name,))
            try:
                both = _with_tail(timeline, at, read)
                context.device.prepare(both, False)
                at = _join(timeline, at, read.at, both)
            except (CannotRewrite, NotImplementedError) as refusal:
                yield record(str(refusal))
                break
            yield record()


def _next_part(timeline: Timeline, at: Position) -> Access | None:
    """The first read of the product's whole result by a command that could go on its tail."""
    product = timeline[at]
    if product.other_outs:
        return None
    for access in timeline.after(product.out, at):
        if access.writes:
            break
        follower = access.command
        if not follower or follower.scope != product.scope or not (found := _part_of(product, follower)):
            continue
        place, part = found
        view = follower.inputs[place]
        is_whole = None not in (steps_between(product.out, view), steps_between(view, product.out))
        if is_whole and view is access.view and not (part.gradient_of and product.tail):
            return access
    return None


def _part_of(product: Command, follower: Command) -> tuple[int, Tail] | None:
    """The follower's input that the product would give, and what the follower would be in its tail."""
    algebra = follower.row.algebra
    if not product.row.epilogue.takes_dot:
        return algebra.tail
    total = algebra.total and algebra.total(follower)
    if not total or total.factor != 1 or [view.shape for view in total.views] != [product.out.shape] * 2:
        return None
    places = [place for place, view in enumerate(total.views) if is_same(view, product.out)]
    return (places[0], Tail(sums="dot")) if places else None


def _with_tail(timeline: Timeline, at: Position, read: Access) -> Command:
    product, follower = timeline[at], timeline[read.at]
    found = _part_of(product, follower)
    assert found is not None
    place, part = found
    others = [view for number, view in enumerate(follower.inputs) if number != place]
    if any(overlaps(view, product.out) for view in others):
        raise CannotRewrite(f"it reads {product.out} twice")
    others[:1] = [_as_result(view, product, read.view) for view in others[:1]]
    inputs = (*product.inputs[: len(product.inputs) - len(product.residual)], *others, *product.residual)
    if part.sums:
        if part.sums != "dot":
            _check_channels(product, read.view, follower.out)
        tail = (product.tail or Tail())._replace(sums=part.sums)
        return replace(product, inputs=inputs, other_outs=follower.outs, tail=tail)
    reads = timeline.readers(at)
    if not reads or any(other.at != read.at for other in reads) or follower.out.dtype != product.out.dtype:
        raise CannotRewrite(f"{product.out} is needed as it is")
    if is_same(follower.out, read.view):
        return replace(product, inputs=inputs, tail=part)
    if product.beta:
        raise CannotRewrite(f"{product.op} adds onto {product.out}")
    return replace(product, inputs=inputs, out=_as_result(follower.out, product, read.view), tail=part)


def _as_result(view: View, product: Command, read: View) -> View:
    """`view` has an element for each of `read`. This gives it the shape of the product's result."""
    if view.shape != read.shape or not (found := moved(product.out, read, view)).placement:
        raise CannotRewrite(f"{view} does not lie as {product.out} does")
    return found


def _check_channels(product: Command, read: View, sums: View) -> None:
    """Two views of the same elements share an axis if its size and its stride are the same."""
    own, seen, channels = product.out.placement, read.placement, product.row.epilogue.sums_keep
    assert channels is not None
    kept = [axis for axis, size in enumerate(sums.shape) if size != 1]
    axes = [(seen.shape[axis], seen.strides[axis]) for axis in kept] if seen else []
    if not own or not own.shape or axes != [(own.shape[channels], own.strides[channels])]:
        raise CannotRewrite("the sums are not one for each channel")


def _join(timeline: Timeline, first: Position, second: Position, both: Command) -> Position:
    """Gives the place where the two then run."""
    if any(overlaps(out, view) for out in both.outs for view in both.inputs):
        raise CannotRewrite("a result would overlap an operand")

    def edit(place: Position) -> None:
        timeline.remove(second if place == first else first)
        timeline.put(place, both)

    refusal = None
    # A value for each channel is not worth a pass over the images.
    allowed = timeline.occupancy.peak().arena + total_bytes(both.other_outs)
    for place, moving in ((first, second), (second, first)):
        refusal = why_not_across(timeline, timeline[moving], first, second)
        if not refusal and timeline.unless_peak_rises(partial(edit, place), allowed):
            return place
    raise CannotRewrite(refusal or "it would raise the peak")
