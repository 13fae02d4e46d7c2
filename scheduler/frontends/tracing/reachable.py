"""The Python state that a module can reach, so that what a call changes is noticed and put back."""

import functools
import gc
import pickle
import random
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Number
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from scheduler.frontends.graph import SYMBOLS
from scheduler.frontends.memory import is_strided
from scheduler.inspection.slots import Slots, classes_of, entries, is_a, names_in, path_to, slots_of

_VALUES = (Number, str, bytes, type(None), torch.dtype, torch.device)
_GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator)
# Code that uses one of these names may read the clock or the system's entropy, which leave no trace.
_UNSEEN = {"time", "datetime", "secrets", "uuid", "urandom", "default_rng", "Random", "RandomState"}
_LARGEST_ARRAY = 2**24  # In bytes. A larger one is data, and too costly to copy.
_DEEPEST_IN_A_CACHE = 5  # Enough for a tensor in a list in an object.
_ABSENT = object()


class _Held(NamedTuple):
    owner: object
    path: str
    slots: Slots
    values: Mapping[Any, Any]

    def path_of(self, key: object) -> str:
        return path_to(self.path, self.slots.kind, key)


class Snapshot:
    def __init__(self, root: object, named: Mapping[str, object] | None = None) -> None:
        """Paths start at `root`, or with the name of one of the other roots."""
        self.paths: dict[int, str] = {}  # By the `id` of each object that was reached.
        self.arrays: list[np.ndarray[Any, Any]] = []
        self.tensors: list[torch.Tensor] = []
        self.is_complete = True  # Or there is state, such as a clock, that it cannot see.
        self.functions: list[FunctionType] = []
        self._has_symbols = False
        self._iterators: list[str] = []
        self._held: list[_Held] = []
        # What a class or a Python module holds is followed only once code names it, since little is used.
        self._named = {"forward", "__call__", "__getitem__"}
        self._unnamed: dict[str, list[tuple[str, object]]] = defaultdict(list)
        # Breadth first, so that each object gets its shortest path.
        pending = deque([("", root), *(named or {}).items()])
        with torch._C.DisableTorchFunction():
            while pending:
                path, owner = pending.popleft()
                if id(owner) not in self.paths:
                    pending += self._visit(path, owner)

    def changes(self, kinds: type | tuple[type, ...] = object, ignored: Container[int] = ()) -> list[str]:
        """The paths that hold something else by now, in owners of those kinds. `ignored` is by `id`."""
        found = [
            held.path if held.slots.kind == "item" and key not in held.values else held.path_of(key)
            for held, now in self._changed()
            for key in {**held.values, **now}
            if is_a(held.owner, kinds)
            and not _is_same(held.values.get(key, _ABSENT), now.get(key, _ABSENT))
            and id(now.get(key)) not in ignored
        ]
        # An iterator does not show how far it has gone.
        return found + (self._iterators if kinds is object and "next" in self._named else [])

    def holders(self) -> Iterator[tuple[Any, Slots]]:
        return ((held.owner, held.slots) for held in self._held)

    def has_empty_attributes(self) -> bool:
        """Whether an object's attribute is None, as that of a tensor is before it is allocated."""
        objects = (held for held in self._held if not is_a(held.owner, (type, FunctionType, ModuleType)))
        return any(value is None for held in objects for value in held.values.values())

    def has_values_beyond(self, earlier: "Snapshot") -> bool:
        """Whether it reaches a symbolic size, or a tensor that the earlier one did not."""
        return self._has_symbols or any(id(each) not in earlier.paths for each in self.tensors)

    def news_since(self, earlier: "Snapshot") -> tuple[str, ...] | None:
        """As text, the changed plain values and the shapes of new tensors. None if any is symbolic."""
        shapes = [each.shape for each in self.tensors if id(each) not in earlier.paths and not each.is_nested]
        if self._has_symbols or any(is_a(size, SYMBOLS) for shape in shapes for size in shape):
            return None
        changed = earlier._changed()
        values = (
            it
            for held, now in changed
            for key, it in now.items()
            if not _is_same(held.values.get(key, _ABSENT), it)
        )
        return (*map(str, shapes), *(repr(each) for each in values if is_a(each, (*_VALUES, torch.Size))))

    def draws(self) -> list[str]:
        return self.changes(_GENERATORS)

    def restore(self, arrays: bool) -> None:
        """Either the NumPy arrays' values, or all else."""
        changed = self._changed()
        with torch._C.DisableTorchFunction():
            for held, _ in changed:
                if arrays == is_a(held.owner, np.ndarray):
                    held.slots.write(held.values)

    def _visit(self, path: str, owner: Any) -> Iterator[tuple[str, object]]:
        self.paths[id(owner)], names = path, names_in(owner)
        self.is_complete &= _UNSEEN.isdisjoint(names) and not is_a(owner, random.SystemRandom)
        self._has_symbols |= is_a(owner, SYMBOLS)
        self._named.update(names)
        for name in names:
            yield from self._unnamed.pop(name, ())
        if is_a(owner, Iterator):
            self._iterators.append(path)
        if is_a(owner, FunctionType):
            self.functions.append(owner)
        if is_a(owner, np.ndarray):
            self.arrays.append(owner)
        if is_a(owner, torch.Tensor):
            self.tensors.append(owner)
        if is_a(owner, torch.nn.Module):  # Its tables' entries count as its attributes.
            self.paths.update((id(table), path) for table in _tables_of(owner))
        for slots in _state_of.dispatch(type(owner))(owner):
            self._held.append(held := _Held(owner, path, slots, slots.read()))
            for key, value in held.values.items():
                if is_a(value, _VALUES):
                    continue
                if is_a(owner, (type, ModuleType)) and key not in self._named:
                    self._unnamed[key].append((held.path_of(key), value))
                else:
                    yield held.path_of(key), value
        yield from ((each.__name__, each) for each in classes_of(owner))

    def _changed(self) -> list[tuple[_Held, Mapping[Any, Any]]]:
        with torch._C.DisableTorchFunction():
            pairs = [(held, held.slots.read()) for held in self._held]
        return [(held, now) for held, now in pairs if not _is_same((*held.values.items(),), (*now.items(),))]


