"""Preconditioned conjugate gradients, BiCGSTAB and restarted GMRES, each in one `run(plan)`.

They solve `A x = b`, real or complex, from `x = 0`. `M` is an approximate inverse of `A`. As in SciPy, `info`
is 0 once `norm(b - A x) <= rtol * norm(b)`, `maxiter` if that never holds, and negative if BiCGSTAB breaks
down. The algorithms are those of Saad's "Iterative Methods for Sparse Linear Systems".
"""

import argparse
from typing import Any

import numpy as np
import scipy.sparse

import pykernels as pk
import scheduler

norm: Any = np.linalg.norm  # NumPy's type hints do not know that views give views.
where: Any = np.where

RHO_IS_ZERO, STEP_IS_UNDEFINED = -10, -11  # SciPy's numbers for the breakdowns of BiCGSTAB.


def cg(A: pk.SparseMatrix, M: pk.SparseMatrix, rtol: float = 1e-5, maxiter: int = 1000) -> scheduler.Program:
    """For a Hermitian positive definite `A` and `M`."""
    p = scheduler.Program()
    b: Any = p.input("b", A.shape[:1], A.dtype)
    tolerance = rtol * norm(b)
    x, r, d, last_rho = np.zeros_like(b), b.copy(), np.zeros_like(b), np.ones_like(b[0])
    residual = norm(r)
    with p.loop(maxiter) as loop:
        loop.exit_if(residual <= tolerance)
        z = M @ r
        rho = np.vdot(r, z)
        d[...] = z + rho / last_rho * d
        q = A @ d
        alpha = rho / np.vdot(d, q)
        x += alpha * d
        r -= alpha * q
        residual[...], last_rho[...] = norm(r), rho
    p.output("x", x)
    p.output("info", where(loop.count < maxiter, 0, maxiter))
    p.output("rounds", loop.count)
    return p


def bicgstab(
    A: pk.SparseMatrix, M: pk.SparseMatrix, rtol: float = 1e-5, maxiter: int = 1000
) -> scheduler.Program:
    p = scheduler.Program()
    b: Any = p.input("b", A.shape[:1], A.dtype)
    tolerance, tiny = rtol * norm(b), float(np.finfo(A.dtype).eps) ** 2
    x, r, d, v = np.zeros_like(b), b.copy(), np.zeros_like(b), np.zeros_like(b)
    last_rho, alpha, omega = (np.ones_like(b[0]) for _ in range(3))
    residual, info = norm(r), p.copy(maxiter)
    with p.loop(maxiter) as loop:

        def end_if(condition: Any, code: int) -> None:
            info[...] = where(condition, code, maxiter)
            loop.exit_if(condition)

        end_if(residual <= tolerance, 0)
        rho = np.vdot(b, r)
        end_if(abs(rho) < tiny, RHO_IS_ZERO)
        end_if(abs(omega) < tiny, STEP_IS_UNDEFINED)
        d[...] = r + (rho / last_rho) * (alpha / omega) * (d - omega * v)
        y = M @ d
        v[...] = A @ y
        slope = np.vdot(b, v)
        end_if(np.equal(slope, 0), STEP_IS_UNDEFINED)
        alpha[...] = rho / slope
        x += alpha * y
        r -= alpha * v
        end_if(norm(r) <= tolerance, 0)
        z = M @ r
        t = A @ z
        omega[...] = np.vdot(t, r) / np.vdot(t, t)
        x += omega * z
        r -= omega * t
        residual[...], last_rho[...] = norm(r), rho
    p.output("x", x)
    p.output("info", info)
    p.output("rounds", loop.count)
    return p


def gmres(
    A: pk.SparseMatrix, M: pk.SparseMatrix, rtol: float = 1e-5, maxiter: int = 1000, restart: int = 20
) -> scheduler.Program:
    """A round is `restart` steps. `M` is applied on the right, so each step knows the true residual."""
    p, n, m = scheduler.Program(), A.shape[0], min(restart, A.shape[0])
    b: Any = p.input("b", (n,), A.dtype)
    tolerance, eps = rtol * norm(b), float(np.finfo(A.dtype).eps)

    def zeros(*shape: int) -> Any:
        return p.fill(p.buffer(shape, A.dtype), 0)

    x, r, V, has_broken_down = zeros(n), b.copy(), zeros(m + 1, n), p.copy(False)
    with p.loop(maxiter) as loop:
        beta = norm(r)
        loop.exit_if((beta <= tolerance) | has_broken_down)
        H, g, c, s, y = zeros(m + 1, m), zeros(m + 1), zeros(m), zeros(m), zeros(m)
        diagonal = H.reshape(-1)[:: m + 1]
        V[0], g[0] = r / beta, beta
        with p.loop(m) as step:
            j = step.index
            w = A @ (M @ V[j])
            length = norm(w)
            with p.loop(m) as arnoldi:  # Make w orthogonal to the basis so far.
                i = arnoldi.index
                arnoldi.exit_if(i > j)
                H[i, j] = np.vdot(V[i], w)
                w -= H[i, j] * V[i]
            h = norm(w)
            has_broken_down[...] = h <= eps * length

            with p.loop(m) as givens:  # The earlier rotations, and then one that takes h out of the column.
                i = givens.index
                givens.exit_if(i >= j)
                upper, lower = H[i, j].copy(), H[i + 1, j].copy()
                H[i, j] = c[i].conj() * upper + s[i] * lower
                H[i + 1, j] = c[i] * lower - s[i] * upper
            radius = np.hypot(abs(diagonal[j]), h)
            step.exit_if(np.equal(radius, 0))
            c[j], s[j] = diagonal[j] / radius, h / radius
            diagonal[j] = radius
            g[j + 1] = -s[j] * g[j]
            g[j] = c[j].conj() * g[j]
            step.exit_if((abs(g[j + 1]) <= tolerance) | has_broken_down)
            V[j + 1] = w / h

        with p.loop(m) as substitution:  # Solve H y = g. The steps that were not taken left zeros in H.
            k = m - 1 - substitution.index
            is_absent = np.equal(diagonal[k], 0)  # Even an unused g / 0 would make a gradient NaN.
            y[k] = where(is_absent, 0, g[k] / where(is_absent, 1, diagonal[k]))
            g -= y[k] * H[:, k]
        x += M @ (y @ V[:m])
        r[...] = b - A @ x
    p.output("x", x)
    p.output("info", where(norm(r) <= tolerance, 0, maxiter))
    p.output("rounds", loop.count)
    return p


def convection_diffusion(side: int, wind: complex) -> Any:
    """On a square grid. It is Hermitian if the wind is zero or imaginary."""
    line = scipy.sparse.diags_array([-1 - wind, 2.1, -1 + wind], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    device = parser.parse_args().device
    for solver, wind in ((cg, 0), (cg, 0.3j), (bicgstab, 0.3), (gmres, 0.3 + 0.1j)):
        matrix = convection_diffusion(50, wind)
        A, jacobi = pk.SparseMatrix(matrix), pk.SparseMatrix(scipy.sparse.diags_array(1 / matrix.diagonal()))
        b = np.ones(A.shape[0], A.dtype)
        found = scheduler.run(scheduler.compile(solver(A, jacobi), device), {"b": b})
        error = norm(b - A @ found["x"]) / norm(b)
        print(
            f"{solver.__name__} in {A.dtype}: info {found['info']} after {found['rounds']} rounds, "
            f"relative residual {error:.1e}"
        )


if __name__ == "__main__":
    main()
