"""`scheduler.compare`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf, isnan, nan
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pykernels._arrays import Array
from pykernels._dtypes import kind_of
from scheduler.commands import Command
from scheduler.compiler import compile
from scheduler.conversion.converter import check_program
from scheduler.conversion.lineage import edition_of
from scheduler.conversion.probing import Probe, private_inputs
from scheduler.ops.elementwise import INT8_MOST
from scheduler.program import Program
from scheduler.provenance import Counterpart
from scheduler.running import run
from scheduler.views import View

_BYTES_AT_ONCE = 256 << 20  # Of recorded results. A larger program is run several times.
_INT8_SLACK = 1.1  # Earlier rounding alone takes some values a little past their calibrated range.
_PASSES_THAT_ROUND = ("simplify", "fuse", "addto")


@dataclass(frozen=True)
class Row:
    """One command of the original program."""

    number: int
    op: str
    name: str | None
    source: str
    dtype: np.dtype[Any]  # Of its result, in the converted program.
    largest: float  # The largest finite magnitude in the original's result.
    error: float  # The largest difference, as a share of that.
    overflows: bool  # The converted command read or gave a value that it cannot hold.


class Comparison(list[Row]):
    def __init__(self, rows: Sequence[Row], first_overflow: Row | None) -> None:
        super().__init__(rows)
        self.first_overflow = first_overflow

    def __repr__(self) -> str:
        labels = [f"{row.op}{f' {row.name!r}' if row.name else ''} at {row.source}" for row in self]
        width = max(map(len, ["command", *labels]))
        lines = [f"{'':>4} {'command':<{width}}  {'type':<10}{'largest':>10}{'error':>10}"]
        for row, label in zip(self, labels, strict=True):
            mark = "  <- first overflow" if row is self.first_overflow else ""
            figures = f"{row.dtype!s:<10}{row.largest:>10.3g}{row.error:>10.1e}"
            lines.append(f"{row.number:>4} {label:<{width}}  {figures}{mark}")
        return "\n".join(lines)


def compare(
    program: Program, converted: Program, inputs: Mapping[str, Array] | None = None, *, device: str = "cpu"
) -> Comparison:
    """Runs both once from their initial state, and gives a row for each command of `program`.

    The list prints as a table, and its `first_overflow` is a row or None.
    """
    check_program("compare", "program", program)
    check_program("compare", "converted", converted)
    given = private_inputs("compare", "inputs", {} if inputs is None else inputs)
    own = [Counterpart((command,), command.out) for command in program._commands]
    theirs = own if converted is program else converted._provenance.ancestors.get(edition_of(program))
    if theirs is None:
        raise ValueError("compare: converted must have been converted from program, as that now stands")
    rows, times = [], []
    for chosen in _batches(program._commands, theirs):
        expected = _traced(program, [own[at] for at in chosen], given, device)
        actual = _traced(
            converted, [theirs[at] for at in chosen], _retyped(given, program, converted), device
        )
        for at, exact, found in zip(chosen, expected, actual, strict=True):
            command = program._commands[at]
            largest, error = _difference(exact.values, found.values)
            overflows = not isnan(found.trouble_at) and (isnan(exact.trouble_at) or error == inf)
            dtype = theirs[at].result.dtype
            rows.append(Row(at, command.op, command.name, command.source, dtype, largest, error, overflows))
            times.append(found.trouble_at if overflows else inf)
    return Comparison(rows, rows[times.index(min(times))] if min(times, default=inf) < inf else None)


def _batches(commands: Sequence[Command], theirs: Sequence[Counterpart]) -> Iterator[list[int]]:
    """There is at least one, so that the inputs are always checked."""
    batch: list[int] = []
    size = 0
    for at, command in enumerate(commands):
        if size > _BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
        stores_a_round = command.counts and command.row.in_place  # The rest of its table may be unwritten.
        if theirs[at].commands and not command.row.bracket and not stores_a_round:
            batch.append(at)
            size += command.out.size * command.out.dtype.itemsize
    yield batch


def _retyped(inputs: Mapping[str, Array], program: Program, converted: Program) -> dict[str, Array]:
    changed = {
        name: each.dtype
        for name, each in converted._named.items()
        if name in program._named and each.dtype != program._named[name].dtype
    }
    with np.errstate(over="ignore"):
        return {
            name: np.asarray(value).astype(changed[name]) if name in changed else value
            for name, value in inputs.items()
        }


def _difference(exact: NDArray[Any], found: NDArray[Any]) -> tuple[float, float]:
    finite = np.isfinite(exact)
    largest = float(np.abs(exact[finite]).max(initial=0))
    if not np.isfinite(found[finite]).all():
        return largest, inf
    error = float(np.abs(found[finite] - exact[finite]).max(initial=0))
    return largest, error / largest if largest else error


class _Trace(NamedTuple):
    values: NDArray[Any]  # In a loop, those of the last round.
    trouble_at: float  # The commands that had run when it first met a value that it cannot hold, or else NaN.


def _traced(
    p: Program, watched: Sequence[Counterpart], inputs: Mapping[str, Array], device: str
) -> Iterator[_Trace]:
    tracer = _Tracer(p, watched, device)
    plan = compile(tracer.convert(), device, disable=_PASSES_THAT_ROUND)
    run(plan, private_inputs("compare", "inputs", inputs))
    plan.synchronize()
    for number in range(len(watched)):
        values, scale, trouble_at = (
            np.asarray(plan.state[each.buffer.name]) for each in tracer.records[number]
        )
        wide = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
        yield _Trace(wide / scale, float(trouble_at))


class _Records(NamedTuple):
    values: View
    scale: View
    trouble_at: View


class _Tracer(Probe):
    def __init__(self, source: Program, watched: Sequence[Counterpart], device: str) -> None:
        super().__init__(source, device)
        self._watched = watched
        self._number_of = {
            command: number for number, each in enumerate(watched) for command in each.commands
        }
        self._clock: View | None = None
        self.records: dict[int, _Records] = {}

    def after_command(self, command: Command) -> None:
        p, number = self.program, self._number_of.get(self.original)
        if self._clock is None:
            self._clock = self.new_record(0.0)
        self._clock += 1
        if number is None:
            return
        commands, result, loss_scale = self._watched[number]
        if number not in self.records:
            initial = np.zeros(result.shape, result.dtype), np.ones((), np.float32), np.array(nan)
            self.records[number] = _Records(*map(self.new_record, initial))
        values, scale, trouble_at = self.records[number]
        if (witness := self._witness(command)) is not None:
            now = p.where(p.isfinite(p.sum(witness * 0)), nan, self._clock)
            p.where(p.isfinite(trouble_at), trouble_at, now, out=trouble_at)
        if self.original is commands[-1]:
            p.copy(self.view(result), out=values)
            if loss_scale:
                p.copy(View(p._named[loss_scale]), out=scale)

    def _witness(self, command: Command) -> View | None:
        """What is finite unless the command has overflowed."""
        if command.op == "quantize":
            wanted = self.program.cast(command.inputs[0], "float64") * command.alpha
            return self.program.sqrt((_INT8_SLACK * INT8_MOST) ** 2 - wanted * wanted)
        if kind_of(command.out.dtype) not in "fc":
            return None
        if (
            command.row.is_cast and kind_of(command.inputs[0].dtype) == "f"
        ):  # It may only pass an infinity on.
            return self.program.where(self.program.isfinite(command.inputs[0]), command.out, 0)
        return command.out
