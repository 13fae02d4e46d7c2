"""How to read what a Python object holds, and how to put that back, for each kind of object.

That covers attributes, containers, classes, closures and the globals that code names. The standard
library's objects, such as loggers and queues, are left shut, since other threads may be using them.
"""

import argparse
import functools
import gc
import pickle
import random
import sys
import sysconfig
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

ABSENT = object()
GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator)
_RECORDS = (SimpleNamespace, argparse.Namespace, UserDict, UserList)  # The standard library's plain data.
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch", "scheduler", "pykernels"}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_LARGEST_ARRAY = 2**24  # In bytes. A larger one is data, and too costly to copy.
# How a slot's path follows from its owner's path and its key.
_ATTRIBUTE, _ITEM, _OWNER, _KEY = "{}.{}", "{}[{!r}]", "{}", "{1}"


class Slots(NamedTuple):
    form: str
    read: Callable[[], Mapping[Any, Any]]
    write: Callable[[Mapping[Any, Any]], object] = lambda held: None


def slots_of(owner: Any) -> Iterator[Slots]:
    kind = type(owner)
    yield from _contents.dispatch(kind)(owner)
    is_open = issubclass(kind, (*_RECORDS, torch.nn.Module)) or not _is_a_librarys(kind)
    if not is_open or issubclass(kind, (type, ModuleType, torch.Tensor)):
        return
    with suppress(AttributeError):
        yield _entries(object.__getattribute__(owner, "__dict__"), _ATTRIBUTE)
    classes = {each.__name__: each for each in kind.__mro__ if not _is_a_librarys(each)}
    members = [
        it for each in classes.values() for it in vars(each).values() if type(it) is MemberDescriptorType
    ]
    if members:
        yield _attributes(owner, lambda: {it.__name__: getattr(owner, it.__name__, ABSENT) for it in members})
    yield _fixed(classes, _KEY)


def names_in(owner: Any) -> tuple[str, ...]:
    """The globals and attributes that it uses, if it is a function of the user's."""
    return _names_in(owner.__code__) if type(owner) is FunctionType and not _is_a_librarys(owner) else ()


def tables_of(layer: torch.nn.Module) -> list[dict[str, Any]]:
    """Their entries are read as the layer's attributes, so that paths are the names in `state_dict`."""
    tables = (vars(layer).get(name) for name in ("_parameters", "_buffers", "_modules"))
    return [table for table in tables if isinstance(table, dict)]


@functools.singledispatch
def _contents(owner: Any) -> Iterable[Slots]:
    """What it holds apart from its attributes."""
    return ()


_contents.register(dict, lambda owner: [_entries(owner, _ITEM)])
_contents.register(tuple, lambda owner: [_fixed(dict(enumerate(owner)), _ITEM)])
_contents.register(torch.nn.Module, lambda layer: [_entries(each, _ATTRIBUTE) for each in tables_of(layer)])
_contents.register(MethodType, lambda owner: [_parts(owner.__self__, owner.__func__)])
_contents.register(functools.partial, lambda owner: [_parts(owner.func, owner.args, owner.keywords)])
_contents.register(property, lambda owner: [_parts(owner.fget)])
_contents.register(staticmethod, lambda owner: [_parts(owner.__func__)])
_contents.register(classmethod, lambda owner: [_parts(owner.__func__)])
_contents.register(np.random.Generator, lambda owner: [_parts(owner.bit_generator)])
_contents.register(random.SystemRandom, lambda owner: [])


@_contents.register(list)
@_contents.register(deque)
@_contents.register(set)
def _items(items: Any) -> Iterator[Slots]:
    def write(held: Mapping[int, Any]) -> None:
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(held.values())

    yield Slots(_ITEM, lambda: dict(enumerate([*items])), write)


@_contents.register(torch.Tensor)
def _tensor(tensor: Any) -> Iterator[Slots]:
    """Its values are safe, since tracing writes only stand-ins."""

    def read() -> dict[str, Any]:
        layout = tensor.shape, tensor.stride() if tensor.layout == torch.strided else None
        return {"requires_grad": tensor.is_leaf and tensor.requires_grad, "shape": str(layout)}

    yield Slots(
        _ATTRIBUTE, read, lambda held: tensor.is_leaf and tensor.requires_grad_(held["requires_grad"])
    )


@_contents.register(np.ndarray)
def _array(array: Any) -> Iterator[Slots]:
    def write(held: Mapping[int, bytes]) -> None:
        array[...] = np.frombuffer(held[0], array.dtype).reshape(array.shape)

    if array.flags.writeable and not array.dtype.hasobject and array.nbytes <= _LARGEST_ARRAY:
        yield Slots(_OWNER, lambda: {0: array.tobytes()}, write)


