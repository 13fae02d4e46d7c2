"""Gives a new plan's state and constants their memory, with no copy that is not needed.

A large array is let go of as soon as the plan has its values, so that it goes when the program does.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pykernels._internal import pages
from scheduler.devices.base import Device, Native
from scheduler.devices.constants import Held
from scheduler.devices.cpu import Cpu
from scheduler.devices.packing import Packing
from scheduler.ir import Buffer
from scheduler.ir.values import LEAST_SHARED, Digest, Origin
from scheduler.planner.assembly import aligned

# Each run compares the caller's arrays with every block of state, so there should be few.
_LEAST_STATE_BLOCK = 2**24
_HOST = Cpu()


class _Recovery(NamedTuple):
    """Where a constant of the program is now, and what must be undone there."""

    array: Native
    origins: tuple[Origin, ...]


class KeptArrays:
    def __init__(self, device: Device, source: Iterable[Buffer], kept: Sequence[Buffer]) -> None:
        """`source` has the program's buffers, and `kept` those of the plan that have no memory yet."""
        self.arrays: dict[Buffer, Native] = {}
        self.state_blocks: list[Native] = []
        self._device, self._held = device, list[Held]()
        self._recoveries: dict[Buffer, _Recovery] = {}
        self._known = device.constants.by_digest()

        large = [each for each in source if each.initial is not None and each.nbytes >= LEAST_SHARED]
        self.given_bytes = sum(each.nbytes for each in large if not each.digest.is_zero)
        by_array: dict[int, list[Buffer]] = defaultdict(list)  # Layout gives an array a new buffer.
        for buffer in large:
            by_array[id(buffer.initial)].append(buffer)
        # The buffers whose values each of the plan's can give, and which of the plan's still need each.
        self._covered = {each: [*_covered_by(each, by_array)] for each in kept}
        self._users: dict[Buffer, set[Buffer]] = defaultdict(set)
        for buffer, covered in self._covered.items():
            for other, _ in covered:
                self._users[other].add(buffer)

        rest = [each for each in kept if not self._place_apart(each)]
        block, offsets = new_block(device, rest)
        self.state_blocks.append(block)
        for buffer, offset in zip(rest, offsets, strict=True):
            device.initialize(device.part(block, buffer, offset), _values_of(buffer))
            self._settle(buffer, block, offset)
        for buffer in large:
            if buffer.role == "state":
                buffer.forget_initial()
            elif buffer not in self._recoveries:
                self._keep_for_saving(buffer)
        del self._known, self._covered, self._users

    def values_of(self, constant: Buffer) -> NDArray[Any]:
        """Those of one of the program's constants, on the host. They may be made again for this."""
        if constant.initial is not None:
            return constant.initial
        array, origins = self._recoveries[constant]
        values = self._on_host(array)
        for origin in origins:
            values = origin.undo(values)
        return values

    def _place_apart(self, buffer: Buffer) -> bool:
        """In an equal constant that is there already, or else in a block of its own if the CPU has one."""
        device = self._device
        if buffer.nbytes < (LEAST_SHARED if buffer.role == "constant" else _LEAST_STATE_BLOCK):
            return False
        if isinstance(buffer.origin, Packing) and (known := buffer.origin.held):
            self._settle(buffer, known.block, known.offset, known)
            return True
        values = _values_of(buffer)
        if buffer.role == "state":
            # A program's arrays are read-only. Those that were read from a file are the plan's to take.
            if not values.flags.writeable or (block := device.adopted(buffer, values)) is None:
                return False
            self.state_blocks.append(block)
        elif held := self._equal_to(buffer, values, on_host=device.context is None):
            self._settle(buffer, held.block, held.offset, held)
            return True
        elif (block := device.adopted(buffer, values)) is None:
            return False
        self._settle(buffer, block, 0)
        return True

    def _equal_to(self, buffer: Buffer, values: NDArray[Any], on_host: bool) -> Held | None:
        for held in self._known.get(_digest_of(buffer), ()):
            if held.nbytes == buffer.nbytes and isinstance(held.block, np.ndarray) == on_host:
                there = (_HOST if on_host else self._device).part(held.block, buffer, held.offset)
                if pages.have_same_bits(self._on_host(there), values):
                    return held
        return None

    def _settle(self, buffer: Buffer, block: Native, offset: int, held: Held | None = None) -> None:
        array = self.arrays[buffer] = self._device.part(block, buffer, offset)
        if buffer.role == "constant" and buffer.nbytes >= LEAST_SHARED:
            self._hold(held or Held(_digest_of(buffer), block, offset, buffer.nbytes))
        for other, origins in self._covered[buffer]:
            if other.role == "constant":
                self._recoveries.setdefault(other, _Recovery(array, origins))
            self._users[other].discard(buffer)
            if not self._users[other]:
                other.forget_initial()

    def _keep_for_saving(self, constant: Buffer) -> None:
        """No run reads it, and it cannot be had from what was folded from it."""
        assert constant.initial is not None
        held = self._equal_to(constant, constant.initial, on_host=True)
        block = held.block if held else _HOST.adopted(constant, constant.initial)
        self._hold(held or Held(constant.digest, block, 0, constant.nbytes))
        self._recoveries[constant] = _Recovery(_HOST.part(block, constant, 0), ())
        constant.forget_initial()

    def _hold(self, held: Held) -> None:
        self._held.append(held)
        self._device.constants.add(held)

    def _on_host(self, array: Native) -> NDArray[Any]:
        return array if isinstance(array, np.ndarray) else np.asarray(self._device.expose(array))


def new_block(device: Device, buffers: Iterable[Buffer]) -> tuple[Native, list[int]]:
    """Memory for them all, and the offset of each."""
    *offsets, nbytes = accumulate((aligned(buffer.nbytes) for buffer in buffers), initial=0)
    return device.allocate(nbytes, 0), offsets


def _covered_by(
    buffer: Buffer, by_array: dict[int, list[Buffer]]
) -> Iterator[tuple[Buffer, tuple[Origin, ...]]]:
    """The large buffers whose values follow from this one's, each with what must be undone for that."""
    origins: tuple[Origin, ...] = ()
    while True:
        alike = dict.fromkeys([buffer, *by_array.get(id(buffer.initial), ())])
        yield from ((each, origins) for each in alike if each.role == buffer.role)
        if (origin := buffer.origin) is None:
            return
        buffer, origins = origin.source, (*origins, origin)


def _values_of(buffer: Buffer) -> NDArray[Any]:
    values = buffer.origin.packed() if isinstance(buffer.origin, Packing) else buffer.initial
    assert values is not None
    return values


def _digest_of(buffer: Buffer) -> Digest:
    return (buffer.origin.source if isinstance(buffer.origin, Packing) else buffer).digest
