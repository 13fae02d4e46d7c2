"""The public interface, as released. `interface.txt` may only gain lines, or optional arguments."""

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


def described(name, member):
    if not callable(member) or isinstance(member, (scheduler.View, pykernels.SparseMatrix)):
        return name
    given = [each for each in inspect.signature(member).parameters.values() if each.name != "self"]
    return f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in given])}"


def examples():
    """An object of each kind that users get, whether or not its class is exported."""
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
    }


def interface():
    for package in (pykernels, scheduler):
        for name in package.__all__:
            is_only_returned = name in ("DeviceArray", "Plan", "View")
            yield described(
                f"{package.__name__}.{name}", None if is_only_returned else getattr(package, name)
            )
    for kind, example in examples().items():
        owner = example if inspect.isclass(example) else type(example)
        inherited = dir(next(base for base in owner.__mro__ if base.__module__ == "builtins"))
        names = [name for name in dir(example) if not name.startswith("_") and name not in inherited]
        yield from (described(f"{kind}: {name}", getattr(example, name)) for name in sorted(names))
        bases = [base for base in owner.__mro__[1:] if base.__module__.startswith("pykernels.")]
        for each, group in itertools.product((owner, *bases), (OPERATORS, LATER_OPERATORS)):
            if operators := [name for name in group if name in vars(each)]:
                yield f"{kind}: {' '.join(operators)}"


def test_the_public_names_and_signatures_are_those_on_record():
    assert list(interface()) == Path(__file__).with_name("interface.txt").read_text().splitlines()
