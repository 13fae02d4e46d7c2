"""What `with p.loop(rounds)` does, and what it gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from pykernels._internal import WarnsOfAssignment
from scheduler.ir import Scope, View, encloses
from scheduler.ir.literals import as_integer, as_number
from scheduler.ops.checks import shared_dtype
from scheduler.program.editor import Editor
from scheduler.program.rebinding import Watch
from scheduler.program.rounds import LoopIndex


@dataclass
class _Until:
    watched: tuple[View, ...] = ()
    below: float | None = None


class Loop(WarnsOfAssignment):
    """What `with p.loop(rounds) as loop` gives.

    `index` is the round's number, from 0, so `view[loop.index]` is this round's part of a view. `count` is
    the number of rounds that have ended, and can be read after the loop too. Both are 0-d int64 views.
    """

    _ASSIGNMENT_ADVICE = dict.fromkeys(
        ("count", "index", "rounds"),
        "give the rounds to p.loop, and end it early with loop.until or loop.exit_if",
    )

    def __init__(self, editor: Editor, index: LoopIndex, until: _Until) -> None:
        self.count, self.index = index.count, index
        self._editor, self._until = editor, until

    def exit_if(self, condition: View) -> None:
        """Leaves the loop here if the one bool of `condition` is true. That round is not counted."""
        editor, scope = self._editor, self.index.scope
        if self.index not in editor.indices:
            raise ValueError("exit_if: its loop has ended; call it inside the `with` block")
        if isinstance(condition, (bool, np.bool_)):  # Most likely what == made of a view.
            raise TypeError(
                f"exit_if: condition is {condition}, which Python has worked out before the plan runs; "
                "compare views with <, > or, for ==, np.equal"
            )
        editor.check_view("exit_if", "condition", condition, editor.scope)
        if condition.dtype != np.bool_:
            raise TypeError(f"exit_if: {condition} is {condition.dtype}, but must be bool, as `x < 1e-8` is")
        if condition.size != 1:
            raise ValueError(
                f"exit_if: {condition} is {condition.shape}, but must have one element; use np.any or np.all"
            )
        if editor.scope != scope:
            # A command leaves only the innermost loop, so a flag takes the exit on through the others.
            condition = editor.program.copy(condition.reshape(()), out=_lowered_flag(editor, scope))
            editor.outer_exits.append((scope, condition))
        _exit_innermost(editor, condition)

    def until(self, view: View, below: float) -> None:
        """Ends the loop after a round that leaves the one element of `view` under `below`, or NaN."""
        if self._editor.scope != self.index.scope or self._until.watched:
            raise ValueError("until: call it at most once, directly inside its own loop")
        self._editor.check_view("until", "view", view, self.index.scope)
        shared_dtype("until", [view], "if")
        limit = as_number("until", "below", below)
        if view.size != 1:
            raise ValueError(f"until: {view} is {view.shape}, but must have one element")
        if isinstance(limit, complex) or limit != limit:
            raise ValueError(f"until: below is {below}, but must be a real number")
        # The test comes after the count has moved on, and the index with it.
        watched = self._editor.program.copy(view) if view is self.index else view
        self._until.watched, self._until.below = (watched,), float(limit)


def _exit_innermost(editor: Editor, condition: View) -> None:
    editor.emit("exit_if", (condition,), editor.indices[-1].count, loop=editor.scope[-1])


def _opening(editor: Editor, scope: Scope) -> int:
    """The place of the command that opens the loop whose body has that scope."""
    commands = editor.commands
    return next(at for at in reversed(range(len(commands))) if not encloses(scope, commands[at].scope))


def _lowered_flag(editor: Editor, scope: Scope) -> View:
    """A bool of that outer scope, which is false until the loops that are open inside it write it."""
    at = _opening(editor, editor.scope[: len(scope) + 1])
    flag = editor.declare("exit_if", "exits", (), bool, scope=scope)
    fill = editor.commands[at].fill_beside(flag, False)
    editor.commands.insert(at, fill)
    return flag


@contextmanager
def open_loop(editor: Editor, rounds: int, count: View | None = None) -> Iterator[Loop]:
    rounds = as_integer("loop", "rounds", rounds)
    if rounds < 0:
        raise ValueError(f"loop: rounds is {rounds}, but may not be negative")
    outer, number, until, earlier_exits = (
        editor.scope,
        next(editor.numbers),
        _Until(),
        len(editor.outer_exits),
    )
    count = editor.emit("loop", (), count, loop=number, rounds=rounds)
    editor.scope = body = (*outer, number)
    editor.indices.append(LoopIndex(count, rounds, editor.scope))
    try:
        yield Loop(editor, editor.indices[-1], until)
        editor.emit("end_loop", until.watched, count, loop=number, below=until.below)
    except BaseException:
        del editor.commands[_opening(editor, body) :]
        raise
    finally:
        editor.scope = outer
        editor.indices.pop()
        exits = editor.outer_exits[earlier_exits:]
        del editor.outer_exits[earlier_exits:]
    if not rounds:
        del editor.commands[_opening(editor, body) :]
        editor.program.fill(count, 0)
        return
    for scope, flag in exits:
        _exit_innermost(editor, flag)
        if scope != outer:
            editor.outer_exits.append((scope, flag))


@contextmanager
def watched_loop(editor: Editor, rounds: int, rebound: set[str]) -> Iterator[Loop]:
    """A user's loop. `rebound` has the variables that nested loops have already warned of."""
    if not editor.scope:
        rebound.clear()
    first = len(editor.commands)
    with open_loop(editor, rounds) as loop:
        watch = Watch() if loop.index.rounds > 1 else None
        yield loop
    if watch:
        scope = loop.index.scope
        watch.finish([each for each in editor.commands[first:] if encloses(scope, each.scope)], rebound)
