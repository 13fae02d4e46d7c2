"""The steps of one call of `gradients`."""

from collections.abc import Sequence

from scheduler.ir import Buffer, View
from scheduler.ir.backward import zeros_like
from scheduler.ir.regions import is_whole
from scheduler.program.autodiff.adjoint import Adjoint
from scheduler.program.autodiff.dependence import trace
from scheduler.program.autodiff.loops import reverse_all
from scheduler.program.autodiff.sweep import Sweep, name_gradients
from scheduler.program.autodiff.units import units_of
from scheduler.program.autodiff.versions import Forward, Versions
from scheduler.program.editor import Editor


def differentiate(editor: Editor, y: View, wrt: Sequence[View], seed: View) -> list[View]:
    forward, units = Forward(editor), units_of(editor.commands, editor.scope)
    sweep = Sweep(Versions(forward, units), [Adjoint(editor) for _ in wrt])
    sweep.send(trace(units, y, wrt), seed)
    reverse_all(sweep, units)
    first_readers = {view.buffer: each for each in reversed(forward.commands) for view in each.inputs}
    gradients, taken = [], {seed.buffer}
    for result, view in zip(sweep.results, wrt, strict=True):
        start = len(editor.commands)
        with editor.on_behalf_of(first_readers.get(view.buffer)):
            gradients.append(total := _separate(editor, result.total(view), view, taken))
        name_gradients(editor, start, [(view, total)])
        taken.add(total.buffer)
    forward.insert_added()
    return gradients


def _separate(editor: Editor, total: View | None, view: View, taken: set[Buffer]) -> View:
    """Gives a result a buffer of its own, so that the user may write it."""
    if total is None:
        return zeros_like(editor.program, view)
    # Converters add commands after a gradient's last, which therefore must not lie in a backward loop.
    ends_in_a_loop = bool(editor.commands) and editor.commands[-1].scope != editor.scope
    is_own = total.buffer not in taken and is_whole(total) and not ends_in_a_loop
    return total if is_own else editor.program.copy(total)
