"""Runs sample inputs, to find the range of each operand of some products, and what int8 then costs them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import Array, wide_type
from scheduler.compiler import compile
from scheduler.conversion.probing import Probe, private_inputs
from scheduler.ir import Command, View, as_type, emit
from scheduler.plan import Plan
from scheduler.program import Program
from scheduler.running import run

Operand: TypeAlias = tuple[Command, int]
ByOperand: TypeAlias = dict[Operand, NDArray[np.float64]]
Batches: TypeAlias = Sequence[Mapping[str, Array]]

_FEW = 16  # A result with fewer elements may be small by chance, so it is judged by the size of its terms.
_SHORT = 4  # Half of the rows that are shorter than this are small by chance.


def repeatable(calibration: Iterable[Mapping[str, Array]]) -> Batches:
    """An iterator is read once, and may give the same arrays each time with new contents."""
    if isinstance(calibration, Sequence):
        return calibration
    return [_private(number, inputs) for number, inputs in enumerate(calibration)]


def _private(number: int, inputs: object) -> dict[str, Array]:
    return private_inputs("convert", f"item {number} of calibration", inputs)


def _runs(probe: Probe, calibration: Batches) -> Iterator[Plan]:
    """The probe's plan, after each run."""
    if not calibration:
        raise ValueError("convert: calibration is empty, but int8 needs at least one dict of inputs")
    plan = compile(probe.convert())
    for number, inputs in enumerate(calibration):
        given = _private(number, inputs)
        try:
            run(plan, given)
        except (TypeError, ValueError) as error:
            raise type(error)(f"convert: item {number} of calibration: {error}") from None
        yield plan


def ranges_of(p: Program, axes: Mapping[Operand, int | None], calibration: Batches) -> ByOperand:
    """Each has its operand's rank, with one value for each index of its axis, or else one for all."""
    probe = _RangeProbe(p, axes)
    *_, plan = _runs(probe, calibration)
    ranges = {operand: np.array(plan.state[name][0], np.float64) for operand, name in probe.records.items()}
    for (command, index), found in ranges.items():
        if not np.isfinite(found).all():
            raise ValueError(
                f"convert: in calibration, {command.label} read an infinity or NaN in "
                f"{command.inputs[index]}, which int8 cannot hold; mend the data, or name it in keep="
            )
    return ranges


class _RangeProbe(Probe):
    def __init__(self, source: Program, axes: Mapping[Operand, int | None]) -> None:
        super().__init__(source, "cpu")
        self._axes = axes
        self.records: dict[Operand, str] = {}

    def morph(self, command: Command) -> None:
        for index, view in enumerate(command.inputs):
            if (operand := (self.original, index)) not in self._axes:
                continue
            folded = [axis for axis in range(view.ndim) if axis != self._axes[operand]]
            shape = [1 if axis in folded else size for axis, size in enumerate(view.shape)]
            record = self.new_record(np.zeros((3, *shape), view.dtype))  # So far, the most and the least.
            self.program.max(view, folded, keepdims=True, out=record[1])
            self.program.max(-view, folded, keepdims=True, out=record[2])
            self.program.max(record, 0, out=record[0])
            self.records[operand] = record.buffer.name
        super().morph(command)


def errors_of(
    p: Program, scales: ByOperand, axes: Mapping[Operand, int | None], calibration: Batches
) -> dict[Command, float]:
    """For each product, the error that rounding its operands gives the worst row or column of its result.

    It is a share of that row's norm, or of a usual row's if that is more, since a row near 0 may be lost.
    """
    probe = _ErrorProbe(p, scales)
    squares = defaultdict(list)
    for plan in _runs(probe, calibration) if scales else ():
        for operand, (name, _) in probe.records.items():
            squares[operand].append(np.array(plan.state[name]).reshape(2, -1))
            plan.state[name][...] = 0
    worst: dict[Command, float] = defaultdict(float)
    for operand, found in squares.items():
        norms, errors = np.sqrt(np.concatenate(found, axis=1))
        rank = 0.5 if probe.records[operand][1] >= _SHORT else 0.75
        usual = np.quantile(norms[norms > 0], rank, method="lower") if (norms > 0).any() else 0
        with np.errstate(all="ignore"):
            share = np.nanmax(np.where(errors > 0, errors / np.maximum(norms, usual), 0), initial=0)
        # A weight's channel is one number if the batch is 1, and the worst of those is mostly bad luck.
        is_noisy = axes[operand] is not None and probe.records[operand][1] < _SHORT
        worst[operand[0]] = max(worst[operand[0]], float(share) / (2 if is_noisy else 1))
    return worst


class _ErrorProbe(Probe):
    """Sums the squares of each result, and of its error: for operand 0 by row, and for 1 by column."""

    def __init__(self, source: Program, scales: ByOperand) -> None:
        super().__init__(source, "cpu")
        self._scales = scales
        self.records: dict[Operand, tuple[str, int]] = {}  # The state's name, and the terms in each sum.

    def morph(self, command: Command) -> None:
        if (self.original, 0) in self._scales:
            self._measure(command)
        super().morph(command)

    def _measure(self, command: Command) -> None:
        p, (a, b) = self.program, (as_type(view, wide_type(view.dtype)) for view in command.inputs[:2])
        plain: dict[str, Any] = {
            "alpha": 1,
            "beta": 0,
            "activation": None,
            "out_dtype": None,
            "engine": "native",
        }
        attributes = {key: plain.get(key, value) for key, value in command.attributes.items()}
        product = partial(emit, command.op, **attributes)
        exact = product(a, b)
        sizes, errors = _squares(exact), _squares(product(self._rounded(a, 0), self._rounded(b, 1)) - exact)
        if exact.size < _FEW:
            sizes = emit("maximum", sizes, product(_squares(a), _squares(b)))
        if command.row.operands.channels_last:
            along = [[1], [0, 2, 3]]  # A pixel is a row, and a channel a column.
        else:
            along = [[-1] * (b.ndim > 1), [-1 - (b.ndim > 1)] * (a.ndim > 1)]
        for index in (0, 1):
            sums = [p.sum(each, along[index]) for each in (sizes, errors)]
            record = self.new_record(np.zeros((2, *sums[0].shape)))
            for number, each in enumerate(sums):
                record[number] += each  # Over the rounds of a loop.
            self.records[self.original, index] = record.buffer.name, exact.size // sums[0].size

    def _rounded(self, view: View, index: int) -> View:
        scale = self._scales[self.original, index].astype(view.dtype)
        return self.program.cast(emit("quantize", view / scale, alpha=1), view.dtype) * scale


def _squares(view: View) -> View:
    wide = as_type(view, np.dtype(np.float64))
    return wide * wide
