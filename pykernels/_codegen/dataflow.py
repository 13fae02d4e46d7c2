"""An elementwise expression as a graph of values, and the loops over which it is staged.

A value is always of one of four types. Bools are the int32 1 and 0, and 16-bit floats are float32.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from pykernels._dtypes import FLOAT32, DType, kind_of, wide_type

Value: TypeAlias = int  # The place of a step in its list.
BOOL, INT32, FLOAT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.float64)


def value_type(dtype: DType) -> DType:
    return INT32 if dtype == BOOL else wide_type(dtype)


def can_convert(source: DType, target: DType) -> bool:
    """Complex numbers and int8 are left to the interpreter. So is what float32 would round a second time."""
    is_exact = wide_type(target) == target or wide_type(source) == FLOAT32
    return is_exact and kind_of(source) in "bif" and kind_of(target) in "bif"


class Step(NamedTuple):
    """One of the opcodes of csrc/core/opcodes.h, or else:

    - "load" the operand whose number is `detail`, or be the "constant" whose bits those are;
    - "convert" from the argument's type, or test whether it is "nonzero";
    - round to "float16" or "bfloat16".
    """

    opcode: str
    dtype: DType
    arguments: tuple[Value, ...] = ()
    detail: int = 0


class Dataflow:
    """Equal steps are made once."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self.steps = list(steps)
        self._values = {step: value for value, step in enumerate(self.steps)}

    def add(self, step: Step) -> Value:
        if step not in self._values:
            self._values[step] = len(self.steps)
            self.steps.append(step)
        return self._values[step]

    def load(self, operand: int, dtype: DType) -> Value:
        return self.add(Step("load", value_type(dtype), (), operand))

    def constant(self, number: complex, dtype: DType) -> Value:
        with np.errstate(over="ignore"):
            array = np.array(int(number.real) if dtype.kind == "i" else float(number.real)).astype(dtype)
        return self.add(Step("constant", dtype, (), int(array.view(f"u{dtype.itemsize}"))))

    def apply(self, opcode: str, *arguments: Value) -> Value:
        return self.add(Step(opcode, self.steps[arguments[0]].dtype, arguments))

    def convert(self, value: Value, dtype: DType) -> Value:
        """A 16-bit value is not rounded until it is stored, or `rounded`."""
        if dtype == BOOL:
            return self.add(Step("nonzero", INT32, (value,)))
        wanted = value_type(dtype)
        return value if self.steps[value].dtype == wanted else self.add(Step("convert", wanted, (value,)))

    def rounded(self, value: Value, dtype: DType) -> Value:
        """What storing it and loading it again would give."""
        return value if wide_type(dtype) == dtype else self.add(Step(dtype.name, FLOAT32, (value,)))


class Staging(NamedTuple):
    """What a staged command computes at each index of `shape`. A load names one of the command's inputs."""

    shape: tuple[int, ...]
    steps: tuple[Step, ...]
    stored: tuple[Value, ...]  # For each of its results, but for a sum, which is the last.
    summed: Value | None = None
    factor: float = 1  # Of the sum.

    @property
    def size(self) -> int:
        return prod(self.shape)


class Operand(NamedTuple):
    """Slices of one buffer may share a pointer. `offset` and `strides` are in elements."""

    dtype: DType
    pointer: int
    offset: int
    strides: tuple[int, ...]
    misalignment: int  # The bytes by which its first element is past a multiple of 16.
    # For a table's row: each an operand that holds an int64 index, and its stride. Only the CPU takes these.
    moves: tuple[tuple[int, int], ...] = ()

    @property
    def step(self) -> int:
        """Along a row."""
        return self.strides[-1]


class LoopNest(NamedTuple):
    """All that generated code depends on. It holds no name.

    At each index, every load comes before every store. The last axis is a row.
    """

    shape: tuple[int, ...]
    operands: tuple[Operand, ...]
    steps: tuple[Step, ...]
    stores: tuple[tuple[int, Value], ...]  # Each an operand's number, and what it gets.
    summed: Value | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    def pointers(self) -> list[int]:
        return sorted({operand.pointer for operand in self.operands})

    def needed(self) -> list[Value]:
        """In order."""
        wanted = {value for _, value in self.stores} | ({self.summed} if self.summed is not None else set())
        for value in reversed(range(len(self.steps))):
            if value in wanted:
                wanted.update(self.steps[value].arguments)
        return sorted(wanted)

    def same_along_rows(self, and_across: bool = False) -> set[Value]:
        axes = slice(0 if and_across else -1, None)
        found: set[Value] = set()
        for value, step in enumerate(self.steps):
            if found.issuperset(step.arguments) and not (
                step.opcode == "load" and any(self.operands[step.detail].strides[axes])
            ):
                found.add(value)
        return found

    def coalesced(self) -> LoopNest:
        """With axes in the order of memory, and joined where every operand continues from one to the next."""
        # A result leads, or else the input that repeats least.
        leaders = [self.operands[number] for number, _ in self.stores] or self.operands
        leading = min((each.strides for each in leaders), key=lambda own: own.count(0), default=self.shape)
        shape: list[int] = []
        levels: list[Sequence[int]] = []
        for axis in sorted(range(len(self.shape)), key=lambda axis: -abs(leading[axis])):
            size, strides = self.shape[axis], [operand.strides[axis] for operand in self.operands]
            if size > 1 and levels and levels[-1] == [stride * size for stride in strides]:
                shape[-1], levels[-1] = shape[-1] * size, strides
            elif size > 1:
                shape.append(size)
                levels.append(strides)
        columns = zip(*levels or [[1] * len(self.operands)], strict=True)
        operands = (
            operand._replace(strides=own) for operand, own in zip(self.operands, columns, strict=True)
        )
        return self._replace(shape=tuple(shape) or (1,), operands=tuple(operands))
