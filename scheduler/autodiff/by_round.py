"""Gradients in a list of views, of which some may be `table[loop.index]`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING

from scheduler.autodiff.sweep import differentiate
from scheduler.regions import is_same, overlaps
from scheduler.rounds import RoundView
from scheduler.views import View

if TYPE_CHECKING:
    from scheduler.program import Program


def gradients_by_round(p: Program, y: View, wrt: Sequence[View], seed: View) -> list[View]:
    """The gradient of a whole table would cost all of it in each round, so that is the last resort."""
    copies = [_copies_of(p, view) if isinstance(view, RoundView) else [view] for view in wrt]
    sources = [
        [view.table] if isinstance(view, RoundView) and not found else found
        for view, found in zip(wrt, copies, strict=True)
    ]
    gradients, results = iter(differentiate(p, y, [each for found in sources for each in found], seed)), []
    for view, found, asked in zip(wrt, copies, sources, strict=True):
        terms = list(islice(gradients, len(asked)))
        if isinstance(view, RoundView) and not found:
            terms = [p._fetched(RoundView(terms[0], view.indices))]
        results.append(p._emit("add", terms, None, None, alpha=1) if terms[1:] else terms[0])
    return results


def _copies_of(p: Program, view: RoundView) -> list[View]:
    """The copies that this round has made of it. There are none if the table is used in any other way."""
    copies = []
    for command in p._commands:
        if not any(overlaps(read, view.table) for read in command.reads):
            if command.scope and overlaps(command.out, view.table):
                return []
        elif command.op == "read_round" and command.scope == p._scope and _reads(command.inputs, view):
            copies.append(command.out)
        else:
            return []
    return copies


def _reads(inputs: Sequence[View], view: RoundView) -> bool:
    return is_same(inputs[0], view.table) and tuple(inputs[1:]) == view.counts