@contextmanager
def keeping_plain_tensors(module: torch.nn.Module) -> Iterator[None]:
    """Tracing has no stand-ins for them, so it really runs a write such as `self.count.add_(1)`."""
    registered = set(map(id, module.buffers()))
    kept = [
        (each, each._version, each.detach().clone())
        for each in Snapshot(module).tensors
        if type(each) is torch.Tensor and id(each) not in registered and not each.is_inference()
        if is_strided(each) and each.nbytes <= _LARGEST_ARRAY
    ]
    try:
        yield
    finally:
        for tensor, version, values in kept:
            if tensor._version != version and tensor.shape == values.shape:
                tensor.detach().copy_(values)


def shared_generators() -> dict[str, object]:
    """Their states, which are never put back, since other threads may be drawing too."""
    return {"random": random.getstate(), "numpy.random": pickle.dumps(np.random.get_state(legacy=False))}


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if is_a(old, tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    if is_a(old, SYMBOLS):
        return bool(old.node.expr == new.node.expr)
    return is_a(old, (*_VALUES, MethodType)) and bool(old == new)


def _tables_of(layer: torch.nn.Module) -> list[dict[str, Any]]:
    """TorchScript's are not dicts."""
    tables = (vars(layer).get(name) for name in ("_parameters", "_buffers", "_modules"))
    return [table for table in tables if isinstance(table, dict)]


@functools.singledispatch
def _state_of(owner: Any) -> Iterable[Slots]:
    home = str(type(owner).__module__)  # A distribution, for one, keeps what it has worked out.
    is_pytorchs = home.startswith("torch.") and not home.startswith(("torch._", "torch.fx"))
    attributes = getattr(owner, "__dict__", None) if is_pytorchs else None
    return [entries(attributes, "attribute")] if isinstance(attributes, dict) else slots_of(owner)


@_state_of.register(torch.nn.Module)
def _layer(layer: Any) -> Iterator[Slots]:
    yield from (entries(table, "attribute") for table in _tables_of(layer))
    yield entries(vars(layer), "attribute")


@_state_of.register(torch.Tensor)
def _tensor(tensor: Any) -> Iterator[Slots]:
    """Not its values: tracing writes stand-ins, and `keeping_plain_tensors` sees to the rest."""

    def read() -> dict[str, Any]:
        held = {"requires_grad": tensor.is_leaf and tensor.requires_grad}
        with suppress(RuntimeError):  # A nested, sparse or lazy one lacks a shape or strides.
            held["shape"] = f"{tensor.shape} {tensor.stride()}"
        return held

    yield Slots(
        "attribute", read, lambda held: tensor.is_leaf and tensor.requires_grad_(held["requires_grad"])
    )
    if is_a(tensor, FakeTensor):  # Its other attributes lead into the tracer.
        yield Slots(
            "attribute",
            lambda: {
                name: it for name, it in vars(tensor).items() if type(it) in (int, float) and name[0] != "_"
            },
        )
    else:
        yield entries(vars(tensor), "attribute")


@_state_of.register(np.ndarray)
def _array(array: Any) -> Iterator[Slots]:
    def write(held: Mapping[int, bytes]) -> None:
        array[...] = np.frombuffer(held[0], array.dtype).reshape(array.shape)

    if array.flags.writeable and not array.dtype.hasobject and array.nbytes <= _LARGEST_ARRAY:
        yield Slots("part", lambda: {0: array.tobytes()}, write)


@_state_of.register(type(functools.cache(len)))
def _cache(cached: Any) -> Iterator[Slots]:
    """A function's cache is emptied if it would keep a tensor of the trace."""

    def read() -> dict[int, int]:
        near, count = [cached], 0
        for _ in range(_DEEPEST_IN_A_CACHE):
            near = [
                each for each in gc.get_referents(*near) if not is_a(each, (type, FunctionType, ModuleType))
            ]
            count += sum(is_a(each, FakeTensor) for each in near)
            near = [each for each in near if not is_a(each, (torch.Tensor, torch.nn.Module))]
        return {0: count}

    yield Slots("part", read, lambda held: cached.cache_clear())


def _generator(generator: Any) -> Iterator[Slots]:
    def write(held: Mapping[int, bytes]) -> None:
        generator.__setstate__(pickle.loads(held[0]))

    yield Slots("part", lambda: {0: pickle.dumps(generator.__getstate__())}, write)


for _kind in _GENERATORS:
    _state_of.register(_kind, _generator)
_state_of.register(random.SystemRandom, lambda generator: ())
_state_of.register(np.random.Generator, lambda it: [Slots("part", lambda: {0: it.bit_generator})])
