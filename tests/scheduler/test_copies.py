"""No array is held twice, and zeros are not held at all."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import scheduler
from pykernels._internal import DTYPES

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@contextmanager
def allocating_under(nbytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_program_keeps_zeros_as_one_element(dtype):
    p, dense = scheduler.Program(), np.zeros((3000, 1000), dtype)
    with allocating_under(2**21):
        views = (
            p.state("a", dense),
            p.constant(dense.T),
            p.state("b", np.broadcast_to(dense[0, 0], (2**20,) * 2)),
        )
    for view in views:
        assert (view.buffer.initial.strides, view.buffer.initial.dtype) == ((0, 0), dtype)


@pytest.mark.parametrize("value", [0.0, -0.0, 5e-324, np.nan])
@pytest.mark.parametrize("place", [0, -1, ...])
def test_only_zeros_are_taken_for_zeros(device, value, place):
    values, p = np.zeros(70_000), scheduler.Program()
    values[place] = value
    p.state("s", values)
    p.output("c", p.constant(values))
    expected = values.tobytes()
    values[:] = 1
    plan = device.compile(p)
    assert np.asarray(plan.state["s"]).tobytes() == expected
    if value == value and device.device == "cpu":
        assert scheduler.run(plan)["c"].tobytes() == expected
