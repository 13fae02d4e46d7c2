"""The reverse sweep over single commands, which appends their gradients to a program."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from pykernels._internal import kind_of
from scheduler.ir import Backward, Buffer, Command, View
from scheduler.ir.backward import zeros_like
from scheduler.program.autodiff.adjoint import Adjoint
from scheduler.program.autodiff.units import Read, Unit
from scheduler.program.autodiff.versions import Versions
from scheduler.program.editor import Editor


class Sweep:
    """`results` has the gradient so far of each view of `wrt`."""

    def __init__(self, versions: Versions, results: Sequence[Adjoint]) -> None:
        self.versions, self.results, self.editor = versions, results, versions.forward.editor
        self.adjoints: dict[Buffer, Adjoint] = defaultdict(self._new_adjoint)
        # For a unit in a loop whose result `y` uses in only some rounds: a bool that is true in those.
        self.is_used: dict[Unit, View] = {}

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
        start = len(editor.commands)
        if unit.is_active:
            _check_differentiable(command)
            dys = [self.adjoints[out.buffer].total(out) for out in command.outs]
        first, gradients = len(editor.commands), []
        if command.row.gradient and any(dy is not None for dy in dys):
            pairs = zip(dys, command.outs, strict=True)
            given = tuple(zeros_like(editor.program, out) if dy is None else dy for dy, out in pairs)
            gradients = self._gradients(unit, given)
        of_operands = ((read.view, gradient) for read, gradient in gradients)
        name_gradients(editor, start, [*zip(command.outs, dys, strict=False), *of_operands])
        self._pass_back(unit, dys, gradients)
        if len(editor.commands) > first:
            editor.provenance.note_gradient(command, editor.commands[first:])

    def backward_for(self, unit: Unit, dys: tuple[View, ...]) -> Backward:
        def recall(view: View, after: bool) -> View:
            return self.versions.before(view, unit.at + after)

        return Backward(self.editor.program, unit.command, dys, recall, self.editor.emit_all)

    def _gradients(self, unit: Unit, dys: tuple[View, ...]) -> list[tuple[Read, View]]:
        backward, gradients = self.backward_for(unit, dys), []
        mask = _Mask(backward, self.is_used.get(unit))
        assert unit.command.row.gradient
        rules = unit.command.row.gradient(replace(backward, recall=mask.recall))
        for read, rule in zip(unit.reads, rules, strict=True):
            if read.is_active and rule is not None:
                gradients.append((read, mask.gradient(read.view, rule)))
        return gradients

    def _pass_back(self, unit: Unit, dys: list[View | None], gradients: list[tuple[Read, View]]) -> None:
        for view in unit.writes:
            self.adjoints[view.buffer].overwritten(view)
        for read, gradient in gradients:
            self.send(read, gradient)


def name_gradients(editor: Editor, start: int, pairs: Iterable[tuple[View, View | None]]) -> None:
    """Calls the gradient of `x` "x.grad", if a command from number `start` on has made its buffer."""
    new = {out.buffer for command in editor.commands[start:] for out in command.outs}
    for view, gradient in pairs:
        if gradient is not None and gradient.buffer in new:
            editor.name_as_gradient(gradient, view)
            new.remove(gradient.buffer)


class _Mask:
    """Makes a command's gradients zero unless `is_used`. `dy` then is, but forward values may be anything."""

    def __init__(self, backward: Backward, is_used: View | None) -> None:
        self._backward, self._is_used = backward, is_used
        command = backward.command
        self._is_product = command.row.algebra.computes == "matrix_product" and not command.attributes.get(
            "activation"
        )
        self._size, self._may_be_nan = 0, False  # Of the gradient that is being made.

    def recall(self, view: View, after: bool) -> View:
        value = self._backward.recall(view, after)
        if self._is_used is None or kind_of(view.dtype) != "f" or view.buffer.role == "constant":
            return value
        if self._is_product and view.size < self._size:  # That spares a pass over the weights' gradient.
            return self._backward.p.where(self._is_used, value, 0)
        self._may_be_nan = True
        return value

    def gradient(self, view: View, rule: Callable[[], View]) -> View:
        self._size = view.size
        self._may_be_nan &= not self._is_product  # Other ops' rules may share what they compute.
        gradient = self._backward.summed_to(rule(), view.shape)
        if self._is_used is None or not self._may_be_nan:
            return gradient
        return self._backward.p.where(self._is_used, gradient, 0)


def _check_differentiable(command: Command) -> None:
    if any(view.dtype.kind == "c" for view in command.views):
        raise TypeError(f"gradients: {command.label} is complex, but only real values can be differentiated")
    if command.row.gradient is None:
        raise ValueError(f"gradients: y depends on wrt through {command.label}, which has no gradient")