def _generator(generator: Any) -> Iterator[Slots]:
    def write(held: Mapping[int, bytes]) -> None:
        generator.__setstate__(pickle.loads(held[0]))

    yield Slots(_OWNER, lambda: {0: pickle.dumps(generator.__getstate__())}, write)


for _kind in GENERATORS:
    _contents.register(_kind, _generator)


@_contents.register(type(functools.cache(len)))
def _cache(cached: Any) -> Iterator[Slots]:
    """A function's cache is emptied if it would keep a tensor of the trace."""

    def read() -> dict[int, int]:
        return {0: sum(isinstance(each, torch.Tensor) for each in tree_leaves(gc.get_referents(cached)))}

    yield Slots(_OWNER, read, lambda held: cached.cache_clear())


@_contents.register(type)
def _class(kind: Any) -> Iterator[Slots]:
    def read() -> dict[str, Any]:  # Python itself fills some special names in, when they are first needed.
        return {name: it for name, it in vars(kind).items() if callable(it) or not name.startswith("__")}

    if not _is_a_librarys(kind):
        yield _attributes(kind, read)


@_contents.register(FunctionType)
def _function(function: Any) -> Iterator[Slots]:
    yield from map(_cell, function.__code__.co_freevars, function.__closure__ or ())
    if _is_a_librarys(function):
        return
    yield _parts(function.__defaults__, function.__kwdefaults__)
    yield _entries(vars(function), _ATTRIBUTE)
    names = _names_in(function.__code__)
    modules = [each for name in names if type(each := function.__globals__.get(name)) is ModuleType]
    for namespace in (function.__globals__, *(vars(each) for each in modules if not _is_installed(each))):
        yield _globals(namespace, names)


def _fixed(held: Mapping[Any, Any], form: str) -> Slots:
    return Slots(form, lambda: held)


def _parts(*parts: object) -> Slots:
    return _fixed(dict(enumerate(parts)), _OWNER)


def _attributes(owner: object, read: Callable[[], Mapping[str, Any]]) -> Slots:
    def write(held: Mapping[str, Any]) -> None:
        now = read()
        for name in {**held, **now}:
            old, new = held.get(name, ABSENT), now.get(name, ABSENT)
            if old is not new:
                delattr(owner, name) if old is ABSENT else setattr(owner, name, old)

    return Slots(_ATTRIBUTE, read, write)


def _entries(owner: Any, form: str) -> Slots:
    """A subclass's own methods are passed by, since they may load things or forbid changes."""
    kind: Any = OrderedDict if isinstance(owner, OrderedDict) else dict

    def write(held: Mapping[Any, Any]) -> None:
        kind.clear(owner)
        for entry in held.items():
            kind.__setitem__(owner, *entry)

    return Slots(form, lambda: {key: dict.get(owner, key) for key in [*kind.keys(owner)]}, write)


def _cell(name: str, cell: CellType) -> Slots:
    def read() -> dict[str, Any]:
        with suppress(ValueError):  # It is empty.
            return {name: cell.cell_contents}
        return {}

    def write(held: Mapping[str, Any]) -> None:
        if held:
            cell.cell_contents = held[name]

    return Slots(_KEY, read, write)


def _globals(namespace: dict[str, Any], names: Iterable[str]) -> Slots:
    """An installed package's functions and classes are left out, or the walk would cover all of it."""

    def read() -> dict[str, Any]:
        return {
            name: namespace[name]
            for name in names
            if name in namespace and not _is_installed(namespace[name])
        }

    def write(held: Mapping[str, Any]) -> None:
        for name in read().keys() - held.keys():
            del namespace[name]
        namespace.update(held)

    return Slots(_KEY, read, write)


def _is_a_librarys(definition: Any) -> bool:
    """Whether a class or a function is Python's, NumPy's, PyTorch's or our own."""
    home = (
        definition.__globals__.get("__name__") if type(definition) is FunctionType else definition.__module__
    )
    return str(home).partition(".")[0] in _LIBRARIES


def _is_installed(definition: Any) -> bool:
    if not issubclass(type(definition), (type, FunctionType, ModuleType)):
        return False
    home = definition if isinstance(definition, ModuleType) else sys.modules.get(definition.__module__)
    path = vars(home).get("__file__") if home else None
    return path.startswith(_INSTALLED) if path else home not in (None, sys.modules["__main__"])


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return (*dict.fromkeys((*code.co_names, *inner)),)
