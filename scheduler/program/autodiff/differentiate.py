"""The steps of one call of `gradients`."""

from collections.abc import Sequence

from scheduler.ir import View
from scheduler.ir.backward import zeros_like
from scheduler.ir.regions import is_whole
from scheduler.program.autodiff.adjoint import Adjoint
from scheduler.program.autodiff.dependence import trace
from scheduler.program.autodiff.loops import reverse_all
from scheduler.program.autodiff.sweep import Sweep
from scheduler.program.autodiff.units import units_of
from scheduler.program.autodiff.versions import Forward, Versions
from scheduler.program.editor import Editor


def differentiate(editor: Editor, y: View, wrt: Sequence[View], seed: View) -> list[View]:
    forward, units = Forward(editor), units_of(editor.commands, editor.scope)
    sweep = Sweep(Versions(forward, units), [Adjoint(editor) for _ in wrt])
    sweep.send(trace(units, y, wrt), seed)
    reverse_all(sweep, units)
    totals = [result.total(view) for result, view in zip(sweep.results, wrt, strict=True)]
    gradients = _separate(editor, totals, wrt, seed)
    forward.insert_added()
    return gradients


def _separate(editor: Editor, totals: Sequence[View | None], wrt: Sequence[View], seed: View) -> list[View]:
    """Gives each result a buffer of its own, so that the user may write it."""
    p, taken, results = editor.program, {seed.buffer}, []
    for total, view in zip(totals, wrt, strict=True):
        # Converters add commands after a gradient's last, which therefore must not lie in a backward loop.
        ends_in_a_loop = bool(editor.commands) and editor.commands[-1].scope != editor.scope
        if total is None:
            total = zeros_like(p, view)
        elif total.buffer in taken or not is_whole(total) or ends_in_a_loop:
            total = p.copy(total)
        taken.add(total.buffer)
        results.append(total)
    return results
