"""Solves `A x = b` for a symmetric positive definite sparse matrix, in one `run(plan)`."""

import argparse
import time
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

import pykernels as pk
import scheduler

TOLERANCE = 1e-5  # On the norm of the residual, over that of b.


def laplacian(side: int) -> Any:
    """The five-point stencil on a square grid."""
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line)


def solver_program(A: pk.SparseMatrix, tolerance: float = TOLERANCE) -> scheduler.Program:
    size = A.shape[0]
    p = scheduler.Program()
    b = p.input("b", (size,), A.dtype)
    x, residual, direction = p.fill(p.buffer((size,), A.dtype), 0), p.copy(b), p.copy(b)
    first_square = p.dot(b, b)
    square, enough = p.copy(first_square), tolerance**2 * first_square
    with p.loop(10 * size) as loop:
        loop.exit_if(~(square > enough))  # So NaN ends it too.
        pushed = A @ direction
        length = square / p.dot(direction, pushed)
        residual -= length * pushed
        new_square = p.dot(residual, residual)
        x += length * direction
        p.add(residual, new_square / square * direction, out=direction)
        square[...] = new_square
    p.output("x", x)
    p.output("error", p.sqrt(p.where(np.equal(square, 0), 0, square / first_square)))
    p.output("rounds", loop.count)
    return p


def solve(plan: scheduler.Plan, b: NDArray[Any], tolerance: float = TOLERANCE) -> tuple[NDArray[Any], int]:
    """The solution, and the number of rounds that it took."""
    results = scheduler.run(plan, {"b": b})
    if not results["error"] <= tolerance:
        raise RuntimeError(
            f"the relative residual is {results['error']:.1e} after {results['rounds']} rounds; "
            "is the matrix symmetric and positive definite?"
        )
    return results["x"], int(results["rounds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", nargs="?", help="a matrix (.mtx, .mtx.gz or .npz); else a 300x300 grid's Laplacian"
    )
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    options = parser.parse_args()
    try:
        if options.file:
            A = pk.SparseMatrix.load(options.file, dtype="float64")
        else:
            A = pk.SparseMatrix(laplacian(300))
        if A.shape[0] != A.shape[1] or not A.shape[0]:
            raise ValueError(f"{options.file} is {A.shape}, but must be square and not empty")
        plan, b = scheduler.compile(solver_program(A), options.device), np.ones(A.shape[0])
        start = time.perf_counter()
        x, rounds = solve(plan, b)
        seconds = time.perf_counter() - start
    except (OSError, RuntimeError, ValueError) as error:
        parser.error(str(error))
    print(f"{A.shape[0]:,} unknowns took {rounds} rounds and {seconds:.3f} s on {plan.device}.")
    print(f"relative residual: {np.linalg.norm(b - A @ x) / np.linalg.norm(b):.1e}")


if __name__ == "__main__":
    main()
