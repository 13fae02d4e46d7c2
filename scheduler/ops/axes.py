"""What the ops that work along one axis share."""

from dataclasses import replace

from scheduler.ir import Call, Command, View
from scheduler.ir.fields import INTEGER
from scheduler.ir.geometry import Shape, as_axes
from scheduler.ir.literals import as_integer

AXIS = replace(INTEGER, encode=int)


def axis_of(call: Call | Command) -> int:
    """Its `axis`, counted from the start of its first input's."""
    return as_axes(call.op, as_integer(call.op, "axis", call.attributes["axis"]), call.inputs[0].shape)[0]


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def flipped(view: View, axis: int) -> View:
    return view[(*[slice(None)] * axis, slice(None, None, -1))]
