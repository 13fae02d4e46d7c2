"""What the user's Python can reach from a frame. It reads dictionaries, and so runs none of their code."""

from __future__ import annotations

import numbers
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from scheduler.ir import View
from scheduler.program.rebinding.bytecode import Key, mentions

# They bound what a loop costs to build beside a large object. The nearest variables come first.
_MOST_VARIABLES, _MOST_ITEMS, _DEEPEST = 4096, 1024, 8
HOST_VALUES = (numbers.Number, np.generic, np.ndarray)


@dataclass(eq=False)
class Variable:
    """A name, an attribute or an item, with what it held when the loop began."""

    key: Key
    value: Any
    owner: Variable | None = None
    depth: int = 0
    members: list[Variable] = field(default_factory=list)

    def __post_init__(self) -> None:
        if type(self.value) is np.ndarray and self.value.size <= _MOST_ITEMS:
            self.value = self.value.copy()  # So that `array *= 2` shows.

    def __str__(self) -> str:
        kind, name = self.key
        if kind == "variable":
            return str(name)
        if name == "__self__":
            return f"{self.owner}.__self__" if self.owner and self.owner.key[0] == "item" else "self"
        return f"{self.owner}.{name}" if kind == "attribute" else f"{self.owner}[{name!r}]"


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` would ask a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


class Snapshot:
    """`all` has each variable before its members. Frames are the roots."""

    def __init__(self, frames: Sequence[FrameType]) -> None:
        self._packages = {_package(frame.f_globals.get("__name__")) for frame in frames}
        self._starts = {frame: frame.f_lasti for frame in frames}
        self.roots = [Variable(("variable", ""), frame) for frame in frames]
        self.all, seen = list(self.roots), set[int]()
        for owner in self.all:  # It grows on the way.
            if len(self.all) < _MOST_VARIABLES and owner.depth < _DEEPEST and id(owner.value) not in seen:
                seen.add(id(owner.value))
                members = self.members_of(owner.value).items()
                owner.members = [Variable(key, value, owner, owner.depth + 1) for key, value in members]
                self.all += owner.members

    def changes(
        self, old: Variable, value: Any, rebound: Key | None = None
    ) -> Iterator[tuple[Variable, Any, Key]]:
        """The views and numbers that are now others, each with the key that was assigned to make it so."""
        if value is not old.value:
            rebound = rebound or old.key
            if is_a(old.value, (View, *HOST_VALUES)) and is_a(value, (View, *HOST_VALUES)):
                yield old, value, rebound
            if is_a(value, FunctionType):  # Another function's variables only happen to have those names.
                return
        now = self.members_of(value) if old.members else {}
        for member in (each for each in old.members if each.key in now):
            yield from self.changes(member, now[member.key], rebound)

    def members_of(self, value: Any) -> dict[Key, Any]:
        if is_a(value, (View, str, *HOST_VALUES)):
            return {}
        if is_a(value, FrameType):
            later = (each for each in mentions(value.f_code) if each.offset > self._starts.get(value, -1))
            return _variables([each.key for each in later], value.f_locals, value.f_globals)
        if is_a(value, FunctionType):
            return self._of_function(value)
        if is_a(value, (MethodType, partial)):
            names = ("__self__", "__func__") if is_a(value, MethodType) else ("func", "args", "keywords")
            return {("attribute", name): getattr(value, name) for name in names}
        members: dict[Key, Any] = {
            ("attribute", name): each for name, each in self._attributes(value).items()
        }
        if is_a(value, dict):
            members |= {("item", key): each for key, each in list(islice(dict.items(value), _MOST_ITEMS))}
        for kind in (each for each in (list, tuple, deque) if is_a(value, each)):
            items = list(islice(kind.__iter__(value), _MOST_ITEMS))
            members |= {("item", place): each for place, each in enumerate(items)}
        return members

    def _of_function(self, function: FunctionType) -> dict[Key, Any]:
        cells = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is still empty.
                cells[name] = cell.cell_contents
        if not self.is_users(function.__globals__.get("__name__")):  # A decorator may hold one of theirs.
            wrapped = vars(function).get("__wrapped__")
            return {} if wrapped is None else {("attribute", "__wrapped__"): wrapped}
        keys = [each.key for each in mentions(function.__code__) if not each.is_local]
        return _variables(keys, cells, function.__globals__)

    def _attributes(self, value: Any) -> dict[str, Any]:
        if is_a(value, ModuleType):
            names = object.__getattribute__(value, "__dict__")
            return dict(names) if self.is_users(names.get("__name__")) else {}
        is_class, found = is_a(value, type), {}
        kinds = [
            each for each in (value if is_class else type(value)).__mro__ if self.is_users(each.__module__)
        ]
        for name, member in (item for kind in reversed(kinds) for item in list(vars(kind).items())):
            if is_a(member, (staticmethod, classmethod, property)):
                found[name] = member.fget if is_a(member, property) else member.__func__
            elif is_a(member, MemberDescriptorType) and not is_class:
                with suppress(AttributeError):  # An empty slot.
                    found[name] = member.__get__(value)
            elif is_a(member, FunctionType) or not str(name).startswith("__"):
                found[name] = member
        if not is_class and (kinds or is_a(value, (SimpleNamespace, Namespace))):
            with suppress(AttributeError):
                found |= object.__getattribute__(value, "__dict__")
        return found

    def is_users(self, module: object) -> bool:
        """Libraries keep counts of their own, which are no business of the loop's."""
        package = _package(module)
        if package in self._packages:
            return True
        is_installed = "-packages" in str(getattr(sys.modules.get(package), "__dict__", {}).get("__file__"))
        return not (
            is_installed or package in sys.stdlib_module_names or package in ("scheduler", "pykernels")
        )


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _variables(keys: Sequence[Key], inner: Any, outer: Any) -> dict[Key, Any]:
    found = {}
    for key in dict.fromkeys(key for key in keys if key[0] == "variable"):
        if key[1] in inner or key[1] in outer:
            found[key] = (inner if key[1] in inner else outer)[key[1]]
    return found
