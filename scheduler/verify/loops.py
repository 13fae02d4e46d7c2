"""The orders in which commands can run. A loop runs at least as far as its first exit, and may run again."""

from collections.abc import Iterator, Sequence

from scheduler.ir.buffers import Scope
from scheduler.ir.commands import Command
from scheduler.verify.faults import fault


class Loops:
    """Read from the brackets, with which each command's scope must agree."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self.closes: dict[int, int] = {}  # Where each loop closes, by where it opens.
        self.exits: dict[int, int] = {}  # Where the loop that each exit leaves opens, by the exit's place.
        self._around: list[tuple[int, ...]] = []  # For each command, where its loops open, outermost first.
        opens: tuple[int, ...] = ()
        scope: Scope = ()
        for at, command in enumerate(commands):
            if len(scope) < len(opens):
                scope += command.scope[-1:]
            bracket = command.row.flow.bracket
            if (
                command.scope != scope
                or len(scope) != len(opens)
                or (bracket in ("exit", "close") and not opens)
            ):
                raise fault(commands, at, "does not lie inside the loops that it belongs to")
            self._around.append(opens)
            if bracket == "open":
                opens += (at,)
            elif bracket == "exit":
                self.exits[at] = opens[-1]
            elif bracket == "close":
                self.closes[opens[-1]] = at
                opens, scope = opens[:-1], scope[:-1]
        if opens:
            raise fault(commands, opens[-1], "opens a loop that never ends")

    def skipped(self) -> dict[int, int]:
        """For each command that an exit may keep from ever running: the end of the innermost such loop."""
        first_exits = {opened: at for at, opened in reversed(self.exits.items())}
        ends: dict[int, int] = {}
        for opened, at in sorted(first_exits.items()):
            ends |= dict.fromkeys(range(at + 1, self.closes[opened] + 1), self.closes[opened])
        return ends

    def held_until(self, first: int, last: int) -> int:
        """The last command through which a buffer that is used from `first` to `last` can hold a value.

        A loop around both carries nothing: its first round reads only what that round wrote, and so do all.
        """
        for opened in self._around[last]:
            if opened >= first:
                return self.closes[opened]
        return last

    def unrolled(self) -> Iterator[int]:
        """A run that takes every path from one command to another that repeats no round and has no exit."""
        return self._unrolled(0, len(self._around))

    def _unrolled(self, at: int, stop: int) -> Iterator[int]:
        while at < stop:
            yield at
            close = self.closes.get(at)
            if close is not None:
                yield from self._unrolled(at + 1, close + 1)
                yield from range(at + 1, close + 1)
                at = close
            at += 1
