"""The reverse sweep, which appends the gradient commands to a program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from scheduler.autodiff.adjoint import Adjoint
from scheduler.autodiff.backward import Backward
from scheduler.autodiff.dependence import Read, Unit, trace
from scheduler.autodiff.versions import Versions
from scheduler.buffers import Buffer
from scheduler.commands import Command
from scheduler.regions import is_whole
from scheduler.views import View

if TYPE_CHECKING:
    from scheduler.program import Program


def differentiate(p: Program, y: View, wrt: Sequence[View], seed: View) -> list[View]:
    *units, end = trace(p._commands, p._scope, y, wrt)
    versions = Versions(p, units)
    adjoints: dict[Buffer, Adjoint] = defaultdict(lambda: Adjoint(p))
    results = [Adjoint(p) for _ in wrt]

    def send(read: Read, gradient: View) -> None:
        if read.carries_on:
            adjoints[read.view.buffer].add(read.view, gradient)
        for index, holes in read.sources.items():
            results[index].add(read.view, gradient, holes)

    def recall(at: int, view: View, after: bool) -> View:
        return versions.before(view, at + after)

    send(end.reads[0], seed)
    for unit in reversed(units):
        command = p._commands[unit.at]
        if unit.is_active:
            _check_differentiable(p, command, unit)
        dy = adjoints[command.out.buffer].total(command.out) if unit.is_active else None
        for view in unit.writes:
            adjoints[view.buffer].overwritten(view)
        if dy is None or command.row.gradient is None:
            continue
        backward, first = Backward(p, command, dy, partial(recall, unit.at)), len(p._commands)
        for read, rule in zip(unit.reads, command.row.gradient(backward), strict=True):
            if read.is_active and rule is not None:
                send(read, backward.summed_to(rule(), read.view.shape))
        p._provenance.note_gradient(command, p._commands[first:])

    gradients = _separate(
        p, [result.total(view) for result, view in zip(results, wrt, strict=True)], wrt, seed
    )
    versions.insert_copies()
    return gradients


def _check_differentiable(p: Program, command: Command, unit: Unit) -> None:
    if command.row.bracket or command.scope != p._scope:
        raise ValueError(
            f"gradients: y depends on wrt through a loop ({command.label}), which cannot be differentiated; "
            "unroll it with Python's for, writing carried values with out="
        )
    if any(view.dtype.kind == "c" for view in unit.writes):
        raise TypeError(f"gradients: {command.label} is complex, but only real values can be differentiated")
    if command.row.gradient is None:
        raise ValueError(f"gradients: y depends on wrt through {command.label}, which has no gradient")


def _separate(p: Program, totals: Sequence[View | None], wrt: Sequence[View], seed: View) -> list[View]:
    """Gives each result a buffer of its own, so that the user may write it."""
    taken, results = {seed.buffer}, []
    for total, view in zip(totals, wrt, strict=True):
        if total is None:
            total = p.fill(p.buffer(view.shape, view.dtype), 0)
        elif total.buffer in taken or not is_whole(total):
            total = p.copy(total)
        taken.add(total.buffer)
        results.append(total)
    return results
