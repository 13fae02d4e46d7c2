"""Refuses a program that reads memory which nothing has written."""

from dataclasses import dataclass, field, replace
from math import inf, prod

import numpy as np
from numpy.typing import NDArray

from scheduler.analysis import Timeline
from scheduler.ir import Buffer, Command, Listing, Record, View
from scheduler.ir.regions import is_whole, seen_as
from scheduler.passes.context import Context
from scheduler.passes.written import Written, assign


def check(timeline: Timeline, context: Context) -> list[Record]:
    """If a loop's first round reads only what was written, so do the others, but for `loop.index`.

    After a loop with exits, only what was written before the first of them counts.
    A table that loops fill is reserved before its first use, so that to later passes it is written.
    """
    listing, checker = timeline.listing(), _Checker()
    for at, command in enumerate(listing.commands):
        checker.take(at, command)
    for buffer in listing.named:
        if not checker.has(View(buffer)):
            raise ValueError(
                f"compile: part or all of the output {buffer.name!r} is never written{checker.hint(buffer)}"
            )
    if checker.filled_by_loops:
        timeline.reset(_with_reserved(listing, checker.filled_by_loops))
    return []


@dataclass
class _RoundAccess:
    at: int
    command: Command
    certain: list[int | slice]  # For a write, the rounds of each loop that have surely happened by now.
    skipped_until: int | None = None  # For a write after an exit, the end of that loop, once it has closed.
    missing: NDArray[np.bool_] | None = None  # For a read, what nothing before the loop has written.

    @property
    def table(self) -> View:
        return self.command.inputs[0]

    @property
    def loops(self) -> list[Buffer]:
        return [count.buffer for count in self.command.counts]


@dataclass
class _FirstExit:
    at: int
    # For each buffer that the loop has added to since, what it held at the exit.
    held: dict[Buffer, Written] = field(default_factory=dict)


