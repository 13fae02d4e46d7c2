"""The forward values of one round, for the backward loop.

A value that no round changes is read where it is, and one that is cheap is computed again. Any other is
saved in a tape, which is a table with a row for each round.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from math import inf
from typing import TypeAlias

from pykernels._internal import MAX_ROUND_AXES
from scheduler.ir import Buffer, Command, View, encloses
from scheduler.ir.regions import is_same, is_whole, moved, overlaps, steps_between
from scheduler.program.autodiff.units import Unit
from scheduler.program.autodiff.versions import Versions

Hoist: TypeAlias = Callable[[], AbstractContextManager[None]]  # Commands then go before a backward loop.

_MOST_OPERATIONS = 16  # For each element of a value that is computed again. A random number takes so many.
_LONGEST_CHAIN = 8


class RoundVersions(Versions):
    """`index` is the number of the round that the backward loop is undoing."""

    def __init__(self, outer: Versions, loop: Unit, index: View, hoist: Hoist) -> None:
        super().__init__(outer.forward, loop.body)
        self._outer, self.loop, self.index, self._hoist = outer, loop, index, hoist
        self.levels: list[RoundVersions] = (
            [*outer.levels, self] if isinstance(outer, RoundVersions) else [self]
        )
        self._editor = self.forward.editor
        self._latest: dict[Buffer, View] = {}  # What has been read from each tape, or computed again.
        self._sizes: dict[tuple[Buffer, int], float | None] = {}

    def before(self, view: View, at: int) -> View:
        if view.buffer is self.loop.command.out.buffer:
            return self.index.through(view.steps)
        if not view.size:
            return self._editor.temporary(view.shape, view.dtype)
        if self.is_invariant(view):
            with self._hoist():
                return self._outer.before(view, self.loop.at)
        if self._bytes_to_repeat(view.buffer, _LONGEST_CHAIN) is not None:
            return self._once(view.buffer, lambda: self._repeated(view.buffer)).through(view.steps)
        if copy := self._copy_that_wrote(view, at):  # As in `h[...] = y`, where one tape serves for both.
            return self.before(copy.command.inputs[0], copy.at)
        original, tape = self._tape_for(view, at)
        indices = [level.index for level in self.levels]
        row = self._once(tape.buffer, lambda: self._editor.emit("read_round", (tape, *indices)))
        return moved(view, original, row)

    def is_invariant(self, view: View) -> bool:
        return not any(overlaps(written, view) for _, written in self._writes[view.buffer])

    def _last_write(self, view: View, at: int) -> Unit | None:
        """In this round."""
        earlier = self._writes[view.buffer][: self._writes_before(view.buffer, at)]
        return next((unit for unit, written in reversed(earlier) if overlaps(written, view)), None)

    def _copy_that_wrote(self, view: View, at: int) -> Unit | None:
        unit = self._last_write(view, at)
        if unit is None or not unit.command.is_assignment or not is_same(unit.command.out, view):
            return None
        return unit if unit.command.inputs[0].shape == view.shape else None

    def _once(self, key: Buffer, make: Callable[[], View]) -> View:
        if key not in self._latest or not encloses(self._latest[key].buffer.scope, self._editor.scope):
            self._latest[key] = make()
        return self._latest[key]

    # Computing again.

    def _bytes_to_repeat(self, buffer: Buffer, depth: int) -> float | None:
        """What must be saved so that it can be computed again, or None if it is better saved itself."""
        if (buffer, depth) not in self._sizes:
            self._sizes[buffer, depth] = self._count_bytes(buffer, depth)
        return self._sizes[buffer, depth]

    def _count_bytes(self, buffer: Buffer, depth: int) -> float | None:
        (unit, out), *later_writes = self._writes[buffer]
        command, row = unit.command, unit.command.row
        if later_writes or out.steps or buffer.scope != command.scope or row.flow.bracket:
            return None
        if row.flow.counts_down:  # A copy of it could not index a table.
            return 0
        is_dear = row.cost(command) > _MOST_OPERATIONS * out.size
        if not depth or is_dear or command.other_outs or row.flow.is_tape:
            return None
        total = sum(self._bytes_to_recall(view, command, depth - 1) for view in command.inputs)
        # With `a = x * c` and `b = a * c`, saving `x` serves for all three.
        is_slight = row.algebra.factors is not None or row.algebra.computes == "product"
        return total if total < buffer.nbytes or (total == buffer.nbytes and is_slight) else None

    def _bytes_to_recall(self, view: View, reader: Command, depth: int) -> float:
        """For each round of this loop. What only an outer loop changes is saved once for many of those."""
        rounds = 1
        for level in reversed(self.levels):
            if view.buffer is level.loop.command.out.buffer:
                break
            if not level.is_invariant(view):
                if level is self and (needed := self._bytes_to_repeat(view.buffer, depth)) is not None:
                    return needed
                # A table that an outer loop indexes may not be all written yet.
                is_table = bool(reader.counts) and view is reader.inputs[0]
                has_outer_index = any(
                    each.buffer is not self.loop.command.out.buffer for each in reader.counts
                )
                return inf if is_table and has_outer_index else view.nbytes / rounds
            rounds *= level.loop.command.attributes["rounds"]
        return 0

    def _repeated(self, buffer: Buffer) -> View:
        unit = self._writes[buffer][0][0]
        command, inputs = unit.command, [self.before(view, unit.at) for view in unit.command.inputs]
        out = self._editor.temporary(buffer.shape, buffer.dtype)
        return self._editor.emit_all(command.op, inputs, (out,), command.name, **command.attributes)[0]

    # Saving.

    def _tape_for(self, view: View, at: int) -> tuple[View, View]:
        """What is saved, and where. The slices of a stencil share one copy of their buffer."""
        whole = View(view.buffer)
        if is_whole(view) or (2 * view.size > whole.size and self.forward.is_all_written(view.buffer, at)):
            view = whole
        # It is saved as soon as it is written, so that no exit comes between that and any use.
        write = self._last_write(view, at)
        place = 1 + (write.end if write else self.loop.at)
        for original, tape in self._saved[place]:
            if steps_between(original, view) is not None:
                return original, tape
        loops = [level.loop for level in self.levels]
        if len(loops) > MAX_ROUND_AXES:
            raise ValueError(
                f"gradients: {view} must be saved in each round of {len(loops)} nested loops, but the most "
                f"is {MAX_ROUND_AXES}; join two of them, or unroll one with Python's for"
            )
        shape = (*(loop.command.attributes["rounds"] for loop in loops), *view.shape)
        tape = self.forward.buffer_beside(loops[0].at, f"{view.buffer.name}:tape", shape, view)
        self.forward.add_before(loops[0].at, "tape", (), tape)
        self.forward.add_before(
            place, "write_round", (tape, view, *(loop.command.out for loop in loops)), tape
        )
        self._saved[place].append((view, tape))
        return view, tape
