"""Streams, graphs and foreign arrays for the GPU tests, on a real driver or on the emulator."""

import ctypes
import functools
import os
from contextlib import contextmanager

import numpy as np
import pytest

import pykernels as pk
from pykernels import _hopper, _native
from tests.emulator import counters
from tests.emulator.harness import NON_BLOCKING, Driver

needs_emulator = pytest.mark.skipif(not counters.is_emulated(), reason="needs tests/emulator/run")
COLLECTED: set[str] = set()  # This session's GPU tests, with those that -k or -m then left out.


@functools.cache
def why_no_gpu() -> str | None:
    try:
        pk.to_device(np.zeros(0))
    except RuntimeError as error:
        return f"{error}; tests/emulator/run runs these without a GPU"
    return None


def require():
    """`make gpu-check` must not pass by skipping."""
    if why_no_gpu():
        (pytest.fail if os.environ.get("PYKERNELS_NEEDS_GPU") else pytest.skip)(why_no_gpu())


def architecture():
    return _native.cards()[0][1]


def has_hopper():
    return architecture() == 90 and _hopper.setting() is not False


def context():
    return _native.context_for_device(0)


def prefer(kernel):
    """With PYKERNELS_HOPPER=0, preferring a Hopper kernel does nothing."""
    context().prefer_kernel(kernel)


@functools.cache
def driver() -> Driver:
    """With the primary context current on the calling thread."""
    return Driver(ctypes.CDLL("libcuda.so.1")).start()


def new_stream() -> int:
    return driver().get("cuStreamCreate", NON_BLOCKING)


@contextmanager
def captured(stream):
    """In the strictest mode. Gives a function that launches the graph, and waits for it."""
    graph = ctypes.c_uint64()
    executable = functools.cache(lambda: driver().get("cuGraphInstantiateWithFlags", graph.value, 0))

    def replay():
        driver().cuStreamSynchronize(0)
        driver().cuGraphLaunch(executable(), stream)
        driver().cuStreamSynchronize(stream)

    driver().cuStreamBeginCapture_v2(stream, 0)
    try:
        yield replay
    finally:
        driver().cuStreamEndCapture(stream, ctypes.byref(graph))


@contextmanager
def counting():
    """Gives a function that reads the emulator's counters."""
    counters.reset()
    try:
        yield counters.read
    finally:
        counters.stop()


class Foreign:
    """An array that is known only by `__cuda_array_interface__`."""

    def __init__(self, address, like, *, stream=None, keep=None):
        self.keep, self.dtype = keep, like.dtype
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": like.shape,
            "strides": like.strides,
            "typestr": like.dtype.str,
            "data": (address, not like.flags.writeable),
            "stream": stream,
        }


class OnlyDLPack:
    def __init__(self, array, *, is_old=False):
        self.__dlpack_device__ = array.__dlpack_device__
        self.__dlpack__ = (lambda stream: array.__dlpack__(stream=stream)) if is_old else array.__dlpack__


class Mirror:
    """Copies the memory under NumPy arrays to the GPU, keeping their strides, alignment and overlap."""

    def __init__(self):
        self.copies = {}  # By the start of the memory.

    def of(self, array):
        if type(array) is not np.ndarray:
            return array
        root = array
        while isinstance(
            base := getattr(root.base, "base", root.base) if _is_proxy(root.base) else root.base, np.ndarray
        ):
            root = base
        start = root.ctypes.data
        if start not in self.copies:
            host = np.ctypeslib.as_array((ctypes.c_bool * root.nbytes).from_address(start))
            lead = start % 16
            self.copies[start] = root, host, lead, pk.to_device(np.concatenate([np.zeros(lead, bool), host]))
        *_, lead, copy = self.copies[start]
        address = copy.__cuda_array_interface__["data"][0] + lead + array.ctypes.data - start
        return Foreign(address, array, stream=1, keep=copy)

    def copy_back(self):
        for _, host, lead, copy in self.copies.values():
            host.view(np.uint8)[...] = copy.numpy().view(np.uint8)[lead:]


def _is_proxy(base):
    """as_strided puts an object of its own between the view and the array."""
    return base is not None and not isinstance(base, np.ndarray)
