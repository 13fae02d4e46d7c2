"""A sparse matrix times a block of vectors. The numbers are small and whole, so all sums are exact."""

import numpy as np
import pytest
import scipy.sparse

from tests.support.arrays import pick

DTYPES = ["float32", "float64", "int32", "complex64", "complex128"]


def uneven_rows(rng, dtype, rows, columns):
    """Like a mesh or a graph, and perhaps broken by a band and by a very long row."""
    lengths = rng.integers(pick(rng, 0, 4), pick(rng, 6, 12), size=rows)
    in_band = np.arange(rows // 3, rows // 3 + pick(rng, 0, 20))
    lengths[in_band] = 3
    lengths[rng.integers(rows)] = pick(rng, 0, 70, 2100)
    row_of = np.repeat(np.arange(rows), lengths)
    indptr = np.cumsum([0, *lengths])
    offsets = rng.integers(pick(rng, 30, columns), size=len(row_of))
    offsets = np.where(np.isin(row_of, in_band), np.arange(len(row_of)) - indptr[row_of], offsets)
    data = rng.integers(pick(rng, -3, 3), 4, size=len(row_of)).astype(dtype)
    return scipy.sparse.csr_array((data, (row_of + offsets) % columns, indptr), (rows, columns))


def check_block(backend, rng, matrix, A, width):
    x = np.resize(rng.integers(-9, 10, 1009).astype(A.dtype), (A.shape[1], width))
    x = pick(rng, x, x, x[::-1])
    before = rng.integers(-9, 10, (A.shape[0], width + 1)).astype(A.dtype)
    memory, (alpha, beta) = before.copy(pick(rng, "C", "C", "F")), pick(rng, (1, 0), (1, 0), (2, 0), (-1, 3))
    backend.spmv(A, x, memory[:, :width], alpha=alpha, beta=beta)
    before[:, :width] = alpha * (matrix @ x) + beta * before[:, :width]
    np.testing.assert_array_equal(memory, before, f"{width} vectors")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("specialize", ["auto", False])
def test_every_width(cpu, dtype, specialize):
    for rng in cpu.generators(1):
        matrix = uneven_rows(rng, dtype, 600, 300)
        A = cpu.sparse(matrix, specialize=specialize)
        for width in [*range(2, 36), 48, 63, 64, 65, 66, 127, 128, 129, 257]:
            check_block(cpu, rng, matrix, A, width)


@pytest.mark.parametrize("dtype", DTYPES)
def test_blocks_that_outgrow_the_cache(cpu, dtype):
    for rng in cpu.generators(5):
        width = pick(rng, 3, 4, 8, 13, 16, 24, 70)
        columns = 5_000_000 // (width * np.dtype(dtype).itemsize)
        matrix = uneven_rows(rng, dtype, pick(rng, 5000, 9000), columns)
        check_block(cpu, rng, matrix, cpu.sparse(matrix, specialize=pick(rng, "auto", "auto", False)), width)


@pytest.mark.parametrize("width", [3, 4, 16, 40])
@pytest.mark.parametrize("specialize", ["auto", False])
def test_an_infinity_reaches_only_the_rows_that_read_it(cpu, width, specialize):
    matrix = uneven_rows(np.random.default_rng(1), "float32", 5000, 5000)
    A, x = cpu.sparse(matrix, specialize=specialize), np.ones((5000, width), np.float32)
    x[::97, -1] = np.inf
    out = np.full_like(x, np.nan)
    np.testing.assert_array_equal(cpu.spmv(A, x, out), matrix @ x)
    with np.errstate(invalid="ignore"):
        expected = np.where(np.diff(matrix.indptr)[:, None] > 0, np.inf * (matrix @ x), 0)
    np.testing.assert_array_equal(cpu.spmv(A, x, out, alpha=np.inf), expected)
