"""All the tensors that a step's plans work in: the model's, the optimizer's, and the step's own."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack

import torch

from scheduler.devices.base import Native
from scheduler.frontends.graph import Graph
from scheduler.frontends.memory import is_strided
from scheduler.frontends.optimizers import parameters_of, refusals_of
from scheduler.frontends.training.bindings import Bindings, align
from scheduler.frontends.training.counters import Counters
from scheduler.frontends.training.gradients import Gradients
from scheduler.frontends.training.optimizer_state import OptimizerState, structure_of
from scheduler.frontends.training.recipe import Recipe
from scheduler.plan import Plan, executor_of
from scheduler.plan_cache import PlanCache
from scheduler.program import Program, editor_of
from scheduler.running import run


class StepState:
    def __init__(self, recipe: Recipe, cache: PlanCache, place: torch.device, sums: Gradients | None) -> None:
        """`sums` are those of an earlier state, and are kept if they still suit."""
        align(recipe.model)
        self._recipe, self.place, self._parameters = recipe, place, dict(recipe.model.named_parameters())
        own = set(map(id, parameters_of(recipe.optimizer)))
        self.trainable = {
            name: it for name, it in self._parameters.items() if id(it) in own and it.requires_grad
        }
        self._structure = structure_of(recipe.optimizer)
        self._bindings, self.counters = Bindings(cache, place), Counters(recipe, place)
        # Any optimizer that a plan cannot stand in for makes its own update.
        self.optimizer = (
            None if any(refusals_of(recipe.optimizer)) else OptimizerState(recipe.optimizer, place)
        )
        self.sums: Gradients | None = None  # A step that is one whole plan has none.
        if not self.optimizer or recipe.accumulate > 1 or recipe.process_group is not None:
            self.sums = sums if sums and sums.are_for(self.trainable) else Gradients(recipe, self.trainable)
        self._tensors: dict[str, torch.Tensor] = {}  # The model's, and the sums.
        self._trained: dict[str, torch.Tensor] = {}  # By any of the plans.

    def changes(self) -> list[str]:
        """What has changed so that the plans no longer hold. Tensors that have only moved are followed."""
        if structure_of(self._recipe.optimizer) != self._structure:
            return ["the optimizer's groups"]
        return [] if self._bindings.follow(self._by_name()) else ["a tensor's type, device or strides"]

    def replaced_since(self, old: "StepState") -> list[str]:
        """The parameters that were trained, and whose names now belong to ones that the optimizer lacks."""
        untrained = {name: it for name, it in self._parameters.items() if name not in self.trainable}
        return [
            name
            for name, it in old.trainable.items()
            if (now := untrained.get(name, it)) is not it and now.requires_grad
        ]

    def add_sources(self, graph: Graph) -> None:
        self._tensors |= {
            it.name: it.tensor for it in graph.sources.values() if it.is_registered and is_strided(it.tensor)
        }
        self.add_trained(each.name for each in graph.trained)

    def add_trained(self, names: Iterable[str]) -> None:
        self._trained |= {name: self.trainable[name] for name in names}
        self._tensors |= self._trained | (self.sums.tensors if self.sums else {})

    def arrays_for(self, p: Program) -> dict[str, Native]:
        """The memory of the program's state. State that no tensor has yet becomes a counter."""
        state = {name: each for name, each in editor_of(p).named.items() if each.role == "state"}
        for name in state.keys() - self._by_name().keys():
            self.counters.add(state[name])
        is_followed = self._bindings.follow(self._by_name())
        assert is_followed
        return self._bindings.arrays(state)

    def run(self, plan: Plan, inputs: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """Gives the loss, which an update lacks.

        It waits for a GPU, so that a bad label is this call's error, and is not counted as a step.
        """
        executor = executor_of(plan)
        given = dict(zip(executor.inputs, self._bindings.apart(inputs), strict=True))
        outputs = {
            name: torch.empty(each.shape, dtype=getattr(torch, each.dtype.name), device=self.place)
            for name, each in executor.outputs.items()
        }
        with ExitStack() as stack:
            if self.optimizer and not (self.sums and outputs):  # Or else it only adds to the sums.
                stack.enter_context(self.optimizer.in_use())
            if outputs:
                stack.enter_context(self.counters.in_use())
            stack.enter_context(self._bindings.in_use([each.name for each in executor.written_state]))
            run(plan, given, outputs=outputs, stream=self._bindings.stream)
            plan.synchronize()
        return outputs.get("output")

    def _by_name(self) -> dict[str, torch.Tensor]:
        moments = self.optimizer.tensors(self._trained) if self.optimizer else {}
        return self._tensors | moments | self.counters.tensors
