"""The sweep over a loop's body, whose gradients must outlast a round of the backward loop.

An outer buffer that the body writes has a *carried* gradient, in a buffer that each round replaces. A view
that the body only reads has a *sum*, to which each round adds.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pykernels._internal import kind_of, wide_type
from scheduler.ir import Backward, Buffer, Command, View
from scheduler.ir.backward import zeros_like
from scheduler.ir.regions import is_same, is_whole
from scheduler.program.autodiff.adjoint import Adjoint, StoredAdjoint
from scheduler.program.autodiff.stencils import GatheredAdjoint, Gatherer
from scheduler.program.autodiff.sweep import Sweep
from scheduler.program.autodiff.units import Read, Unit, leaves


class _Sum(NamedTuple):
    target: Adjoint
    view: View
    holes: tuple[View, ...]
    total: View


class RoundSweep(Sweep):
    """Make it before the backward loop opens, `carry_over` last in the body, and `finish` after the loop.

    `local` has the buffers that hold nothing before `units` or after them.
    """

    def __init__(self, outer: Sweep, units: Sequence[Unit], local: Collection[Buffer]) -> None:
        super().__init__(outer.versions, outer.results)
        editor, self.outer = self.editor, outer
        self.root: RoundSweep = outer.root if isinstance(outer, RoundSweep) else self
        self.is_used = outer.is_used
        self.written = {view.buffer for unit in units for view in unit.writes}
        self._gatherer = Gatherer(editor, self.root.hoisted)
        self._sums: list[_Sum] = []
        self.carried: dict[Buffer, View] = {}
        for buffer, views in _views_by_buffer(units).items():
            if buffer in self.written and buffer not in local:
                self._carry(buffer, views)
        self._place, self._hoisted = len(editor.commands), list[Command]()
        self._outside = editor.scope, editor.indices.copy()

    def _new_adjoint(self) -> Adjoint:
        return GatheredAdjoint(self.editor, self._gatherer, self._may_change)

    def _may_change(self, gradient: View) -> bool:
        if all(stored.buffer is not gradient.buffer for stored in self.carried.values()):
            return False
        pending = (each for adjoint in self.adjoints.values() for each in adjoint.gradients())
        self._gatherer.note_scalings()
        return sum(self._gatherer.unscaled(each)[0].buffer is gradient.buffer for each in pending) == 1

    def _carry(self, buffer: Buffer, uses: list[tuple[Command, Read]]) -> None:
        p, whole, outer = self.editor.program, View(buffer), self.outer.adjoints[buffer]
        if not outer.reaches(whole) and not any(read.carries_on for _, read in uses):
            return
        if isinstance(outer, StoredAdjoint):
            self.adjoints[buffer], self.carried[buffer] = outer, outer.stored
            return
        total = outer.total(whole)
        self.carried[buffer] = stored = zeros_like(p, whole) if total is None else p.copy(total)
        self.editor.name_as_gradient(stored, whole)
        # A round that uses little of the buffer must not pay for all of it.
        used = {read.view.identity(): read.view.size for _, read in uses}
        if any(_is_table(*use) for use in uses) or 2 * sum(used.values()) < buffer.size:
            self.adjoints[buffer] = StoredAdjoint(self.editor, stored)
        else:
            self.adjoints[buffer].add(whole, stored)

    @contextmanager
    def hoisted(self) -> Iterator[None]:
        """Meanwhile, commands are added before the backward loop."""
        editor = self.editor
        inside = editor.commands, editor.scope, editor.indices
        editor.commands, editor.scope, editor.indices = self._hoisted, *self._outside
        try:
            yield
        finally:
            editor.commands, editor.scope, editor.indices = inside

    def carry_over(self) -> None:
        """Puts the gradients at the start of this round where the round before it will find them."""
        p, buffers = self.editor.program, {stored.buffer for stored in self.carried.values()}
        changes: list[tuple[View, View | None]] = []
        for buffer, stored in self.carried.items():
            if not isinstance(adjoint := self.adjoints[buffer], StoredAdjoint):
                total = adjoint.total(View(buffer))
                if total is None or not is_same(total, stored):
                    is_overwritten = total is not None and total.buffer in buffers
                    changes.append((stored, p.copy(total) if total is not None and is_overwritten else total))
        for stored, total in changes:
            stored[...] = 0 if total is None else total

    def finish(self) -> None:
        self.editor.commands[self._place : self._place] = self._hoisted
        for buffer, stored in self.carried.items():
            if not isinstance(outer := self.outer.adjoints[buffer], StoredAdjoint):
                outer.overwritten(View(buffer))
                outer.add(View(buffer), stored)
        for target, view, holes, total in self._sums:
            target.add(view, self._in_type_of(view, total), holes)

    def send(self, read: Read, gradient: View) -> None:
        if read.carries_on and read.view.buffer in self.written:
            self.adjoints[read.view.buffer].add(read.view, gradient)
        for total in self._targets_of(read):
            total += self._in_type_of(total, gradient)

    def _targets_of(self, read: Read) -> list[View]:
        root, view = self.root, read.view
        sums = [root.sum_for(self.results[index], view, holes) for index, holes in read.sources.items()]
        if not read.carries_on or view.buffer in self.written:
            return sums
        sweep = self
        while isinstance(sweep.outer, RoundSweep) and view.buffer not in sweep.outer.written:
            sweep = sweep.outer
        if isinstance(target := sweep.outer.adjoints[view.buffer], StoredAdjoint):
            return [*sums, target.part(view)]
        return [*sums, sweep.sum_for(target, view, ())]

    def sum_for(self, target: Adjoint, view: View, holes: tuple[View, ...]) -> View:
        """It is kept in float32 for a 16-bit view, which would lose small terms."""
        for each in self._sums:
            if each.target is target and each.holes == holes and is_same(each.view, view):
                return each.total
        with self.hoisted():
            total = self.editor.program.fill(self.editor.temporary(view.shape, wide_type(view.dtype)), 0)
        self.editor.name_as_gradient(total, view)
        self._sums.append(_Sum(target, view, holes, total))
        return total

    def _in_type_of(self, like: View, view: View) -> View:
        return view if view.dtype == like.dtype else self.editor.program.cast(view, like.dtype)

    def reverse(self, unit: Unit) -> None:
        command, picking = unit.command, unit.command.row.picking
        table = unit.reads[0].view if picking else None
        if picking is None or table is None or kind_of(table.dtype) != "f":
            super().reverse(unit)
        elif table.buffer in self.written and not isinstance(self.adjoints[table.buffer], StoredAdjoint):
            super().reverse(unit)  # The table is small, lasts for only one round, or has no gradient.
        elif picking.add_back:
            self._reverse_read(unit, picking.add_back)
        elif not (
            picking.take_back and is_same(command.out, table) and self._reverse_write(unit, picking.take_back)
        ):
            super().reverse(unit)

    def _reverse_read(self, unit: Unit, add_back: Callable[[Backward, View], object]) -> None:
        """Adds to part of the table's gradient, where the op's own rule would make a whole table."""
        out, table = unit.command.out, unit.reads[0]
        dy = self.adjoints[out.buffer].total(out) if unit.is_active else None
        self.adjoints[out.buffer].overwritten(out)
        if dy is None:
            return
        totals = self._targets_of(table)
        if table.carries_on and isinstance(adjoint := self.adjoints[table.view.buffer], StoredAdjoint):
            totals.append(adjoint.part(table.view))
        for total in totals:
            add_back(self.backward_for(unit, (self._in_type_of(total, dy),)), total)

    def _reverse_write(self, unit: Unit, take_back: Callable[[Backward], View | None]) -> bool:
        """Whether it could, which it does in the table's stored gradient."""
        table, *others = unit.reads
        adjoint = self.adjoints[table.view.buffer]
        assert isinstance(adjoint, StoredAdjoint)
        backward = self.backward_for(unit, (adjoint.part(table.view),))
        if (table.sources and not unit.command.counts) or (dy := take_back(backward)) is None:
            return False
        for part in (read for read in others if read.is_active):
            self.send(part, backward.summed_to(dy, part.view.shape))
        return True

    def _pass_back(self, unit: Unit, dys: list[View | None], gradients: list[tuple[Read, View]]) -> None:
        """After `u[i] += x` the gradient of `u` is what it was, and need not be taken apart."""
        out, dy = unit.command.out, dys[0] if len(dys) == 1 and not is_whole(unit.command.out) else None
        for number, (read, gradient) in enumerate(gradients):
            if dy is not None and read.carries_on and is_same(read.view, out) and is_same(gradient, dy):
                gradients[number] = Read(read.view, read.sources), gradient
                for each in gradients:
                    self.send(*each)
                return
        super()._pass_back(unit, dys, gradients)


def _views_by_buffer(units: Sequence[Unit]) -> dict[Buffer, list[tuple[Command, Read]]]:
    """A write is listed as a read that has no gradient."""
    found: dict[Buffer, list[tuple[Command, Read]]] = {}
    for unit in leaves(units):
        for read in (*unit.reads, *map(Read, unit.writes)):
            found.setdefault(read.view.buffer, []).append((unit.command, read))
    return found


def _is_table(command: Command, read: Read) -> bool:
    """Whether the command picks a small part of the buffer, at a place that may change with the round."""
    if command.row.picking is None or read.view.buffer is not command.inputs[0].buffer:
        return False
    return bool(command.counts) or 2 * command.row.cost(command) < read.view.buffer.size
