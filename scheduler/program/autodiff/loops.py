"""The gradient of a loop, which is a loop that takes the same rounds from the last to the first.

A round that exits has run only the commands before the exit. So the gradient of those after it lies in a loop
of one round, which is left at once if the forward round did not get so far. Only a write to a carried buffer
can outlast an exit, so commands that follow the last such write count as coming after it.

In its last rounds a loop also computes values that `y` never uses. Their gradients are masked there.
"""

from bisect import bisect_left
from collections.abc import Sequence

from scheduler.ir import Buffer, View
from scheduler.program.autodiff.last_rounds import Milestone, milestones
from scheduler.program.autodiff.round_sweep import RoundSweep
from scheduler.program.autodiff.sweep import Sweep
from scheduler.program.autodiff.tapes import RoundVersions
from scheduler.program.autodiff.units import Unit, leaves
from scheduler.program.loop import open_loop


def reverse_all(sweep: Sweep, units: Sequence[Unit]) -> None:
    for unit in reversed(units):
        with sweep.editor.on_behalf_of(unit.command):
            if not unit.body:
                sweep.reverse(unit)
            elif _has_gradient(sweep, unit):
                _Reversal(sweep, unit).add()
            else:
                for view in unit.writes:
                    sweep.adjoints[view.buffer].overwritten(view)


def _has_gradient(sweep: Sweep, loop: Unit) -> bool:
    """Even a loop that reads nothing of `wrt` has one, if it may exit before it overwrites such a value."""
    matters = loop.is_active or any(unit.is_exit for unit in leaves(loop.body))
    return matters and any(sweep.adjoints[view.buffer].reaches(view) for view in loop.writes)


class _Reversal:
    def __init__(self, outer: Sweep, loop: Unit) -> None:
        self._outer, self._loop, self._editor = outer, loop, outer.editor
        self._rounds: int = loop.command.attributes["rounds"]
        self._exits = [number for number, unit in enumerate(loop.body) if unit.is_exit]
        self._may_end_early = bool(self._exits or loop.body[-1].command.inputs)
        results = {view.identity(): view for view in loop.writes if outer.adjoints[view.buffer].reaches(view)}
        self._milestones = milestones(loop.body, list(results.values()))
        self._counts: dict[int, View] = {}  # Of the rounds that passed so many exits.
        self._sweep = RoundSweep(outer, loop.body, self._first_written_from(0))
        self._lasting = [
            number
            for number, unit in enumerate(loop.body)
            if any(view.buffer in self._sweep.carried for view in unit.writes)
        ]

    def add(self) -> None:
        editor, sweep, rounds = self._editor, self._sweep, self._rounds
        undone = self._rounds_that_pass(self._exits_before(self._lasting[0]))
        with open_loop(editor, rounds) as backward:
            if self._may_end_early:
                backward.exit_if(backward.count >= undone)
            self._index = editor.emit("count_down", (backward.count, undone), rounds=rounds)
            sweep.versions = RoundVersions(self._outer.versions, self._loop, self._index, sweep.hoisted)
            self._reverse_from(0, self._lasting, sweep)
        sweep.finish()

    def _reverse_from(self, start: int, lasting: list[int], sweep: RoundSweep) -> None:
        """`lasting` has the units from `start` on that write a carried buffer."""
        body = self._loop.body
        next_exit = next((number for number in self._exits if number > lasting[0]), len(body))
        end = 1 + max(number for number in lasting if number < next_exit)
        if later := [number for number in lasting if number > next_exit]:
            is_skipped = self._index >= self._rounds_that_pass(self._exits_before(later[0]))
            inner = RoundSweep(sweep, body[end:], self._first_written_from(end))
            with open_loop(self._editor, 1) as guard:
                guard.exit_if(is_skipped)
                self._reverse_from(end, later, inner)
            inner.finish()
        self._note_unused(body[start:end], Milestone(0, self._exits_before(lasting[0])))
        reverse_all(sweep, body[start:end])
        sweep.carry_over()

    def _note_unused(self, units: Sequence[Unit], certain: Milestone) -> None:
        """Finds `is_used` for them. Their gradients run only in rounds that reached `certain`."""
        is_used, flags = self._sweep.is_used, dict[Milestone, View]()
        whole_loop = is_used.get(self._loop)
        for unit in (unit for unit in units if unit.is_active):
            if (needed := self._milestones.get(unit, certain)) > certain:
                if needed not in flags:
                    flag = self._index + needed.rounds_later < self._rounds_that_pass(needed.exits_passed)
                    flags[needed] = flag if whole_loop is None else flag & whole_loop
                is_used[unit] = flags[needed]
            elif whole_loop is not None:
                is_used[unit] = whole_loop

    def _first_written_from(self, start: int) -> set[Buffer]:
        """The buffers that were made in the body, and are not written before that unit of it."""
        body, depth = self._loop.body, len(self._loop.command.scope)
        later = {view.buffer for unit in body[start:] for view in unit.writes if view.buffer.scope[depth:]}
        return later.difference(view.buffer for unit in body[:start] for view in unit.writes)

    def _exits_before(self, number: int) -> int:
        return bisect_left(self._exits, number)

    def _rounds_that_pass(self, exits: int) -> View | int:
        """How many forward rounds got past so many of the body's exits."""
        if not self._may_end_early:
            return self._rounds
        if exits not in self._counts:
            self._counts[exits] = self._count_rounds(exits)
        return self._counts[exits]

    def _count_rounds(self, exits: int) -> View:
        loop, versions = self._loop, self._outer.versions
        count = reached = loop.command.out
        if exits < len(self._exits):
            number = self._exits[exits - 1] + 1 if exits else 0
            reached = versions.forward.buffer_beside(loop.at, "rounds", (), count)
            one = self._editor.literal("gradients", 1, count.dtype)
            versions.forward.add_before(loop.at, "fill", (), reached, value=0)
            versions.forward.add_before(loop.body[number].at, "add", (count, one), reached, alpha=1)
            versions.note_write(loop, reached)
        with self._sweep.hoisted():
            return versions.before(reached, loop.end + 1)
