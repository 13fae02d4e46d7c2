"""Sparse products, against SciPy, PyTorch's CSR, a kept MKL handle and a parallel Numba loop."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import scipy.sparse
import torch

import pykernels as pk
from benchmarks.contest import Call, Case
from benchmarks.cpu import mkl
from benchmarks.work import laplacian, matrices, prepared, unstructured_matrices

WIDTHS = (1, 4, 16, 64)


def missing_peers() -> list[str]:
    """Of those in the `peers` group that this processor can run."""
    lacks = {"numba": not find_spec("numba"), "mkl": mkl.RUNS_HERE and not mkl.library()}
    return [name for name, is_missing in lacks.items() if is_missing]


def strongest_peers(matrix: scipy.sparse.csr_array, x: np.ndarray, out: np.ndarray) -> dict[str, Call]:
    arrays = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    tensor = torch.sparse_csr_tensor(*arrays, matrix.shape, check_invariants=True)
    x_tensor, out_tensor = torch.from_numpy(x), torch.from_numpy(out)
    multiply, threads = torch.mv if x.ndim == 1 else torch.mm, pk.get_num_threads()
    peers = {"PyTorch": lambda: multiply(tensor, x_tensor, out=out_tensor)}
    if mkl.library() and matrix.dtype.name in mkl.TYPES:
        peers["MKL"] = mkl.product(matrix, x, out, threads)
    if find_spec("numba"):
        from benchmarks.cpu import numba_spmv

        peers["Numba"] = numba_spmv.product(matrix, x, out, threads)
    return peers


def product(name: str, matrix: scipy.sparse.csr_array, ours: pk.SparseMatrix, x: np.ndarray) -> Case:
    out = np.zeros((matrix.shape[0], *x.shape[1:]), matrix.dtype)
    # SciPy has one thread, so on a large block it would only make the run long.
    scipy_peer = {"SciPy": lambda: matrix @ x} if x.ndim == 1 else {}
    return Case(
        name,
        lambda: pk.spmv(ours, x, out),
        scipy_peer | strongest_peers(matrix, x, out),
        work=ours._rows.native.nbytes + x.nbytes + out.nbytes,  # As we store it, which may be far less.
        reset=lambda: out.fill(0),  # They share it, so one that wrote nothing would pass the check.
    )


def case(name: str, matrix: scipy.sparse.csr_array) -> Case:
    x = np.random.default_rng(0).standard_normal(matrix.shape[1]).astype(matrix.dtype)
    return product(name, matrix, pk.SparseMatrix(matrix), x)


def cases(small: bool, folder: Path | None) -> Iterator[Case]:
    return (case(name, matrix) for name, matrix in matrices(small, folder))


def unstructured(small: bool) -> Iterator[Case]:
    blocks = {}
    for name, matrix in unstructured_matrices(small):
        ours = pk.SparseMatrix(matrix)
        for width in WIDTHS:
            shape = (matrix.shape[1], width)[: 1 + (width > 1)]
            if shape not in blocks:
                blocks[shape] = np.random.default_rng(0).standard_normal(shape, np.float32)
            yield product(f"{name}, {width} vectors" if width > 1 else name, matrix, ours, blocks[shape])


def beyond_the_caches(small: bool) -> Iterator[Case]:
    """Only a band streams all that it reads. A Laplacian's values are not stored, so these are random."""
    grid = prepared(laplacian(30 if small else 2500))
    grid.data[:] = np.random.default_rng(0).random(grid.nnz)
    yield case("five diagonals", grid)
