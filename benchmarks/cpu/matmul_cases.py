"""Matrix products, against NumPy and PyTorch."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

import pykernels as pk
from benchmarks.contest import Case
from benchmarks.work import OBLONG_SHAPES

SHAPES = [*((size,) * 3 for size in (64, 256, 1000, 2048)), *OBLONG_SHAPES]


def operand(rng: np.random.Generator, shape: tuple[int, ...], transposed: bool, dtype: str) -> np.ndarray:
    values = rng.standard_normal(shape).astype(dtype)
    return np.ascontiguousarray(values.swapaxes(-1, -2)).swapaxes(-1, -2) if transposed else values


def case(shape: tuple[int, ...], transposes: tuple[str, str], dtype: str) -> Case:
    *batch, m, k, n = shape
    rng = np.random.default_rng(0)
    a = operand(rng, (*batch, m, k), transposes[0] == "T", dtype)
    b = operand(rng, (*batch, k, n), transposes[1] == "T", dtype)
    out = np.zeros((*batch, m, n), dtype)
    a_tensor, b_tensor, out_tensor = map(torch.from_numpy, (a, b, out))
    return Case(
        f"{'x'.join(map(str, shape))} {''.join(transposes)} {dtype}",
        lambda: pk.matmul(a, b, out),
        {
            "NumPy": lambda: np.matmul(a, b, out),
            "PyTorch": lambda: torch.matmul(a_tensor, b_tensor, out=out_tensor),
        },
        work=2 * out.size * k * out.itemsize / 4,  # A float64 operation takes the room of two float32 ones.
        kinds=("thin",) * (m <= 32 or k <= 64),
    )


def cases(small: bool, shapes: list[tuple[int, ...]] = SHAPES) -> Iterator[Case]:
    for dtype, shape, first, second in itertools.product(("float32", "float64"), shapes, "NT", "NT"):
        yield case(tuple(min(size, 40) for size in shape) if small else shape, (first, second), dtype)


def large_cases(small: bool) -> Iterator[Case]:
    return itertools.islice(
        cases(small, [shape for shape in SHAPES if min(shape) >= 1000]), 1 if small else None
    )
