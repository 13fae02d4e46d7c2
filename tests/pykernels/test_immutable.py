"""An array that its library holds to be unchanging is never written, whatever its DLPack capsule says."""

import mmap

import numpy as np
import pytest

import pykernels as pk
import scheduler
from pykernels import _native

A = np.array([[1.0, 2], [3, 4]])


class Old:
    """As JAX does, it takes `max_version`, and gives a capsule from before there was a read-only flag."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, *, stream=None, max_version=None):
        return self.array.__dlpack__(stream=stream)


class Jax(Old):
    __module__ = "jaxlib._jax"


class SeenReadOnly(Old):
    def __array__(self, dtype=None, copy=None):
        return np.broadcast_to(self.array, self.array.shape)


class SeenAsACopy(Old):
    def __array__(self, dtype=None, copy=None):
        return np.broadcast_to(self.array.copy(), self.array.shape)


class NeverSeen(Old):
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("no implicit conversion")


def with_buffer(access):
    class Mapped(mmap.mmap):
        def __dlpack_device__(self):
            return 1, 0

        def __dlpack__(self, **keywords):
            return _native.make_capsule(
                self, self.array.ctypes.data, (1, 0), A.dtype, A.shape, A.strides, False
            )

    def make(array):
        made = Mapped(-1, array.nbytes, access=access)
        made.array = array
        return made

    return make


def writers(device):
    """Each leaves twice A in the array that it is given, if that holds A."""
    a, two = (pk.to_device(each) if device == "cuda" else each for each in (A, 2 * np.eye(2)))
    p, donating = scheduler.Program(), scheduler.Program()
    p.output("y", p.input("x", (2, 2), "float64") * 2)
    x = donating.input("x", (2, 2), "float64", donate=True)
    x *= 2
    donating.output("y", x.sum())
    plan, donated = (scheduler.compile(each, device, optimize=False) for each in (p, donating))
    return [
        lambda out: pk.matmul(two, a, out),
        lambda out: pk.spmv(pk.SparseMatrix(2 * np.eye(2), device=device), a, out),
        lambda out: scheduler.run(plan, {"x": a}, outputs={"y": out}),
        lambda out: scheduler.run(donated, {"x": out}),
    ]


def check(device, kind, is_refused):
    for write in writers(device):
        array = pk.to_device(A) if device == "cuda" else A.copy()
        if is_refused:
            with pytest.raises(ValueError, match="is read-only"):
                write(kind(array))
        else:
            write(kind(array))
        assert np.asarray(array).tolist() == (A if is_refused else 2 * A).tolist()
    assert (
        np.asarray(pk.matmul(kind(array), array)).tolist() == (np.asarray(array) @ np.asarray(array)).tolist()
    )


def test_jax_is_refused_and_another_old_exporter_is_not(device):
    check(device.device, Jax, True)
    check(device.device, Old, False)


@pytest.mark.parametrize("kind", [SeenReadOnly, with_buffer(mmap.ACCESS_READ)])
def test_an_unknown_library_may_say_so_in_another_way(kind):
    check("cpu", kind, True)


@pytest.mark.parametrize("kind", [SeenAsACopy, NeverSeen, with_buffer(mmap.ACCESS_WRITE)])
def test_what_does_not_say_so_is_written(kind):
    check("cpu", kind, False)
