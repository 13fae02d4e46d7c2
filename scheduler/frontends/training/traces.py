"""A model's graph for each batch, and word of any change that puts those graphs out of date."""

from collections.abc import Collection, Hashable

from scheduler.frontends.graph import Graph
from scheduler.frontends.steps import unfollowed
from scheduler.frontends.tracing import Tracer, hooks_on, named_tensors
from scheduler.frontends.training.batch import Batch
from scheduler.frontends.training.recipe import Recipe
from scheduler.frontends.training.watch import Watch
from scheduler.plan_cache import MOST_PLANS
from scheduler.program import RANDOM_KEY


class Traces:
    def __init__(self, recipe: Recipe, trainable: Collection[str]) -> None:
        self._recipe, self._trainable, self._watch = recipe, set(trainable), Watch(recipe.model)
        # By a batch's signature. Each watch is on the functions among its arguments.
        self._tracers: dict[Hashable, tuple[Tracer, Watch]] = {}

    def knows(self, batch: Batch) -> bool:
        return batch.signature in self._tracers

    def changes(self, batch: Batch) -> list[str]:
        if self.knows(batch):
            return self._watch.changes() + self._tracers[batch.signature][1].changes()
        return self._watch.changes() + ["the fixed arguments"] * (len(self._tracers) == MOST_PLANS)

    def graph_for(self, batch: Batch) -> Graph:
        model = self._recipe.model
        if not self.knows(batch):
            self._tracers[batch.signature] = Tracer(model, self._trainable), Watch(model, batch.functions())
        tracer, of_functions = self._tracers[batch.signature]
        graph = tracer.graph_for(batch.arguments({RANDOM_KEY, *(each.name for each in named_tensors(model))}))
        graph.refusals += (*hooks_on(model), *unfollowed(graph, self._recipe.optimizer))
        for watch in self._watch, of_functions:
            watch.add_values(each.tensor for each in graph.sources.values() if not each.is_registered)
        return graph
