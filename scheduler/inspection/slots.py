"""How to read what a Python object holds, and how to put that back, for each kind of object.

That covers attributes, containers, classes, closures and the globals that code names. None of the user's
code is run. The standard library's objects, such as loggers and queues, are left shut, since other threads
may be using them.
"""

import dis
import functools
import sys
import threading
from argparse import Namespace
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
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
from typing import Any, Literal, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

# A part is one that the user's code does not name, such as a method's function.
Kind: TypeAlias = Literal["variable", "attribute", "item", "part"]

# The standard library's plain data.
_RECORDS = (SimpleNamespace, Namespace, UserDict, UserList, ChainMap, WeakKeyDictionary, WeakValueDictionary)
_SHUT = {*sys.stdlib_module_names, "numpy", "torch", "scheduler", "pykernels"}
_PARTS = {
    MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Slots(NamedTuple):
    kind: Kind
    read: Callable[[], Mapping[Any, Any]]
    write: Callable[[Mapping[Any, Any]], object] = lambda held: None


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` would ask a lazy proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def path_to(owner: str, kind: Kind, key: object) -> str:
    forms = {"variable": "{1}", "attribute": "{}.{}", "item": "{}[{!r}]", "part": "{}"}
    return forms[kind].format(owner, key).lstrip(".")


def slots_of(owner: Any) -> Iterator[Slots]:
    """Its own. Those of its classes are apart."""
    yield from _contents.dispatch(type(owner))(owner)
    classes = classes_of(owner)
    if is_a(owner, (type, ModuleType)) or not (classes or is_a(owner, _RECORDS)):
        return
    with suppress(AttributeError):
        yield entries(object.__getattribute__(owner, "__dict__"), "attribute")
    if members := [it for each in classes for it in vars(each).values() if is_a(it, MemberDescriptorType)]:
        yield _attributes(owner, lambda: dict(_filled(owner, members)))


def classes_of(owner: Any) -> list[type]:
    """Those that it inherits from, or is, and that are not left shut."""
    return [each for each in (owner if is_a(owner, type) else type(owner)).__mro__ if not _is_shut(each)]


def names_in(owner: Any) -> tuple[str, ...]:
    """The globals and attributes that it uses, if it is a function that is not left shut."""
    return _names_in(owner.__code__) if is_a(owner, FunctionType) and not _is_shut(owner) else ()


def package_of(definition: Any) -> str:
    """Of a module, a class or a function."""
    if is_a(definition, (ModuleType, FunctionType)):
        names = vars(definition) if is_a(definition, ModuleType) else definition.__globals__
        return str(names.get("__name__")).partition(".")[0]
    return str(definition.__module__).partition(".")[0]


def is_installed(definition: Any) -> bool:
    path = getattr(sys.modules.get(package_of(definition)), "__dict__", {}).get("__file__")
    return _is_shut(definition) or "-packages" in str(path)


def entries(owner: Any, kind: Kind) -> Slots:
    """Of a dict. A subclass's own methods are passed by, since they may load things or forbid changes."""
    base: Any = OrderedDict if is_a(owner, OrderedDict) else dict

    def write(held: Mapping[Any, Any]) -> None:
        base.clear(owner)
        for entry in held.items():
            base.__setitem__(owner, *entry)

    return Slots(kind, lambda: {key: dict.get(owner, key) for key in [*base.keys(owner)]}, write)


@functools.singledispatch
def _contents(owner: Any) -> Iterable[Slots]:
    """What it holds apart from its attributes."""
    return ()


def _parts(names: Iterable[str], owner: Any) -> Iterator[Slots]:
    held = {name: getattr(owner, name) for name in names}
    yield Slots("part", lambda: held)


def _items(base: Any, items: Any) -> Iterator[Slots]:
    def write(held: Mapping[int, Any]) -> None:
        base.clear(items)
        (base.update if base is set else base.extend)(items, held.values())

    yield Slots("item", lambda: dict(enumerate([*base.__iter__(items)])), write)


_contents.register(dict, lambda owner: [entries(owner, "item")])
_contents.register(threading.local, lambda owner: [entries(vars(owner), "attribute")])
for _base in (list, tuple, deque, set):
    _contents.register(_base, functools.partial(_items, _base))
for _kind, _names in _PARTS.items():
    _contents.register(_kind, functools.partial(_parts, _names))


@_contents.register(type)
@_contents.register(ModuleType)
def _namespace(owner: Any) -> Iterator[Slots]:
    def read() -> dict[str, Any]:  # Python itself fills some special names in, when they are first needed.
        return {name: it for name, it in [*vars(owner).items()] if is_a(it, FunctionType) or name[:2] != "__"}

    if not _is_shut(owner):
        yield _attributes(owner, read)


@_contents.register(FunctionType)
def _function(function: Any) -> Iterator[Slots]:
    yield from map(_cell, function.__code__.co_freevars, function.__closure__ or ())
    if not _is_shut(function):
        yield from _parts(("__defaults__", "__kwdefaults__"), function)
        yield entries(vars(function), "attribute")
        # Disassembling a library takes too long, and its globals are seldom rebound.
        names = (_names_in if is_installed(function) else _globals_in)(function.__code__)
        yield _globals(function.__globals__, names)


def _attributes(owner: object, read: Callable[[], Mapping[str, Any]]) -> Slots:
    base: Any = type if is_a(owner, type) else object

    def write(held: Mapping[str, Any]) -> None:
        now = read()
        for name in now.keys() - held.keys():
            base.__delattr__(owner, name)
        for name, old in held.items():
            if name not in now or now[name] is not old:
                base.__setattr__(owner, name, old)

    return Slots("attribute", read, write)


def _filled(owner: object, members: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for member in members:
        with suppress(AttributeError):
            yield member.__name__, member.__get__(owner)


def _cell(name: str, cell: CellType) -> Slots:
    def read() -> dict[str, Any]:
        with suppress(ValueError):  # It is empty.
            return {name: cell.cell_contents}
        return {}

    def write(held: Mapping[str, Any]) -> None:
        if held:
            cell.cell_contents = held[name]

    return Slots("variable", read, write)


def _globals(namespace: dict[str, Any], names: Iterable[str]) -> Slots:
    """An installed package's modules, functions and classes are left out, or a walk would cover all of it."""

    def read() -> dict[str, Any]:
        found = ((name, namespace[name]) for name in names if name in namespace)
        return {
            name: it
            for name, it in found
            if not (is_a(it, (type, FunctionType, ModuleType)) and is_installed(it))
        }

    def write(held: Mapping[str, Any]) -> None:
        for name in read().keys() - held.keys():
            del namespace[name]
        namespace.update(held)

    return Slots("variable", read, write)


def _is_shut(definition: Any) -> bool:
    return package_of(definition) in _SHUT


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return (*dict.fromkeys((*code.co_names, *inner)),)


@functools.lru_cache(4096)
def _globals_in(code: CodeType) -> tuple[str, ...]:
    """`self.loss` is not the global `loss`, unless the code looks its own module up."""
    steps = (each for each in dis.get_instructions(code) if each.opcode in dis.hasname)
    own = [each.argval for each in steps if not each.opname.endswith(("_ATTR", "_METHOD"))]
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _globals_in(each))
    names = (*dict.fromkeys((*own, *inner)),)
    return _names_in(code) if "__name__" in names or "__main__" in names else names
