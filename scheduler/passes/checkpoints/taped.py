"""Finds the loops that fill tapes, and the backward loops that read them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.ir import Buffer, Command, View


class Span(NamedTuple):
    """A loop, from the command that opens it to the one that closes it."""

    first: int
    last: int
    opening: Command


class Reader(NamedTuple):
    """A backward loop."""

    span: Span
    count_down: Command
    outer_indices: tuple[Buffer, ...]  # For the tapes' leading axes, if the loop is nested.


@dataclass
class Taped:
    """Tapes whose axis after those of `outer_counts` has a row for each round of `forward`."""

    forward: Span
    outer_counts: tuple[Buffer, ...]
    readers: dict[Reader, list[Buffer]] = field(default_factory=lambda: defaultdict(list))
    tapes: list[Buffer] = field(default_factory=list)

    def meets(self, other: "Taped") -> bool:
        """Whether a loop of one is, or lies in, a loop of the other."""
        own, theirs = ([each.forward, *(reader.span for reader in each.readers)] for each in (self, other))
        return any(a.first <= b.last and b.first <= a.last for a in own for b in theirs)


def tape_bytes(commands: Sequence[Command]) -> int:
    return sum(command.out.nbytes for command in commands if command.row.flow.is_tape)


def spans_of(commands: Sequence[Command]) -> dict[Buffer, Span]:
    """By the loop's count."""
    firsts = {each.out.buffer: at for at, each in enumerate(commands) if each.row.flow.bracket == "open"}
    lasts = {each.out.buffer: at for at, each in enumerate(commands) if each.row.flow.bracket == "close"}
    return {count: Span(at, lasts[count], commands[at]) for count, at in firsts.items()}


def taped_loops(commands: Sequence[Command]) -> Iterator[Taped]:
    if tape_bytes(commands):
        yield from _Finder(commands).all()


class _Finder:
    def __init__(self, commands: Sequence[Command]) -> None:
        self._commands, self._spans = commands, spans_of(commands)
        self._uses: dict[Buffer, list[int]] = defaultdict(list)
        self._writes: dict[Buffer, list[int]] = defaultdict(list)
        for at, command in enumerate(commands):
            for buffer in dict.fromkeys(view.buffer for view in command.views):
                self._uses[buffer].append(at)
            for out in command.outs:
                self._writes[out.buffer].append(at)

    def all(self) -> Iterator[Taped]:
        found: dict[object, Taped] = {}
        for tape in (command.out.buffer for command in self._commands if command.row.flow.is_tape):
            uses = self._uses[tape][1:]
            if (
                len(uses) < 2
                or self._writes[tape][1:] != uses[:1]
                or not all(self._is_row(tape, at) for at in uses)
            ):
                continue
            counts = tuple(view.buffer for view in self._commands[uses[0]].counts)
            for axis, count in enumerate(counts):
                forward = self._spans.get(count)
                if forward is None or self._changes_in(counts[:axis], forward):
                    continue
                readers = [self._reader(at, axis, forward) for at in uses[1:]]
                if all(readers):
                    taped = found.setdefault(
                        (count, counts[:axis], tape.scope), Taped(forward, counts[:axis])
                    )
                    taped.tapes.append(tape)
                    for reader in dict.fromkeys(filter(None, readers)):
                        taped.readers[reader].append(tape)
        yield from found.values()

    def _is_row(self, tape: Buffer, at: int) -> bool:
        command = self._commands[at]
        others = command.inputs[1:] if command.counts else ()
        is_whole = bool(others) and command.inputs[0].identity() == View(tape).identity()
        return is_whole and all(view.buffer is not tape for view in others)

    def _reader(self, at: int, axis: int, forward: Span) -> Reader | None:
        indices = tuple(view.buffer for view in self._commands[at].counts)
        maker = self._commands[self._writes[indices[axis]][-1]] if axis < len(indices) else None
        if maker is None or not maker.row.flow.counts_down:
            return None
        count, total = (view.buffer for view in maker.inputs)
        span = self._spans.get(count)
        if span is None or not forward.last < span.first < at < span.last:
            return None
        is_as_long = span.opening.attributes["rounds"] == forward.opening.attributes["rounds"]
        is_steady = not self._changes_in((total, *indices[:axis]), span)
        return Reader(span, maker, indices[:axis]) if is_as_long and is_steady else None

    def _changes_in(self, buffers: Sequence[Buffer], span: Span) -> bool:
        return any(span.first <= at <= span.last for buffer in buffers for at in self._writes[buffer])
