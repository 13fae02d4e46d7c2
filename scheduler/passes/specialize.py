"""Generates code for a small sparse matrix that a loop multiplies by, where `specialize="auto"` allows it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod

from pykernels import SparseMatrix
from scheduler.commands import Command, Listing, Record

_FEWEST_ROUNDS = 1000  # Compiling takes as long as some hundred thousand products, so it must be run often.


def specialize(listing: Listing, specialized: Callable[[SparseMatrix], SparseMatrix | str]) -> Listing:
    rounds: dict[int, int] = {}
    records = list(listing.records)

    def changed(command: Command) -> Command:
        if command.row.bracket == "open":
            rounds[command.attributes["loop"]] = command.attributes["rounds"]
        matrix = command.attributes.get("matrix")
        if matrix is None or matrix._choice.specialize != "auto" or not command.scope or command.out.ndim > 1:
            return command
        is_often = prod(rounds[loop] for loop in command.scope) >= _FEWEST_ROUNDS
        found = specialized(matrix) if is_often else f"its loop has under {_FEWEST_ROUNDS} rounds"
        refusal = found if isinstance(found, str) else None
        records.append(Record("specialize", f"code is generated for {matrix}", command.source, refusal))
        return command if refusal else command.with_attributes(matrix=found)

    commands = tuple(map(changed, listing.commands))
    return replace(listing, commands=commands, records=tuple(records))
