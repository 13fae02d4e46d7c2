"""Compiles and keeps the plans for a model and an optimizer as they are now."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pykernels._internal import DType
from scheduler.conversion import convert
from scheduler.frontends.importing import is_plainly_laid_out, layout_refusals
from scheduler.frontends.refusals import Refusal, refusal_error
from scheduler.frontends.training import programs
from scheduler.frontends.training.batch import Batch
from scheduler.frontends.training.gradients import Gradients
from scheduler.frontends.training.recipe import OP, Recipe, place_of
from scheduler.frontends.training.state import StepState
from scheduler.frontends.training.traces import Traces
from scheduler.inspection import collector_paused, warn
from scheduler.plan import Plan
from scheduler.plan_cache import MOST_PLANS, PlanCache
from scheduler.planner.budget import OverBudget
from scheduler.program import Program


class _Facts(NamedTuple):
    """Of one plan."""

    trained: Sequence[str]
    layout_refusals: list[Refusal]  # They hold if an input is not contiguous.


class Plans:
    def __init__(self, recipe: Recipe, options: Mapping[str, Any], sums: Gradients | None = None) -> None:
        options = dict(options)
        place = place_of(recipe.model, options.pop("device", None))
        self._recipe, self._cache = recipe, PlanCache(OP, str(place), options)
        self.state = StepState(recipe, self._cache, place, sums)
        self.traces = Traces(recipe, self.state.trainable)
        self._facts: WeakKeyDictionary[Plan, _Facts] = WeakKeyDictionary()
        self._warnings: set[str] = set()
        self._compiled = 0

    def close(self) -> None:
        self._cache.clear()

    def for_batch(self, batch: Batch, dtype: DType | None) -> Plan:
        key = batch.signature, batch.shapes, dtype
        plan = self._cache.get(key) or self._compile_batch(key, batch, dtype)
        refusals = self._facts[plan].layout_refusals
        if refusals and not all(map(is_plainly_laid_out, batch.tensors)):
            raise refusal_error(refusals)
        return plan

    def for_update(self, reached: Collection[str]) -> Plan:
        names = tuple(name for name in self.state.trainable if name in reached)
        return self._cache.get(names) or self._compile_update(names)

    def trained_by(self, plan: Plan) -> Sequence[str]:
        return self._facts[plan].trained

    @collector_paused()
    def _compile_batch(self, key: Hashable, batch: Batch, dtype: DType | None) -> Plan:
        state, graph = self.state, self.traces.graph_for(batch)
        state.add_sources(graph)
        if state.sums is not None:
            p = programs.gradients_part(graph, self._recipe, state.optimizer, state.sums)
        else:
            assert state.optimizer is not None
            p = programs.whole_step(graph, self._recipe, state.optimizer)
        facts = _Facts([each.name for each in graph.trained], layout_refusals(graph))
        try:
            plan = self._add(key, p if dtype is None else convert(p, dtype), facts)
        except OverBudget as refusal:
            raise self._with_the_update(refusal, facts.trained) from None
        for message in graph.warnings:
            self._warn_once(message)
        return plan

    def _with_the_update(self, refusal: OverBudget, names: Collection[str]) -> OverBudget:
        """The budget that it names must be enough for the update too."""
        try:
            if self.state.sums and self.state.optimizer:
                self.for_update(names)
        except OverBudget as other:
            return max(refusal, other, key=lambda each: each.enough)
        return refusal

    def _compile_update(self, names: tuple[str, ...]) -> Plan:
        state = self.state
        assert state.optimizer is not None
        assert state.sums is not None
        state.add_trained(names)
        p = programs.update_part(self._recipe, state.optimizer, state.sums, names)
        return self._add(names, p, _Facts(names, []))

    def _add(self, key: Hashable, p: Program, facts: _Facts) -> Plan:
        plan = self._cache.add(key, p, self.state.arrays_for(p))
        self._facts[plan] = facts
        self._compiled += 1
        if self._compiled == 2 * MOST_PLANS:
            self._warn_once(
                f"it has compiled {self._compiled} plans, and keeps at most {MOST_PLANS}; pad your batches "
                "to fewer shapes, such as lengths that are multiples of 16"
            )
        return plan

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(f"{OP}: {message}")