class _Checker:
    def __init__(self) -> None:
        self.filled_by_loops: set[Buffer] = set()
        self._full: set[Buffer] = set()
        self._written: dict[Buffer, Written] = {}
        self._writes: list[_RoundAccess] = []  # These two hold those of the loops that are open.
        self._unproven_reads: list[_RoundAccess] = []
        self._ends: dict[Buffer, int] = {}  # Loops are known by their counts.
        self._may_end_early: set[Buffer] = set()
        self._cut_short: dict[Buffer, str] = {}  # What may end the loop that writes it.
        self._exits: dict[Buffer, _FirstExit] = {}  # Of the loops that are open.

    def _state(self, buffer: Buffer) -> Written:
        return self._written.get(buffer) or self._written.setdefault(buffer, Written(buffer))

    def has(self, view: View) -> bool:
        return view.buffer in self._full or self._state(view.buffer).has(view)

    def hint(self, buffer: Buffer) -> str:
        cause = self._cut_short.get(buffer)
        return f", since `{cause}` may end the loop that writes it; fill it first" if cause else ""

    def _add(self, view: View) -> None:
        buffer = view.buffer
        if buffer in self._full:
            return
        for first_exit in self._exits.values():
            if buffer not in first_exit.held:
                first_exit.held[buffer] = self._state(buffer).copy()
        if is_whole(view):
            self._full.add(buffer)
        else:
            self._state(buffer).add(view)

    def take(self, at: int, command: Command) -> None:
        is_by_round = command.row.flow.counts_at is not None
        for view in command.reads[is_by_round:]:
            if not self.has(view):
                raise self._unwritten(command, view)
        if is_by_round and self._take_round_access(at, command):
            return
        for out in command.outs:
            self._add(out)
        if command.row.flow.bracket == "exit":
            self._exits.setdefault(command.out.buffer, _FirstExit(at))
        elif command.row.flow.bracket == "close":
            self._close(at, command)

    def _take_round_access(self, at: int, command: Command) -> bool:
        """True if it writes a table that is not yet all written."""
        access = _RoundAccess(at, command, [0] * len(command.counts))
        table = access.table
        if self.has(table):
            return False
        if command.row.operands.in_place is None:
            access.missing = self._state(table.buffer).missing(table)
            self._unproven_reads.append(access)
            return False
        self.filled_by_loops.add(table.buffer)
        self._writes.append(access)
        self._add(table[tuple(access.certain)])
        return True

    def _close(self, at: int, end: Command) -> None:
        loop = end.out.buffer
        self._ends[loop] = at
        first_exit = self._exits.pop(loop, None)
        if first_exit:
            self._forget_since(first_exit, loop, at)
        if end.inputs or first_exit:
            self._may_end_early.add(loop)
        for write in (each for each in self._writes if loop in each.loops and not each.skipped_until):
            if loop in self._may_end_early:
                self._cut_short[write.table.buffer] = "exit_if" if first_exit else "until"
            else:
                write.certain[write.loops.index(loop)] = slice(None)
                self._add(write.table[tuple(write.certain)])
        for read in (each for each in self._unproven_reads if each.loops[0] is loop):
            assert read.missing is not None
            for write in self._writes:
                if write.table.buffer is read.table.buffer and write.loops[0] is loop:
                    read.missing &= ~self._supplies(write, read)
            if read.missing.any():
                raise self._unwritten(read.command, read.table)
        self._writes = [each for each in self._writes if each.loops[0] is not loop]
        self._unproven_reads = [each for each in self._unproven_reads if each.loops[0] is not loop]

    def _forget_since(self, first_exit: _FirstExit, loop: Buffer, end: int) -> None:
        """The loop may leave there in its first round, and then nothing later in its body has ever run."""
        for buffer, held in first_exit.held.items():
            self._full.discard(buffer)
            self._written[buffer], self._cut_short[buffer] = held, "exit_if"
        for write in self._writes:
            if write.at > first_exit.at and write.loops[0] is not loop:
                write.skipped_until = write.skipped_until or end

    def _supplies(self, write: _RoundAccess, read: _RoundAccess) -> NDArray[np.bool_]:
        """For each element that the read takes in any round, whether the write has given it by then."""
        pairs = zip(write.loops, read.loops, strict=False)
        shared = next(
            (i for i, (a, b) in enumerate(pairs) if a is not b), min(len(write.loops), len(read.loops))
        )
        lead = read.table.shape[:shared]

        def round_numbers(view: View) -> NDArray[np.int64]:
            return np.arange(prod(lead)).reshape(lead + (1,) * (view.ndim - shared))

        written = write.table[(*[slice(None)] * shared, *write.certain[shared:])]
        when = np.full(written.buffer.shape, prod(lead), np.min_scalar_type(prod(lead)))  # Never, at first.
        assign(when, written.steps, round_numbers(written))
        given = seen_as(read.table, when)
        supplied = np.zeros(read.table.shape, bool)
        if self._may_end_early.isdisjoint(read.loops[1:shared]) and not write.skipped_until:
            supplied |= given < round_numbers(read.table)
        is_after = write.at < read.at < (write.skipped_until or inf)
        if is_after and all(self._ends[loop] < read.at for loop in write.loops[shared:]):
            supplied |= given == round_numbers(read.table)
        return supplied

    def _unwritten(self, command: Command, view: View) -> ValueError:
        reader = f"the index at {command.source}" if command.counts else command.label
        return ValueError(
            f"compile: {reader} reads {view}, but part or all of it was never written"
            + (self.hint(view.buffer) or "; write it first with out= or fill")
        )


def _with_reserved(listing: Listing, tables: set[Buffer]) -> Listing:
    commands: list[Command] = []
    openings: dict[int, int] = {}  # Where the latest loop at each depth opens.
    for command in listing.commands:
        for buffer in (view.buffer for view in (*command.outs, *command.inputs)):
            if buffer not in tables:
                continue
            tables.remove(buffer)
            depth = len(buffer.scope)
            at = openings[depth] if len(command.scope) > depth else len(commands)
            reserve = replace(
                command.replacement("reserve", (), View(buffer), {}), scope=buffer.scope, name=None
            )
            commands.insert(at, reserve)
            openings = {level: place + (place >= at) for level, place in openings.items()}
        if command.row.flow.bracket == "open":
            openings[len(command.scope)] = len(commands)
        commands.append(command)
    return replace(listing, commands=tuple(commands))
