"""Copies that stand where NumPy has a view, such as `z.real`: no view repeats an element or has half of one.

A program may use one for as long as it cannot tell the difference.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from scheduler.ir import Buffer, Command, View
from scheduler.ir.regions import overlaps
from scheduler.program.rounds import whole_of


@dataclass(eq=False)
class _Snapshot:
    description: str
    source: View
    loops: set[int] = field(default_factory=set)  # Those that read it, and began after it was made.
    outdated_by: Command | None = None

    def refusal(self, problem: str, remedy: str = "") -> ValueError:
        return ValueError(
            f"{self.description} is a view in NumPy but a copy here, and {problem}; "
            f"{remedy}if a copy is what you want, call .copy() on it"
        )


class Snapshots:
    def __init__(self) -> None:
        self._copies: dict[Buffer, _Snapshot] = {}
        self._current: dict[Buffer, list[_Snapshot]] = defaultdict(list)  # By their source.
        self._written: dict[Buffer, Command] = {}

    def add(self, description: str, source: View, copy: View) -> View:
        self._copies[copy.buffer] = snapshot = _Snapshot(description, whole_of(source))
        self._current[source.buffer].append(snapshot)
        return copy

    def note(self, command: Command) -> None:
        """A gradient reads the value that the forward pass read, so it may read an outdated copy."""
        if not self._copies:
            return
        for view in command.reads if command.phase != "backward" else ():
            if snapshot := self._checked(view):
                snapshot.loops.update(command.scope[len(view.buffer.scope) :])
        for out in command.outs:
            if out.buffer in self._copies:
                self._written.setdefault(out.buffer, command)
            current = self._current.get(out.buffer, [])
            for snapshot in [each for each in current if overlaps(each.source, whole_of(out))]:
                if snapshot.loops.intersection(command.scope):
                    raise snapshot.refusal(f"the next round would not see what {command.label} writes")
                snapshot.outdated_by = command
                current.remove(snapshot)

    def put_back(self, copy: View, target: str) -> None:
        """`v[i] += 1` writes the copy, but then assigns it to what it is a copy of."""
        if copy.buffer in self._written and self._copies[copy.buffer].description == target:
            del self._written[copy.buffer]

    def check_end(self, outputs: list[View]) -> None:
        for buffer, command in self._written.items():
            raise self._copies[buffer].refusal(
                f"what {command.label} writes would not reach its source",
                "assign to the source itself, with one index such as u[k, 1:-1], or ",
            )
        for view in outputs:
            self._checked(view)

    def _checked(self, view: View) -> _Snapshot | None:
        snapshot = self._copies.get(view.buffer)
        if snapshot and snapshot.outdated_by:
            raise snapshot.refusal(f"does not see what {snapshot.outdated_by.label} wrote")
        return snapshot
