from functools import reduce
from itertools import product

import numpy as np
import pytest

import scheduler
from tests.support.arrays import FLOATS
from tests.support.plans import normal, ops, program_with


@pytest.mark.parametrize("types", list(product(FLOATS, repeat=3)))
def test_a_cast_of_a_cast_folds_only_if_the_first_loses_nothing(types):
    values = (normal(200) * 10.0 ** (np.arange(200) % 12 - 8)).astype(types[0])
    p, x = program_with(x=values)
    p.output("y", reduce(p.cast, types[1:], x))
    plan = scheduler.compile(p)
    expected = scheduler.run(scheduler.compile(p, optimize=False), {"x": values})["y"]
    assert scheduler.run(plan, {"x": values})["y"].tobytes() == expected.tobytes()
    if np.dtype(types[0]).itemsize < np.dtype(types[1]).itemsize:
        assert len(plan.commands) == 1


def test_a_cast_of_a_cast_does_not_read_past_a_write():
    p = scheduler.Program()
    w = p.state("w", np.ones(3, "f2"))
    wide = p.cast(w, "float32")
    with p.loop(2):
        w += p.cast(wide, "float16")
    plan = scheduler.compile(p)
    scheduler.run(plan)
    assert plan.state["w"].tolist() == [3] * 3


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_float32_ops_read_16_bits_directly(backend, dtype):
    values = (normal(37, 21) * 3000).astype(dtype)
    p, x = program_with(x=values)
    for name, op in {
        "sum": lambda a: p.sum(a, 0),
        "max": lambda a: p.max(a.T[::2], 1),
        "all": p.mean,
        "map": lambda a: a * a,
    }.items():
        p.output(name, op(p.cast(x, "float32")))
    plan, exact = backend.compile(p), values.astype(float)
    assert "cast" not in ops(plan)
    expected = {"sum": exact.sum(0), "max": exact.T[::2].max(1), "all": exact.mean(), "map": exact**2}
    for name, actual in scheduler.run(plan, {"x": values}).items():
        np.testing.assert_allclose(actual, expected[name], rtol=1e-6)


def test_an_epilogue_takes_over_a_rounding_and_keeps_it(device):
    values = normal(9, 9).astype("f2")
    p, x = program_with(x=values)
    p.output("y", p.cast(p.cast(p.matmul(x, x, out_dtype="float32"), "float16"), "float32"))
    plan = device.compile(p)
    assert [(each.op, each.out.dtype) for each in plan.commands] == [("matmul", "f2"), ("cast", "f4")]
    np.testing.assert_array_equal(scheduler.run(plan, {"x": values})["y"], device.matmul(values, values))
