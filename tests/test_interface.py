"""The public interface, as released. `interface.txt` may only gain lines, or optional arguments."""

import functools
import inspect
import itertools
from pathlib import Path

import numpy as np

import pykernels
import scheduler

OPERATORS = (
    *(f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "matmul") for side in ("", "r", "i")),
    *(
        "__neg__",
        "__getitem__",
        "__setitem__",
        "__len__",
        "__iter__",
        "__contains__",
        "__array__",
        "__array_ufunc__",
        "__reduce__",
        "__dlpack__",
    ),
    *("__dlpack_device__", "__cuda_array_interface__"),
)
LATER_OPERATORS = (
    *(
        f"__{side}{name}__"
        for name in ("pow", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift")
        for side in ("", "r", "i")
    ),
    *("__lt__", "__le__", "__gt__", "__ge__", "__pos__", "__abs__", "__invert__", "__array_function__"),
)


ONLY_RETURNED = (  # Users do not make these, so their constructors may change.
    *("Command", "Comparison", "ComparisonRow", "DeviceArray", "Loop", "Memory"),
    *("Plan", "PlannedBuffer", "Profile", "State", "View"),
)


def described(name, member):
    if not callable(member) or isinstance(member, (scheduler.View, pykernels.SparseMatrix)):
        return name
    given = [each for each in inspect.signature(member).parameters.values() if each.name != "self"]
    return f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in given])}"


@functools.cache
def examples():
    """An object of each kind that users get, or its class."""
    p, x = scheduler.Program(), {"x": np.ones(3, np.float32)}
    view = p.input("x", 3, "float32")
    with p.loop(2) as loop:
        p.exp(view)
    p.output("y", view * 2)
    plan, comparison = scheduler.compile(p), scheduler.compare(p, scheduler.convert(p, "float16"), x)
    converter = scheduler.Converter(p)
    converter.convert()
    return {
        "DeviceArray": pykernels.DeviceArray,
        "SparseMatrix": pykernels.SparseMatrix([[1.0]]),
        "Program": p,
        "View": view,
        "loop": loop,
        "Converter": converter,
        "Plan": plan,
        "command": plan.commands[0],
        "buffer": plan.buffers[0],
        "memory": plan.memory,
        "state": plan.state,
        "TrainStep": scheduler.TrainStep,
        "comparison": comparison,
        "comparison row": comparison[0],
        "profile": plan.profile(x),
    }


def class_of(example):
    return example if inspect.isclass(example) else type(example)


def members(example):
    inherited = dir(next(base for base in class_of(example).__mro__ if base.__module__ == "builtins"))
    return sorted(name for name in dir(example) if not name.startswith("_") and name not in inherited)


def exported():
    return [getattr(package, name) for package in (pykernels, scheduler) for name in package.__all__]


def interface():
    for package in (pykernels, scheduler):
        for name in package.__all__:
            member = None if name in ONLY_RETURNED else getattr(package, name)
            yield described(f"{package.__name__}.{name}", member)
    for kind, example in examples().items():
        owner = class_of(example)
        yield from (described(f"{kind}: {name}", getattr(example, name)) for name in members(example))
        bases = [base for base in owner.__mro__[1:] if base.__module__.startswith("pykernels.")]
        for each, group in itertools.product((owner, *bases), (OPERATORS, LATER_OPERATORS)):
            if operators := [name for name in group if name in vars(each)]:
                yield f"{kind}: {' '.join(operators)}"


def test_the_public_names_and_signatures_are_those_on_record():
    assert list(interface()) == Path(__file__).with_name("interface.txt").read_text().splitlines()


def test_the_class_of_each_object_that_users_get_can_be_imported():
    assert {class_of(each) for each in examples().values()} == set(filter(inspect.isclass, exported()))


def has_own_docstring(member):
    """A dataclass without one is given its signature."""
    return bool(member.__doc__) and not member.__doc__.startswith(f"{getattr(member, '__name__', '')}(")


def test_help_describes_every_public_name():
    missing = [each.__name__ for each in filter(callable, exported()) if not has_own_docstring(each)]
    for example in examples().values():
        owner = class_of(example)
        for name in members(example):
            member = getattr(owner, name, None)
            if callable(member) or isinstance(member, (property, functools.cached_property)):
                is_described = has_own_docstring(member)
            else:  # A field has no docstring, so that of its class must name it.
                is_described = f"`{name}`" in owner.__doc__
            missing += [] if is_described else [f"{owner.__name__}.{name}"]
    assert not missing
