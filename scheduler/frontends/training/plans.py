"""The plans for a model and an optimizer as they are now. Any other state of them needs new ones."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from pykernels._internal import DType, context_for
from scheduler.conversion import convert
from scheduler.frontends.graph import Refusal, listed, refusal_error
from scheduler.frontends.importing import is_plainly_laid_out, layout_refusals
from scheduler.frontends.memory import is_strided
from scheduler.frontends.optimizers import parameters_of, refusals_of
from scheduler.frontends.tracing import named_tensors
from scheduler.frontends.training import programs
from scheduler.frontends.training.batch import Batch
from scheduler.frontends.training.counters import Counters
from scheduler.frontends.training.gradients import Gradients
from scheduler.frontends.training.lending import Loans, align
from scheduler.frontends.training.optimizer_state import OptimizerState, structure_of
from scheduler.frontends.training.recipe import OP, Recipe
from scheduler.frontends.training.traces import Traces
from scheduler.inspection import collector_paused, warn
from scheduler.plan import Plan, executor_of
from scheduler.plan_cache import MOST_PLANS, PlanCache
from scheduler.planner.budget import OverBudget
from scheduler.program import Program, editor_of
from scheduler.running import run


class _Facts(NamedTuple):
    """Of one plan."""

    trained: Sequence[str]
    written: Collection[str]  # The state that it writes.
    updates: bool
    layout_refusals: list[Refusal]  # They hold if an input is not contiguous.


class Plans:
    def __init__(self, recipe: Recipe, options: Mapping[str, Any], sums: Gradients | None = None) -> None:
        """`sums` are those of earlier plans, and are kept if they still suit."""
        self._recipe, self.parameters = recipe, dict(recipe.model.named_parameters())
        own = set(map(id, parameters_of(recipe.optimizer)))
        self.trainable = {
            name: it for name, it in self.parameters.items() if id(it) in own and it.requires_grad
        }
        self.place, options = _place_of(recipe.model), dict(options)
        _check_device(options.pop("device", None), self.place)
        self._cache = PlanCache(OP, str(self.place), options)
        align(recipe.model)
        self.traces, self._structure = Traces(recipe, self.trainable), structure_of(recipe.optimizer)
        self._loans, self.counters = Loans(self._cache, self.place), Counters(recipe, self.place)
        # Any optimizer that a plan cannot stand in for makes its own update.
        self.optimizer = (
            None if any(refusals_of(recipe.optimizer)) else OptimizerState(recipe.optimizer, self.place)
        )
        self.sums: Gradients | None = None  # A step that is one whole plan has none.
        if not self.optimizer or recipe.accumulate > 1 or recipe.process_group is not None:
            self.sums = sums if sums and sums.are_for(self.trainable) else Gradients(recipe, self.trainable)
        self._tensors: dict[str, torch.Tensor] = {}  # The model's, and the sums.
        self._trained: dict[str, torch.Tensor] = {}  # By any of the plans.
        self._facts: WeakKeyDictionary[Plan, _Facts] = WeakKeyDictionary()
        self._warnings: set[str] = set()
        self._compiled = 0

    def changes(self, batch: Batch) -> list[str]:
        """What has changed so that the plans no longer hold. Tensors that have only moved are followed."""
        if changes := self.traces.changes(batch):
            return changes
        if structure_of(self._recipe.optimizer) != self._structure:
            return ["the optimizer's groups"]
        return [] if self._follow() else ["a tensor's type, device or strides"]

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
        names = tuple(name for name in self.trainable if name in reached)
        return self._cache.get(names) or self._compile_update(names)

    def trained_by(self, plan: Plan) -> Sequence[str]:
        return self._facts[plan].trained

    def run(self, plan: Plan, inputs: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """It waits for a GPU, so that a bad label is this call's error, and is not counted as a step."""
        facts, executor = self._facts[plan], executor_of(plan)
        given = dict(zip(executor.inputs, self._loans.apart(inputs), strict=True))
        outputs = {
            name: torch.empty(each.shape, dtype=getattr(torch, each.dtype.name), device=self.place)
            for name, each in executor.outputs.items()
        }
        with ExitStack() as stack:
            if facts.updates and self.optimizer:
                stack.enter_context(self.optimizer.in_use())
            if outputs:
                stack.enter_context(self.counters.in_use())
            stack.enter_context(self._loans.in_use(facts.written))
            run(plan, given, outputs=outputs, stream=self._loans.stream)
            plan.synchronize()
        return outputs.get("output")

    @collector_paused()
    def _compile_batch(self, key: Hashable, batch: Batch, dtype: DType | None) -> Plan:
        graph = self.traces.graph_for(batch)
        self._tensors |= {
            it.name: it.tensor for it in graph.sources.values() if it.is_registered and is_strided(it.tensor)
        }
        self._train(names := [each.name for each in graph.trained])
        if self.sums is not None:
            p = programs.gradients_part(graph, self._recipe, self.optimizer, self.sums)
        else:
            assert self.optimizer is not None
            p = programs.whole_step(graph, self._recipe, self.optimizer)
        facts = _Facts(names, (), self.sums is None, layout_refusals(graph))
        try:
            plan = self._add(key, p if dtype is None else convert(p, dtype), facts)
        except OverBudget as refusal:
            raise self._with_the_update(refusal, names) from None
        for message in graph.warnings:
            self._warn_once(message)
        return plan

    def _with_the_update(self, refusal: OverBudget, names: Collection[str]) -> OverBudget:
        """The budget that it names must be enough for the update too."""
        try:
            if self.sums and self.optimizer:
                self.for_update(names)
        except OverBudget as other:
            return max(refusal, other, key=lambda each: each.enough)
        return refusal

    def _compile_update(self, names: tuple[str, ...]) -> Plan:
        assert self.optimizer is not None
        assert self.sums is not None
        self._train(names)
        p = programs.update_part(self._recipe, self.optimizer, self.sums, names)
        return self._add(names, p, _Facts(names, (), True, []))

    def _train(self, names: Sequence[str]) -> None:
        self._trained |= {name: self.trainable[name] for name in names}
        self._tensors |= self._trained | (self.sums.tensors if self.sums else {})

    def _add(self, key: Hashable, p: Program, facts: _Facts) -> Plan:
        editor, known = editor_of(p), self._state()
        state = {name: each for name, each in editor.named.items() if each.role == "state"}
        for name in state.keys() - known.keys():
            self.counters.add(state[name])
        is_followed = self._follow()
        assert is_followed
        plan = self._cache.add(key, p, self._loans.arrays(state))
        written = {
            out.buffer.name for each in editor.commands for out in each.outs if out.buffer.role == "state"
        }
        self._facts[plan] = facts._replace(written=written)
        self._compiled += 1
        if self._compiled == 2 * MOST_PLANS:
            self._warn_once(
                f"it has compiled {self._compiled} plans, and keeps at most {MOST_PLANS}; pad your batches "
                "to fewer shapes, such as lengths that are multiples of 16"
            )
        return plan

    def _state(self) -> dict[str, torch.Tensor]:
        moments = self.optimizer.tensors(self._trained) if self.optimizer else {}
        return self._tensors | moments | self.counters.tensors

    def _follow(self) -> bool:
        return self._loans.follow(self._state())

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(f"{OP}: {message}")


def _place_of(model: torch.nn.Module) -> torch.device:
    if lazy := [each.name for each in named_tensors(model) if torch.nn.parameter.is_lazy(each.tensor)]:
        raise ValueError(f"{OP}: {listed(lazy)} has no shape yet; call the model once first")
    places = {parameter.device: name for name, parameter in model.named_parameters()}
    if len(places) != 1:
        found = " and ".join(f"{name!r} is on {place}" for place, name in places.items()) or "it has none"
        raise ValueError(f"{OP}: the model's parameters must be on one device, but {found}")
    return next(iter(places))


def _check_device(wanted: object, place: torch.device) -> None:
    if wanted is not None and context_for(OP, str(wanted)) is not context_for(OP, str(place)):
        raise TypeError(
            f"{OP}: device is {wanted!r}, but a step works in the model's own tensors, which are on {place}; "
            "move them with model.to"
        )
