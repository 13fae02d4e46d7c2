"""Keeps forward values that a gradient needs, when a later command overwrites them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from scheduler.ir import Buffer, Command, View
from scheduler.ir.regions import is_whole, moved, overlaps, steps_between
from scheduler.program.autodiff.units import Unit
from scheduler.program.editor import Editor


class Forward:
    """The commands that are differentiated, and those that the gradient adds among them."""

    def __init__(self, editor: Editor) -> None:
        self.editor, self.commands = editor, list(editor.commands)
        self._added: dict[int, list[Command]] = defaultdict(list)

    def buffer_beside(self, at: int, name: str, shape: Sequence[int], like: View) -> View:
        """A temporary that lives as long as those made at command `at`."""
        return self.editor.declare("gradients", name, shape, like.dtype, scope=self.commands[at].scope)

    def add_before(self, at: int, op: str, inputs: tuple[View, ...], out: View, **attributes: object) -> None:
        beside = self.commands[at]
        self._added[at].append(
            Command(op, inputs, out, attributes, beside.scope, beside.phase, beside.name, beside.source)
        )

    def is_all_written(self, buffer: Buffer, at: int) -> bool:
        """Whether that is certain, before command `at`."""
        return buffer.is_filled_before_run or self._whole_writes.get(buffer, at) < at

    @cached_property
    def _whole_writes(self) -> dict[Buffer, int]:
        return {
            out.buffer: at
            for at, command in reversed(list(enumerate(self.commands)))
            for out in command.outs
            if is_whole(out) and command.scope == out.buffer.scope and not command.counts
        }

    def insert_added(self) -> None:
        commands = []
        for at, command in enumerate(self.editor.commands):
            commands += [*self._added.get(at, ()), command]
        self.editor.commands = commands


class Versions:
    """A version is a region together with the command that next overwrites it."""

    def __init__(self, forward: Forward, units: Sequence[Unit]) -> None:
        self.forward = forward
        self._writes: dict[Buffer, list[tuple[Unit, View]]] = defaultdict(list)
        for unit in units:
            for view in unit.writes:
                self.note_write(unit, view)
        self._saved: dict[int, list[tuple[View, View]]] = defaultdict(list)

    def note_write(self, unit: Unit, view: View) -> None:
        self._writes[view.buffer].append((unit, view))

    def before(self, view: View, at: int) -> View:
        """A view that holds, where commands are now added, what `view` held before command `at`."""
        writes = self._writes[view.buffer]
        later = (writes[i] for i in range(self._writes_before(view.buffer, at), len(writes)))
        overwrite = next((unit.at for unit, written in later if overlaps(written, view)), None)
        if overwrite is None or not view.size:
            return view
        for original, copy in self._saved[overwrite]:
            if steps_between(original, view) is not None:
                return moved(view, original, copy)
        copy = self.forward.buffer_beside(overwrite, f"{view.buffer.name}:saved", view.shape, view)
        self.forward.add_before(overwrite, "copy", (view,), copy, alpha=1)
        self._saved[overwrite].append((view, copy))
        return copy

    def _writes_before(self, buffer: Buffer, at: int) -> int:
        return bisect_left(self._writes[buffer], at, key=lambda write: write[0].at)
