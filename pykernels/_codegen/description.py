"""Which rows of a matrix are written out and which stay loops, and the arithmetic of each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pykernels import _native
from pykernels._dtypes import DType, wide_type

# Entries, plus rows or columns, whichever are more. A matrix of this size takes seconds to compile, and its
# code has long outgrown every cache.
LARGEST = 100_000

_CHAINS, _SHORTEST_SPLIT = 4, 16  # A long row has several sums, so that no addition waits for the last.

Value: TypeAlias = str  # A register or a literal.
Number: TypeAlias = Sequence[Value]  # One value, or a real and an imaginary part.


class Term(NamedTuple):
    column: int
    factor: Any  # A Python number.


class WrittenRow(NamedTuple):
    number: int
    terms: list[Term]


class LoopedRows(NamedTuple):
    """Compressed rows, of which row i is the matrix's `numbers[i]`."""

    numbers: NDArray[np.int32]
    starts: NDArray[np.int32]
    columns: NDArray[np.int32]
    values: NDArray[Any]


@dataclass(frozen=True)
class Description:
    rows: int
    dtype: DType  # Of the arithmetic.
    written: list[WrittenRow]
    looped: LoopedRows

    @property
    def parts(self) -> int:
        return 2 if self.dtype.kind == "c" else 1

    @property
    def part_dtype(self) -> DType:
        return np.zeros((), self.dtype).real.dtype

    def groups(self, size: int) -> Iterator[list[WrittenRow]]:
        """The written rows, in runs of about `size` terms and stores."""
        group: list[WrittenRow] = []
        room = size
        for row in self.written:
            group.append(row)
            if (room := room - len(row.terms) - 1) <= 0:
                yield group
                group, room = [], size
        if group:
            yield group


def describe(matrix: _native.Sparse, threshold: int | None) -> Description:
    data, columns, starts = matrix.arrays()
    data, lengths = data.astype(wide_type(data.dtype)), np.diff(starts)
    is_looped = np.zeros(len(lengths), bool) if threshold is None else lengths >= threshold
    terms, ends = list(map(Term, columns.tolist(), data.tolist())), starts.tolist()
    written = [
        WrittenRow(row, terms[ends[row] : ends[row + 1]]) for row in np.flatnonzero(~is_looped).tolist()
    ]
    in_loop = np.repeat(is_looped, lengths)
    integers = np.flatnonzero(is_looped), np.cumsum([0, *lengths[is_looped]]), columns[in_loop]
    numbers, looped_starts, looped_columns = (array.astype(np.int32) for array in integers)
    looped = LoopedRows(numbers, looped_starts, looped_columns, data[in_loop])
    return Description(len(lengths), data.dtype, written, looped)


class Emitter(Protocol):
    """Appends instructions on real or whole numbers. An index counts those, not complex ones."""

    def constant(self, number: Any) -> Value: ...
    def load_x(self, index: int) -> Value: ...
    def store_sum(self, index: int, value: Value) -> None: ...
    def negate(self, a: Value) -> Value: ...
    def add(self, a: Value, b: Value) -> Value: ...
    def subtract(self, a: Value, b: Value) -> Value: ...
    def multiply(self, a: Value, b: Value) -> Value: ...
    def multiply_add(self, a: Value, b: Value, c: Value) -> Value: ...


def emit_row(code: Emitter, row: WrittenRow, parts: int) -> None:
    chains = _CHAINS if len(row.terms) >= _SHORTEST_SPLIT else 1
    sums: list[Number | None] = [None] * chains
    for place, term in enumerate(row.terms):
        sums[place % chains] = _emit_term(code, term, sums[place % chains], parts)
    total, *others = (each or [code.constant(0)] * parts for each in sums)
    for other in others:
        total = list(map(code.add, total, other))
    for part, value in enumerate(total):
        code.store_sum(row.number * parts + part, value)


def _emit_term(code: Emitter, term: Term, total: Number | None, parts: int) -> Number:
    """Only a real 1 or -1 needs no multiply: a zero, even an imaginary one, turns an infinity into NaN."""
    x = [code.load_x(term.column * parts + part) for part in range(parts)]
    if parts == 2:
        return emit_product(
            code, [code.constant(term.factor.real), code.constant(term.factor.imag)], x, total
        )
    if term.factor == 1:
        return [code.add(total[0], x[0])] if total else x
    if term.factor == -1 and total:
        return [code.subtract(total[0], x[0])]
    return emit_product(code, [code.constant(term.factor)], x, total)


def emit_product(code: Emitter, factor: Number, x: Number, total: Number | None) -> Number:
    """`total + factor * x`."""
    if total:
        sums = [code.multiply_add(factor[0], part, before) for part, before in zip(x, total, strict=True)]
    else:
        sums = [code.multiply(factor[0], part) for part in x]
    if len(x) == 1:
        return sums
    return [
        code.multiply_add(code.negate(factor[1]), x[1], sums[0]),
        code.multiply_add(factor[1], x[0], sums[1]),
    ]
