"""Sparse products in float32, against SciPy and PyTorch's CSR."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import scipy.sparse
import torch

import pykernels as pk
from benchmarks.contest import Case
from benchmarks.work import laplacian, matrices, power_law_graph, prepared


def case(name: str, matrix: scipy.sparse.csr_array) -> Case:
    x = np.random.default_rng(0).standard_normal(matrix.shape[1]).astype(matrix.dtype)
    out = np.zeros(matrix.shape[0], matrix.dtype)
    ours = pk.SparseMatrix(matrix)
    arrays = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    tensor = torch.sparse_csr_tensor(*arrays, matrix.shape, check_invariants=True)
    x_tensor, out_tensor = torch.from_numpy(x), torch.from_numpy(out)
    return Case(
        name,
        lambda: pk.spmv(ours, x, out),
        {"SciPy": lambda: matrix @ x, "PyTorch": lambda: torch.mv(tensor, x_tensor, out=out_tensor)},
        work=ours._rows.native.nbytes + x.nbytes + out.nbytes,  # As we store it, which may be far less.
    )


def cases(small: bool, folder: Path | None) -> Iterator[Case]:
    return (case(name, matrix) for name, matrix in matrices(small, folder))


def beyond_the_caches(small: bool) -> Iterator[Case]:
    """The Laplacian's own values would not be stored, so these are random."""
    grid = prepared(laplacian(30 if small else 2500))
    grid.data[:] = np.random.default_rng(0).random(grid.nnz)
    yield case("five diagonals", grid)
    yield case("power-law graph", prepared(power_law_graph(1000 if small else 1_000_000)))
