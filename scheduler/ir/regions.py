"""How the elements of two views relate. When unsure, each answer errs towards leaving a program alone."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import native
from scheduler.ir.boxes import Box, box_around, holds, volume
from scheduler.ir.buffers import Buffer
from scheduler.ir.geometry import Placement, Reshape, Shape, Slice, Step
from scheduler.ir.views import View

_FEW_ELEMENTS = 256


def is_whole(view: View) -> bool:
    """No step repeats an element, so counting is enough."""
    return view.size == view.buffer.size


def total_bytes(views: Iterable[View]) -> int:
    return sum([view.nbytes for view in views])


def is_reshaped(view: View) -> bool:
    """If so, it may need a copy once its buffer's axes are put in another order."""
    return any(
        isinstance(step, Reshape) and not step.keeps_axes_of(shape) for step, shape in steps_back(view)
    )


def steps_back(view: View) -> Iterator[tuple[Step, Shape]]:
    """From the last to the first, each with the shape that it is applied to."""
    while view.parent is not None and view.step is not None:
        yield view.step, view.parent.shape
        view = view.parent


def has_no_neighbours(view: View) -> bool:
    """No two of its elements lie side by side."""
    placement = view.placement
    return view.size > 1 and placement is not None and 1 not in map(abs, placement.strides)


def is_scattered(view: View) -> bool:
    """Taking its elements singly costs more than a copy."""
    return view.size > _FEW_ELEMENTS and has_no_neighbours(view)


def is_same(first: View, second: View) -> bool:
    """The same element at every index."""
    if first is second or first.buffer is not second.buffer:
        return first is second
    if first.placement:
        return first.placement == second.placement
    return first.depth == second.depth and first.steps == second.steps


def box_of(view: View) -> Box:
    """A box in its buffer that holds the view."""
    if view.box is None:
        if is_whole(view) or not view.size:
            view.box = tuple((0, size) for size in view.buffer.shape)
        else:
            view.box = box_around(last_placed(view)[1], view.buffer.placement)
    return view.box


def fills_its_box(view: View) -> bool:
    return volume(box_of(view)) == view.size


def overlaps(first: View, second: View) -> bool:
    buffer = first.buffer
    if buffer is not second.buffer or not first.size or not second.size:
        return False
    if first.size == buffer.size or second.size == buffer.size or first is second:
        return True
    return native_operand(first).overlaps(native_operand(second))


def covers(outer: View, inner: View) -> bool:
    if outer.buffer is not inner.buffer:
        return False
    if outer.size == outer.buffer.size or not inner.size:
        return True
    if outer.size < inner.size:
        return False
    if fills_its_box(outer) and holds(box_of(outer), box_of(inner)):
        return True
    match _last_narrowed(outer).steps, inner.steps:
        case (Slice() as box,), (Slice() as part, *_) if box.contains(part):
            return True
    return steps_between(outer, inner) is not None


def steps_between(outer: View, inner: View) -> list[Step] | None:
    """The steps that lead from `outer` to `inner`, if `inner` is known to be made from it."""
    if is_same(outer, inner):
        return []
    shared = _last_narrowed(outer)
    if outer.buffer is not inner.buffer or inner.depth < shared.depth:
        return None
    if inner.steps[: shared.depth] != shared.steps:
        return None
    back = []
    while outer is not shared and outer.parent is not None and outer.step is not None:
        back.append(outer.step.undone(outer.parent.shape))
        outer = outer.parent
    return [*back, *inner.steps[shared.depth :]]


def moved(inner: View, outer: View, replacement: View) -> View:
    """The part of `replacement` that `inner` is of `outer`."""
    steps = steps_between(outer, inner)
    assert steps is not None
    return replacement.through(steps)


def last_placed(view: View) -> tuple[View, Placement]:
    """The view itself, or else what it was before the first reshape that needs a copy."""
    while view.placement is None:
        assert view.placed is not None
        view = view.placed
    return view, view.placement


def native_operand(view: View) -> native.Operand:
    if view.operand is None:
        shape, strides, offset = last_placed(view)[1]
        view.operand = native.Operand(view.dtype, shape, strides, id(view.buffer), offset)
    return view.operand


def _last_narrowed(view: View) -> View:
    """The view without its last steps that only rearrange."""
    while view.parent is not None and view.parent.size == view.size:
        view = view.parent
    return view


def seen_as(view: View, whole: Any) -> Any:
    """What the view would hold if its buffer were the array `whole`."""
    for step in view.steps:
        whole = step.of(whole)
    return whole


def constant_view(name: str, values: NDArray[Any]) -> View:
    return View(Buffer(name, values.shape, values.dtype, "constant", initial=values))


def known_values(view: View) -> NDArray[Any] | None:
    """What a view of a constant holds."""
    return np.asarray(seen_as(view, view.buffer.initial)) if view.buffer.role == "constant" else None


def known_number(view: View) -> complex | None:
    """The value of a constant that has one element."""
    values = known_values(view) if view.size == 1 else None
    return None if values is None else cast("complex", values.item())
