"""The reverse sweep, which appends the gradient commands to a program."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from scheduler.ir import Backward, Buffer, Builder, Command, View
from scheduler.ir.backward import zeros_like
from scheduler.ir.regions import is_whole
from scheduler.program.autodiff.adjoint import Adjoint
from scheduler.program.autodiff.dependence import Read, Unit, trace
from scheduler.program.autodiff.versions import Versions
from scheduler.program.editor import Editor


def differentiate(editor: Editor, y: View, wrt: Sequence[View], seed: View) -> list[View]:
    p = editor.program
    *units, end = trace(editor.commands, editor.scope, y, wrt)
    versions = Versions(editor, units)
    adjoints: dict[Buffer, Adjoint] = defaultdict(lambda: Adjoint(editor))
    results = [Adjoint(editor) for _ in wrt]

    def send(read: Read, gradient: View) -> None:
        if read.carries_on:
            adjoints[read.view.buffer].add(read.view, gradient)
        for index, holes in read.sources.items():
            results[index].add(read.view, gradient, holes)

    def recall(at: int, view: View, after: bool) -> View:
        return versions.before(view, at + after)

    send(end.reads[0], seed)
    for unit in reversed(units):
        command = editor.commands[unit.at]
        if unit.is_active:
            _check_differentiable(editor, command, unit)
        dys = [adjoints[out.buffer].total(out) for out in command.outs] if unit.is_active else []
        for view in unit.writes:
            adjoints[view.buffer].overwritten(view)
        if all(dy is None for dy in dys) or command.row.gradient is None:
            continue
        first = len(editor.commands)
        given = [zeros_like(p, out) if dy is None else dy for dy, out in zip(dys, command.outs, strict=True)]
        backward = Backward(p, command, tuple(given), partial(recall, unit.at), editor.emit_all)
        for read, rule in zip(unit.reads, command.row.gradient(backward), strict=True):
            if read.is_active and rule is not None:
                send(read, backward.summed_to(rule(), read.view.shape))
        editor.provenance.note_gradient(command, editor.commands[first:])

    gradients = _separate(
        p, [result.total(view) for result, view in zip(results, wrt, strict=True)], wrt, seed
    )
    versions.insert_copies()
    return gradients


def _check_differentiable(editor: Editor, command: Command, unit: Unit) -> None:
    if command.row.flow.bracket or command.scope != editor.scope:
        raise ValueError(
            f"gradients: y depends on wrt through a loop ({command.label}), which cannot be differentiated; "
            "unroll it with Python's for, writing carried values with out="
        )
    if any(view.dtype.kind == "c" for view in (*unit.writes, *command.inputs)):
        raise TypeError(f"gradients: {command.label} is complex, but only real values can be differentiated")
    if command.row.gradient is None:
        raise ValueError(f"gradients: y depends on wrt through {command.label}, which has no gradient")


def _separate(p: Builder, totals: Sequence[View | None], wrt: Sequence[View], seed: View) -> list[View]:
    """Gives each result a buffer of its own, so that the user may write it."""
    taken, results = {seed.buffer}, []
    for total, view in zip(totals, wrt, strict=True):
        if total is None:
            total = zeros_like(p, view)
        elif total.buffer in taken or not is_whole(total):
            total = p.copy(total)
        taken.add(total.buffer)
        results.append(total)
    return results
