"""The gradient of a loop, which is a loop that takes the same rounds from the last to the first.

A round that exits has run only the commands before the exit. So the gradient of those after it lies in a loop
of one round, which is left at once if the forward round did not get so far. Only a write to a carried buffer
can outlast an exit, so commands that follow the last such write count as coming after it.
"""

from collections.abc import Sequence

from scheduler.ir import Buffer, View
from scheduler.program.autodiff.round_sweep import RoundSweep
from scheduler.program.autodiff.sweep import Sweep
from scheduler.program.autodiff.tapes import RoundVersions
from scheduler.program.autodiff.units import Unit, leaves
from scheduler.program.loop import open_loop


def reverse_all(sweep: Sweep, units: Sequence[Unit]) -> None:
    for unit in reversed(units):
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
        self._sweep = RoundSweep(outer, loop.body, self._first_written_from(0))
        self._lasting = [
            number
            for number, unit in enumerate(loop.body)
            if any(view.buffer in self._sweep.carried for view in unit.writes)
        ]

    def add(self) -> None:
        editor, sweep, rounds = self._editor, self._sweep, self._rounds
        may_end_early = self._exits or self._loop.body[-1].command.inputs
        undone = self._rounds_that_reach(self._lasting[0]) if may_end_early else rounds
        with open_loop(editor, rounds) as backward:
            if may_end_early:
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
            is_skipped = self._index >= self._rounds_that_reach(later[0])
            inner = RoundSweep(sweep, body[end:], self._first_written_from(end))
            with open_loop(self._editor, 1) as guard:
                guard.exit_if(is_skipped)
                self._reverse_from(end, later, inner)
            inner.finish()
        reverse_all(sweep, body[start:end])
        sweep.carry_over()

    def _first_written_from(self, start: int) -> set[Buffer]:
        """The buffers that were made in the body, and are not written before that unit of it."""
        body, depth = self._loop.body, len(self._loop.command.scope)
        later = {view.buffer for unit in body[start:] for view in unit.writes if view.buffer.scope[depth:]}
        return later.difference(view.buffer for unit in body[:start] for view in unit.writes)

    def _rounds_that_reach(self, number: int) -> View:
        """How many forward rounds got as far as that unit of the body."""
        loop, versions = self._loop, self._outer.versions
        count = reached = loop.command.out
        if any(each >= number for each in self._exits):
            reached = versions.forward.buffer_beside(loop.at, "rounds", (), count)
            one = self._editor.literal("gradients", 1, count.dtype)
            versions.forward.add_before(loop.at, "fill", (), reached, value=0)
            versions.forward.add_before(loop.body[number].at, "add", (count, one), reached, alpha=1)
            versions.note_write(loop, reached)
        with self._sweep.hoisted():
            return versions.before(reached, loop.end + 1)
