"""A compiled program, with its own state."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import BinaryIO

from pykernels._internal import Array, device_name
from scheduler.devices import Device, open_device
from scheduler.ir import Command
from scheduler.planner import Compiled
from scheduler.planner.assembly import Memory, PlannedBuffer
from scheduler.report import explain, report_page
from scheduler.runtime.executor import Executor
from scheduler.runtime.profiling import Profile, profile
from scheduler.runtime.state import State
from scheduler.storage import loading
from scheduler.storage.files import FilePath, replacing
from scheduler.storage.writing import write_plan


class Plan:
    """Made by `scheduler.compile` or `scheduler.load`, and run by `scheduler.run`."""

    def __init__(self, compiled: Compiled, device: Device, shared: Executor | None = None) -> None:
        self.device = device_name(device.context)
        self.buffers: tuple[PlannedBuffer, ...] = compiled.assembly.buffers
        self.memory: Memory = compiled.assembly.memory
        self._compiled, self._executor = compiled, Executor(compiled, device, shared)
        self._state = State(self._executor.state_arrays(), device)

    @cached_property
    def commands(self) -> tuple[Command, ...]:
        """Their attributes are read-only, since the program that `save` writes shares them."""
        commands = self._compiled.listing.commands
        return tuple(replace(each, attributes=MappingProxyType(each.attributes)) for each in commands)

    @property
    def state(self) -> State:
        return self._state

    def explain(self) -> str:
        """The commands and their kernels, the memory, and what each pass did or refused to do."""
        return explain(self._compiled)

    def report(self, path: FilePath) -> None:
        """Writes one self-contained HTML page that shows the plan's memory, and why it needs that much."""
        with replacing("report", path) as file:
            file.write(report_page(self._compiled, self.device).encode())

    def profile(self, inputs: Mapping[str, Array] | None = None) -> Profile:
        """The seconds that each command takes, in a list that prints as a table. It changes no state."""
        return profile(self.commands, self._compiled.assembly, self._executor, inputs)

    def synchronize(self) -> None:
        """Waits for its runs. Raises `ValueError` if one on a GPU has met an index that is out of range."""
        with self._executor.device.lock:
            self._executor.runner.synchronize()

    def save(self, path: FilePath) -> None:
        """Writes the program, options, constants and current state, for `scheduler.load`.

        It waits for runs, as `synchronize` does. If it fails or is killed, an old file stays whole.
        """
        with replacing("save", path) as file:
            write_plan(file, self._compiled, self._executor)

    def __reduce__(self) -> tuple[Callable[[bytes, str], Plan], tuple[bytes, str]]:
        file = io.BytesIO()
        write_plan(file, self._compiled, self._executor)
        return from_bytes, (file.getvalue(), self.device)

    def __repr__(self) -> str:
        return f"<Plan on {self.device}: {len(self.commands)} commands, {self.memory.total} bytes>"


def executor_of(plan: Plan) -> Executor:
    return plan._executor  # noqa: SLF001


def from_file(file: BinaryIO, label: str, device: str) -> Plan:
    place = open_device("load", device)
    with loading.errors_naming(label):
        return Plan(loading.compile_file(file, place), place)


def from_bytes(data: bytes, device: str) -> Plan:
    return from_file(io.BytesIO(data), "a pickled plan", device)


# Every release's pickles name it `scheduler.storage.loading.from_bytes`, though storage cannot import a Plan.
from_bytes.__module__ = loading.__name__
vars(loading)["from_bytes"] = from_bytes
