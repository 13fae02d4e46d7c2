"""The steps that lead from a buffer to a view of it, and where a view's elements then lie."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeAlias

from pykernels._internal import MAX_RANK

Shape: TypeAlias = tuple[int, ...]
Order: TypeAlias = tuple[int, ...]  # Axes, outermost first.


class Placement(NamedTuple):
    """Strides and offset are in elements. An axis of one element has stride 0, so that equal means same."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    @lru_cache(1024)
    def dense(shape: Shape, order: Order | None = None) -> Placement:
        strides, stride = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            if shape[axis] > 1:
                strides[axis] = stride
                stride *= shape[axis]
        return Placement(shape, tuple(strides), 0)

    @property
    def order(self) -> Order:
        """Axes of one element come first, since they can be anywhere."""
        axes = range(len(self.shape))
        return tuple(sorted(axes, key=lambda axis: (self.shape[axis] > 1, -abs(self.strides[axis]))))


@dataclass(frozen=True)
class Slice:
    ranges: tuple[range, ...]

    def shape_after(self, shape: Shape) -> Shape:
        return tuple(map(len, self.ranges))

    def place(self, source: Placement) -> Placement | None:
        shape = self.shape_after(source.shape)
        if 0 in shape:
            return Placement.dense(shape)
        axes = list(zip(self.ranges, source.strides, strict=True))
        strides = tuple(kept.step * stride if len(kept) > 1 else 0 for kept, stride in axes)
        return Placement(shape, strides, source.offset + sum(kept.start * stride for kept, stride in axes))

    def undone(self, shape: Shape) -> Step:
        """A slice that keeps every element only reverses axes."""
        return self

    def contains(self, other: Slice) -> bool:
        return all(
            inner[0] in outer and inner[-1] in outer and (len(inner) == 1 or inner.step % outer.step == 0)
            for outer, inner in zip(self.ranges, other.ranges, strict=True)
        )

    def of(self, array: Any) -> Any:
        return array[(*map(_as_slice, self.ranges), ...)]

    def __str__(self) -> str:
        slices = map(_as_slice, self.ranges)
        parts = (f"{s.start}:{'' if s.stop is None else s.stop}:{s.step}".removesuffix(":1") for s in slices)
        return f"[{', '.join(parts)}]"


@dataclass(frozen=True)
class Transpose:
    axes: tuple[int, ...]

    def shape_after(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.axes)

    def place(self, source: Placement) -> Placement | None:
        return Placement(self.shape_after(source.shape), self.shape_after(source.strides), source.offset)

    def undone(self, shape: Shape) -> Step:
        return Transpose(tuple(map(self.axes.index, range(len(self.axes)))))

    def of(self, array: Any) -> Any:
        return array.transpose(self.axes)

    def __str__(self) -> str:
        return ".T" if self.axes == tuple(reversed(range(len(self.axes)))) else f".transpose{self.axes}"


@dataclass(frozen=True)
class Reshape:
    shape: Shape

    def shape_after(self, shape: Shape) -> Shape:
        return self.shape

    def place(self, source: Placement) -> Placement | None:
        """None if no strides describe the result."""
        if 0 in self.shape:
            return Placement.dense(self.shape)
        axes = [axis for axis in zip(source.shape, source.strides, strict=True) if axis[0] > 1]
        strides, run, stride = [], 1, 0  # `run` evenly spaced elements are still to be given to new axes.
        for size in reversed(self.shape):
            while run % size:
                outer_size, outer_stride = axes.pop()
                if run == 1:
                    stride = outer_stride
                elif outer_stride != stride * run:
                    return None
                run *= outer_size
            strides.append(stride if size > 1 else 0)
            run, stride = run // size, stride * size
        return Placement(self.shape, tuple(reversed(strides)), source.offset)

    def undone(self, shape: Shape) -> Step:
        return Reshape(shape)

    def keeps_axes_of(self, shape: Shape) -> bool:
        """Whether it only adds or drops axes of one element, which any strides allow."""
        return [size for size in shape if size != 1] == [size for size in self.shape if size != 1]

    def of(self, array: Any) -> Any:
        return array.reshape(self.shape)

    def __str__(self) -> str:
        return f".reshape({', '.join(map(str, self.shape)) or '()'})"


