"""The command list, which passes take and return."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias, cast

from pykernels._dtypes import kind_of
from scheduler.buffers import Buffer, Scope
from scheduler.ops import OPS, Op
from scheduler.views import View

Phase: TypeAlias = Literal["forward", "backward", "update"]


@dataclass(eq=False, slots=True)  # Never changed, but a frozen one is slow to make.
class Command:
    """Runs as though it read all its operands before it wrote.

    A loop is a `loop` command, then its body and an `end_loop`, whose `scope` is one deeper.
    """

    op: str
    inputs: tuple[View, ...]
    out: View
    attributes: Mapping[str, Any]
    scope: Scope
    phase: Phase
    name: str | None
    source: str  # The user's file and line.

    @property
    def row(self) -> Op:
        return OPS[self.op]

    @property
    def reads(self) -> tuple[View, ...]:
        return (*self.inputs, self.out) if self.attributes.get("beta") else self.inputs

    @property
    def operands(self) -> tuple[View, ...]:
        """Its inputs as its kernel is told of them. Packed weights have the shape that they had."""
        packed = self.attributes.get("packed")
        return self.inputs if packed is None else (self.inputs[0], packed, *self.inputs[2:])

    @property
    def takes_beta(self) -> bool:
        kinds = OPS[self.op].beta_kinds
        return bool(kinds) and kind_of(self.out.dtype) in kinds

    @property
    def alpha(self) -> complex:
        return cast("complex", self.attributes.get("alpha", 1))

    @property
    def beta(self) -> complex:
        return cast("complex", self.attributes.get("beta", 0))

    @property
    def residual(self) -> tuple[View, ...]:
        """The input that its epilogue adds, if there is one."""
        return self.inputs[-1:] if "residual" in self.attributes else ()

    @property
    def counts(self) -> tuple[View, ...]:
        """Of the loops whose rounds choose its part of a table."""
        first = self.row.counts_at
        return () if first is None else self.inputs[first:]

    @property
    def has_bias(self) -> bool:
        return self.row.bias_at is not None and self.row.bias_at < len(self.inputs) - len(self.residual)

    @property
    def can_stop(self) -> bool:
        """Indices that `simplify` has checked cannot stop a run."""
        return OPS[self.op].can_stop and "checked" not in self.attributes

    @property
    def is_assignment(self) -> bool:
        """A copy, which may broadcast but does not scale."""
        return len(self.inputs) == 1 and self.row.factors is not None and self.row.factors(self) == [1]

    def doing(self, op: str, inputs: tuple[View, ...], out: View, attributes: Mapping[str, Any]) -> Command:
        """Another command in this one's place."""
        return Command(op, inputs, out, attributes, self.scope, self.phase, self.name, self.source)

    def on(self, inputs: tuple[View, ...], out: View) -> Command:
        return self.doing(self.op, inputs, out, self.attributes)

    def with_views(self, change: Callable[[View], View]) -> Command:
        return self.on(tuple(map(change, self.inputs)), change(self.out))

    def with_attributes(self, **changes: Any) -> Command:
        return self.doing(self.op, self.inputs, self.out, {**self.attributes, **changes})

    def copy_beside(self, source: View, target: View) -> Command:
        """A copy that a pass adds on this command's behalf."""
        return Command("copy", (source,), target, {"alpha": 1}, self.scope, self.phase, None, self.source)

    def fill_beside(self, target: View, value: complex) -> Command:
        return Command("fill", (), target, {"value": value}, self.scope, self.phase, None, self.source)

    @property
    def label(self) -> str:
        return f"{self.op}{f' {self.name!r}' if self.name else ''} at {self.source}"

    def __dir__(self) -> list[str]:
        """The rest is for the passes, and may change."""
        return ["attributes", "inputs", "name", "op", "out", "phase", "source"]

    def __repr__(self) -> str:
        if self.row.formula:
            return f"{self.out} = {self.row.formula(self)}"
        shown = [f"{key}={value!r}" for key, value in self.attributes.items() if not _is_default(key, value)]
        return f"{self.out} = {self.op}({', '.join([*map(str, self.inputs), *shown])})"


_DEFAULTS = {"alpha": 1, "beta": 0, "stride": 1, "padding": 0, "dilation": 1, "groups": 1, "engine": "auto"}


def _is_default(key: str, value: Any) -> bool:
    return (
        value is None
        or key == "packed"
        or (key, value) == ("tf32", False)
        or (key in _DEFAULTS and bool(value == _DEFAULTS[key]))
    )


class Record(NamedTuple):
    """One thing that a pass did, or refused to do because of `refusal`."""

    pass_name: str
    change: str
    source: str
    refusal: str | None = None
    buffers: tuple[str, ...] = ()  # The names of those that it concerns.


class Saving(NamedTuple):
    """What one pass took away."""

    pass_name: str
    commands: int
    peak_bytes: int


@dataclass(frozen=True)
class Listing:
    commands: tuple[Command, ...]
    named: tuple[Buffer, ...]  # Inputs, state and outputs, which exist even if no command uses them.
    records: tuple[Record, ...] = ()
    savings: tuple[Saving, ...] = ()

    def buffers(self) -> list[Buffer]:
        used = (view.buffer for command in self.commands for view in (*command.inputs, command.out))
        return list(dict.fromkeys([*self.named, *used]))

    def with_buffers(self, replacements: Mapping[Buffer, Buffer]) -> Listing:
        """Each replacement has its original's shape."""

        def change(view: View) -> View:
            buffer = replacements.get(view.buffer)
            return view if buffer is None else View(buffer).through(view.steps)

        if not replacements:
            return self
        commands = tuple(command.with_views(change) for command in self.commands)
        return replace(self, commands=commands, named=tuple(replacements.get(old, old) for old in self.named))
