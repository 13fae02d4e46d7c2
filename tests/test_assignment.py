"""An assignment that looks as if it would change one of our objects says that it does not."""

import copy
import pickle
import warnings

import numpy as np
import pytest

import pykernels as pk
import scheduler


def assert_warns(owner, name, value):
    with pytest.warns(RuntimeWarning, match=rf"assigning to \w+\.{name} has no effect: \w") as caught:
        setattr(owner, name, value)
    assert [each.filename for each in caught] == [__file__]


def assert_refuses(owner, *names):
    for name in names:
        with pytest.raises(AttributeError):
            setattr(owner, name, None)


def test_a_sparse_matrix(device):
    A = pk.SparseMatrix([[1.0, 2]], device=device.device)
    for name in ("data", "indices", "indptr", "row", "col", "specialize", "threshold"):
        assert not hasattr(A, name)
        assert_warns(A, name, np.zeros(2))
    assert_warns(A, "T", A.T)
    assert_refuses(A, "shape", "dtype", "device", "nnz")
    assert A.to_scipy().toarray().tolist() == [[1, 2]]
    assert A.data.tolist() == [0, 0]


def test_a_program_and_its_plan(device):
    p = scheduler.Program()
    w = p.state("w", np.arange(6.0).reshape(2, 3))
    with p.loop(2) as loop:
        w += 1
        for name in ("rounds", "count"):
            assert_warns(loop, name, 5)
    assert_warns(w, "shape", (3, 2))
    assert_warns(w, "size", 1)
    assert_refuses(w, "dtype", "ndim", "T", "real", "data")
    p.output("y", w.sum(axis=0))
    for name in ("device", "outputs", "dtype"):
        assert_warns(p, name, None)

    plan = device.compile(p)
    for name in ("device", "memory", "buffers", "commands", "memory_budget", "tune"):
        assert_warns(plan, name, getattr(plan, name, None))
    assert_warns(plan.state, "w", np.zeros((2, 3)))
    assert_refuses(plan, "state")
    assert_refuses(plan.memory, "total")
    assert np.asarray(scheduler.run(plan)["y"]).tolist() == [7, 9, 11]


@pytest.mark.gpu
def test_a_device_array():
    assert_refuses(pk.to_device(np.ones(2)), "shape", "strides", "dtype", "device", "data")


def test_a_programs_own_attributes_and_subclasses_are_left_alone():
    class Weighted(pk.SparseMatrix):
        def __init__(self, data):
            super().__init__(data)
            self.data = data

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        p = scheduler.Program()
        p.output("y", p.input("x", 2, "float32") * 2)
        plan, A = scheduler.compile(p), Weighted([[1.0]])
        for owner in (p, plan, plan.state, A):
            owner.label = "mine"
            assert owner.label == "mine"
        assert copy.copy(p).label == "mine"
        assert pickle.loads(pickle.dumps(plan)).device == "cpu"
        assert copy.copy(p.input("z", 3, "float32")).shape == (3,)
