"""Keeps forward values that a gradient needs, when a later command overwrites them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from scheduler.ir import Buffer, View
from scheduler.ir.regions import moved, overlaps, steps_between
from scheduler.program.autodiff.dependence import Unit
from scheduler.program.editor import Editor


class Versions:
    """A version is a region together with the command that next overwrites it."""

    def __init__(self, editor: Editor, units: Sequence[Unit]) -> None:
        self._editor = editor
        self._writes: dict[Buffer, list[tuple[int, View]]] = defaultdict(list)
        for unit in units:
            for view in unit.writes:
                self._writes[view.buffer].append((unit.at, view))
        self._saved: dict[int, list[tuple[View, View]]] = defaultdict(list)

    def before(self, view: View, at: int) -> View:
        """A view that still holds, when the program ends, what `view` held before command `at`."""
        writes = self._writes[view.buffer]
        later = (writes[i] for i in range(bisect_left(writes, at, key=lambda write: write[0]), len(writes)))
        overwrite = next((place for place, written in later if overlaps(written, view)), None)
        if overwrite is None or not view.size:
            return view
        for original, copy in self._saved[overwrite]:
            if steps_between(original, view) is not None:
                return moved(view, original, copy)
        copy = self._editor.temporary(view.shape, view.dtype)
        self._saved[overwrite].append((view, copy))
        return copy

    def insert_copies(self) -> None:
        commands = []
        for at, command in enumerate(self._editor.commands):
            commands += [command.copy_beside(original, copy) for original, copy in self._saved.get(at, ())]
            commands.append(command)
        self._editor.commands = commands
