"""A plan's state, as users read and assign it."""

from collections.abc import Iterator, Mapping
from typing import Any

from pykernels._internal import Array, WarnsOfAssignment, is_tensor
from scheduler.devices.base import Device, Native
from scheduler.ir.literals import is_literal, literal_array
from scheduler.runtime.handover import Handover
from scheduler.runtime.step_names import GRADIENTS


class State(WarnsOfAssignment, Mapping[str, Any]):
    """A plan's state by name, as `plan.state` gives it.

    Reading gives the plan's own array, which later runs change. Assigning copies an array or a number in.
    """

    def __init__(self, arrays: Mapping[str, Native], device: Device, handover: Handover | None) -> None:
        self._arrays, self._device, self._handover = arrays, device, handover

    def __getitem__(self, name: str) -> Array:
        if self._handover and name == GRADIENTS:
            self._handover.is_exposed = True
        return self._device.expose(self._native(name))

    def __setitem__(self, name: str, value: Array) -> None:
        target, device = self._native(name), self._device
        if is_literal(value):
            value = literal_array("state", value, target.dtype)
            value = value.reshape(()) if value.shape == (1,) and not target.shape else value
        value = value.detach() if is_tensor(value) else value
        stream = device.stream(None, [value])
        source = device.take("state", repr(name), value, stream, False)
        if source.dtype != target.dtype:
            raise TypeError(f"state: {name!r} is {target.dtype}, but the new value is {source.dtype}")
        if source.shape not in (target.shape, ()):
            raise ValueError(f"state: {name!r} is {target.shape}, but the new value is {source.shape}")
        with device.lock:
            device.copy(target, source, stream)
        if self._handover and name == GRADIENTS:
            self._handover.is_written_by_hand = True

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        described = (f"{name!r}: {array.shape} {array.dtype}" for name, array in self._arrays.items())
        return f"<State {{{', '.join(described)}}}>"

    def _assignment_advice(self, name: str) -> str | None:
        return f"write plan.state[{name!r}] = value" if name in getattr(self, "_arrays", ()) else None

    def _native(self, name: str) -> Native:
        if name not in self._arrays:
            raise KeyError(f"the plan has no state named {name!r}; it has {list(self._arrays)}")
        return self._arrays[name]
