"""Ops of our own on a sparse tensor's entries, which tracing/sparse.py puts in the place of PyTorch's.

Each is defined by dense ops. Those give it a shape and a gradient while it is traced, and compute it where
the indices are known only when the plan runs.
"""

import hashlib
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from pykernels import SparseMatrix
from scheduler.frontends.aten.call import RULES, Call
from scheduler.ir import View
from scheduler.ir.regions import known_values
from scheduler.program import editor_of
from scheduler.program.folding import folded_values

# Layers that multiply by one matrix share it, and so do the plans for inputs of other shapes.
_MATRICES: WeakValueDictionary[object, SparseMatrix] = WeakValueDictionary()


def _by_dense_ops(rows: Any, columns: Any, values: Any, x: Any, height: int) -> Any:
    terms = x.index_select(0, columns) * (values if x.dim() == 1 else values.unsqueeze(1))
    return x.new_zeros((height, *x.shape[1:])).index_add(0, rows, terms)


_LIBRARY = torch.library.Library("pykernels", "FRAGMENT")
_LIBRARY.define(
    "sparse_product(Tensor rows, Tensor columns, Tensor values, Tensor x, SymInt height) -> Tensor"
)
_LIBRARY.impl("sparse_product", _by_dense_ops, "CompositeImplicitAutograd")
for _check in ("check_distinct", "check_coalesced"):
    _LIBRARY.define(f"{_check}(Tensor x, Tensor[] indices) -> Tensor")
    _LIBRARY.impl(_check, lambda x, indices: x.clone(), "CompositeImplicitAutograd")


def sparse_product(c: Call, rows: View, columns: View, values: View, x: View, height: int) -> Any:
    row_of, column_of = (folded_values(editor_of(c.p).commands, each) for each in (rows, columns))
    if row_of is None or column_of is None:
        return NotImplemented
    shape = height, x.shape[0]
    for noun, indices, size in zip(("row", "column"), (row_of, column_of), shape, strict=True):
        if (outside := indices[(indices < 0) | (indices >= size)]).size:
            raise ValueError(f"an entry is in {noun} {outside[0]}, outside the range [0, {size})")
    is_in_order = bool(np.all(row_of[:-1] <= row_of[1:]))
    order: Any = slice(None) if is_in_order else np.argsort(row_of, kind="stable")
    starts = np.concatenate([[0], np.cumsum(np.bincount(row_of, minlength=height))])
    fixed = known_values(values)
    data = np.ones(values.size, values.dtype) if fixed is None else fixed[order]
    # The search for structure does not repay its time for a block of vectors.
    matrix = _matrix((data, column_of[order], starts), shape, "auto" if x.ndim == 1 else False)
    if fixed is not None:
        return c.p.spmv(matrix, x)
    return c.p.spmv(matrix, x, values=values if is_in_order else c.p.take_rows(values, order))


def _matrix(arrays: tuple[Any, Any, Any], shape: tuple[int, int], specialize: bool | str) -> SparseMatrix:
    digests = (hashlib.sha256(each.tobytes()).digest() for each in arrays)
    key = shape, specialize, *(each.dtype for each in arrays), *digests
    matrix = _MATRICES.get(key)
    if matrix is None:
        matrix = _MATRICES[key] = SparseMatrix.from_csr(*arrays, shape, specialize=specialize)
    return matrix


def check_distinct(c: Call, x: View, indices: Sequence[View]) -> View:
    """Gives `x`, which is right only if no two entries have one place."""
    _check_rising(np.sort(_places(c, indices)), "repeat")
    return x


def check_coalesced(c: Call, x: View, indices: Sequence[View]) -> View:
    """Gives `x`, which is right only if they are sorted too."""
    _check_rising(_places(c, indices), "repeat or are out of order")
    return x


def _places(c: Call, indices: Sequence[View]) -> Any:
    known = [each for view in indices if (each := folded_values(editor_of(c.p).commands, view)) is not None]
    if len(known) < len(indices):
        raise ValueError("it must coalesce a sparse tensor whose indices are not fixed")
    return np.ravel_multi_index(known, [each.max(initial=0) + 1 for each in known])


def _check_rising(places: Any, fault: str) -> None:
    if np.any(np.diff(places) <= 0):
        raise ValueError(
            f"it must coalesce a sparse tensor whose indices {fault}; coalesce them once, outside forward"
        )


RULES.update(
    {f"pykernels.{rule.__name__}": rule for rule in (sparse_product, check_distinct, check_coalesced)}
)
