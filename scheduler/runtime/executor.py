"""The memory that a plan owns on its device, and the script that runs on it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cached_property

from pykernels._internal import native
from scheduler.devices.base import Device, Native, overlap
from scheduler.ir import Buffer, Role
from scheduler.planner import Compiled
from scheduler.planner.assembly import ARENA
from scheduler.runtime.arrays import KeptArrays, new_block
from scheduler.runtime.handover import Handover, part_of
from scheduler.runtime.reclaiming import LEAST_RECLAIMED, reclaim
from scheduler.runtime.shelf import Shelf
from scheduler.runtime.step_names import GRADIENTS
from scheduler.runtime.weights import Weight, joined, weights_of


class Executor:
    def __init__(
        self,
        compiled: Compiled,
        device: Device,
        shared: Executor | None,
        external: Mapping[str, Native],
        arena: Native | None,
    ) -> None:
        """`shared` runs the plan whose state this one uses. `external` is the caller's state."""
        source, options, listing, assembly = compiled

        def named(role: Role) -> dict[str, Buffer]:
            return {buffer.name: buffer for buffer in listing.named if buffer.role == role}

        self.device = device
        self.inputs, self.outputs, self.state = named("input"), named("output"), named("state")
        self.is_dry_run = False
        self.direct: native.DirectRun | None = None  # Runs from C++ on the CPU, once there is an arena.
        self.shelf, self._assembly, self._arena = Shelf(compiled), assembly, arena
        written = {out.buffer for command in listing.commands for out in command.outs}
        self.written_state = [buffer for buffer in self.state.values() if buffer in written]

        borrowed = shared.all_state_arrays if shared else dict(external)
        self.arrays = {buffer: borrowed[name] for name, buffer in self.state.items() if name in borrowed}
        kept = [buffer for buffer in assembly.blocks if buffer.role in ("state", "constant")]
        self.kept = KeptArrays(device, source.buffers(), [each for each in kept if each not in self.arrays])
        for buffer in self.arrays:
            buffer.forget_initial()
        self.arrays |= self.kept.arrays
        self._owes_reclaiming = device.context is None and self.kept.given_bytes >= LEAST_RECLAIMED
        self.state_arrays = {name: self.arrays[buffer] for name, buffer in self.state.items()}
        self.blocks: list[Native] = [*self.kept.state_blocks, *(shared.blocks if shared else ())]
        # With the state of the plans that it shares with, so that a third plan can share that too.
        self.all_state: dict[str, Buffer] = (shared.all_state if shared else {}) | self.state
        self.all_state_arrays: dict[str, Native] = (borrowed if shared else {}) | self.state_arrays
        self.part = part_of(source)
        if shared:
            self.all_weights = joined(shared.all_weights, self.weights)
        self.handover: Handover | None = shared.handover if shared else None
        if self.handover is None and (slot := self.state.get(GRADIENTS)):
            self.handover = Handover(slot, self.arrays[slot], device)
        is_kept = [True, *(buffer in self.arrays for buffer in assembly.blocks)]
        self._graph_blocks = [options.runs("graph") and each for each in is_kept]
        self.runner = device.runner(assembly.script, self._graph_blocks)
        if device.context is not None:
            self._allocated_arena()  # A card that is too small should say so now.

    @cached_property
    def weights(self) -> dict[str, Weight]:
        return weights_of(self.shelf.compiled.source, self.part)

    @cached_property
    def all_weights(self) -> dict[str, Weight]:
        """With those of the plans that it shares with."""
        return self.weights

    def join_step(self, shared: Executor | None) -> None:
        """An update knows the state of the part that makes its gradients, whichever of them came first."""
        if self.handover is None or self.part != "gradients":
            return
        self.handover.has_writer = True
        if shared and shared.part == "update":
            shared.all_state = self.all_state | shared.all_state
            shared.all_state_arrays = self.all_state_arrays | shared.all_state_arrays
            shared.all_weights, shared.blocks = self.all_weights, self.blocks

    def rebind(self, external: Mapping[str, Native]) -> None:
        """Moves external state to other arrays, which have the same shapes, types and strides."""
        moved = {name: array for name, array in external.items() if name in self.state}
        self.arrays.update((self.state[name], array) for name, array in moved.items())
        self.state_arrays.update(moved)
        self.all_state_arrays.update(moved)
        if moved:
            self._forget_addresses()

    def skip_reclaiming(self) -> None:
        """For a plan whose program has let go of its arrays, and whose module lives on."""
        self._owes_reclaiming = False

    def use_arena(self, arena: Native | None) -> None:
        """With None, it allocates its own when it next runs."""
        self._arena = arena
        self._forget_addresses()

    def holds(self, array: Native) -> bool:
        return any(overlap(array, block) for block in self.blocks)

    def written_state_under(self, array: Native) -> Buffer | None:
        return next((buffer for buffer in self.written_state if overlap(array, self.arrays[buffer])), None)

    def run(self, given: Mapping[Buffer, Native], stream: int) -> None:
        """`given` has a usable array for each input and output."""
        if self._owes_reclaiming and not self.is_dry_run:
            self._owes_reclaiming = False
            reclaim()
        arrays = {**given, **self.arrays}
        self.runner.run([self._allocated_arena(), *map(arrays.__getitem__, self._assembly.blocks)], stream)
        if self.direct is None and self.device.context is None and not self.is_dry_run:
            self.direct = self._direct_run()

    def dry_run(self, script: native.Script) -> Executor:
        """One that runs `script` on a copy of the state as it is now, and leaves donated inputs alone."""
        with self.device.lock:
            self._allocated_arena()  # So that the two share it.
            other = copy.copy(self)
            other.is_dry_run, other.direct, other.arrays = True, None, dict(self.arrays)
            other.runner = self.device.runner(script, [False] * (len(self._assembly.blocks) + 1))
            block, offsets = new_block(self.device, self.written_state)
            for buffer, offset in zip(self.written_state, offsets, strict=True):
                other.arrays[buffer] = self.device.part(block, buffer, offset)
                self.device.initialize(other.arrays[buffer], self.arrays[buffer])
        return other

    def _direct_run(self) -> native.DirectRun:
        blocks = self._assembly.blocks
        numbers = {buffer: number for number, buffer in enumerate(blocks, ARENA + 1)}
        inputs, outputs = (
            [(name, b.dtype, b.shape, numbers[b], not b.is_read_only) for name, b in named.items()]
            for named in (self.inputs, self.outputs)
        )
        kept = [self._arena, *map(self.arrays.get, blocks)]
        return native.DirectRun(self._assembly.script, kept, self.blocks, inputs, outputs)

    def _allocated_arena(self) -> Native:
        """The CPU waits for the first run, so that a plan too large to run can still be looked at."""
        if self._arena is None:
            self._arena = self.device.allocate(self._assembly.memory.arena, 0)
        return self._arena

    def _forget_addresses(self) -> None:
        """A direct run and a CUDA graph have them built in."""
        with self.device.lock:
            self.runner.synchronize()
            self.direct, self.runner = None, self.device.runner(self._assembly.script, self._graph_blocks)
