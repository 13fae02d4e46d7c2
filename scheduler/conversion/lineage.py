"""Carries a program's provenance over to the program that it is converted to."""

from collections.abc import Callable, Iterable

from scheduler.ir import Command, View
from scheduler.program import Program, editor_of
from scheduler.program.provenance import Counterpart, Derivative, Provenance, Revision


def revision_of(program: Program) -> Revision:
    return editor_of(program).provenance.identity, len(editor_of(program).commands)


def live_derivatives(program: Program) -> list[Derivative]:
    """Those with commands that are still there: a loop of no rounds drops its body."""
    editor = editor_of(program)
    commands = set(editor.commands)
    return [each for each in editor.provenance.derivatives if commands.intersection(each.commands[:1])]


def inherited(source: Program, became: list[Counterpart], view: Callable[[View], View]) -> Provenance:
    old = editor_of(source).provenance
    new = Provenance(frozen_state=old.frozen_state | {buffer.name for buffer in old.imported})
    new.is_part_of_a_step = old.is_part_of_a_step
    counterpart_of = dict(zip(editor_of(source).commands, became, strict=True))

    def followed(commands: Iterable[Command]) -> tuple[Command, ...]:
        return tuple(each for command in commands for each in counterpart_of[command].commands)

    def why_left(commands: Iterable[Command]) -> str | None:
        return next(filter(None, (counterpart_of[command].left_because for command in commands)), None)

    for seed, results, commands in live_derivatives(source):
        new.derivatives.append(Derivative(view(seed), tuple(map(view, results)), followed(commands)))
    for command in editor_of(source).commands:
        new.inherited_labels.update(dict.fromkeys(followed([command]), old.labels_of(command)))
    new.kept.update(followed(old.kept.intersection(counterpart_of)))
    for revision, earlier in old.ancestors.items():
        new.ancestors[revision] = [
            Counterpart(followed(commands), tuple(map(view, results)), scale, why_left(commands) or reason)
            for commands, results, scale, reason in earlier
        ]
    new.ancestors[revision_of(source)] = became
    return new
