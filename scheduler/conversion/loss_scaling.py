"""Dynamic loss scaling, which keeps small gradients from vanishing in float16.

The seed is multiplied by a scale, and the results are divided by it again. If one is not finite, the scale
is halved and the updates that follow are skipped. After enough good steps the scale is doubled.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from scheduler.conversion.converter import Converter
from scheduler.conversion.lineage import live_derivatives, revision_of
from scheduler.ir import Command, Scope, View
from scheduler.ir.regions import is_same, is_whole, moved
from scheduler.program import Program, editor_of
from scheduler.program.provenance import Derivative

_FIRST_SCALE = 2.0**12  # Gradients up to 16 fit, so a first step is seldom skipped.
_LEAST_SCALE, _MOST_SCALE = 2.0**-14, 2.0**24
_STEPS_TO_GROW = 500


def with_loss_scaling(p: Program, narrowed: set[Command]) -> Program:
    """For the gradients that go through `narrowed` commands, and that train something."""
    candidates = [
        each for each in live_derivatives(p) if narrowed.intersection(each.commands) and _is_private(p, each)
    ]
    updates = {each: _updates(p, each) for each in candidates}
    scaled = {each: commands for each, commands in updates.items() if _trains(p, each, commands)}
    if scaled and editor_of(p).provenance.is_part_of_a_step:
        raise ValueError(
            "convert: float16 skips a step that overflows, but with part='gradients' the update is in "
            "another program, which would not know; use bfloat16, or the whole step"
        )
    return _LossScaler(p, scaled).convert() if scaled else p


def _updates(p: Program, derivative: Derivative) -> list[Command]:
    """The later commands that put what comes of it over values which outlast the step."""
    commands = editor_of(p).commands
    end, scope = commands.index(derivative.commands[-1]) + 1, derivative.commands[-1].scope
    filled = {out.buffer for each in commands[:end] if not each.counts for out in each.outs if is_whole(out)}

    def outlasts_step(command: Command, out: View) -> bool:
        depth = len(out.buffer.scope) + 1
        is_carried = depth <= len(scope) and command.scope[:depth] == scope[:depth]
        is_updated = not command.counts and any(is_same(view, out) for view in command.reads)
        return out.buffer.is_filled_before_run or (is_carried and (out.buffer in filled or is_updated))

    affected, updates = {view.buffer for view in derivative.results}, []
    for command in commands[end:]:
        if not affected.isdisjoint(view.buffer for view in command.reads) and not command.row.flow.bracket:
            affected.update(out.buffer for out in command.outs)
            updates += [command] * any(outlasts_step(command, out) for out in command.outs)
    return updates


def _trains(p: Program, derivative: Derivative, updates: Sequence[Command]) -> bool:
    """It changes state, or what it was itself computed from. A mere total must leave no step out."""
    before = editor_of(p).commands[: editor_of(p).commands.index(derivative.commands[-1])]
    read = {view.buffer for command in before for view in command.reads}
    return any(out.buffer.role == "state" or out.buffer in read for each in updates for out in each.outs)


def _is_private(p: Program, derivative: Derivative) -> bool:
    """If it is differentiated again, the values inside it are read, and must be the true ones."""
    own = set(derivative.commands)
    inner = {out.buffer for each in own for out in each.outs} - {view.buffer for view in derivative.results}
    return inner.isdisjoint(v.buffer for each in editor_of(p).commands if each not in own for v in each.reads)


class _LossScaler(Converter):
    def __init__(self, source: Program, updates: Mapping[Derivative, Sequence[Command]]) -> None:
        super().__init__(source)
        self._derivatives = derivatives = list(updates)
        self._number_of = {command: n for n, each in enumerate(derivatives) for command in each.commands}
        self._updates = {command for commands in updates.values() for command in commands}
        if taken := [name for name in editor_of(source).named if name.startswith(_name(0))]:
            raise ValueError(
                f"convert: loss scaling needs the names that start with {_name(0)!r}; rename {taken}"
            )
        scopes = (each.commands[0].scope for each in derivatives)
        self._watched = {prefix for scope in scopes for prefix in _prefixes(scope)}
        self._all_finite: dict[Scope, View] = {}  # Since that loop's round, or the run, began.
        self._checked: set[Scope] = set()

    def morph(self, command: Command) -> None:
        p, number = self.program, self._number_of.get(self.original)
        if command.scope in self._watched and command.scope not in self._all_finite:
            self._all_finite[command.scope] = p.fill(p.buffer((), bool, name="all_finite"), True)
        if number is not None:
            super().morph(self._with_scaled_seed(command, number))
        elif self._checked and (command.writes_state or self.original in self._updates):
            scope = max(self._checked.intersection(_prefixes(command.scope)), key=len)
            self._add_unless_skipped(command, self._all_finite[scope])
        else:
            super().morph(command)

    def after_command(self, command: Command) -> None:
        number = self._number_of.get(self.original)
        if number is None or self.original is not self._derivatives[number].commands[-1]:
            return
        p, totals, derivative = self.program, [], self._derivatives[number]
        writers = {out.buffer: each for each in derivative.commands for out in each.outs}
        for original in derivative.results:
            result = self.view(original)
            with editor_of(p).on_behalf_of(writers.get(original.buffer)):
                totals.append(p.cast(p.sum(result), "float32"))
                result /= p.cast(self._scale, result.dtype)
        is_finite = p.isfinite(sum(totals[1:], totals[0]) / self._scale)
        for scope in _prefixes(command.scope):
            p.where(is_finite, self._all_finite[scope], False, out=self._all_finite[scope])
            self._checked.add(scope)
        self._adjust_scale(_name(number), is_finite)

    def finish(self) -> None:
        provenance = editor_of(self.program).provenance
        became = provenance.ancestors[revision_of(self.source)]
        scale_of = {
            each: _name(self._number_of[original])
            for original, counterpart in zip(editor_of(self.source).commands, became, strict=True)
            if original in self._number_of
            for each in counterpart.commands
        }
        scaled = {command for each in self._derivatives for command in _following_from_seed(each)}
        unscaled = {
            each
            for original, counterpart in zip(editor_of(self.source).commands, became, strict=True)
            if original not in scaled
            for each in counterpart.commands
        }
        for counterparts in provenance.ancestors.values():
            for at, counterpart in enumerate(counterparts):
                last = counterpart.commands[-1] if counterpart.commands else None
                if last and last in scale_of and last not in unscaled:
                    counterparts[at] = counterpart._replace(loss_scale=scale_of[last])
        provenance.derivatives = [each for each in provenance.derivatives if each.commands[0] not in scale_of]

    def _with_scaled_seed(self, command: Command, number: int) -> Command:
        p, derivative = self.program, self._derivatives[number]
        seed = self.view(derivative.seed)
        if self.original is derivative.commands[0]:
            self._scale = p.state(_name(number), np.array(_FIRST_SCALE, np.float32))
            self._scaled_seed = seed * p.cast(self._scale, seed.dtype)
        inputs = (moved(v, seed, self._scaled_seed) if v.buffer is seed.buffer else v for v in command.inputs)
        return command.with_inputs(inputs)

    def _add_unless_skipped(self, command: Command, is_finite: View) -> None:
        p = self.program
        if command.counts:
            table, part, *counts = command.inputs
            old = p.buffer(part.shape, part.dtype)
            super().morph(command.replacement("read_round", (table, *counts), old, {}))
            super().morph(command.with_inputs((table, p.where(is_finite, part, old), *counts)))
            return
        results = [p.copy(out) if command.beta else p.buffer(out.shape, out.dtype) for out in command.outs]
        super().morph(command.on(command.inputs, *results))
        for result, out in zip(results, command.outs, strict=True):
            p.where(is_finite, result, out, out=out)

    def _adjust_scale(self, name: str, is_finite: View) -> None:
        p, scale = self.program, self._scale
        good = p.state(f"{name}.good_steps", np.array(0, np.float32))
        skipped = p.state(f"{name}.skipped_steps", np.array(0, np.int64))
        p.where(is_finite, skipped, skipped + 1, out=skipped)
        count = p.where(is_finite, good + 1, 0)
        grows = p.relu(count - (_STEPS_TO_GROW - 1))  # 1 or 0.
        p.mul(count, 1 - grows, out=good)
        wanted = scale * p.where(is_finite, 1 + grows, 0.5)
        wanted = p.where(p.isfinite(wanted), wanted, _FIRST_SCALE)
        p.add(wanted - p.relu(wanted - _MOST_SCALE), p.relu(_LEAST_SCALE - wanted), out=scale)


def _following_from_seed(derivative: Derivative) -> set[Command]:
    """The others work on forward values alone, as when they read a tape."""
    buffers, found = {derivative.seed.buffer}, set[Command]()
    while True:
        count = len(found)
        for command in derivative.commands:
            if not buffers.isdisjoint(view.buffer for view in command.reads):
                found.add(command)
                buffers.update(out.buffer for out in command.outs)
        if len(found) == count:
            return found


def _prefixes(scope: Scope) -> list[Scope]:
    return [scope[:depth] for depth in range(len(scope) + 1)]


def _name(number: int) -> str:
    return f"loss_scale{number + 1}" if number else "loss_scale"
