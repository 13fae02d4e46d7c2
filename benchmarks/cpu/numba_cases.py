"""A wave stencil and conjugate gradients, against parallel Numba loops that make the fewest passes."""

import numba
import numpy as np
import scipy.sparse

import pykernels as pk
import scheduler
from benchmarks.contest import Case
from examples import conjugate_gradients

COURANT_SQUARED = 0.25


@numba.njit(parallel=True, fastmath=True)
def wave_with_numba(now, before, steps, factor):
    two, four = now.dtype.type(2), now.dtype.type(4)
    for _ in range(steps):
        for i in numba.prange(1, len(now) - 1):
            for j in range(1, now.shape[1] - 1):
                around = now[i - 1, j] + now[i + 1, j] + now[i, j - 1] + now[i, j + 1]
                before[i, j] = two * now[i, j] - before[i, j] + factor * (around - four * now[i, j])
        now, before = before, now
    return now


def wave_step(now, before):
    around = now[:-2, 1:-1] + now[2:, 1:-1] + now[1:-1, :-2] + now[1:-1, 2:]
    middle = now[1:-1, 1:-1]
    before[1:-1, 1:-1] = 2 * middle - before[1:-1, 1:-1] + COURANT_SQUARED * (around - 4 * middle)


def wave(side, steps, dtype):
    """A round takes two steps, so that the two fields trade places without a copy."""
    start = np.pad(np.random.default_rng(0).standard_normal((side - 2, side - 2), dtype), 1)
    p = scheduler.Program()
    now, before = (p.state(name, start) for name in ("now", "before"))
    with p.loop(steps // 2):
        wave_step(now, before)
        wave_step(before, now)
    plan, fields = scheduler.compile(p), (start.copy(), start.copy())

    def ours():
        scheduler.run(plan)
        return plan.state["now"]

    peers = {"Numba": lambda: wave_with_numba(*fields, steps, dtype(COURANT_SQUARED))}
    return Case(f"wave, {side} squared, {dtype.__name__}", ours, peers, 3 * steps * start.nbytes)


@numba.njit(parallel=True, fastmath=True)
def solve_with_numba(starts, columns, values, b, tolerance):
    x, residual, direction, pushed = np.zeros_like(b), b.copy(), b.copy(), np.empty_like(b)
    square = first_square = (b * b).sum()
    while square >= tolerance**2 * first_square:
        curvature = new_square = 0.0
        for i in numba.prange(len(b)):
            total = 0.0
            for k in range(starts[i], starts[i + 1]):
                total += values[k] * direction[columns[k]]
            pushed[i] = total
            curvature += total * direction[i]
        length = square / curvature
        for i in numba.prange(len(b)):
            x[i] += length * direction[i]
            residual[i] -= length * pushed[i]
            new_square += residual[i] * residual[i]
        share, square = new_square / square, new_square
        for i in numba.prange(len(b)):
            direction[i] = residual[i] + share * direction[i]
    return x


def solver(name, pattern):
    """The graph Laplacian of that pattern, shifted so that it is positive definite."""
    links = scipy.sparse.csr_array(abs(pattern + pattern.T), dtype=float)
    matrix = scipy.sparse.csr_array(scipy.sparse.diags_array(links.sum(1) + 0.1) - links)
    plan = scheduler.compile(conjugate_gradients.solver_program(pk.SparseMatrix(matrix)))
    b = np.random.default_rng(0).standard_normal(matrix.shape[0])
    arrays = matrix.indptr.astype(np.uint32), matrix.indices.astype(np.uint32), matrix.data
    peers = {"Numba": lambda: solve_with_numba(*arrays, b, conjugate_gradients.TOLERANCE)}
    return Case(f"conjugate gradients, {name}", lambda: conjugate_gradients.solve(plan, b)[0], peers, work=0)
