"""Notices, before each step, any change to a model that its traces might depend on."""

import gc
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import compress
from operator import attrgetter, is_, ne
from types import FunctionType, ModuleType

import torch
from torch.nn.modules import module as every_module

from scheduler.frontends.memory import is_strided, storage_of
from scheduler.frontends.tracing import named_tensors
from scheduler.frontends.tracing.reachable import Snapshot
from scheduler.inspection.slots import Slots, is_a, is_installed

_GLOBAL_HOOKS = {name: it for name, it in vars(every_module).items() if name.endswith("_hooks")}
_GRADIENT_FLAGS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_FEW_ELEMENTS = 64


class Watch:
    """A snapshot takes milliseconds to compare, so this first asks whether each object is still there."""

    def __init__(self, model: torch.nn.Module, others: Mapping[str, object] | None = None) -> None:
        """It watches all that the model can reach, or else all that those others can."""
        self._snapshot = snapshot = Snapshot(*(model, _GLOBAL_HOOKS) if others is None else (None, others))
        containers: dict[int, object] = {}
        self._slots: list[Slots] = []
        for owner, slots in snapshot.holders():
            if is_a(owner, torch.nn.Module):
                tables = (vars(owner), owner._parameters, owner._buffers, owner._modules)
                containers.update((id(each), each) for each in tables)
            elif is_a(owner, (dict, list, set, deque)) and slots.kind == "item":
                containers[id(owner)] = owner
            elif not (is_a(owner, (torch.Tensor, tuple)) or _is_library_code(owner)):
                self._slots.append(slots)
        self._containers = [*containers.values()]
        self._contents, self._flags = self._held(), self._gradient_flags()
        # A trace may have worked with the values of any tensor that is not a plan's state.
        state = {storage_of(each.tensor) for each in named_tensors(model) if is_strided(each.tensor)}
        constants = (
            each for each in snapshot.tensors if not is_strided(each) or storage_of(each) not in state
        )
        self._marks = {id(each): (each, _version_of, _version_of(each)) for each in constants}

    def add_values(self, tensors: Iterable[torch.Tensor]) -> None:
        """What a plan has copied is read at each call, since `.data` hides a write from the version."""
        copied = {storage_of(each) for each in tensors if is_strided(each)}
        for tensor in (
            each for each in self._snapshot.tensors if is_strided(each) and storage_of(each) in copied
        ):
            self._marks[id(tensor)] = tensor, _checksum_of, _checksum_of(tensor)

    def changes(self) -> list[str]:
        """Their paths."""
        found, contents = [], self._held()
        if len(contents) != len(self._contents) or not all(map(is_, contents, self._contents)):
            found += self._snapshot.changes()
            self._contents = self._contents if found else contents  # Equal values have taken their places.
        changed = [each for each, mark_of, mark in self._marks.values() if mark_of(each) != mark]
        if (flags := self._gradient_flags()) != self._flags:
            changed += compress(self._snapshot.tensors, map(ne, flags, self._flags))
        return found + [self._snapshot.paths[id(each)] for each in changed]

    def _held(self) -> list[object]:
        return [*gc.get_referents(*self._containers), *(it for s in self._slots for it in s.read().values())]

    def _gradient_flags(self) -> list[tuple[bool, ...]]:
        flags = map(_GRADIENT_FLAGS, self._snapshot.tensors)
        return [(is_wanted, bool(before or after)) for is_wanted, before, after in flags]


def _version_of(tensor: torch.Tensor) -> object:
    """A small tensor's values are quick to compare, and surer."""
    if is_strided(tensor) and tensor.numel() <= _FEW_ELEMENTS:
        return str(tensor.tolist())
    return is_strided(tensor) and tensor.data_ptr(), tensor.is_inference() or tensor._version


def _checksum_of(tensor: torch.Tensor) -> object:
    bits = tensor.detach().flatten().contiguous().view(torch.int32 if tensor.itemsize >= 4 else torch.uint8)
    return _version_of(tensor), int(bits.sum(dtype=torch.int32))


def _is_library_code(owner: object) -> bool:
    return is_a(owner, (type, FunctionType, ModuleType)) and is_installed(owner)
