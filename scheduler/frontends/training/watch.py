"""Notices, before each step, any change to a model that its traces might depend on."""

import gc
from collections import deque
from operator import attrgetter, is_
from types import FunctionType, ModuleType

import torch
from torch.nn.modules import module as every_module

from scheduler.frontends.tracing import named_tensors
from scheduler.frontends.tracing.reachable import Snapshot
from scheduler.frontends.translation import is_lent
from scheduler.inspection.slots import Slots, is_a, is_installed

_GLOBAL_HOOKS = {name: it for name, it in vars(every_module).items() if name.endswith("_hooks")}
_GRADIENT_FLAGS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_FEW_ELEMENTS = 64


class Watch:
    """A snapshot takes milliseconds to compare, so this first asks whether each object is still there."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._snapshot = snapshot = Snapshot(model, _GLOBAL_HOOKS)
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
        registered = {id(each.tensor) for each in named_tensors(model) if is_lent(each.tensor)}
        self._containers = [*containers.values()]
        self._constants = [each for each in snapshot.tensors if id(each) not in registered]
        self._contents, self._flags, self._values = self._held(), self._gradient_flags(), self._versions()

    def changes(self) -> list[str]:
        """Their paths from the model."""
        found, contents = [], self._held()
        if len(contents) != len(self._contents) or not all(map(is_, contents, self._contents)):
            found += self._snapshot.changes()
            self._contents = self._contents if found else contents  # Equal values have taken their places.
        for tensors, old, new in (
            (self._snapshot.tensors, self._flags, self._gradient_flags()),
            (self._constants, self._values, self._versions()),
        ):
            changed = zip(tensors, old, new, strict=True) if old != new else ()
            found += [self._snapshot.paths[id(each)] for each, before, now in changed if before != now]
        return found

    def _held(self) -> list[object]:
        return [*gc.get_referents(*self._containers), *(it for s in self._slots for it in s.read().values())]

    def _gradient_flags(self) -> list[tuple[bool, ...]]:
        flags = map(_GRADIENT_FLAGS, self._snapshot.tensors)
        return [(is_wanted, bool(before or after)) for is_wanted, before, after in flags]

    def _versions(self) -> list[object]:
        """A write through `.data` leaves the version alone, so a small tensor's values are compared."""
        return [
            str(each.tolist())
            if is_lent(each) and each.numel() <= _FEW_ELEMENTS
            else (is_lent(each) and each.data_ptr(), each.is_inference() or each._version)
            for each in self._constants
        ]


def _is_library_code(owner: object) -> bool:
    return is_a(owner, (type, FunctionType, ModuleType)) and is_installed(owner)
