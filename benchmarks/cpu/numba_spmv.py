"""Products of compressed rows as parallel Numba loops. Unsigned indices spare a test of each one's sign."""

from collections.abc import Callable

import numba
import numpy as np
import scipy.sparse


@numba.njit(parallel=True, fastmath=True)
def times_vector(starts, columns, values, x, out):
    for row in numba.prange(len(out)):
        total = out.dtype.type(0)
        for entry in range(starts[row], starts[row + 1]):
            total += values[entry] * x[columns[entry]]
        out[row] = total
    return out


@numba.njit(parallel=True, fastmath=True)
def times_block(starts, columns, values, x, out):
    for row in numba.prange(len(out)):
        sums = out[row]
        sums[:] = 0
        for entry in range(starts[row], starts[row + 1]):
            value, terms = values[entry], x[columns[entry]]
            for vector in range(len(sums)):
                sums[vector] += value * terms[vector]
    return out


def product(
    matrix: scipy.sparse.csr_array, x: np.ndarray, out: np.ndarray, threads: int
) -> Callable[[], np.ndarray]:
    numba.set_num_threads(threads)
    starts, columns = matrix.indptr.view(np.uint32), matrix.indices.view(np.uint32)
    multiply = times_vector if x.ndim == 1 else times_block
    return lambda: multiply(starts, columns, matrix.data, x, out)
