"""Plans for several shapes, which take turns in one arena and together keep to one budget."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from pykernels._internal import order_of
from scheduler.compiler import named_options
from scheduler.devices import open_device
from scheduler.devices.base import Device, Native
from scheduler.ir import Role
from scheduler.ir.geometry import Order
from scheduler.plan import Plan, executor_of, shelve
from scheduler.planner import Compiled, compile_listing
from scheduler.planner.assembly import Assembly
from scheduler.planner.budget import OverBudget
from scheduler.program import Program, editor_of

MOST_PLANS = 32
# Of a plan's constants. They are less than its commands take, and not worth compiling it again for.
_UNCOUNTED_BYTES = 2**16


class SharedArena:
    """It is as large as its largest plan needs. It does not keep a plan alive."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._plans: WeakSet[Plan] = WeakSet()
        self._memory: Native | None = None

    def plan(self, compiled: Compiled, external: Mapping[str, Native] | None = None) -> Plan:
        nbytes = max([compiled.assembly.memory.arena, *(each.memory.arena for each in self._plans)])
        if self._memory is None or self._memory.shape != (nbytes,):
            self._share(None)  # The old one is freed first, so that the two never add up.
            self._share(self.device.allocate(nbytes, 0))
        self._plans.add(plan := Plan(compiled, self.device, external=external, arena=self._memory))
        return plan

    def release(self, plan: Plan) -> None:
        """Whoever still holds that plan can run it, in an arena of its own."""
        self._plans.discard(plan)
        executor_of(plan).use_arena(None)
        self._memory = self._memory if self._plans else None

    def _share(self, memory: Native | None) -> None:
        self._memory = memory
        for plan in self._plans:
            executor_of(plan).use_arena(memory)


class PlanCache:
    """When it is full, or the budget is, the plan that has waited longest for a use is dropped."""

    def __init__(self, op: str, device: str, options: Mapping[str, Any]) -> None:
        """`options` are keywords of `compile`."""
        self.device, self._options = open_device(op, device), named_options(op, options)
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._arena = SharedArena(self.device)

    @property
    def plans(self) -> list[Plan]:
        """The last is the one that was used last."""
        return [*self._plans.values()]

    def get(self, key: Hashable) -> Plan | None:
        if key in self._plans:
            self._plans.move_to_end(key)
        return self._plans.get(key)

    def add(self, key: Hashable, program: Program, external: Mapping[str, Native] | None = None) -> Plan:
        """`external` state stays in those arrays, which are dense in some order of their axes."""
        external = external or {}
        self.drop(key)
        for plan in self.plans:  # First, so that the new plan's objects take their memory.
            shelve(plan)
        compiled = self._compiled(
            program, {name: order_of(array.strides) for name, array in external.items()}
        )
        while self._plans and not self._has_room_for(compiled):
            self.drop(next(iter(self._plans)))
        try:
            self._plans[key] = self._arena.plan(compiled, external)
        except MemoryError:
            self.clear()
            raise
        return self._plans[key]

    def drop(self, key: Hashable) -> None:
        if plan := self._plans.pop(key, None):
            self._arena.release(plan)

    def clear(self) -> None:
        for key in [*self._plans]:
            self.drop(key)

    def _compiled(self, program: Program, orders: Mapping[str, Order]) -> Compiled:
        """It leaves room for the other plans' constants if it can, so that they need not be dropped."""
        listing, options = editor_of(program).listing().detached(), self._options
        others = sum(map(_constants_of, self.plans))
        if options.memory_budget is not None and 0 < others < options.memory_budget:
            try:
                smaller = replace(options, memory_budget=options.memory_budget - others)
                return compile_listing(listing, self.device, smaller, orders)
            except OverBudget:
                pass
        return compile_listing(listing, self.device, options, orders)

    def _has_room_for(self, compiled: Compiled) -> bool:
        """State counts once for each name, and outputs only for the plan that has most."""
        plans: list[Plan | Assembly] = [compiled.assembly, *self.plans]
        if (budget := self._options.memory_budget) is None or len(plans) > MOST_PLANS:
            return len(plans) <= MOST_PLANS
        state = {b.name: b.nbytes for each in plans for b in each.buffers if b.role == "state"}
        constants = sum(map(_constants_of, plans))
        running = max(each.memory.arena for each in plans) + max(_bytes_of(each, "output") for each in plans)
        return sum(state.values()) + constants + running <= budget


def _bytes_of(plan: Plan | Assembly, role: Role) -> int:
    return sum(buffer.nbytes for buffer in plan.buffers if buffer.role == role)


def _constants_of(plan: Plan | Assembly) -> int:
    nbytes = _bytes_of(plan, "constant")
    return nbytes if nbytes > _UNCOUNTED_BYTES else 0
