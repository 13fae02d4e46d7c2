"""The command list, which passes take and return."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Literal, NamedTuple, TypeAlias, cast

from pykernels._internal import dataflow, kind_of
from scheduler.ir.buffers import Buffer, Scope
from scheduler.ir.op import OPS, Op, Subscripts, Tail
from scheduler.ir.views import View

Phase: TypeAlias = Literal["forward", "backward", "update"]


@dataclass(eq=False, slots=True)  # Never changed, but a frozen one is slow to make.
class Command:
    """One op on views, as `plan.commands` lists them. It runs as though it read before it wrote.

    `op` is the op's name, and `attributes` are mostly its keywords. It reads the views `inputs` and writes
    the views `outs`, of which `out` is the first. `name` is its layer or the `name=` that it was given,
    `source` is the file and line that added it, and `phase` is "forward", "backward" or "update". The other
    members are for the passes, and may change.

    A loop is a `loop` command, then its body and an `end_loop`, whose `scope` is one deeper. An `exit_if` in
    the body leaves the innermost loop around it.
    """

    op: str
    inputs: tuple[View, ...]
    out: View
    attributes: Mapping[str, Any]
    scope: Scope
    phase: Phase
    name: str | None
    source: str  # The user's file and line.
    other_outs: tuple[View, ...] = ()  # Its results after the first. No two results overlap.
    keeps_types: bool = False  # In a listing: `saved_dtype` must not round what it reads or writes.

    # What passes have settled. A program's own commands have none of this.
    residual_factor: complex = 0  # If not 0, the epilogue adds this many times the last input.
    packed_from: View | None = None  # The shape and strides that the second input had before it was packed.
    indices_checked: bool = False  # They are constants in range, or an earlier command checks them.
    tail: Tail | None = None  # Its inputs come before the residual, and its sums are `other_outs`.
    staging: dataflow.Staging | None = None  # Code is generated for it, with its strides built in.

    @property
    def row(self) -> Op:
        return OPS[self.op]

    @property
    def outs(self) -> tuple[View, ...]:
        """All its results. `out` is the first."""
        return (self.out, *self.other_outs)

    @property
    def views(self) -> tuple[View, ...]:
        return (*self.inputs, self.out, *self.other_outs)

    @property
    def reads(self) -> tuple[View, ...]:
        return (*self.inputs, *self.accumulators) if self.attributes.get("beta") else self.inputs

    @property
    def accumulators(self) -> tuple[View, ...]:
        """The results that it adds onto."""
        return tuple(compress(self.outs, self.betas))

    @property
    def writes_state(self) -> bool:
        return any(out.buffer.role == "state" for out in self.outs)

    @property
    def operands(self) -> tuple[View, ...]:
        """Its inputs as its kernel is told of them. Packed weights have the shape that they had."""
        packed = self.packed_from
        return self.inputs if packed is None else (self.inputs[0], packed, *self.inputs[2:])

    @property
    def takes_beta(self) -> bool:
        """Whether a pass may give it one, for each result."""
        kinds = OPS[self.op].epilogue.beta_kinds
        return bool(kinds) and kind_of(self.out.dtype) in kinds

    @property
    def takes_alpha(self) -> bool:
        """If so, it takes beta too, and has one result."""
        return self.takes_beta and OPS[self.op].epilogue.takes_alpha

    @property
    def alpha(self) -> complex:
        return cast("complex", self.attributes.get("alpha", 1))

    @property
    def beta(self) -> complex:
        """If its results' differ, one that is not 0."""
        beta = self.attributes.get("beta", 0)
        return cast("complex", max(beta, key=abs) if isinstance(beta, tuple) else beta)

    @property
    def betas(self) -> tuple[complex, ...]:
        """One for each result."""
        beta = self.attributes.get("beta", 0)
        others = (0 if self.tail else beta,) * len(self.other_outs)
        return beta if isinstance(beta, tuple) else (beta, *others)

    @property
    def residual(self) -> tuple[View, ...]:
        """The input that its epilogue adds, if there is one."""
        return self.inputs[-1:] if self.residual_factor else ()

    @property
    def counts(self) -> tuple[View, ...]:
        """For `table[loop.index]`, the count of each loop that indexes the table."""
        first = self.row.flow.counts_at
        return () if first is None else self.inputs[first:]

    @property
    def has_bias(self) -> bool:
        bias_at = self.row.epilogue.bias_at
        later = len(self.residual) + (self.tail.inputs if self.tail else 0)
        return bias_at is not None and bias_at < len(self.inputs) - later

    @property
    def subscripts(self) -> Subscripts:
        """Empty if it cannot run in parts."""
        rule = self.row.algebra.subscripts
        return rule(self) if rule else ()

    @property
    def can_stop(self) -> bool:
        return OPS[self.op].flow.can_stop and not self.indices_checked

    @property
    def is_sum(self) -> bool:
        return len(self.inputs) > 1 and self.row.algebra.factors is not None

    @property
    def is_assignment(self) -> bool:
        """A copy, which may broadcast but does not scale."""
        factors = self.row.algebra.factors
        return len(self.inputs) == 1 and factors is not None and factors(self) == [1]

    def replacement(
        self, op: str, inputs: tuple[View, ...], out: View, attributes: Mapping[str, Any]
    ) -> Command:
        """Another command in this one's place."""
        origin = self.scope, self.phase, self.name, self.source
        return Command(op, inputs, out, attributes, *origin, (), self.keeps_types)

    def on(self, inputs: tuple[View, ...], out: View, *other_outs: View) -> Command:
        """The same work on other views."""
        assert len(other_outs) == len(self.other_outs)
        return self._changed(inputs, out, other_outs, self.attributes)

    def with_inputs(self, inputs: Iterable[View]) -> Command:
        return self._changed(tuple(inputs), self.out, self.other_outs, self.attributes)

    def with_views(self, change: Callable[[View], View]) -> Command:
        return self.on(tuple(map(change, self.inputs)), *map(change, self.outs))

    def with_attributes(self, **changes: Any) -> Command:
        return self._changed(self.inputs, self.out, self.other_outs, {**self.attributes, **changes})

    def with_result(self, index: int, out: View, beta: complex) -> Command:
        """One result goes onto `beta` times another view."""
        outs, betas = list(self.outs), list(self.betas)
        outs[index], betas[index] = out, beta
        moved = self.on(self.inputs, *outs)
        if tuple(betas) == self.betas:
            return moved
        return moved.with_attributes(beta=tuple(betas) if len(set(betas)) > 1 else beta)

    def _changed(
        self, inputs: tuple[View, ...], out: View, other_outs: tuple[View, ...], attributes: Mapping[str, Any]
    ) -> Command:
        """Several times as quick as `dataclasses.replace`."""
        origin = self.scope, self.phase, self.name, self.source
        settled = self.residual_factor, self.packed_from, self.indices_checked, self.tail
        return Command(self.op, inputs, out, attributes, *origin, other_outs, self.keeps_types, *settled)

    def credited_to(self, first: Command, second: Command) -> Command:
        """For one that does the work of two. It takes the name and the line of the first that has a name."""
        named = first if first.name else second
        is_same = (named.name, named.source) == (self.name, self.source)
        return self if is_same or not named.name else replace(self, name=named.name, source=named.source)

    def copy_beside(self, source: View, target: View) -> Command:
        """A copy that a pass adds on this command's behalf."""
        origin = self.scope, self.phase, self.name, self.source
        return Command("copy", (source,), target, {"alpha": 1}, *origin, (), self.keeps_types)

    def scratch_like(self, view: View) -> View:
        """A new temporary that a pass adds on this command's behalf."""
        return View(Buffer(f"{view.buffer.name}'", view.shape, view.dtype, scope=self.scope))

    def fill_beside(self, target: View, value: complex) -> Command:
        return Command("fill", (), target, {"value": value}, self.scope, self.phase, self.name, self.source)

    @property
    def label(self) -> str:
        op = self.attributes.get("on_behalf_of", self.op)
        return f"{op}{f' {self.name!r}' if self.name else ''} at {self.source}"

    def __dir__(self) -> list[str]:
        """The rest is for the passes, and may change."""
        return ["attributes", "inputs", "name", "op", "out", "outs", "phase", "source"]

    def __repr__(self) -> str:
        if self.row.formula:
            return f"{', '.join(map(str, self.outs))} = {self.row.formula(self)}"
        shown = [f"{key}={value!r}" for key, value in self.attributes.items() if not _is_default(key, value)]
        shown += [f"residual={self.residual_factor!r}"] if self.residual_factor else []
        shown += [f"{key}={value!r}" for key, value in (self.tail or Tail())._asdict().items() if value]
        return f"{', '.join(map(str, self.outs))} = {self.op}({', '.join([*map(str, self.inputs), *shown])})"


