"""`scheduler.compare`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf, isnan, nan
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import Array, kind_of
from scheduler.compiler import compile
from scheduler.conversion.converter import check_program
from scheduler.conversion.lineage import revision_of
from scheduler.conversion.probing import Probe, private_inputs
from scheduler.ir import Command, View
from scheduler.ir.regions import total_bytes
from scheduler.ops.elementwise import INT8_MOST
from scheduler.program import Program, editor_of
from scheduler.program.provenance import Counterpart
from scheduler.running import run

_BYTES_AT_ONCE = 256 << 20  # Of recorded results. A larger program is run several times.
_INT8_SLACK = 1.1  # Earlier rounding alone takes some values a little past their calibrated range.
_PASSES_THAT_ROUND = ("simplify", "fuse", "addto")


@dataclass(frozen=True)
class ComparisonRow:
    """What a conversion did to the result of one command.

    `number`, `op`, `name` and `source` identify the command in the original program. `dtype` is the type of
    its result in the converted one. `largest` is the largest finite magnitude in the original's result, and
    `error` is the largest difference as a fraction of that. `overflows` says whether the converted command
    read or gave a value that its type cannot hold.
    """

    number: int
    op: str
    name: str | None
    source: str
    dtype: np.dtype[Any]
    largest: float
    error: float
    overflows: bool


class Comparison(list[ComparisonRow]):
    """What `scheduler.compare` returns: a list of rows, which prints as a table.

    `first_overflow` is the row that overflowed first during the run, or None.
    """

    def __init__(
        self, rows: Sequence[ComparisonRow], first_overflow: ComparisonRow | None, left: Mapping[int, str]
    ) -> None:
        super().__init__(rows)
        self._left = left  # Why `convert` left some commands as they were, by their numbers.
        self.first_overflow = first_overflow

    def __repr__(self) -> str:
        labels = [f"{row.op}{f' {row.name!r}' if row.name else ''} at {row.source}" for row in self]
        width = max(map(len, ["command", *labels]))
        lines = [f"{'':>4} {'command':<{width}}  {'type':<10}{'largest':>10}{'error':>10}"]
        for row, label in zip(self, labels, strict=True):
            mark = "  <- first overflow" if row is self.first_overflow else ""
            mark += f"  not converted: {self._left[row.number]}" if row.number in self._left else ""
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
    own = [Counterpart((command,), command.outs) for command in editor_of(program).commands]
    ancestors = editor_of(converted).provenance.ancestors
    theirs = own if converted is program else ancestors.get(revision_of(program))
    if theirs is None:
        raise ValueError("compare: converted must have been converted from program, as that now stands")
    rows, times = [], []
    for chosen in _batches(editor_of(program).commands, theirs):
        expected = _traced(program, [own[at] for at in chosen], given, device)
        actual = _traced(
            converted, [theirs[at] for at in chosen], _retyped(given, program, converted), device
        )
        for at, exact, found in zip(chosen, expected, actual, strict=True):
            command = editor_of(program).commands[at]
            largest, error = _difference(exact.values, found.values)
            overflows = not isnan(found.trouble_at) and (isnan(exact.trouble_at) or error == inf)
            dtype = theirs[at].results[0].dtype
            origin = command.op, command.name, command.source
            rows.append(ComparisonRow(at, *origin, dtype, largest, error, overflows))
            times.append(found.trouble_at if overflows else inf)
    left = {at: each.left_because for at, each in enumerate(theirs) if each.left_because}
    return Comparison(rows, rows[times.index(min(times))] if min(times, default=inf) < inf else None, left)


def _batches(commands: Sequence[Command], theirs: Sequence[Counterpart]) -> Iterator[list[int]]:
    """There is at least one, so that the inputs are always checked."""
    batch: list[int] = []
    size = 0
    for at, command in enumerate(commands):
        if size > _BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
        # A table may be part unwritten.
        writes_a_table = command.row.flow.is_tape or (command.counts and command.row.operands.in_place)
        if theirs[at].commands and not command.row.flow.bracket and not writes_a_table:
            batch.append(at)
            size += total_bytes(command.outs)
    yield batch


def _retyped(inputs: Mapping[str, Array], program: Program, converted: Program) -> dict[str, Array]:
    old, new = editor_of(program).named, editor_of(converted).named
    changed = {
        name: each.dtype for name, each in new.items() if name in old and each.dtype != old[name].dtype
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
    values: NDArray[Any]  # Of all its results. In a loop, those of the last round.
    trouble_at: float  # The commands that had run when it first met a value that it cannot hold, or else NaN.


def _traced(
    p: Program, watched: Sequence[Counterpart], inputs: Mapping[str, Array], device: str
) -> Iterator[_Trace]:
    tracer = _Tracer(p, watched, device)
    plan = compile(tracer.convert(), device, disable=_PASSES_THAT_ROUND)
    run(plan, private_inputs("compare", "inputs", inputs))
    plan.synchronize()
    for number in range(len(watched)):
        values, scaled, trouble = tracer.records[number]
        scale, trouble_at, *results = (
            np.asarray(plan.state[v.buffer.name]) for v in (scaled, trouble, *values)
        )
        wide = [each.astype(complex if each.dtype.kind == "c" else float).ravel() for each in results]
        yield _Trace(np.concatenate(wide) / scale, float(trouble_at))


class _Records(NamedTuple):
    values: list[View]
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
        commands, results, loss_scale, _ = self._watched[number]
        if number not in self.records:
            values = [self.new_record(np.zeros(each.shape, each.dtype)) for each in results]
            self.records[number] = _Records(values, self.new_record(np.float32(1)), self.new_record(nan))
        values, scale, trouble_at = self.records[number]
        for witness in self._witnesses(command):
            now = p.where(p.isfinite(p.sum(witness * 0)), nan, self._clock)
            p.where(p.isfinite(trouble_at), trouble_at, now, out=trouble_at)
        if self.original is commands[-1]:
            for result, record in zip(results, values, strict=True):
                p.copy(self.view(result), out=record)
            if loss_scale:
                p.copy(View(editor_of(p).named[loss_scale]), out=scale)

    def _witnesses(self, command: Command) -> list[View]:
        """What is finite unless the command has overflowed."""
        p, floats = self.program, [out for out in command.outs if kind_of(out.dtype) in "fc"]
        if command.op == "quantize":
            wanted = p.cast(command.inputs[0], "float64") * command.alpha
            return [p.sqrt((_INT8_SLACK * INT8_MOST) ** 2 - wanted * wanted)]
        if (
            command.row.algebra.is_cast and kind_of(command.inputs[0].dtype) == "f"
        ):  # It may pass infinity on.
            return [p.where(p.isfinite(command.inputs[0]), out, 0) for out in floats]
        return floats
