"""`loop.index`, and the views that it gives. Programs turn them into commands, so no pass ever meets one."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import Any, NoReturn

from pykernels._internal import MAX_ROUND_AXES
from scheduler.ir import Scope, View
from scheduler.ir.geometry import Reshape, Shape, Slice, Step, Transpose, as_integers
from scheduler.ir.regions import last_placed


class LoopIndex(View):
    """The number of the round, from 0. It indexes a view, and is also a 0-d int64 operand."""

    __slots__ = ("count", "rounds", "scope")
    is_loop_index = True

    def __init__(self, count: View, rounds: int, scope: Scope) -> None:
        super().__init__(count.buffer)
        self.count, self.rounds, self.scope = count, rounds, scope

    def through(self, steps: Iterable[Step]) -> View:
        return self.count.through(steps)

    def __index__(self) -> NoReturn:
        raise TypeError(
            "loop.index has no value until its plan runs, so it can only be a whole index of a view; "
            "make an array one with p.constant, and for an offset use view[1:][loop.index]"
        )

    def __array__(self, *arguments: object, **keywords: object) -> NoReturn:
        self.__index__()

    def __repr__(self) -> str:
        return "loop.index"

    def index_into(self, view: View, items: list[Any]) -> View:
        """`view[items]`, where this is one of the items."""
        wanted = [item for item in items if isinstance(item, LoopIndex)]
        if sum(item is not None and item is not ... for item in items) > view.ndim:
            raise IndexError(f"the view is {view.shape}, but the index {tuple(items)!r} is for more axes")
        view = view[tuple(slice(item.rounds) if isinstance(item, LoopIndex) else item for item in items)]
        table, indices = (view.table, view.indices) if isinstance(view, RoundView) else (view, ())
        axes = [*range(len(indices)), *(len(indices) + axis for axis in _axes_of_indices(items, view.ndim))]
        indices = (*indices, *wanted)
        for axis, index in zip(axes, indices, strict=True):
            if table.shape[axis] < index.rounds:
                raise ValueError(
                    f"loop.index: the loop has {index.rounds} rounds, but that axis of {view.buffer.name} "
                    f"has only {table.shape[axis]} elements"
                )
        if len(set(indices)) < len(indices) or len(indices) > MAX_ROUND_AXES:
            raise ValueError(
                f"loop.index: a view takes the index of each loop once, and of at most {MAX_ROUND_AXES} "
                "loops; give loop.count for the others, as in a[loop.index, loop.count]"
            )
        leading = sorted(zip(indices, axes, strict=True), key=lambda pair: len(pair[0].scope))
        order = [*(axis for _, axis in leading), *(axis for axis in range(table.ndim) if axis not in axes)]
        return RoundView(table.transpose(order), tuple(index for index, _ in leading))


def _axes_of_indices(items: list[Any], rank: int) -> Iterable[int]:
    """In a result of that rank, if each loop's index is taken as a slice."""
    kept = [item for item in items if item is None or item is ... or isinstance(item, (slice, LoopIndex))]
    for place, item in enumerate(kept):
        if isinstance(item, LoopIndex):
            yield rank - len(kept) + place if any(other is ... for other in kept[:place]) else place


class RoundView(View):
    """This round's part of `table`, which has a leading axis for each of `indices`, outermost first."""

    __slots__ = ("indices", "table")

    def __init__(self, table: View, indices: tuple[LoopIndex, ...]) -> None:
        super().__init__(table.buffer)
        self.table, self.indices = table, indices
        self._shape = table.shape[len(indices) :]
        self._size, self.placement = prod(self.shape), None

    @property
    def counts(self) -> tuple[View, ...]:
        return tuple(index.count for index in self.indices)

    def through(self, steps: Iterable[Step]) -> View:
        lead = self.table.shape[: len(self.indices)]
        return RoundView(self.table.through(_for_every_round(step, lead) for step in steps), self.indices)

    def stored_part(self) -> tuple[RoundView, list[Step]]:
        """What to copy, and the steps from the copy to this view.

        A reshape that needs a copy is then made of one round, where it would otherwise be of the whole table.
        """
        placed, lead = last_placed(self.table)[0], self.table.shape[: len(self.indices)]
        steps = [_for_one_round(step, lead) for step in self.table.steps[len(placed.steps) :]]
        if None in steps or placed.size != self.table.size or placed.shape[: len(lead)] != lead:
            return self, []
        return RoundView(placed, self.indices), [step for step in steps if step]

    def identity(self) -> object:
        return self.table.identity(), self.indices

    def __str__(self) -> str:
        return f"{self.table}[{', '.join(['loop.index'] * len(self.indices))}]"


def whole_of(view: View) -> View:
    """The view in all rounds."""
    return view.table if isinstance(view, RoundView) else view


def indices_in(view: View) -> tuple[LoopIndex, ...]:
    return view.indices if isinstance(view, RoundView) else (view,) if isinstance(view, LoopIndex) else ()


def _for_every_round(step: Step, lead: Shape) -> Step:
    match step:
        case Slice():
            return Slice((*map(range, lead), *step.ranges))
        case Transpose():
            return Transpose((*range(len(lead)), *(len(lead) + axis for axis in step.axes)))
        case Reshape():
            return Reshape(as_integers("reshape", "the shape, with its loops' axes,", (*lead, *step.shape)))


def _for_one_round(step: Step, lead: Shape) -> Step | None:
    """None if it does not leave the leading axes alone."""
    own: Step
    match step:
        case Slice():
            own = Slice(step.ranges[len(lead) :])
        case Transpose():
            own = Transpose(tuple(axis - len(lead) for axis in step.axes[len(lead) :]))
        case Reshape():
            own = Reshape(step.shape[len(lead) :])
    return own if _for_every_round(own, lead) == step else None