_DEFAULTS = {"alpha": 1, "beta": 0, "stride": 1, "padding": 0, "dilation": 1, "groups": 1, "engine": "auto"}


def _is_default(key: str, value: Any) -> bool:
    return (
        value is None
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
    figures: Mapping[str, int] | None = None  # The numbers in `change`, by name.
    layer: str | None = None  # The name of the command at `source`, where there are figures for it.
    merged: tuple[tuple[str, str], ...] = ()  # Each value that lost its buffer, with the one that it went to.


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
        used = (view.buffer for command in self.commands for view in command.views)
        return list(dict.fromkeys([*self.named, *used]))

    def detached(self) -> Listing:
        """A copy for one plan, which shares the program's arrays but does not keep the program alive."""
        own = [each for each in self.buffers() if each.program is not None or each.initial is not None]
        for buffer in own:
            if buffer.initial is not None:
                buffer.initial.flags.writeable = False  # Copying or pickling a program loses this.
        return self.with_buffers({buffer: replace(buffer, program=None) for buffer in own})

    def with_buffers(self, replacements: Mapping[Buffer, Buffer]) -> Listing:
        """Each replacement has its original's shape."""

        def change(view: View) -> View:
            buffer = replacements.get(view.buffer)
            if buffer is None or view in moved:
                return view if buffer is None else moved[view]
            if not view.is_long:
                return moved.setdefault(view, View(buffer).through(view.steps))
            start, rest = view.chain_from(moved)
            new = moved[start] if start in moved else change(start)
            for old, step in rest:
                new = moved[old] = new.then(step)
            return new

        moved: dict[View, View] = {}  # So that commands still share views, and long views their ancestors.
        if not replacements:
            return self
        commands = tuple(command.with_views(change) for command in self.commands)
        return replace(self, commands=commands, named=tuple(replacements.get(old, old) for old in self.named))
