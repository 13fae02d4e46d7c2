"""Carries a program's provenance over to the program that it is converted to."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from scheduler.commands import Command
from scheduler.program import Program
from scheduler.provenance import Counterpart, Derivative, Edition, Provenance
from scheduler.views import View


def edition_of(program: Program) -> Edition:
    return program._provenance.identity, len(program._commands)


def live_derivatives(program: Program) -> list[Derivative]:
    """Those with commands that are still there: a loop of no rounds drops its body."""
    commands = set(program._commands)
    return [each for each in program._provenance.derivatives if commands.intersection(each.commands[:1])]


def inherited(source: Program, became: list[Counterpart], view: Callable[[View], View]) -> Provenance:
    old = source._provenance
    new = Provenance(frozen_state=old.frozen_state | {buffer.name for buffer in old.imported})
    new.is_part_of_a_step = old.is_part_of_a_step
    counterpart_of = dict(zip(source._commands, became, strict=True))

    def followed(commands: Iterable[Command]) -> tuple[Command, ...]:
        return tuple(each for command in commands for each in counterpart_of[command].commands)

    for seed, results, commands in live_derivatives(source):
        new.derivatives.append(Derivative(view(seed), tuple(map(view, results)), followed(commands)))
    for command in source._commands:
        new.inherited_labels.update(dict.fromkeys(followed([command]), old.labels_of(command)))
    for edition, earlier in old.ancestors.items():
        new.ancestors[edition] = [
            Counterpart(followed(commands), view(result), scale) for commands, result, scale in earlier
        ]
    new.ancestors[edition_of(source)] = became
    return new
