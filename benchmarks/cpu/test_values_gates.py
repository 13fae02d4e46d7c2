"""Sparse products whose values change: alone, and in Newton's method."""

from itertools import chain

import numpy as np
import pytest
import scipy.sparse

import pykernels as pk
from benchmarks import work
from benchmarks.contest import Case, ratios_of
from benchmarks.cpu import gates
from benchmarks.cpu.conftest import THREADS


def with_values(name, matrix, dtype, block=()):
    rng, matrix = np.random.default_rng(0), matrix.astype(dtype)
    A, values = pk.SparseMatrix(matrix), rng.standard_normal(matrix.nnz).astype(dtype)
    plain = pk.SparseMatrix.from_csr(values, matrix.indices, matrix.indptr, matrix.shape, specialize=False)
    x, out = rng.standard_normal((A.shape[1], *block)).astype(dtype), np.empty((A.shape[0], *block), dtype)
    return Case(
        f"{name}, {dtype.__name__}" + "".join(f", {count} vectors" for count in block),
        lambda: pk.spmv(A, x, out, values=values),
        {"plain compressed rows": lambda: pk.spmv(plain, x, out)},
        work=values.nbytes + x.nbytes + out.nbytes,
    )


def products(small):
    in_cache = "small Laplacian", work.prepared(work.laplacian(10 if small else 100))
    for name, matrix in chain([in_cache], work.large_matrices(small), work.meshes(small)):
        yield from (with_values(name, matrix, dtype) for dtype in (np.float32, np.float64))
    yield with_values(name, matrix, np.float32, (16,))


def test_given_values(hold, measure, small):
    hold(gates.GIVEN_VALUES, lambda: ratios_of(measure("values=", products(small), "copy")))


def test_newton(hold, measure, small):
    pytest.importorskip("numba").set_num_threads(THREADS)
    newton = pytest.importorskip("benchmarks.cpu.newton_case").newton
    grid = "2-D grid", abs(scipy.sparse.triu(work.laplacian(30 if small else 300), 1))
    meshes = [grid] if small else [grid, *work.meshes(small)]
    dtypes = [np.float64] if small else [np.float32, np.float64]
    cases = (newton(name, links, dtype) for name, links in meshes for dtype in dtypes)
    hold(gates.NEWTON, lambda: ratios_of(measure("Newton", cases, "copy", rounds=3)))
