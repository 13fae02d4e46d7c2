import subprocess
import sys

import numpy as np
import pytest
import torch

import pykernels as pk
from pykernels import _native
from tests.support.arrays import generators

A = np.array([[1.0, 2], [3, 4]])


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_the_result_is_of_the_first_operands_library():
    tensor = torch.tensor(A)
    assert torch.equal(pk.matmul(tensor.T, A), tensor.T @ tensor)
    np.testing.assert_array_equal(pk.matmul(A, tensor), A @ A, strict=True)
    np.testing.assert_array_equal(pk.matmul(OnlyDLPack(A), A), A @ A, strict=True)


def test_lazy_negation_and_conjugation_are_honoured():
    z = torch.tensor(A + 2j * A)
    np.testing.assert_array_equal(pk.matmul(z.conj().imag, A), -2 * A @ A)
    np.testing.assert_array_equal(pk.spmv(pk.SparseMatrix(A + 0j), z[0].conj()), A @ (A[0] - 2j * A[0]))
    with pytest.raises(ValueError, match="lazily"):
        pk.matmul(A, A, z.conj().imag)


def test_autograd_is_never_silently_bypassed():
    leaf = torch.tensor(A, requires_grad=True)
    with pytest.raises(TypeError, match=r"a requires grad.*\.detach\(\)"):
        pk.matmul(leaf, A)
    saved = torch.tensor(A)
    loss = (leaf * saved).sum()
    with torch.no_grad():
        pk.matmul(leaf, A, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (A.astype(">f8"), "byte order"),
        (A.astype(object), "object"),
        (np.ma.masked_less(A, 2), "masked"),
        (torch.empty(2, 2, device="meta"), "meta"),
        ("text", "str"),
    ],
)
def test_arrays_that_would_be_misread_are_refused(array, message):
    with pytest.raises(TypeError, match=message):
        pk.matmul(array, A)


def test_the_overlap_test_is_exact_on_small_arrays():
    memory = np.zeros(400, np.float32)

    def random_view(rng):
        shape = rng.integers(1, 5, rng.integers(1, 4))
        return np.ndarray(
            shape, np.float32, memory, 4 * rng.integers(180, 220), 4 * rng.integers(-15, 16, len(shape))
        )

    for rng in generators(1500):
        a, b = random_view(rng), random_view(rng)
        assert _native.arrays_overlap(a, b) == np.shares_memory(a, b)
        memory[:] = np.arange(400)
        assert _native.overlaps_itself(a) == (len(np.unique(a)) < a.size)


def test_importing_loads_no_other_library():
    others = {"scipy", "torch", "cupy", "pycuda", "llvmlite"}
    code = f"import sys, pykernels, scheduler; print({others} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
