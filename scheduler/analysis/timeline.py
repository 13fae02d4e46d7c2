"""Who reads and writes each region, and when. Every pass asks here, and edits the list through here."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from math import inf

from scheduler.analysis.history import PAST, READS, WRITE, Access, History, Position
from scheduler.analysis.occupancy import Occupancy
from scheduler.ir import Buffer, Command, Listing, Scope, View
from scheduler.ir.regions import covers, moved, steps_between

BEFORE_RUN = -1
_MOST_PARTIAL_WRITES = 16
_new_access = tuple.__new__  # Three times as quick as calling Access, of which a compile makes many.


class Timeline:
    def __init__(self, listing: Listing) -> None:
        self.edits = 0
        self.reset(listing)

    def reset(self, listing: Listing) -> None:
        """For a pass that makes a whole new list. Commands are numbered from 0 again."""
        self.edits += 1
        self._named = listing.named
        self.after_run = len(listing.commands)
        self._commands: dict[Position, Command] = dict(enumerate(listing.commands))
        self._positions: list[Position] = [BEFORE_RUN, *self._commands, self.after_run]
        self._stops: list[Position] = [at for at, command in self._commands.items() if command.can_stop]
        self._loop_ends: dict[int, list[Position]] = defaultdict(list)
        self._loop_exits: dict[int, list[Position]] = defaultdict(list)
        for at in self._stops:
            if bracket := self._commands[at].row.flow.bracket:
                places = self._loop_exits if bracket == "exit" else self._loop_ends
                places[self._commands[at].attributes["loop"]].append(at)
        self._journal: list[tuple[Position, Command | None]] | None = None

        self._histories: dict[Buffer, History] = {}
        for buffer in listing.named:
            self._open(buffer)
        for at, command in self._commands.items():
            for access in self._accesses_by(at, command):
                buffer = access.view.buffer
                (self._histories.get(buffer) or self._open(buffer)).accesses.append(access)
        for buffer, history in self._histories.items():
            if self._loop_ends or buffer.role != "temporary":
                history.sort()
        self.occupancy = Occupancy(self._histories, self.after_run)

    def _open(self, buffer: Buffer) -> History:
        history = self._histories[buffer] = History()
        if buffer.role != "temporary":
            ends = (BEFORE_RUN, buffer.is_filled_before_run), (self.after_run, buffer.is_needed_after_run)
            history.accesses += [Access(at, at < 0, at, View(buffer), None) for at, used in ends if used]
        return history

    def _accesses_by(self, at: Position, command: Command) -> list[Access]:
        accesses = [_new_access(Access, (at, False, at, view, command)) for view in command.reads]
        accesses.append(_new_access(Access, (at, True, at, command.out, command)))
        for out in command.other_outs:
            accesses.append(Access(at, True, at, out, command))
        if command.scope:
            accesses += [echo for own in accesses for echo in self._echoes(own, command.scope)]
        return accesses

    def _echoes(self, own: Access, scope: Scope) -> Iterator[Access]:
        for loop in scope[len(own.view.buffer.scope) :]:
            for end in self._loop_ends[loop]:
                yield Access(end, own.writes, own.at, own.view, None)
            for exit_at in self._loop_exits[loop] if own.writes else ():
                yield Access(exit_at, False, own.at, own.view, None)

    # Questions.

    def __len__(self) -> int:
        return len(self._commands)

    def __contains__(self, at: Position) -> bool:
        return at in self._commands

    def __getitem__(self, at: Position) -> Command:
        return self._commands[at]

    def positions(self, backwards: bool = False) -> Iterator[Position]:
        """In order. A command that is removed meanwhile is skipped."""
        return filter(self._commands.__contains__, self._positions[:: -1 if backwards else 1])

    def between(self, first: Position, last: Position) -> list[Position]:
        """In order, with both ends."""
        span = self._positions[bisect_left(self._positions, first) : bisect_right(self._positions, last)]
        return list(filter(self._commands.__contains__, span))

    def buffers(self) -> list[Buffer]:
        return list(self._histories)

    def of_buffer(self, buffer: Buffer) -> list[Access]:
        return self._histories[buffer].accesses

    def since(self, view: View, at: Position, writes: bool = False) -> Iterator[Access]:
        """Accesses that overlap `view`, from the reads of command `at` onwards, or from its write."""
        return self._histories[view.buffer].forward(view, (at, WRITE if writes else READS))

    def after(self, view: View, at: Position, only_writes: bool = False) -> Iterator[Access]:
        return self._histories[view.buffer].forward(view, (at, PAST), only_writes)

    def before(self, view: View, at: Position, only_writes: bool = False) -> Iterator[Access]:
        """Latest first."""
        return self._histories[view.buffer].backward(view, (at, READS), only_writes)

    def first_access(self, view: View) -> Position:
        return next(self.since(view, BEFORE_RUN)).at

    def last_access(self, view: View) -> Position:
        return next(self.before(view, self.after_run + 1)).at

    def last_write(self, view: View, before: Position) -> Access | None:
        return next(self._histories[view.buffer].backward(view, (before, READS), True), None)

    def next_write(self, view: View, after: Position, until: Position) -> Access | None:
        """The first in `(after, until]`."""
        write = next(self.after(view, after, only_writes=True), None)
        return write if write and write.at <= until else None

    def write_between(self, view: View, after: Position, before: Position) -> Access | None:
        """The first, not counting either end."""
        write = next(self.after(view, after, only_writes=True), None)
        return write if write and write.at < before else None

    def next_reader(self, view: View, at: Position) -> Access | None:
        """A later read that may see the version of `view` that command `at` reads."""
        for access in self.since(view, at, writes=True):
            if not access.writes:
                return access
            if access.command is not None and covers(access.view, view):
                break
        return None

    def readers(self, at: Position, result: View | None = None) -> list[Access] | None:
        """Every read of what command `at` writes, if each is by a command, and of nothing else.

        None if the value is also seen by the caller or in another round, or is read mixed with another.
        None too if it has several results and none is named, so that no pass fuses it for the sake of one.
        """
        if result is None and self._commands[at].other_outs:
            return None
        out, found, partial_writes = self._commands[at].out if result is None else result, [], 0
        for access in self.after(out, at):
            if not access.writes:
                if partial_writes or access.command is None or steps_between(out, access.view) is None:
                    return None
                found.append(access)
            elif access.command is not None and covers(access.view, out):
                return None if self.may_stop_with(out, at, access.at) else found
            elif (partial_writes := partial_writes + 1) > _MOST_PARTIAL_WRITES:
                return None
        return found

    def last_stop(self, before: Position) -> Position:
        """The last command that can end a run early, leaving state as it then is."""
        index = bisect_left(self._stops, before)
        return self._stops[index - 1] if index else BEFORE_RUN

    def may_stop_with(self, view: View, after: Position, until: Position) -> bool:
        """Whether the caller may see `view` as it is in that span, because a run ends there."""
        if view.buffer.role != "state":
            return False
        return bisect_right(self._stops, until) > bisect_right(self._stops, after)

    def describe(self, at: Position) -> str:
        if at in (BEFORE_RUN, self.after_run):
            return "the caller"
        return self._commands[at].label

    # Edits.

    def remove(self, at: Position) -> Command:
        command = self._commands.pop(at)
        self._note(at, command, None)
        return command

    def put(self, at: Position, command: Command) -> None:
        was = self._commands.get(at)
        self._commands[at] = command
        self._note(at, was, command)

    def put_all(self, at: Position, commands: Sequence[Command]) -> list[Position]:
        """Replaces one command by several."""
        places = [at]
        while len(places) < len(commands):
            places.append(self.gap_after(places[-1]))
        for place, command in zip(places, commands, strict=True):
            self.put(place, command)
        return places

    def _note(self, at: Position, was: Command | None, now: Command | None) -> None:
        self.edits += 1
        if self._journal is not None:
            self._journal.append((at, was))
        if was and was.can_stop:
            del self._stops[bisect_left(self._stops, at)]
        if now and now.can_stop:
            self._stops.insert(bisect_left(self._stops, at), at)
        self._exchange(self._accesses_by(at, was) if was else [], self._accesses_by(at, now) if now else [])

    def _exchange(self, old: list[Access], new: list[Access]) -> None:
        leaving: dict[tuple[Buffer, Position, bool], list[Access]] = defaultdict(list)
        for access in old:
            leaving[access.view.buffer, access.at, access.writes].append(access)
        for access in new:
            buffer = access.view.buffer
            history = self._histories.get(buffer) or self._open(buffer)
            if alike := leaving.get((buffer, access.at, access.writes)):
                history.replace(alike.pop(), access)
            else:
                history.add(access)
                self.occupancy.stale.add(buffer)
        for (buffer, _, _), accesses in leaving.items():
            for access in accesses:
                self._histories[buffer].remove(access)
                self.occupancy.stale.add(buffer)

    def unless_peak_rises(self, edit: Callable[[], object], allowed: int = 0) -> bool:
        """Makes the edit, but takes it back and returns False if the peak rises, to over `allowed` bytes."""
        if self._journal is not None:  # The edit around this one will be judged as a whole.
            edit()
            return True
        peak, self._journal = self.occupancy.peak(), []
        edit()
        journal, self._journal = self._journal, None
        if self.occupancy.peak() <= max(peak, (allowed, inf)):
            return True
        for at, was in reversed(journal):
            self.remove(at) if was is None else self.put(at, was)
        return False

    def gap_after(self, at: Position) -> Position:
        return self._gap(bisect_right(self._positions, at))

    def gap_before(self, at: Position) -> Position:
        return self._gap(bisect_left(self._positions, at))

    def _gap(self, index: int) -> Position:
        position = Fraction(self._positions[index - 1] + self._positions[index], 2)
        self._positions.insert(index, position)
        return position

    def substitute(self, whole: View, replacement: View) -> None:
        """Makes every command that uses `whole`'s buffer use `replacement` instead."""

        def change(view: View) -> View:
            return moved(view, whole, replacement) if view.buffer is whole.buffer else view

        for at in dict.fromkeys(access.at for access in self.of_buffer(whole.buffer) if access.command):
            self.put(at, self._commands[at].with_views(change))

    def listing(self) -> Listing:
        return Listing(tuple(map(self._commands.__getitem__, self.positions())), self._named)
