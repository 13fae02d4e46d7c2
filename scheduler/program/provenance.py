"""Where a program's commands came from. Converters need it; passes and plans do not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, TypeAlias
from uuid import UUID, uuid4

from scheduler.ir import Buffer, Command, View

Revision: TypeAlias = tuple[UUID, int]  # A program, when it had this many commands.


class Derivative(NamedTuple):
    """One call of `gradients`. Within its commands, the seed's buffer is read only as the seed."""

    seed: View
    results: tuple[View, ...]
    commands: tuple[Command, ...]


class Counterpart(NamedTuple):
    """What one command became in a converted program."""

    commands: tuple[Command, ...]
    results: tuple[View, ...]
    loss_scale: str | None = None  # The state that the results are multiplied by.
    left_because: str | None = None  # Why `convert` chose to leave it as it was.


def layers_of(command: Command) -> Iterator[str]:
    """Its name, and each start of that which ends at a dot."""
    return accumulate(str(command.name).split(".") if command.name else (), "{}.{}".format)


@dataclass
class Provenance:
    identity: UUID = field(default_factory=uuid4)
    derivatives: list[Derivative] = field(default_factory=list)
    # For each program that this one was converted from, what became of each of its commands.
    ancestors: dict[Revision, list[Counterpart]] = field(default_factory=dict)
    # The ops and names of the commands that each is part of the gradient of.
    inherited_labels: dict[Command, frozenset[str]] = field(default_factory=dict)
    # Those added under `Editor.keeps_types`, and their gradients.
    kept: set[Command] = field(default_factory=set)
    frozen_state: frozenset[str] = frozenset()  # The names of state that has become constants.
    imported: frozenset[Buffer] = frozenset()  # The constants that are a module's parameters and buffers.
    is_part_of_a_step: bool = False  # Another program updates the weights from its gradients.

    def labels_of(self, command: Command) -> frozenset[str]:
        own = frozenset((command.op, *layers_of(command)))
        return own.union(self.inherited_labels.get(command, ()))

    def note_gradient(self, forward: Command, backward: Sequence[Command]) -> None:
        self.inherited_labels.update(dict.fromkeys(backward, self.labels_of(forward)))
        if forward in self.kept:
            self.kept.update(backward)
