"""Every error and warning of ours survives being sent to another process."""

import ast
import copy
import importlib
import inspect
import multiprocessing
import pickle
from pathlib import Path

import numpy as np
import pytest

import pykernels as pk
import scheduler
from pykernels import _native


def our_exceptions():
    """Only modules with a class that has a base are imported, since some others are programs."""
    modules = [_native]
    for folder in (Path(package.__file__).parent for package in (pk, scheduler)):
        for path in sorted(folder.rglob("*.py")):
            nodes = ast.walk(ast.parse(path.read_text()))
            if any(isinstance(node, ast.ClassDef) and node.bases for node in nodes):
                parts = path.relative_to(folder.parent).with_suffix("").parts
                modules.append(importlib.import_module(".".join(parts).removesuffix(".__init__")))
    names, kinds, found = {module.__name__ for module in modules}, [BaseException], set()
    while kinds:
        kinds += (kind := kinds.pop()).__subclasses__()
        found |= {kind} if kind.__module__ in names else set()
    return found


def an_instance(kind):
    if not inspect.isfunction(kind.__init__):
        return kind("a message")
    _, *parameters = inspect.signature(kind.__init__).parameters.values()
    parameters = [each for each in parameters if each.default is each.empty]
    return kind(
        *(7 + i if each.annotation in (int, "int") else f"word {i}" for i, each in enumerate(parameters))
    )


def assert_survives(error):
    error.own = "the user's attribute"
    protocols = range(pickle.HIGHEST_PROTOCOL + 1)
    for twin in (
        copy.copy(error),
        copy.deepcopy(error),
        *(pickle.loads(pickle.dumps(error, n)) for n in protocols),
    ):
        assert (type(twin), str(twin), twin.args) == (type(error), str(error), error.args)
        assert vars(twin) == vars(error)


def doubling():
    p = scheduler.Program()
    p.output("y", p.input("x", 1000, "float32") * 2)
    return p


def compile_within(budget):
    return scheduler.compile(doubling(), memory_budget=budget).memory.total


def test_every_class_of_ours():
    kinds = our_exceptions()
    assert {"OverBudget", "Unknown"} <= {kind.__name__ for kind in kinds}
    for kind in kinds:
        assert_survives(an_instance(kind))


def test_those_from_cpp_and_from_files(device, tmp_path):
    p = scheduler.Program()
    p.output("y", p.take_rows(np.ones((2, 2)), p.input("i", 1, "int64")))
    plan = device.compile(p)
    for kind, attempt in (
        (ValueError, lambda: pk.matmul(np.ones((2, 3)), np.ones((2, 3)))),
        (TypeError, lambda: pk.matmul(np.ones((2, 2), "uint8"), np.ones((2, 2)))),
        (MemoryError, lambda: pk.matmul(np.ones((2**29, 0)), np.ones((0, 2**29)))),
        (ValueError, lambda: (scheduler.run(plan, {"i": np.array([5])}), plan.synchronize())),
        (FileNotFoundError, lambda: plan.save(tmp_path / "absent" / "plan")),
        (KeyError, lambda: plan.state["absent"]),
    ):
        with pytest.raises(kind) as raised:
            attempt()
        assert_survives(raised.value)


def test_a_budget_that_cannot_be_met_in_a_pool():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        with pytest.raises(ValueError, match="memory_budget=1 bytes") as raised:
            pool.apply_async(compile_within, (1,)).get(timeout=120)
        assert pool.apply(compile_within, (raised.value.enough,)) <= raised.value.enough