Step: TypeAlias = Slice | Transpose | Reshape


def joined_steps(shape: Shape, steps: Sequence[Step]) -> tuple[Slice, Transpose, Reshape]:
    """The same as `steps`, which must leave some elements, and whose reshapes must keep the axes."""
    ranges = [range(size) for size in shape]
    axes: list[int | None] = [*range(len(shape))]  # Where each axis came from. None is a new one.
    for step in steps:
        if isinstance(step, Slice):
            for axis, kept in zip(axes, step.ranges, strict=True):
                if axis is not None:
                    part = ranges[axis][_as_slice(kept)]
                    ranges[axis] = part if len(part) > 1 else range(part[0], part[0] + 1)
        elif isinstance(step, Transpose):
            axes = [axes[axis] for axis in step.axes]
        else:
            longer = (axis for axis, size in zip(axes, shape, strict=True) if size != 1)
            axes = [None if size == 1 else next(longer) for size in step.shape]
        shape = step.shape_after(shape)
    order = [axis for axis in range(len(ranges)) if axis not in axes]
    order += [axis for axis in axes if axis is not None]
    return Slice(tuple(ranges)), Transpose(tuple(order)), Reshape(shape)


def _as_slice(kept: range) -> slice:
    if not kept:
        return slice(0, 0, 1)
    return slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step)


def as_integers(op: str, argument: str, given: Any) -> tuple[int, ...]:
    """One integer or a sequence of them."""
    try:
        is_sequence = isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0
        integers = tuple(map(operator.index, given if is_sequence else [given]))
    except TypeError:
        raise TypeError(f"{op}: {argument} is {given!r}, but takes only integers") from None
    if len(integers) > MAX_RANK:
        raise ValueError(f"{op}: {argument} has {len(integers)} dimensions, but the most is {MAX_RANK}")
    return integers


def as_axes(op: str, given: Any, shape: Shape) -> tuple[int, ...]:
    axes, rank = as_integers(op, "axis", given), len(shape)
    if any(not -rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
        raise ValueError(f"{op}: axis is {given}, but must name different axes of the shape {shape}")
    return tuple(axis % rank for axis in axes)


def broadcasts(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def reshape_step(shape: Shape, given: Any) -> Reshape:
    wanted = as_integers("reshape", "shape", given)
    known = prod(size for size in wanted if size != -1)
    if wanted.count(-1) == 1 and known > 0:
        wanted = tuple(prod(shape) // known if size == -1 else size for size in wanted)
    if min(wanted, default=0) < 0 or prod(wanted) != prod(shape):
        raise ValueError(f"reshape: the view is {shape}, whose {prod(shape)} elements do not make {given}")
    return Reshape(wanted)


def index_steps(shape: Shape, key: Any) -> tuple[Slice, Reshape]:
    """NumPy's basic indexing. The reshape drops the axes that integers took, and adds those of None."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, item in enumerate(items) if item is ...]
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(ellipses) > 1:
        raise IndexError(f"the view is {shape}, but the index {key!r} is for more axes")
    rest = ellipses[0] if ellipses else len(items)
    items[rest : rest + 1] = [slice(None)] * spare

    ranges: list[range] = []
    result = []
    for item in items:
        if item is None:
            result.append(1)
        elif isinstance(item, slice):
            ranges.append(range(shape[len(ranges)])[item])
            result.append(len(ranges[-1]))
        else:
            index = _as_index(item, len(ranges), shape)
            ranges.append(range(index, index + 1))
    return Slice(tuple(ranges)), Reshape(as_integers("index", "the result", result))


def _as_index(item: Any, axis: int, shape: Shape) -> int:
    if isinstance(item, bool) or not hasattr(item, "__index__") or getattr(item, "ndim", 0) > 0:
        raise TypeError(f"a view takes integers, slices, None, ... and arrays as indices, not {item!r}")
    index = operator.index(item)
    if not -shape[axis] <= index < shape[axis]:
        raise IndexError(f"index {index} is outside axis {axis} of the shape {shape}")
    return index % shape[axis]
