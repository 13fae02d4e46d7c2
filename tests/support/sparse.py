"""Seeded sparse matrices, each as data, indices, indptr and shape."""

import numpy as np

from tests.support.arrays import pick, random_values


def random_csr(rng, dtype, small=False):
    """Unsorted and with duplicates. Rows are even, or skewed so that one holds most of the entries."""
    rows, columns = pick(rng, 0, 1, 5, 70, 30 if small else 3000), pick(rng, 1, 6, 90, 2000, 70_000)
    lengths = rng.integers(pick(rng, 2, 6, 20 if small else 40), size=rows)
    if rows and rng.random() < 0.4:
        lengths[rng.integers(rows)] = pick(rng, 100, 40 if small else 60_000)
    indptr = np.concatenate([[0], np.cumsum(lengths)])
    data = random_values(rng, indptr[-1], dtype)
    data[rng.random(len(data)) < small * pick(rng, 0, 0.5, 1)] = pick(rng, 1, 1, -1, 0)
    return data, rng.integers(columns, size=indptr[-1]), indptr, (rows, columns)


def structured_csr(rng, dtype):
    """Runs of stencils, diagonals and empty rows, and perhaps of scattered rows and very long ones."""
    columns, runs = pick(rng, 700, 700, 80_000), []
    kinds = ["stencil", "diagonals", "empty", *pick(rng, [], [], ["scattered", "graph", "long"])]
    for kind in rng.choice(kinds, rng.integers(1, 9)):
        rows, length = pick(rng, 1, 15, 16, 17, 63, 100, 257, 600), pick(rng, 1, 2, 5, 9)
        rows, length = {"empty": (rows, 0), "long": pick(rng, (1, 2049), (2, 5000), (9, 70))}.get(
            kind, (rows, length)
        )
        if kind in ("stencil", "diagonals"):
            indices = rng.integers(columns - rows + 1, size=length) + np.arange(rows)[:, None]
        else:
            indices = rng.integers(columns, size=(rows, length))
        values = random_values(rng, {"stencil": (length,), "graph": ()}.get(kind, (rows, length)), dtype)
        runs.append((np.broadcast_to(values, indices.shape).ravel(), indices.ravel(), np.full(rows, length)))
    data, indices, lengths = map(np.concatenate, zip(*runs, strict=True))
    return data, indices, np.concatenate([[0], np.cumsum(lengths)]), (len(lengths), columns)
