"""Gradients in a list of views, of which some may be `table[loop.index]`."""

from collections.abc import Sequence
from itertools import islice

from scheduler.ir import View
from scheduler.ir.regions import is_same, overlaps
from scheduler.program.autodiff.differentiate import differentiate
from scheduler.program.editor import Editor
from scheduler.program.rounds import RoundView


def gradients_by_round(editor: Editor, y: View, wrt: Sequence[View], seed: View) -> list[View]:
    """The gradient of a whole table would cost all of it in each round, so that is the last resort."""
    copies = [_copies_of(editor, view) if isinstance(view, RoundView) else [view] for view in wrt]
    sources = [
        [view.table] if isinstance(view, RoundView) and not found else found
        for view, found in zip(wrt, copies, strict=True)
    ]
    gradients = iter(differentiate(editor, y, [each for found in sources for each in found], seed))
    results = []
    for view, found, asked in zip(wrt, copies, sources, strict=True):
        terms = list(islice(gradients, len(asked)))
        if isinstance(view, RoundView) and not found:
            terms = [editor.fetched(RoundView(terms[0], view.indices))]
        results.append(editor.emit("add", terms, alpha=1) if terms[1:] else terms[0])
    return results


def _copies_of(editor: Editor, view: RoundView) -> list[View]:
    """The copies that this round has made of it. There are none if the table is used in any other way."""
    copies = []
    for command in editor.commands:
        if not any(overlaps(read, view.table) for read in command.reads):
            if command.scope and any(overlaps(out, view.table) for out in command.outs):
                return []
        elif command.op == "read_round" and command.scope == editor.scope and _reads(command.inputs, view):
            copies.append(command.out)
        else:
            return []
    return copies


def _reads(inputs: Sequence[View], view: RoundView) -> bool:
    return is_same(inputs[0], view.table) and tuple(inputs[1:]) == view.counts
