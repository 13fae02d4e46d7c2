"""What the user's Python can reach from a frame."""

from __future__ import annotations

import numbers
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from types import FrameType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

from scheduler.inspection.slots import classes_of, is_a, is_installed, package_of, path_to, slots_of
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
        if name == "__self__" and not (self.owner and self.owner.key[0] == "item"):
            return "self"
        return path_to(str(self.owner) if kind != "variable" else "", kind, name)


class Snapshot:
    """`all` has each variable before its members. Frames are the roots."""

    def __init__(self, frames: Sequence[FrameType]) -> None:
        self._packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames}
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
            if is_a(old.value, (View, NoneType, *HOST_VALUES)) and is_a(value, (View, *HOST_VALUES)):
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
            names = ChainMap(value.f_locals, value.f_globals)
            return {key: names[key[1]] for _, key, *_ in later if key[0] == "variable" and key[1] in names}
        classes = [each for each in classes_of(value) if self.is_users(each)]
        if is_a(value, (FunctionType, ModuleType, type)) and not self.is_users(value):
            wrapped = vars(value).get("__wrapped__")  # A decorator may hold one of theirs.
            return {} if wrapped is None else {("attribute", "__wrapped__"): wrapped}
        is_installed_object = classes_of(value) and not classes
        return {
            ("attribute" if kind == "part" else kind, key): member
            for owner in (*reversed(classes), value)
            for kind, read, _ in slots_of(owner)
            if kind == "item" or not is_installed_object
            for key, member in islice(read().items(), _MOST_ITEMS)
        }

    def is_users(self, definition: object) -> bool:
        """Libraries keep counts of their own, which are no business of the loop's."""
        return package_of(definition) in self._packages or not is_installed(definition)
