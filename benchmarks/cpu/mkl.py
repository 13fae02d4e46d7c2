"""MKL's sparse product at its best: a handle that is kept, told what is coming, and optimised."""

import ctypes
import platform
import weakref
from collections.abc import Callable
from ctypes import byref, c_double, c_float, c_int, c_void_p
from functools import cache
from importlib import metadata

import numpy as np
import scipy.sparse

# From mkl_spblas.h.
NOT_TRANSPOSED, GENERAL, LOWER, NOT_UNIT, ROW_MAJOR, ZERO_BASED, NOT_SUPPORTED = 10, 20, 40, 50, 101, 0, 6
RUNS_HERE = platform.machine() == "x86_64"
EXPECTED_CALLS = 100_000
TYPES = {"float32": ("s", c_float), "float64": ("d", c_double)}


class Description(ctypes.Structure):
    _fields_ = (("type", c_int), ("mode", c_int), ("diagonal", c_int))


@cache
def library() -> ctypes.CDLL | None:
    """None where the `mkl` package is not installed."""
    try:
        files = metadata.files("mkl") or []
    except metadata.PackageNotFoundError:
        return None
    return ctypes.CDLL(str(next(file for file in files if file.name.startswith("libmkl_rt.so")).locate()))


def product(
    matrix: scipy.sparse.csr_array, x: np.ndarray, out: np.ndarray, threads: int
) -> Callable[[], np.ndarray]:
    """The indices have 32 bits, and `x` and `out` are in C order."""
    mkl, (letter, number) = library(), TYPES[matrix.dtype.name]
    handle, general = c_void_p(), Description(GENERAL, LOWER, NOT_UNIT)
    arrays = matrix.indptr[:-1], matrix.indptr[1:], matrix.indices, matrix.data

    def call(name: str, *arguments: object, allowed: int = 0) -> None:
        status = getattr(mkl, f"mkl_sparse_{name}")(*arguments)
        assert status in (0, allowed), f"mkl_sparse_{name} gave status {status}"

    mkl.MKL_Set_Num_Threads(threads)
    call(f"{letter}_create_csr", byref(handle), ZERO_BASED, *matrix.shape, *(each.ctypes for each in arrays))
    common, one, zero = (handle, general), number(1), number(0)
    source, target = x.ctypes.data_as(c_void_p), out.ctypes.data_as(c_void_p)
    if x.ndim == 1:
        kind, hint, operands = "mv", (), (source, zero, target)
    else:
        width = x.shape[1]
        kind, hint = "mm", (ROW_MAJOR, width)
        operands = ROW_MAJOR, source, width, width, zero, target, width
    call(f"set_{kind}_hint", handle, NOT_TRANSPOSED, general, *hint, EXPECTED_CALLS, allowed=NOT_SUPPORTED)
    call("optimize", handle)
    multiply = getattr(mkl, f"mkl_sparse_{letter}_{kind}")

    def run() -> np.ndarray:
        assert multiply(NOT_TRANSPOSED, one, *common, *operands) == 0
        return out

    # The handle points into the arrays, so they must last as long as it does.
    weakref.finalize(run, lambda _: mkl.mkl_sparse_destroy(handle), arrays)
    return run
