"""The reverse sweep over single commands, which appends their gradients to a program."""

from collections import defaultdict
from collections.abc import Sequence

from scheduler.ir import Backward, Buffer, Command, View
from scheduler.ir.backward import zeros_like
from scheduler.program.autodiff.adjoint import Adjoint
from scheduler.program.autodiff.units import Read, Unit
from scheduler.program.autodiff.versions import Versions


class Sweep:
    """`results` has the gradient so far of each view of `wrt`."""

    def __init__(self, versions: Versions, results: Sequence[Adjoint]) -> None:
        self.versions, self.results, self.editor = versions, results, versions.forward.editor
        self.adjoints: dict[Buffer, Adjoint] = defaultdict(self._new_adjoint)

    def _new_adjoint(self) -> Adjoint:
        return Adjoint(self.editor)

    def send(self, read: Read, gradient: View) -> None:
        if read.carries_on:
            self.adjoints[read.view.buffer].add(read.view, gradient)
        for index, holes in read.sources.items():
            self.results[index].add(read.view, gradient, holes)

    def reverse(self, unit: Unit) -> None:
        """A loop may be given too, if no gradient goes through it."""
        editor, command, dys = self.editor, unit.command, []
        if unit.is_active:
            _check_differentiable(command)
            dys = [self.adjoints[out.buffer].total(out) for out in command.outs]
        first, gradients = len(editor.commands), []
        if command.row.gradient and any(dy is not None for dy in dys):
            pairs = zip(dys, command.outs, strict=True)
            given = tuple(zeros_like(editor.program, out) if dy is None else dy for dy, out in pairs)

            def recall(view: View, after: bool) -> View:
                return self.versions.before(view, unit.at + after)

            backward = Backward(editor.program, command, given, recall, editor.emit_all)
            for read, rule in zip(unit.reads, command.row.gradient(backward), strict=True):
                if read.is_active and rule is not None:
                    gradients.append((read, backward.summed_to(rule(), read.view.shape)))
        self._pass_back(unit, dys, gradients)
        if len(editor.commands) > first:
            editor.provenance.note_gradient(command, editor.commands[first:])

    def _pass_back(self, unit: Unit, dys: list[View | None], gradients: list[tuple[Read, View]]) -> None:
        for view in unit.writes:
            self.adjoints[view.buffer].overwritten(view)
        for read, gradient in gradients:
            self.send(read, gradient)


def _check_differentiable(command: Command) -> None:
    if any(view.dtype.kind == "c" for view in command.views):
        raise TypeError(f"gradients: {command.label} is complex, but only real values can be differentiated")
    if command.row.gradient is None:
        raise ValueError(f"gradients: y depends on wrt through {command.label}, which has no gradient")
