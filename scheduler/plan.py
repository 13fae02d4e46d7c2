"""A compiled program, with its own state."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType

from pykernels._arrays import Array
from pykernels._cuda import device_name
from scheduler.assembly import Assembly, Memory, PlannedBuffer
from scheduler.commands import Command, Listing
from scheduler.explanation import explain
from scheduler.files import FilePath, replacing
from scheduler.options import Options
from scheduler.profiling import Profile, profile
from scheduler.report import write_report
from scheduler.residence import Residence
from scheduler.state import State
from scheduler.storage.saving import write_plan


class Plan:
    """Made by `scheduler.compile` or `scheduler.load`, and run by `scheduler.run`."""

    def __init__(
        self, source: Listing, options: Options, listing: Listing, assembly: Assembly, residence: Residence
    ) -> None:
        """`source` is the program as it was written, and `listing` what the passes made of it."""
        self._source, self._options = source, options
        self.device = device_name(residence.device.context)
        self.buffers: tuple[PlannedBuffer, ...] = assembly.buffers
        self.memory: Memory = assembly.memory
        self._listing, self._assembly, self._residence = listing, assembly, residence
        self._state = State(residence.state_arrays(), residence.device)

    @cached_property
    def commands(self) -> tuple[Command, ...]:
        """Their attributes are read-only, since the program that `save` writes shares them."""
        return tuple(
            replace(each, attributes=MappingProxyType(each.attributes)) for each in self._listing.commands
        )

    @property
    def state(self) -> State:
        return self._state

    def explain(self) -> str:
        """The commands and their kernels, the memory, and what each pass did or refused to do."""
        return explain(self._listing, self._assembly)

    def report(self, path: FilePath) -> None:
        """Writes one self-contained HTML page that shows the plan's memory, and why it needs that much."""
        write_report(self, path)

    def profile(self, inputs: Mapping[str, Array] | None = None) -> Profile:
        """The seconds that each command takes, in a list that prints as a table. It changes no state."""
        return profile(self.commands, self._assembly, self._residence, inputs)

    def synchronize(self) -> None:
        """Waits for its runs. Raises `ValueError` if one on a GPU has met an index that is out of range."""
        with self._residence.device.lock:
            self._residence.runner.synchronize()

    def save(self, path: FilePath) -> None:
        """Writes the program, options, constants and current state, for `scheduler.load`.

        It waits for runs, as `synchronize` does. If it fails or is killed, an old file stays whole.
        """
        with replacing("save", path) as file:
            write_plan(file, self._source, self._options, self._residence)

    def __reduce__(self) -> tuple[Callable[[bytes, str], Plan], tuple[bytes, str]]:
        from scheduler.storage.loading import from_bytes  # It imports this module.

        file = io.BytesIO()
        write_plan(file, self._source, self._options, self._residence)
        return from_bytes, (file.getvalue(), self.device)

    def __repr__(self) -> str:
        return f"<Plan on {self.device}: {len(self.commands)} commands, {self.memory.total} bytes>"
