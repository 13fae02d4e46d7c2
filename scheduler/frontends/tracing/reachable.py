"""The Python state that a module can reach, so that what a call changes is noticed and put back."""

import pickle
import random
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping
from numbers import Number
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch

from scheduler.frontends.tracing.slots import ABSENT, GENERATORS, Slots, names_in, slots_of, tables_of

_VALUES = (Number, str, bytes, type(None), torch.dtype, torch.device)
# Code that uses one of these names may read the clock or the system's entropy, which leave no trace.
_UNSEEN = {"time", "datetime", "secrets", "uuid", "urandom", "default_rng", "Random", "RandomState"}


class _Held(NamedTuple):
    owner: object
    path: str
    slots: Slots
    values: Mapping[Any, Any]

    def path_of(self, key: object) -> str:
        return self.slots.form.format(self.path, key).lstrip(".")


class Snapshot:
    def __init__(self, root: object) -> None:
        self.paths: dict[int, str] = {}  # By the `id` of each object that was reached.
        self.arrays: list[np.ndarray[Any, Any]] = []
        self.is_complete = True  # Or there is state, such as an iterator's, that it cannot see.
        self._held: list[_Held] = []
        # A class's member is followed only once some code names it, since few take part in a call.
        self._named = {"forward", "__call__", "__getitem__"}
        self._unnamed: dict[str, list[tuple[str, object]]] = defaultdict(list)
        pending = deque([("", root)])  # Breadth first, so that each object gets its shortest path.
        with torch._C.DisableTorchFunction():
            while pending:
                path, owner = pending.popleft()
                if id(owner) not in self.paths:
                    pending += self._visit(path, owner)

    def changes(self, kinds: type | tuple[type, ...] = object, ignored: Container[int] = ()) -> list[str]:
        """The paths that hold something else by now, in owners of those kinds. `ignored` is by `id`."""
        return [
            held.path_of(key)
            for held, now in self._changed()
            for key in {**held.values, **now}
            if issubclass(type(held.owner), kinds)
            and not _is_same(held.values.get(key, ABSENT), now.get(key, ABSENT))
            and id(now.get(key)) not in ignored
        ]

    def draws(self) -> list[str]:
        return self.changes(GENERATORS)

    def restore(self, arrays: bool) -> None:
        """Either the NumPy arrays' values, or all else."""
        changed = self._changed()
        with torch._C.DisableTorchFunction():
            for held, _ in changed:
                if arrays == issubclass(type(held.owner), np.ndarray):
                    held.slots.write(held.values)

    def _visit(self, path: str, owner: Any) -> Iterator[tuple[str, object]]:
        """Types are tested without `isinstance`, which would wake a lazy proxy."""
        self.paths[id(owner)] = path
        names = names_in(owner)
        self.is_complete &= _UNSEEN.isdisjoint(names) and not issubclass(
            type(owner), (Iterator, random.SystemRandom)
        )
        self._named.update(names)
        for name in names:
            yield from self._unnamed.pop(name, ())
        if issubclass(type(owner), np.ndarray):
            self.arrays.append(owner)
        if issubclass(type(owner), torch.nn.Module):
            self.paths.update(dict.fromkeys(map(id, tables_of(owner)), path))
        for slots in slots_of(owner):
            self._held.append(held := _Held(owner, path, slots, slots.read()))
            for key, value in held.values.items():
                if issubclass(type(value), _VALUES):
                    continue
                if issubclass(type(owner), type) and key not in self._named:
                    self._unnamed[key].append((held.path_of(key), value))
                else:
                    yield held.path_of(key), value

    def _changed(self) -> list[tuple[_Held, Mapping[Any, Any]]]:
        with torch._C.DisableTorchFunction():
            pairs = [(held, held.slots.read()) for held in self._held]
        return [(held, now) for held, now in pairs if not _is_same((*held.values.items(),), (*now.items(),))]


def shared_generators() -> dict[str, object]:
    """Their states, which are never put back, since other threads may be drawing too."""
    return {"random": random.getstate(), "numpy.random": pickle.dumps(np.random.get_state(legacy=False))}


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if issubclass(type(old), tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return issubclass(type(old), (*_VALUES, MethodType)) and bool(old == new)
