"""What a loop's rounds need in order to run again, and what checkpoints would gain."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

from scheduler.ir import Buffer, Command, View, encloses
from scheduler.ir.regions import covers, overlaps
from scheduler.passes.checkpoints.spacing import Spacing, even_spacing, pooled_spacing
from scheduler.passes.checkpoints.taped import Span, Taped, taped_loops

_LEAST_SHARE = 8  # One more forward pass must free one in so many of its tapes' bytes.


@dataclass(frozen=True)
class Segmentation:
    taped: Taped
    spacing: Spacing
    gain: int  # In bytes.
    # The outer buffers that the rounds cannot use as they are when they run again:
    carried: list[Buffer]  # A checkpoint holds these.
    steady: list[Buffer]  # No round changes what it reads of these, so they are saved once.
    scratch: list[Buffer]  # Each round writes these before it reads them.

    def pooled(self) -> "Segmentation":
        """With its checkpoints and tapes in one buffer, if that is leaner. It then cannot be cut again."""
        taped, (reader, *others) = self.taped, self.taped.readers
        scopes = {taped.forward.opening.scope, reader.span.opening.scope, taped.tapes[0].scope}
        if others or len(scopes) > 1 or taped.outer_counts:  # The checkpoints must outlast a backward loop.
            return self
        spacing = pooled_spacing(self.spacing.ends[-1], self.carried, taped.tapes)
        return replace(self, spacing=spacing) if spacing.nbytes < self.spacing.nbytes else self


def segmentations(commands: Sequence[Command]) -> Iterator[Segmentation]:
    """Those that repay their time."""
    for taped in taped_loops(commands):
        carried, steady, scratch = _needs(commands, taped)
        rounds, axis = taped.forward.opening.attributes["rounds"], len(taped.outer_counts)
        times, before = prod(taped.tapes[0].shape[:axis]), _bytes(taped.tapes)
        row = max(map(_bytes, taped.readers.values())) // (times * rounds)
        spacing = even_spacing(rounds, times * _bytes(carried), row)
        gain = before - spacing.nbytes - _bytes(carried) - times * _bytes(steady)
        if _LEAST_SHARE * gain > before:
            yield Segmentation(taped, spacing, gain, carried, steady, scratch)


def needed_for(body: Sequence[Command], tapes: Collection[Buffer]) -> list[Command]:
    """The commands that lead to those tapes, in this round or a later one. The loop's own exits all stay."""
    depth = len(body[0].scope)
    counts = {each.attributes["loop"]: each.out.buffer for each in body if each.row.flow.bracket == "open"}
    needed, kept = set(tapes), set[Command]()
    while True:
        size = len(kept)
        for command in reversed(body):
            if is_exit_of_body(command, depth):
                kept.add(command)
            elif command not in kept and not needed.isdisjoint(out.buffer for out in command.outs):
                kept.add(command)
                needed.update(view.buffer for view in command.reads)
                needed.update(counts[loop] for loop in command.scope[depth:])
        if len(kept) == size:
            return [command for command in body if command in kept]


def is_exit_of_body(command: Command, depth: int) -> bool:
    return command.row.flow.bracket == "exit" and len(command.scope) == depth


def outermost_place(commands: Sequence[Command], at: int, depth: int) -> int:
    """That of the command, or of the loop around it that opens at that depth."""
    return next(place for place in range(at, -1, -1) if len(commands[place].scope) <= depth)


def _needs(commands: Sequence[Command], taped: Taped) -> tuple[list[Buffer], list[Buffer], list[Buffer]]:
    forward, depth = taped.forward, len(taped.forward.opening.scope) + 1
    body = needed_for(commands[forward.first + 1 : forward.last], taped.tapes)
    # A rerun does not test an exit's condition. It leaves in the round in which the first run did.
    body = [command for command in body if not is_exit_of_body(command, depth)]
    writes: dict[Buffer, list[tuple[int, View]]] = {}
    reads: dict[Buffer, list[tuple[int, View]]] = {}
    for at, command in enumerate(body):
        for views, found in ((command.outs, writes), (command.reads, reads)):
            for view in views:
                if len(view.buffer.scope) < depth and view.buffer not in taped.tapes:
                    found.setdefault(view.buffer, []).append((at, view))

    def is_fresh(view: View, at: int) -> bool:
        """This round has surely written it by then."""
        earlier = (write for place, write in writes[view.buffer] if place < at and runs_first(place, at))
        return any(covers(write, view) for write in earlier)

    def runs_first(place: int, at: int) -> bool:
        return encloses(body[place].scope, body[at].scope)

    carried, steady, scratch = list[Buffer](), list[Buffer](), list[Buffer]()
    for buffer, written in writes.items():
        older = [(at, view) for at, view in reads.get(buffer, ()) if not is_fresh(view, at)]
        if any(overlaps(out, view) and not is_fresh(out, at) for at, view in older for _, out in written):
            carried.append(buffer)
        else:
            (steady if older else scratch).append(buffer)
    changed = _changed_before_reruns(commands, taped) - {forward.opening.out.buffer}
    return carried, steady + [each for each in reads if each in changed and each not in writes], scratch


def _changed_before_reruns(commands: Sequence[Command], taped: Taped) -> set[Buffer]:
    depth = len(taped.tapes[0].scope)
    first = outermost_place(commands, taped.forward.first, depth)
    last: Span = max((reader.span for reader in taped.readers), key=lambda span: span.last)
    later = range(last.last, len(commands))
    end = next((at for at in later if len(commands[at].scope) <= depth), len(commands))
    return {out.buffer for command in commands[first:end] for out in command.outs}


def _bytes(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers)
