"""Seeded random arrays in awkward layouts, and the float64 form of the kernel contract."""

import os

import ml_dtypes
import numpy as np
from scipy.special import erf

# A longer run outside CI: PYKERNELS_TEST_SCALE=50 make test
SCALE = int(os.environ.get("PYKERNELS_TEST_SCALE", "1"))
GUARD = 0xA5
FLOATS = ["float16", "bfloat16", "float32", "float64"]


def generators(count):
    return seeded(range(count * SCALE))


def seeded(seeds):
    """Prints each seed, so that pytest shows the one that failed."""
    for seed in seeds:
        print("seed", seed)
        yield np.random.default_rng(seed)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_values(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "i":
        return rng.integers(-9, 10, shape).astype(dtype)
    values = rng.standard_normal(shape)
    return np.asarray(values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values, dtype)


class Placed:
    """An array with random strides and alignment, inside memory whose other bytes must never change."""

    def __init__(self, rng, values, order=None, awkward=None):
        awkward = rng.random() < 0.4 if awkward is None else awkward
        if order is None:
            order = rng.permutation(values.ndim) if rng.random() < 0.5 else range(values.ndim)
        misalignment = pick(rng, 0, 0, 0, 1) if awkward else 0
        line = pick(rng, 1, 16)  # Aligned lines let a GPU use its fast kernels on any shape.
        strides, stride, offset = [0] * values.ndim, values.itemsize, 0
        for axis in reversed(list(order)):
            if awkward:
                stride = stride * pick(rng, 1, 1, 1, 2) + values.itemsize * pick(rng, 0, 0, 1)
                stride += misalignment * pick(rng, 0, 3)
            flipped = awkward and rng.random() < 0.2
            strides[axis] = -stride if flipped else stride
            offset += stride * max(values.shape[axis] - 1, 0) * flipped
            stride = -(-stride * max(values.shape[axis], 1) // line) * line
        self.memory = np.full(stride + 256, GUARD, np.uint8)
        offset += 64 + values.itemsize * pick(rng, 0, 0, 0, 0, 0, 1, 2, 3) + misalignment
        self.array = np.ndarray(values.shape, values.dtype, self.memory, offset, strides)
        self.array[...] = values

    def assert_nothing_else_written(self):
        self.array[...] = np.full(self.array.itemsize, GUARD, np.uint8).view(self.array.dtype)[0]
        assert (self.memory == GUARD).all()


def placed_input(rng, shape, dtype, order=None):
    values = random_values(rng, shape, dtype)
    if shape and rng.random() < 0.08:
        axis = rng.integers(len(shape))
        return np.broadcast_to(values[(slice(None),) * axis + (slice(0, 1),)], shape)
    return Placed(rng, values, order).array


def random_scalars(rng):
    return {"alpha": pick(rng, 1, 1, -0.5, 2, 0), "beta": pick(rng, 0, 0, 1, 1, -1.5)}


def placed_out(rng, shape, dtype, beta, order=None):
    """With beta 0 it holds NaN, which must do no harm."""
    values = random_values(rng, shape, dtype)
    if beta == 0 and values.dtype.kind != "i":
        values[...] = np.nan
    return Placed(rng, values, order)


def wide(array):
    return np.array(array, np.complex128 if array.dtype.kind == "c" else np.float64)


def by_contract(result, out, alpha=1, beta=0, bias=0, activation=None):
    total = alpha * result + (beta * wide(out) if beta else 0) + bias
    if activation == "gelu":
        return total * (1 + erf(total / np.sqrt(2))) / 2
    return np.maximum(total, 0) if activation == "relu" else total


def epsilon(dtype):
    return 0 if np.dtype(dtype).kind == "i" else float(ml_dtypes.finfo(dtype).eps)


def assert_close(actual, expected, terms, rounded_early=0):
    """Each result is a sum of `terms` products of standard normal values.

    A 16-bit one is rounded once, apart from the part of it that is `rounded_early`.
    """
    assert actual.shape == expected.shape
    summed, rounding = epsilon("float32" if actual.itemsize == 2 else actual.dtype), epsilon(actual.dtype) / 2
    early = rounding * np.abs(rounded_early).max(initial=0)
    np.testing.assert_allclose(
        wide(actual),
        expected,
        rtol=32 * summed + rounding,
        atol=8 * summed * (terms + 8) + early,
        equal_nan=False,
    )


def random_types(rng, dtype):
    """For a result and a bias. Those of 16-bit operands may be float32."""
    return (pick(rng, dtype, dtype, "float32") if np.dtype(dtype).itemsize == 2 else dtype for _ in range(2))


def in_tf32(array):
    """Values that TF32 holds exactly, so that a product with it is as accurate as one without."""
    return array.astype(np.float16).astype(array.dtype)
