"""Rewrites a command list so that some buffers hold nothing between two of their uses."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from scheduler.buffers import Buffer
from scheduler.commands import Command
from scheduler.regions import is_whole
from scheduler.views import View

_DEEPEST = 100  # Values that wait on one another to be made again.
_SMALL_SHARE = 16  # An operand this many times smaller than what it gives is kept, rather than made again.


class Gap(NamedTuple):
    """Between two commands that use a buffer."""

    buffer: Buffer
    start: int
    end: int


class CannotRepeat(Exception):
    """An operand is gone, and cannot be made again."""


class Uses:
    """By whole buffers, which is all that is ever dropped."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self.commands = commands
        self.accesses: dict[Buffer, list[int]] = defaultdict(list)
        self._writes: dict[Buffer, list[int]] = defaultdict(list)
        for at, command in enumerate(commands):
            for buffer in dict.fromkeys(view.buffer for view in (*command.inputs, command.out)):
                self.accesses[buffer].append(at)
            self._writes[command.out.buffer].append(at)

    def version(self, buffer: Buffer, at: int) -> int:
        """How many writes come before that command."""
        return bisect_left(self._writes[buffer], at)

    def makers(self, buffer: Buffer, at: int) -> list[int]:
        """The writes that give what the buffer holds before that command."""
        writes = self._writes[buffer][: self.version(buffer, at)]
        fresh = (i for i in reversed(range(len(writes))) if starts_afresh(self.commands[writes[i]], buffer))
        return writes[next(fresh, 0) :]


def starts_afresh(command: Command, buffer: Buffer) -> bool:
    is_read = any(view.buffer is buffer for view in command.reads)
    return command.out.buffer is buffer and is_whole(command.out) and not is_read


class Replay:
    """`commands` is the new list. For each, `moments` has the old command that it is, or is run for."""

    def __init__(self, uses: Uses, gaps: Collection[Gap]) -> None:
        self.commands: list[Command] = []
        self.moments: list[int] = []
        self.repeats: list[Command] = []
        self.bursts: dict[int, int] = defaultdict(int)  # The bytes made again at each moment.
        self._uses = uses
        self._homes: dict[Buffer, Buffer | None] = {}  # Where each moved buffer's present value is.
        self._passing: dict[tuple[Buffer, int], Buffer] = {}  # Older values, made for this moment only.
        dropped: dict[int, list[Buffer]] = defaultdict(list)
        for gap in gaps:
            dropped[gap.start].append(gap.buffer)
        for now, command in enumerate(uses.commands):
            self._now = now
            self._add_original(command)
            self._homes.update(dict.fromkeys(dropped.get(now, ())))

    def _add_original(self, command: Command) -> None:
        moved = [view.buffer for view in (*command.inputs, command.out) if view.buffer in self._homes]
        self._passing.clear()
        for buffer in moved:
            if self._homes[buffer] is None:
                is_needed = not starts_afresh(command, buffer)
                self._homes[buffer] = (
                    self._made_again(buffer, self._now, 0) if is_needed else self._twin(buffer)
                )
        self._add(command, {buffer: self._homes[buffer] or buffer for buffer in moved})

    def _add(self, command: Command, places: dict[Buffer, Buffer]) -> None:
        def placed(view: View) -> View:
            buffer = places.get(view.buffer, view.buffer)
            return view if buffer is view.buffer else View(buffer).through(view.steps)

        self.commands.append(command.with_views(placed) if places else command)
        self.moments.append(self._now)

    def _twin(self, buffer: Buffer) -> Buffer:
        return replace(buffer, name=f"{buffer.name}@{self._now}")

    def _can_repeat(self, buffer: Buffer, at: int) -> bool:
        scope = self._uses.commands[self._now].scope
        makers = (self._uses.commands[each] for each in self._uses.makers(buffer, at))
        is_local = buffer.role == "temporary" and buffer.scope == scope
        return is_local and all(each.scope == scope and not each.row.bracket for each in makers)

    def _made_again(self, buffer: Buffer, at: int, depth: int) -> Buffer:
        """A new buffer with what this one held before command `at`."""
        if depth > _DEEPEST or not self._can_repeat(buffer, at):
            raise CannotRepeat
        twin = self._twin(buffer)
        self.bursts[self._now] += buffer.nbytes
        for made_at in self._uses.makers(buffer, at):
            maker, places = self._uses.commands[made_at], {buffer: twin}
            for view in maker.inputs:
                if view.buffer not in places:
                    places[view.buffer] = self._operand(view.buffer, made_at, buffer.nbytes, depth + 1)
            self._add(maker, places)
            self.repeats.append(maker)
        return twin

    def _operand(self, buffer: Buffer, at: int, result_bytes: int, depth: int) -> Buffer:
        """One that holds now what `buffer` held before command `at`."""
        version, home = self._uses.version(buffer, at), self._homes.get(buffer, buffer)
        if version == self._uses.version(buffer, self._now):
            is_needed_later = self._uses.accesses[buffer][-1] >= self._now
            if home is None:
                home = self._homes[buffer] = self._made_again(buffer, at, depth)
            is_small = buffer.nbytes * _SMALL_SHARE <= result_bytes
            if is_needed_later or is_small or not self._can_repeat(buffer, at):
                return home
        if (buffer, version) not in self._passing:
            self._passing[buffer, version] = self._made_again(buffer, at, depth)
        return self._passing[buffer, version]
