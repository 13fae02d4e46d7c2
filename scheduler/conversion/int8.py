"""The converter to int8. A value is a whole number from -127 to 127, times a scale."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import FLOAT32, FLOATS, INT8, Array, DType, wide_type
from scheduler.conversion.calibration import Batches, ByOperand, Operand, errors_of, ranges_of, repeatable
from scheduler.conversion.converter import Converter
from scheduler.conversion.keeping import may_convert
from scheduler.conversion.lineage import live_derivatives
from scheduler.conversion.sensitivity import Sensitivity
from scheduler.ir import Buffer, Command, View
from scheduler.ir.regions import seen_as
from scheduler.ops.elementwise import INT8_MOST, quantized
from scheduler.ops.matrices import flipped
from scheduler.program import Program, editor_of

_LONGEST_SUM = (2**31 - 1) // INT8_MOST**2
# Between these, the product of two scales is a normal float32.
_LEAST_RANGE, _MOST_RANGE = 1e-16, 1e19
# Of a row of a product. Ordinary layers lose 1 to 5%, and attention's later rows may lose everything.
_MOST_ERROR = 0.08


class Int8(Converter):
    def __init__(
        self, source: Program, keep: frozenset[str], calibration: Iterable[Mapping[str, Array]] | None
    ) -> None:
        super().__init__(source)
        if live_derivatives(source):
            raise ValueError(
                "convert: int8 is for inference, but the program has gradients; convert one without them"
            )
        if isinstance(calibration, Mapping) or not isinstance(calibration, Iterable):
            raise (ValueError if calibration is None else TypeError)(
                "convert: int8 needs calibration=, a list of dicts of typical inputs such as [{'x': batch}]"
            )
        self._varying = varying = _varying_buffers(source)
        self._axes: dict[Operand, int | None] = {}
        sensitive = Sensitivity(source, INT8, keep).products
        for command in editor_of(source).commands:
            if _may_be_quantized(command) and may_convert(source, command, keep):
                if reason := _why_no_gain(command) or sensitive.get(command):
                    self._left[command] = reason
                else:
                    self._axes |= _channel_axes(command, varying)
        self._scales = self._calibrated(repeatable(calibration))
        self._stored_as: dict[int, list[tuple[View, NDArray[np.float64]]]] = {}  # By the array's identity.
        self._store_weights(varying)

    def can_convert(self, command: Command) -> bool:
        return (command, 0) in self._scales

    def input_type(self, command: Command, index: int) -> DType:
        return INT8 if index < 2 else FLOAT32

    def output_type(self, command: Command) -> DType:
        return FLOAT32

    def make_conversion(self, view: View, out: View, index: int | None) -> None:
        if index is None or out.dtype != INT8 or not self.can_convert(self.original):
            super().make_conversion(view, out, index)
            return
        p, factor = self.program, 1 / self._scales[self.original, index]
        if factor.size > 1:
            wide = p.cast(view, wide_type(view.dtype))
            view, factor = wide * factor.astype(wide.dtype), np.ones(1)
        editor_of(p).emit("quantize", (view,), out, alpha=factor.item())

    def convert_array(self, name: str, array: NDArray[Any], dtype: DType) -> NDArray[Any]:
        if id(array) not in self._stored_as:
            return super().convert_array(name, array, dtype)
        scales = _scale_of_each_element(self._stored_as[id(array)])
        assert scales is not None
        return np.asarray(quantized(array.astype(scales.dtype) / scales))

    def morph(self, command: Command) -> None:
        original = self.original
        if not self.can_convert(original):
            super().morph(command)
            return
        (a, b, *bias), out = command.inputs, command.out
        if self._axes[original, 0] is not None:  # Channels run along the second operand.
            a, b, out = (flipped(b), flipped(a), flipped(out)) if b.ndim > 1 else (b, flipped(a), out)
        channels = len(b) if command.row.operands.channels_last else b.shape[-1] if b.ndim > 1 else 1
        both = self._scales[original, 0].ravel() * self._scales[original, 1].ravel()
        scale = self.program.constant(
            np.broadcast_to(both, channels).astype(FLOAT32), name=f"{b.buffer.name}.scale"
        )
        attributes = {
            **command.attributes,
            **({"engine": "native"} if "engine" in command.attributes else {}),
        }
        op = command.row.precision.quantized_as
        assert op is not None
        super().morph(command.replacement(op, (a, b, scale, *bias), out, attributes))

    def finish(self) -> None:
        named = editor_of(self.program).named
        frozen = {name for name, buffer in named.items() if buffer.role == "constant"}
        editor_of(self.program).provenance.frozen_state |= frozen
        editor_of(self.program).named = {name: buffer for name, buffer in named.items() if name not in frozen}

    def _calibrated(self, batches: Batches) -> ByOperand:
        """The scales of the products that int8 can hold."""
        ranges = ranges_of(self.source, self._axes, batches)
        for (command, _), found in ranges.items():
            if not _LEAST_RANGE < found.max() < _MOST_RANGE:
                self._left[command] = f"an operand's largest magnitude was {found.max():g}"
        scales = {
            operand: np.where(found > _LEAST_RANGE, found, found.max()) / INT8_MOST
            for operand, found in ranges.items()
            if operand[0] not in self._left
        }
        for command, error in errors_of(self.source, scales, self._axes, batches).items():
            if error > _MOST_ERROR:
                self._left[command] = f"in int8, part of its result was {error:.0%} off"
        return {operand: scale for operand, scale in scales.items() if operand[0] not in self._left}

    def _copy_of(self, buffer: Buffer) -> Buffer:
        """Scales hold only for the weights that calibration saw, so unwritten state becomes constant."""
        copy = super()._copy_of(buffer)
        return (
            replace(copy, role="constant") if buffer.role == "state" and buffer not in self._varying else copy
        )

    def _store_weights(self, varying: set[Buffer]) -> None:
        """Those of which every use has the same scales."""
        uses: dict[Buffer, list[Operand]] = defaultdict(list)
        for command in editor_of(self.source).commands:
            for index, view in enumerate(command.inputs):
                if view.buffer.initial is not None and view.buffer not in varying:
                    uses[view.buffer].append((command, index))
        outputs = {view.buffer for view, _ in editor_of(self.source).outputs.values()}
        for buffer, operands in uses.items():
            if buffer not in outputs and all(each in self._scales for each in operands):
                scaled = [
                    (command.inputs[index], self._scales[command, index]) for command, index in operands
                ]
                if _scale_of_each_element(scaled) is not None:
                    self._stored_as[id(buffer.initial)] = scaled
                    self.convert_buffer(View(buffer), INT8)


def _varying_buffers(p: Program) -> set[Buffer]:
    """Those that can differ from run to run, or from round to round."""
    varying = {buffer for buffer in editor_of(p).named.values() if buffer.role == "input"}
    varying |= {
        out.buffer for each in editor_of(p).commands if each.scope or each.writes_state for out in each.outs
    }
    for command in editor_of(p).commands:
        if any(view.buffer in varying for view in command.reads):
            varying.update(out.buffer for out in command.outs)
    return varying


def _may_be_quantized(command: Command) -> bool:
    has_floats = bool(command.row.precision.quantized_as) and command.inputs[0].dtype in FLOATS
    return has_floats and all(view.size for view in command.views)


def _why_no_gain(command: Command) -> str | None:
    if command.attributes.get("groups", 1) > 1 and command.inputs[1].shape[1] == 1:
        return "a depthwise layer is no faster in int8"
    if command.row.cost(command) // (2 * command.out.size) > _LONGEST_SUM:
        return "its sums may not fit int32"
    return None


def _channel_axes(command: Command, varying: set[Buffer]) -> dict[Operand, int | None]:
    """The axis along which each operand has its own scales. Only a weight has one."""
    (a, b), is_conv = command.inputs[:2], command.row.operands.channels_last
    axes: dict[Operand, int | None] = {(command, 0): None, (command, 1): None}
    if b.buffer not in varying and b.ndim > 1:
        axes[command, 1] = 0 if is_conv else b.ndim - 1
    elif a.buffer not in varying and a.ndim > 1 and not is_conv and not command.has_bias:
        axes[command, 0] = a.ndim - 2
    return axes


def _scale_of_each_element(uses: list[tuple[View, NDArray[np.float64]]]) -> NDArray[np.float64] | None:
    """In their one buffer. None if two uses disagree."""
    buffer = uses[0][0].buffer
    scales = np.full(buffer.size, np.inf)
    for view, own in uses:
        numbers = seen_as(view, np.arange(buffer.size).reshape(buffer.shape))
        if np.any(np.isfinite(scales[numbers]) & (scales[numbers] != own)):
            return None
        scales[numbers] = own
    return scales.reshape(buffer.shape)
