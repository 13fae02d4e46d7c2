"""Newton's method for a soap film on a mesh, against parallel Numba loops that make the fewest passes.

The film's height `u` makes `STIFFNESS * u - load + sum(slope / sqrt(1 + slope**2))` zero at each node, where
the sum is over the slopes to its neighbours. So every value of the Jacobian changes in every step.
"""

import numba
import numpy as np
import scipy.sparse

import pykernels as pk
import scheduler
from benchmarks.contest import Case

STEPS, ROUNDS, STIFFNESS = 3, 40, 0.01


@numba.njit(parallel=True, fastmath=True)
def newton_with_numba(starts, columns, diagonal, load):
    u, values = np.zeros_like(load), np.empty(len(columns), load.dtype)
    residual, direction, pushed = np.empty_like(u), np.empty_like(u), np.empty_like(u)
    zero, one, stiffness = load.dtype.type(0), load.dtype.type(1), load.dtype.type(STIFFNESS)
    for _ in range(STEPS):
        square = zero
        for i in numba.prange(len(u)):
            force, total = load[i] - stiffness * u[i], zero
            for k in range(starts[i], starts[i + 1]):
                slope = u[i] - u[columns[k]]
                cosine = one / np.sqrt(one + slope * slope)
                values[k] = -cosine * cosine * cosine
                force, total = force - slope * cosine, total + values[k]
            values[diagonal[i]] = stiffness - one - total
            residual[i] = direction[i] = force
            square += force * force
        for _ in range(ROUNDS):
            curvature = new_square = zero
            for i in numba.prange(len(u)):
                total = zero
                for k in range(starts[i], starts[i + 1]):
                    total += values[k] * direction[columns[k]]
                pushed[i] = total
                curvature += total * direction[i]
            length = square / curvature
            for i in numba.prange(len(u)):
                residual[i] -= length * pushed[i]
                new_square += residual[i] * residual[i]
            share, square = new_square / square, new_square
            for i in numba.prange(len(u)):
                u[i] += length * direction[i]
                direction[i] = residual[i] + share * direction[i]
    return u


def newton_program(A, rows, columns, diagonal):
    p = scheduler.Program()
    load = p.input("load", A.shape[0], A.dtype)
    u, ones = p.fill(p.buffer(A.shape[0], A.dtype), 0), np.ones(A.shape[0], A.dtype)
    with p.loop(STEPS):
        slope = u[rows] - u[columns]
        cosine = 1 / p.sqrt(1 + slope * slope)
        residual = load - STIFFNESS * u - p.spmv(A, ones, values=slope * cosine)
        values = -cosine * cosine * cosine
        values[diagonal] = STIFFNESS - 1 - p.spmv(A, ones, values=values)
        direction, square = p.copy(residual), p.dot(residual, residual)
        with p.loop(ROUNDS):
            pushed = p.spmv(A, direction, values=values)
            length = square / p.dot(direction, pushed)
            residual -= length * pushed
            new_square = p.dot(residual, residual)
            u += length * direction
            direction[...] = residual + new_square / square * direction
            square[...] = new_square
    p.output("u", u)
    return p


def newton(name, links, dtype):
    size = links.shape[0]
    pattern = scipy.sparse.csr_array(abs(links + links.T) + scipy.sparse.eye_array(size), dtype=dtype)
    rows = np.repeat(np.arange(size, dtype=np.int32), np.diff(pattern.indptr))
    diagonal = np.flatnonzero(rows == pattern.indices)
    plan = scheduler.compile(newton_program(pk.SparseMatrix(pattern), rows, pattern.indices, diagonal))
    load = np.random.default_rng(0).standard_normal(size, dtype) / 10
    arrays = [each.astype(np.uint32) for each in (pattern.indptr, pattern.indices, diagonal)]
    return Case(
        f"Newton, {name}, {dtype.__name__}",
        lambda: scheduler.run(plan, {"load": load})["u"],
        {"Numba": lambda: newton_with_numba(*arrays, load)},
        work=0,
        tolerance=2e-2 if dtype is np.float32 else 1e-6,  # Conjugate gradients magnify rounding.
    )
