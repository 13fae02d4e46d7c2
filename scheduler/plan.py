"""A compiled program, with its own state."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, BinaryIO
from weakref import WeakKeyDictionary

from pykernels._internal import Array, WarnsOfAssignment, device_name
from scheduler.devices import Device
from scheduler.devices.base import Native
from scheduler.inspection import warn
from scheduler.ir import Command
from scheduler.planner import Compiled
from scheduler.planner.assembly import Memory, PlannedBuffer
from scheduler.planner.options import Options
from scheduler.report import explain, notebook_html, report_page
from scheduler.runtime.executor import Executor
from scheduler.runtime.handover import BOTH_PARTS, Part
from scheduler.runtime.profiling import Profile, profile
from scheduler.runtime.sharing import device_for
from scheduler.runtime.state import State
from scheduler.runtime.unshared import warn_of_unshared
from scheduler.storage import loading
from scheduler.storage.files import FilePath, replacing
from scheduler.storage.writing import write_plan

# An empty list for each group of plans that share state. A pickle holds it once, however many of them it
# has, so as they are unpickled they find each other in it.
_GROUPS: WeakKeyDictionary[Device, list[Executor]] = WeakKeyDictionary()


class Plan(WarnsOfAssignment):
    """A compiled program with its own state, from `scheduler.compile` or `scheduler.load`.

    `scheduler.run` runs it. `device` is where it runs, such as "cpu" or "cuda:0". `memory` gives the bytes
    that it needs, and `buffers` lists each block of that memory.
    """

    _ASSIGNMENT_ADVICE = dict.fromkeys(
        ("device", "buffers", "commands", "memory", "share_state", *Options.__annotations__),
        "a plan is fixed once it is made; give the new setting to scheduler.compile or scheduler.load",
    )

    def __init__(
        self,
        compiled: Compiled,
        device: Device,
        shared: Executor | None = None,
        external: Mapping[str, Native] | None = None,
        arena: Native | None = None,
    ) -> None:
        self.device = device_name(device.context)
        self.buffers: tuple[PlannedBuffer, ...] = compiled.assembly.buffers
        self.memory: Memory = compiled.assembly.memory
        self._executor = Executor(compiled, device, shared, external or {}, arena)
        self._state = State(self._executor.state_arrays, device, self._executor.handover)

    @cached_property
    def _compiled(self) -> Compiled:
        return self._executor.shelf.compiled

    @cached_property
    def commands(self) -> tuple[Command, ...]:
        """The commands that a run executes, in order, after the passes have changed them.

        Their attributes are read-only, since the program that `save` writes shares them.
        """
        commands = self._compiled.listing.commands
        return tuple(replace(each, attributes=MappingProxyType(each.attributes)) for each in commands)

    @property
    def state(self) -> State:
        """The arrays that it keeps from run to run. `plan.state[name] = value` copies new values in."""
        return self._state

    def explain(self) -> str:
        """The plan as text: its memory, its commands, and what each pass did or refused to do.

        Each command has its kernel, its layer's name and its source line. The wording may change.
        """
        return explain(self._compiled)

    def report(self, path: FilePath) -> None:
        """Writes one self-contained HTML page that shows where the memory goes, and what a budget cost.

        A notebook shows the same page for a cell whose result is the plan.
        """
        with replacing("report", path) as file:
            file.write(report_page(self._compiled, self.device).encode())

    def profile(self, inputs: Mapping[str, Array] | None = None) -> Profile:
        """Runs the plan three times on `inputs`, and gives the best time of each command, in seconds.

        The result prints as a table, and has totals `by_layer()` and `by_op()`. No state changes.
        """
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

    def __reduce__(self) -> tuple[Callable[..., Plan], tuple[Any, ...]]:
        file = io.BytesIO()
        write_plan(file, self._compiled, self._executor)
        group = _GROUPS.get(self._executor.device)
        return from_bytes, (
            file.getvalue(),
            self.device,
            *(() if group is None else (group, self._executor.part)),
        )

    def __copy__(self) -> Plan:
        return from_bytes(*self.__reduce__()[1][:2])

    def __repr__(self) -> str:
        return f"<Plan on {self.device}: {len(self.commands)} commands, {self.memory.total} bytes>"

    def _repr_html_(self) -> str:
        return notebook_html(self._compiled, self.device, repr(self))


def executor_of(plan: Plan) -> Executor:
    return plan._executor  # noqa: SLF001


def shelve(plan: Plan) -> None:
    """Makes it small until it is next looked into. It runs as before."""
    executor_of(plan).shelf.pack()
    for name in ("_compiled", "commands"):
        vars(plan).pop(name, None)


def shared_executor(op: str, share_state: object) -> Executor | None:
    if share_state is not None and not isinstance(share_state, Plan):
        raise TypeError(f"{op}: share_state is a {type(share_state).__name__}, but must be a plan")
    return None if share_state is None else executor_of(share_state)


def checked_plan(op: str, compiled: Compiled, device: Device, shared: Executor | None) -> Plan:
    plan = Plan(compiled, device, shared)
    if shared:
        warn_of_unshared(op, executor_of(plan), shared)
        _GROUPS.setdefault(device, [])
    executor_of(plan).join_step(shared)
    return plan


def from_file(file: BinaryIO, label: str, device: str, shared: Executor | None = None) -> Plan:
    place = device_for("load", device, shared)
    with loading.errors_naming(label):
        return checked_plan("load", loading.compile_file(file, place, shared), place, shared)


def from_bytes(
    data: bytes, device: str, group: list[Executor] | None = None, part: Part | None = None
) -> Plan:
    """`group` has the plans that came before it in the pickle, and with which it shared state."""
    earlier = [] if group is None else group
    other_part = next((each for each in earlier if {each.part, part} == BOTH_PARTS), None)
    plan = from_file(io.BytesIO(data), "a pickled plan", device, other_part)
    common = [name for name in plan.state if any(name in each.state for each in earlier)]
    if common and not other_part:
        warn(
            f"load: these plans shared state such as {common[0]!r}, but pickled or copied, each has its own; "
            "to share it again, save them and pass one to scheduler.load as share_state="
        )
    earlier.append(executor_of(plan))
    return plan


# Every release's pickles name it `scheduler.storage.loading.from_bytes`, though storage cannot import a Plan.
from_bytes.__module__ = loading.__name__
vars(loading)["from_bytes"] = from_bytes
