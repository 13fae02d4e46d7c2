"""What `with p.loop(rounds)` does, and what it gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pykernels._internal import WarnsOfAssignment
from scheduler.ir import View, encloses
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
    """`count` is a 0-d int64: the rounds that have ended. `view[loop.index]` is this round's part."""

    _ASSIGNMENT_ADVICE = dict.fromkeys(
        ("count", "index", "rounds"), "give the rounds to p.loop, and end it early with loop.until"
    )

    def __init__(self, editor: Editor, index: LoopIndex, until: _Until) -> None:
        self.count, self.index = index.count, index
        self._editor, self._until = editor, until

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


@contextmanager
def open_loop(editor: Editor, rounds: int, count: View | None = None) -> Iterator[Loop]:
    rounds = as_integer("loop", "rounds", rounds)
    if rounds < 0:
        raise ValueError(f"loop: rounds is {rounds}, but may not be negative")
    first, outer, number, until = len(editor.commands), editor.scope, next(editor.numbers), _Until()
    count = editor.emit("loop", (), count, loop=number, rounds=rounds)
    editor.scope = (*outer, number)
    editor.indices.append(LoopIndex(count, rounds, editor.scope))
    try:
        yield Loop(editor, editor.indices[-1], until)
        editor.emit("end_loop", until.watched, count, loop=number, below=until.below)
    except BaseException:
        del editor.commands[first:]
        raise
    finally:
        editor.scope = outer
        editor.indices.pop()
    if not rounds:
        del editor.commands[first:]
        editor.program.fill(count, 0)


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
