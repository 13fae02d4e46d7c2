"""The memory that a plan owns on its device, and the script that runs on it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate

from pykernels import _native
from scheduler.assembly import ARENA, Assembly, aligned
from scheduler.buffers import Buffer, Role
from scheduler.commands import Listing
from scheduler.devices.base import Device, Native, overlap


class Residence:
    def __init__(
        self, listing: Listing, assembly: Assembly, device: Device, lender: Residence | None, use_graphs: bool
    ) -> None:
        def named(role: Role) -> dict[str, Buffer]:
            return {buffer.name: buffer for buffer in listing.named if buffer.role == role}

        self.device = device
        self.inputs, self.outputs, self.state = named("input"), named("output"), named("state")
        self.is_rehearsal = False
        self.direct: _native.DirectRun | None = None  # The CPU's short road, once it has an arena.
        self._assembly = assembly
        self._written = {command.out.buffer for command in listing.commands}

        lent = lender.family_arrays if lender else {}
        self._arrays = {buffer: lent[name] for name, buffer in self.state.items() if name in lent}
        kept = [buffer for buffer in assembly.blocks if buffer.role in ("state", "constant")]
        block = self._load({buffer: buffer.initial for buffer in kept if buffer not in self._arrays})
        self._blocks: list[Native] = [block, *(lender._blocks if lender else ())]
        # Its own state, and that of the plans that it borrows from, which it passes on.
        self.family: dict[str, Buffer] = (lender.family if lender else {}) | self.state
        self.family_arrays: dict[str, Native] = lent | self.state_arrays()
        is_kept = [True, *(buffer in self._arrays for buffer in assembly.blocks)]
        self.runner = device.runner(assembly.script, [use_graphs and each for each in is_kept])
        if device.context is not None:
            self._arena  # noqa: B018  A card that is too small should say so now.

    def state_arrays(self) -> dict[str, Native]:
        return {name: self._arrays[buffer] for name, buffer in self.state.items()}

    def holds(self, array: Native) -> bool:
        return any(overlap(array, block) for block in self._blocks)

    def written_state_under(self, array: Native) -> Buffer | None:
        written = (buffer for buffer in self.state.values() if buffer in self._written)
        return next((buffer for buffer in written if overlap(array, self._arrays[buffer])), None)

    def run(self, given: Mapping[Buffer, Native], stream: int) -> None:
        """`given` has a usable array for each input and output."""
        arrays = {**given, **self._arrays}
        self.runner.run([self._arena, *map(arrays.__getitem__, self._assembly.blocks)], stream)
        if self.direct is None and self.device.context is None and not self.is_rehearsal:
            self.direct = self._direct_run()

    def rehearsal(self, script: _native.Script) -> Residence:
        """A twin that runs `script` on a copy of the state as it is now, and leaves donated inputs alone."""
        with self.device.lock:
            self._arena  # noqa: B018  So that the two share it.
            twin = copy.copy(self)
            twin.is_rehearsal, twin.direct, twin._arrays = True, None, dict(self._arrays)
            twin.runner = self.device.runner(script, [False] * (len(self._assembly.blocks) + 1))
            twin._load({b: self._arrays[b] for b in self.state.values() if b in self._written})
        return twin

    def _direct_run(self) -> _native.DirectRun:
        blocks = self._assembly.blocks
        numbers = {buffer: number for number, buffer in enumerate(blocks, ARENA + 1)}
        inputs, outputs = (
            [(name, b.dtype, b.shape, numbers[b], not b.is_read_only) for name, b in named.items()]
            for named in (self.inputs, self.outputs)
        )
        kept = [self._arena, *map(self._arrays.get, blocks)]
        return _native.DirectRun(self._assembly.script, kept, self._blocks, inputs, outputs)

    @cached_property
    def _arena(self) -> Native:
        """The CPU waits for the first run, so that a plan too large to run can still be looked at."""
        return self.device.allocate(self._assembly.memory.arena, 0)

    def _load(self, values: Mapping[Buffer, Native]) -> Native:
        *offsets, nbytes = accumulate((aligned(buffer.nbytes) for buffer in values), initial=0)
        block = self.device.allocate(nbytes, 0)
        for buffer, offset in zip(values, offsets, strict=True):
            self._arrays[buffer] = self.device.part(block, buffer, offset)
            self.device.copy(self._arrays[buffer], values[buffer], 0)
        return block
