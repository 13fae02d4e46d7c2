"""What `specialize` and `threshold` ask for, and the code that comes of them."""

from __future__ import annotations

import operator
from typing import Any, Literal, NamedTuple

from pykernels import _native
from pykernels._codegen.description import LARGEST, describe
from pykernels._codegen.llvm import compiled_for_host
from pykernels._codegen.ptx import compiled_for_device
from pykernels._codegen.text import as_python
from pykernels._sparse.rows import OP, Rows

# In the cycles of csrc/core/sparse/sparse_cost.cpp, and as rough. Past this many terms and stores, code no
# longer stays in the processor's cache of decoded instructions.
_TERM_CYCLES, _MOST_TERMS_IN_CACHE = 0.7, 4096
_KERNEL_ENTRY_CYCLES = 20

_GENERAL_SOURCE = """\
# No code is generated. The matrix is kept as {form}.
# A hand-written kernel for that form computes this:
def spmv(x):
    y = [0] * {rows}
    for i in range({rows}):
        for k in range(starts[i], starts[i + 1]):
            y[i] += values[k] * x[columns[k]]
    return y
"""


class Choice(NamedTuple):
    """The keywords of `SparseMatrix`, once they are checked."""

    specialize: bool | Literal["auto"]
    threshold: int | None

    def check_size(self, shape: tuple[int, ...], entries: int) -> None:
        if self.specialize is True and (size := entries + max(shape, default=0)) > LARGEST:
            raise ValueError(
                f"{OP}: specialize=True takes at most {LARGEST:,} entries plus rows (or columns, if more), "
                f"but this matrix has {size:,}; use specialize='auto', which finds a large one's structure"
            )

    def code_for(self, rows: Rows) -> _native.GeneratedCode | None:
        if self.specialize is not True:
            return None
        description = describe(rows.native, self.threshold)
        if rows.context is None:
            return compiled_for_host(description)
        return compiled_for_device(description, rows.native)

    def source_for(self, rows: Rows) -> str:
        if self.specialize is True:
            return as_python(describe(rows.native, self.threshold))
        return _GENERAL_SOURCE.format(form=rows.native.form, rows=rows.shape[0])


def checked_choice(specialize: Any, threshold: Any) -> Choice:
    if specialize not in ("auto", True, False):
        raise ValueError(f"{OP}: specialize is {specialize!r}, but must be 'auto', True or False")
    if threshold is None:
        return Choice("auto" if specialize == "auto" else bool(specialize), None)
    if not specialize:
        raise ValueError(f"{OP}: threshold is {threshold!r}, which asks for code, but specialize is False")
    if isinstance(threshold, bool) or not hasattr(threshold, "__index__"):
        raise TypeError(f"{OP}: threshold is {threshold!r}, but must be a whole number of entries, or None")
    if operator.index(threshold) < 0:
        raise ValueError(f"{OP}: threshold is {threshold}, but may not be negative")
    return Choice(True, min(operator.index(threshold), LARGEST))


def why_code_would_lose(rows: Rows) -> str | None:
    """For a matrix on the host, against the form that it has."""
    terms = rows.nnz * (4 if rows.dtype.kind == "c" else 1) + rows.shape[0]
    if terms > _MOST_TERMS_IN_CACHE or rows.nnz + max(rows.shape) > LARGEST:
        return "its code would not stay in the cache"
    if terms * _TERM_CYCLES >= rows.native.cycles + _KERNEL_ENTRY_CYCLES:
        return "the kernel for its structure is as fast"
    return None
