"""Reverse-mode differentiation of a command list in which any region may be overwritten."""

from collections.abc import Sequence
from itertools import chain

from scheduler.ir import View
from scheduler.program.autodiff.by_round import gradients_by_round
from scheduler.program.editor import Editor
from scheduler.program.provenance import Derivative


def add_gradients(editor: Editor, y: View, wrt: Sequence[View], seed: View) -> list[View]:
    """If it fails, the program is left as it was."""
    before, phase = list(editor.commands), editor.phase
    editor.phase = "backward"
    try:
        y, seed = editor.fetched(y), editor.fetched(seed)
        used = chain(editor.scalars.values(), (view for command in before for view in command.views))
        if any(view.buffer is seed.buffer for view in used):
            seed = editor.program.copy(seed)  # Loss scaling must be able to tell the seed from other values.
        last = editor.commands[-1:]
        results = gradients_by_round(editor, y, wrt, seed)
    except BaseException:
        editor.commands, editor.phase = before, phase
        raise
    editor.phase = "update"
    sweep = editor.commands[editor.commands.index(last[0]) + 1 if last else 0 :]
    editor.provenance.derivatives.append(Derivative(seed, tuple(results), tuple(sweep)))
    return results
