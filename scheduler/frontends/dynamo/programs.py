"""From a capture to a program, with the gradients of its results if they have any."""

from collections.abc import Collection
from functools import reduce
from typing import Any

import numpy as np

from pykernels._internal import as_dtype, pages
from scheduler.frontends.dynamo.capturing import Capture
from scheduler.frontends.dynamo.settings import OP
from scheduler.frontends.dynamo.tensors import Layout
from scheduler.frontends.graph import Node, Source, needed_for
from scheduler.frontends.idioms import name_idioms
from scheduler.frontends.translation import Translation
from scheduler.ir import Listing, View
from scheduler.ops import composed
from scheduler.program import RANDOM_KEY, editor_of


def differentiated(found: Capture) -> list[Node]:
    """The sources that the results' gradients reach."""
    ends = [*found.graph.results, *(each.value for each in found.writes if each.has_gradient)]
    tracked = found.tracked.intersection
    reached = needed_for(tracked(ends), found.graph.calls, lambda call: tracked(call.operands()))
    return [node for node in found.places if node in reached]


class PartTranslation(Translation):
    """Inputs keep their names. The results are "output", "output.1" and so on, with the writes after them.

    The places in `frozen` become constants, and those in `in_place` state. A result's gradient is the input
    "output.grad", and that of an input "x" is the output "x.grad".
    """

    def __init__(self, found: Capture, frozen: Collection[int], in_place: Collection[int]) -> None:
        graph, self._device, self._found = found.graph, found.device, found
        self.layouts: dict[str, Layout] = {}  # Of inputs and outputs.
        self.places: dict[str, int] = {}  # Of the inputs that the program takes.
        self.draws, self._stored = 0, dict[str, View]()
        nodes = {place: node for node, place in found.places.items()}
        self._nodes = {each.name: node for node, each in graph.sources.items()}
        self._frozen, self._in_place = frozen, in_place
        copied = [each for each in found.writes if each.place not in in_place]
        graph.written = {nodes[each.place]: each.value for each in found.writes if each.place in in_place}
        self.has_gradient = [each in found.tracked for each in graph.results] + [
            w.has_gradient for w in copied
        ]
        graph.results += (each.value for each in copied)
        name_idioms(graph)
        super().__init__(graph)
        found.refuse(self.refusals)
        editor_of(self.p).source = OP
        self.outputs = [self._free_name(f"output.{n}" if n else "output") for n in range(len(self.results))]
        examples = [*found.examples, *(nodes[each.place].example for each in copied)]
        for name, example, result in zip(self.outputs, examples, self.results, strict=True):
            self.layouts[name] = layout = Layout.like(example, self._device)
            self.p.output(name, self.p.copy(result.transpose(layout.order)))
        self.store_buffers()

    def add_gradients(self, sources: Collection[Node]) -> tuple[dict[str, str], dict[str, int]]:
        """Gives each seed's name with its result's, and each gradient's name with its input's place."""
        p, seeds, gradients, terms = self.p, {}, {}, []
        for name, result, has_gradient in zip(self.outputs, self.results, self.has_gradient, strict=True):
            if has_gradient:
                seeds[seed := self._free_name(f"{name}.grad")] = name
                self.layouts[seed] = layout = self.layouts[name]
                dy = layout.seen_in(p.input(seed, layout.stored_shape, result.dtype))
                terms.append(composed.as_type(p.sum(result * dy), np.dtype(np.float64)))
        names = [self._found.graph.sources[each].name for each in sources]
        found = p.gradients(reduce(p.add, terms), [self._stored[name] for name in names])
        for name, view in zip(names, found, strict=True):
            gradients[gradient := self._free_name(f"{name}.grad")] = self.places[name]
            self.layouts[gradient] = self.layouts[name]
            p.output(gradient, view)
        return seeds, gradients

    def last_listing(self) -> Listing:
        """The program lets go of its weights now, since it is a cycle that Python would free much later."""
        own = editor_of(self.p).listing()
        listing = own.detached()
        for buffer in own.buffers():
            buffer.leave_program()
        return listing

    def _free_name(self, name: str) -> str:
        return name if name not in self._nodes else self._free_name(f"{name}'")

    def _declare(self, source: Source, is_changing: bool) -> Any:
        (_, name, tensor), node = source, self._nodes[source.name]
        place, dtype = self._found.places[node], as_dtype(OP, repr(name), tensor.dtype)
        if place in self._frozen:
            return self.p.constant(tensor.detach(), name=name)
        self.places[name] = place
        self.layouts[name] = layout = Layout.like(tensor, self._device, node not in self._found.tracked)
        if place in self._in_place:
            state = self.p.state(name, pages.broadcast_zeros(layout.stored_shape, dtype))
            self.state[name] = layout.seen_in(state)
            return self.state[name]
        self._stored[name] = self.p.input(name, layout.stored_shape, dtype)
        return composed.broadcast_to(layout.seen_in(self._stored[name]), tuple(tensor.shape))

    def _next_key(self) -> View:
        """Each call draws the key from PyTorch's generator, so a checkpoint draws the same numbers again."""
        if not self.draws:
            self.p.input(RANDOM_KEY, (), np.int64)
        self.draws += 1
        return View(editor_of(self.p).named[RANDOM_KEY]) + self.draws
