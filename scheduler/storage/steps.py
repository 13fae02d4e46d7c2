"""A view's steps, each as an object of one field."""

from typing import Any

from scheduler.ir import View
from scheduler.ir.fields import COUNTS, Fields, FieldType, list_of
from scheduler.ir.geometry import Reshape, Slice, Step, Transpose

_RANGES = list_of(
    FieldType(
        "[start, stop, step]",
        lambda value: type(value) is list and list(map(type, value)) == [int] * 3 and value[2] != 0,
        lambda value: range(*value),
        lambda kept: [kept.start, kept.stop, kept.step],
    )
)


def encode_step(step: Step) -> dict[str, Any]:
    match step:
        case Slice():
            return {"slice": _RANGES.encode(step.ranges)}
        case Transpose():
            return {"transpose": step.axes}
        case Reshape():
            return {"reshape": step.shape}


def apply_step(view: View, given: dict[str, Any]) -> View:
    if len(given) != 1:
        raise ValueError(f"a step has {len(given)} fields, but must have one")
    fields = Fields(given)
    if "slice" in fields:
        view = _sliced(view, fields.take("slice", _RANGES))
    elif "transpose" in fields:
        view = view.transpose(fields.take("transpose", COUNTS))
    elif "reshape" in fields:
        view = view.reshape(fields.take("reshape", COUNTS))
    fields.finish()
    return view


def _sliced(view: View, ranges: tuple[range, ...]) -> View:
    """Indexing would clip a range to the axis, and so hide the fault."""
    if len(ranges) != view.ndim:
        raise ValueError(f"a slice has {len(ranges)} ranges, but {view} is {view.shape}")
    for axis, (kept, size) in enumerate(zip(ranges, view.shape, strict=True)):
        if kept and not (0 <= kept[0] < size and 0 <= kept[-1] < size):
            raise ValueError(f"the slice {kept} is outside axis {axis} of the shape {view.shape}")
    return view.through([Slice(ranges)])
