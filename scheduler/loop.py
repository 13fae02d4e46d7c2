"""What `with p.loop(rounds)` gives."""

from __future__ import annotations

from typing import TYPE_CHECKING

from scheduler.buffers import Scope
from scheduler.literals import as_number
from scheduler.ops.row import shared_dtype
from scheduler.rounds import LoopIndex
from scheduler.views import View

if TYPE_CHECKING:
    from scheduler.program import Program


class Loop:
    """`count` is a 0-d int64: the rounds that have ended. `view[loop.index]` is this round's part."""

    def __init__(self, program: Program, scope: Scope, count: View, rounds: int) -> None:
        self.count, self.index = count, LoopIndex(count, rounds, scope)
        self._program, self._scope = program, scope
        self._watched: tuple[View, ...] = ()
        self._below: float | None = None

    def until(self, view: View, below: float) -> None:
        """Ends the loop after a round that leaves the one element of `view` under `below`, or NaN."""
        if self._program._scope != self._scope or self._watched:
            raise ValueError("until: call it at most once, directly inside its own loop")
        self._program._check_view("until", "view", view, self._scope)
        shared_dtype("until", [view], "if")
        limit = as_number("until", "below", below)
        if view.size != 1:
            raise ValueError(f"until: {view} is {view.shape}, but must have one element")
        if isinstance(limit, complex) or limit != limit:
            raise ValueError(f"until: below is {below}, but must be a real number")
        # The test comes after the count has moved on, and the index with it.
        watched = self._program.copy(view) if view is self.index else view
        self._watched, self._below = (watched,), float(limit)
