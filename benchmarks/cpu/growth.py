"""Work of any size. As a script it prints the seconds and the bytes that one kind takes at one scale."""

import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse

import pykernels as pk
import scheduler
from benchmarks.cpu import resident

rng = np.random.default_rng(0)


def matmul(scale, folder):
    a, b = rng.random((int(8000 * scale), 1000), np.float32), rng.random((1000, 1000), np.float32)
    return lambda: pk.matmul(a, b)


def convolutions(scale, folder):
    x = rng.random((1 + int(32 * scale), 56, 56, 64), np.float32).transpose(0, 3, 1, 2)
    w = rng.random((64, 64, 3, 3), np.float32)
    return lambda: (
        y := pk.conv2d(x, w, padding=1),
        pk.conv2d_backward_data(y, w, input_shape=x.shape, padding=1),
        pk.conv2d_backward_filter(y, x, filter_shape=w.shape, padding=1),
    )


def _near_the_diagonal(rows):
    starts = np.repeat(np.arange(rows), 5)
    columns = (starts + rng.integers(1000, size=len(starts))) % rows
    return scipy.sparse.coo_array((rng.random(len(starts)), (starts, columns)), (rows, rows)).tocsr()


def sparse_matrix(scale, folder):
    matrix = _near_the_diagonal(int(1e6 * scale))
    return lambda: pk.SparseMatrix(matrix) @ np.ones(matrix.shape[1])


def matrix_market(scale, folder):
    scipy.io.mmwrite(folder / "a.mtx", _near_the_diagonal(int(1e5 * scale)))
    return lambda: pk.SparseMatrix.load(folder / "a.mtx")


def _perceptron(layers, width):
    p = scheduler.Program()
    y = p.input("x", (2048, width), "float32")
    weights = [p.state(f"w{layer}", rng.random((width, width), np.float32)) for layer in range(layers)]
    for w in weights:
        y = p.tanh(y @ w)
    for w, gradient in zip(weights, p.gradients(p.sum(y), weights), strict=True):
        p.add(w, gradient, -0.1, out=w)
    return p


def plan_file(scale, folder):
    plan = scheduler.compile(_perceptron(1 + int(50 * scale), 512))
    return lambda: plan.save(folder / "plan") or scheduler.load(folder / "plan")


def memory_budget(scale, folder):
    p = _perceptron(12 + int(50 * scale), 128)
    memory = scheduler.compile(p).memory
    return lambda: scheduler.compile(p, memory_budget=memory.total - memory.arena // 4)


def tight_budget(scale, folder):
    """Room for the results of about 2 log n of n layers, which takes several levels of checkpoints."""
    p = _perceptron(layers := 1 + int(60 * scale), 128)
    memory, room = scheduler.compile(p).memory, (2 * layers.bit_length() + 1) * 2048 * 128 * 4
    return lambda: scheduler.compile(p, memory_budget=memory.total - memory.arena + room)


def refused_budget(scale, folder):
    p = _perceptron(1 + int(60 * scale), 128)

    def enough():
        try:
            scheduler.compile(p, memory_budget=0)
        except ValueError as refusal:
            return refusal.enough

    return enough


WORK = {
    each.__name__: each
    for each in (
        matmul,
        convolutions,
        sparse_matrix,
        matrix_market,
        plan_file,
        memory_budget,
        tight_budget,
        refused_budget,
    )
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        call = WORK[sys.argv[1]](float(sys.argv[2]), Path(place))
        growth = resident.watch()
        print(min(timeit.repeat(call, number=1, repeat=3)), growth())
