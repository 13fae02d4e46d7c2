"""Finds the largest magnitude that each of some operands takes on sample inputs."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import Array
from scheduler.compiler import compile
from scheduler.conversion.probing import Probe, private_inputs
from scheduler.ir import Command
from scheduler.program import Program
from scheduler.running import run

Operand: TypeAlias = tuple[Command, int]


def ranges_of(
    p: Program, axes: Mapping[Operand, int | None], calibration: Iterable[Mapping[str, Array]]
) -> dict[Operand, NDArray[np.float64]]:
    """Each has its operand's rank, with one value for each index of its axis, or else one for all."""
    probe = _RangeProbe(p, axes)
    plan, runs = compile(probe.convert()), 0
    for runs, inputs in enumerate(calibration, 1):
        given = private_inputs("convert", f"item {runs - 1} of calibration", inputs)
        try:
            run(plan, given)
        except (TypeError, ValueError) as error:
            raise type(error)(f"convert: item {runs - 1} of calibration: {error}") from None
    if not runs:
        raise ValueError("convert: calibration is empty, but int8 needs at least one dict of inputs")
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
