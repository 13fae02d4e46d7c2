"""Cuts a forward loop, and the backward loops that read its tapes, into segments.

Each becomes a loop over the segments around a loop over their rounds. Its old count lives on as a variable.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from scheduler.ir import Buffer, Command, Scope, View
from scheduler.ir.regions import constant_view, is_whole
from scheduler.passes.checkpoints.segments import Segmentation, is_exit_of_body, needed_for, outermost_place
from scheduler.passes.checkpoints.spacing import tables_in
from scheduler.passes.checkpoints.taped import Reader
from scheduler.passes.checkpoints.writer import Writer


def with_checkpoints(commands: Sequence[Command], segmentation: Segmentation) -> tuple[Command, ...]:
    taped, rewriter, result = segmentation.taped, _Rewriter(commands, segmentation), list(commands)
    for reader in sorted(taped.readers, key=lambda each: -each.span.first):
        result[reader.span.first : reader.span.last + 1] = rewriter.backward(reader)
    result[taped.forward.first : taped.forward.last + 1] = rewriter.forward()
    old = [at for at, each in enumerate(result) if each.row.flow.is_tape and each.out.buffer in taped.tapes]
    tables = dict.fromkeys(view.buffer for view in (*rewriter.checkpoints.values(), *rewriter.saved.values()))
    pool = [segmentation.spacing.pool] if segmentation.spacing.pool else []
    new = [result[old[0]].on((), View(buffer)) for buffer in dict.fromkeys([*tables, *pool])]
    result = [
        *result[: old[0]],
        *new,
        *(each for at, each in enumerate(result) if at > old[0] and at not in old),
    ]
    return _with_reserved(result, [*segmentation.carried, *segmentation.steady])


class _Rewriter:
    def __init__(self, commands: Sequence[Command], segmentation: Segmentation) -> None:
        self._commands, self._cut, self._taped = commands, segmentation, segmentation.taped
        self._numbers = itertools.count(1 + max(number for each in commands for number in each.scope))
        first, last, self._opening = self._taped.forward
        self._body, self._closing = commands[first + 1 : last], commands[last]
        ends, _, self._pool = segmentation.spacing
        self._length, self._segments = ends[0], len(ends)
        self._starts, self._ends = (
            constant_view("segments", np.array(each, np.int64)) for each in ([0, *ends[:-1]], ends)
        )
        self._axis, tape = len(self._taped.outer_counts), self._taped.tapes[0]
        # For each exit, the rounds that got past it. A condition might round another way the second time.
        self._passed = [
            View(_like(self._opening.out.buffer, "passed", self._opening.scope))
            for command in self._body
            if self._is_exit(command)
        ]
        lead = tape.shape[: self._axis]
        self.checkpoints = {
            each: View(_like(each, "checkpoints", tape.scope, (*lead, self._segments)))
            for each in segmentation.carried
        }
        if self._pool:
            shapes = {each: each.shape for each in segmentation.carried}
            self.checkpoints |= tables_in(self._pool, self._segments, shapes, from_end=False)
        steady = (*segmentation.steady, *(view.buffer for view in self._passed))
        self.saved = {each: View(_like(each, "saved", tape.scope, lead)) for each in steady}

    def _is_exit(self, command: Command) -> bool:
        return is_exit_of_body(command, len(self._closing.scope))

    def forward(self) -> list[Command]:
        w, count = Writer(self._opening, self._numbers), self._opening.out
        indices, passed = list(map(View, self._taped.outer_counts)), iter(self._passed)
        for view in (count, *self._passed):
            w.emit("fill", out=view, value=0)
        with w.loop(self._segments) as segment:
            for buffer, table in self.checkpoints.items():
                w.emit("write_round", table, View(buffer), *indices, segment, out=table)
            end = w.emit("read_round", self._ends, segment)
            is_complete = w.emit("ge", count, end)
            with w.loop(self._length):
                body = [each for each in self._body if each.out.buffer not in self._taped.tapes]
                *body, closing = w.transplanted([*body, self._closing], self._closing.scope, {})
                for command in body:
                    if is_exit_of_body(command, len(w.scope)):
                        w.exit_if(command.inputs[0])
                        w.add(count, 1, out=next(passed))
                    else:
                        w.commands.append(command)
                w.add(count, 1, out=count)
                for watched in closing.inputs:  # `until` becomes an exit.
                    below = constant_view("below", np.array(float(closing.attributes["below"])))
                    goes_on = w.emit("ge", w.emit("cast", watched, dtype=below.dtype), below)
                    w.exit_if(w.emit("bitwise_not", goes_on))
                w.exit_if(w.emit("ge", count, end, out=is_complete))
            if self._passed or closing.inputs:
                w.exit_if(w.emit("bitwise_not", is_complete))
        for buffer, table in self.saved.items():
            if indices:
                w.emit("write_round", table, View(buffer), *indices, out=table)
            else:
                w.emit("copy", View(buffer), out=table, alpha=1)
        return w.commands

    def backward(self, reader: Reader) -> list[Command]:
        w = Writer(reader.span.opening, self._numbers)
        indices, total = list(map(View, reader.outer_indices)), reader.count_down.inputs[1]
        were_begun = w.emit("cast", w.emit("lt", self._starts, total), dtype=np.dtype(np.float64))
        segments = w.emit("cast", w.emit("sum", were_begun, axis=(0,)).reshape(()), dtype=total.dtype)
        copies = {
            buffer: (w.emit("read_round", table, *indices) if indices else table).buffer
            for buffer, table in self.saved.items()
        }
        w.emit("fill", out=reader.span.opening.out, value=0)
        with w.loop(self._segments) as undone:
            w.exit_if(w.emit("ge", undone, segments))
            segment = w.emit("count_down", undone, segments, rounds=self._segments)
            start, end = (w.emit("read_round", each, segment) for each in (self._starts, self._ends))
            rounds = w.emit("sub", w.emit("minimum", total, end), start, alpha=1)
            copies[self._opening.out.buffer] = start.buffer
            for buffer, table in self.checkpoints.items():
                restored = View(_like(buffer, "again", w.scope))
                copies[buffer] = w.emit("read_round", table, *indices, segment, out=restored).buffer
            tapes = self._short_tapes(w, self._taped.readers[reader])
            self._run_again(w, rounds, tapes, copies)
            self._undo(w, reader, rounds, tapes)
        return w.commands

    def _short_tapes(self, w: Writer, tapes: Sequence[Buffer]) -> dict[Buffer, View]:
        shapes = {tape: tape.shape[self._axis + 1 :] for tape in tapes}
        found = tables_in(self._pool, self._length, shapes, from_end=True) if self._pool else {}
        for tape in (each for each in tapes if each not in found):
            found[tape] = w.emit(
                "tape", out=View(replace(tape, shape=(self._length, *shapes[tape]), scope=w.scope))
            )
        return found

    def _run_again(
        self, w: Writer, rounds: View, tapes: dict[Buffer, View], copies: dict[Buffer, Buffer]
    ) -> None:
        count, passed = View(copies[self._opening.out.buffer]), iter(self._passed)
        restored = set(copies.values())
        with w.loop(self._length) as done:
            w.exit_if(w.emit("ge", done, rounds))
            copies = copies | {each: _like(each, "again", w.scope) for each in self._cut.scratch}
            for command in w.transplanted(needed_for(self._body, tapes), self._closing.scope, copies):
                if is_exit_of_body(command, len(w.scope)):
                    w.exit_if(w.emit("ge", count, View(copies[next(passed).buffer])))
                else:
                    w.commands += _with_safe_indices(self._on_short_tape(command, tapes, done), restored)
            w.add(count, 1, out=count)

    def _undo(self, w: Writer, reader: Reader, rounds: View, tapes: dict[Buffer, View]) -> None:
        first, last, opening = reader.span
        scope = self._commands[last].scope
        body = [each for each in self._commands[first + 1 : last] if not is_exit_of_body(each, len(scope))]
        with w.loop(self._length) as undone:
            w.exit_if(w.emit("ge", undone, rounds))
            row = w.emit("count_down", undone, rounds, rounds=self._length)
            w.commands += [self._on_short_tape(each, tapes, row) for each in w.transplanted(body, scope, {})]
            w.add(opening.out, 1, out=opening.out)

    def _on_short_tape(self, command: Command, tapes: dict[Buffer, View], row: View) -> Command:
        if not command.counts or (tape := tapes.get(command.inputs[0].buffer)) is None:
            return command
        part = command.inputs[1 : -len(command.counts)]
        return command.on(
            (tape, *part, row, *command.counts[self._axis + 1 :]), tape if part else command.out
        )


def _with_safe_indices(command: Command, restored: Collection[Buffer]) -> list[Command]:
    """Kernels trust an index, but a damaged file could restore one from a row that was never saved."""
    added, counts = [], list(command.counts)
    for axis, count in enumerate(counts):
        if count.buffer in restored:
            counts[axis], minus_one = command.scratch_like(count), constant_view("-1", np.array(-1, np.int64))
            rounds = {"rounds": command.inputs[0].shape[axis]}
            added.append(command.replacement("count_down", (minus_one, count), counts[axis], rounds))
    return [*added, command.with_inputs((*command.inputs[: -len(counts)], *counts)) if added else command]


def _like(buffer: Buffer, purpose: str, scope: Scope, lead: Sequence[int] = ()) -> Buffer:
    return Buffer(f"{buffer.name}:{purpose}", (*lead, *buffer.shape), buffer.dtype, scope=scope)


def _with_reserved(commands: list[Command], saved: Sequence[Buffer]) -> tuple[Command, ...]:
    """A buffer is saved whole, with any part that nothing has written."""
    for buffer in (each for each in saved if not each.is_filled_before_run):
        at, first = next((at, c) for at, c in enumerate(commands) if any(v.buffer is buffer for v in c.views))
        if first.scope != buffer.scope or not any(
            out.buffer is buffer and is_whole(out) for out in first.outs
        ):
            at = outermost_place(commands, at, len(buffer.scope))
            commands.insert(at, commands[at].replacement("reserve", (), View(buffer), {}))
    return tuple(commands)
