"""Functionalizes a trace, one call of the module at a time, and compares a second call with the first."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Literal, TypeAlias

import torch

from scheduler.frontends.functionalizing import Functionalizer, near_writes
from scheduler.frontends.graph import Graph, Node, Source, needed_for, swapped, type_of
from scheduler.frontends.recording import fake_mode_of
from scheduler.frontends.refusals import Refusal
from scheduler.frontends.tracing.exporting import Trace

# What the module's second call gives, against a second run of its first call's graph. It may be the same by
# another expression, unless it reads a value that is left from the first call's inputs, draws or weights.
Repeat: TypeAlias = Literal["the same", "another expression", "a carried value"]
_SCATTERS = re.compile(r"aten\.\w+_scatter")
# These give their first operand's values, if the shape and the type stay the same.
_COPIES = re.compile(r"aten\.(alias|clone|contiguous|expand|reshape|slice|to|_to_copy|view)")


class Replay:
    def __init__(self, traced: Trace, trained: Collection[Node], compares: bool) -> None:
        """`compares` is whether `second_call` will follow."""
        self._traced, self._trained = traced, trained
        self._calls, self._outputs = iter(traced.calls), iter(traced.outputs)
        self._outcomes = iter(traced.findings.effects)
        self._assigned: dict[str, Node] = {}  # The tensors that the last call put in buffers' places.
        follows_views = compares or near_writes(traced.calls)
        sources = [*traced.sources, *traced.next_inputs]
        self._functionalizer = Functionalizer(sources, fake_mode_of(traced.calls), follows_views)
        self._functionalizer.tracked.update(trained)

    def next_call(self) -> tuple[list[Node], list[Node], dict[Node, Node]]:
        """Gives the calls so far, its results, and the last value of each source that has changed."""
        effects, value_of = next(self._outcomes), self._functionalizer.value_of
        results = [*islice(self._outputs, effects.results)]
        self._assigned = assigned = dict(zip(effects.assigned, self._outputs, strict=False))
        for node in iter(self._calls.__next__, next(self._outputs)):
            self._functionalizer.add(node)
        results, changed = [*map(value_of, results)], {}
        for node, (kind, name, _) in self._traced.sources.items():
            if (last := value_of(assigned.get(name, node) if kind == "buffer" else node)) is not node:
                changed[node] = last
        return self._functionalizer.calls_for([*results, *changed.values()]), results, changed

    def refusals_for(self, loss: Iterable[Node]) -> Iterator[Refusal]:
        return self._functionalizer.refusals_for(loss)

    def second_call(self, graph: Graph, last_values: dict[Node, Node]) -> Repeat:
        inputs = [node for node, each in graph.sources.items() if each.kind == "input"]
        starts = last_values | dict(zip(inputs, self._traced.next_inputs, strict=True))
        self._functionalizer.tracked.difference_update(last_values.values())
        assigned = {each: self._functionalizer.value_of(each) for each in self._assigned.values()}
        for node in self._trained:  # The optimizer steps between the two.
            starts[node] = Node("updated", example=node.example)
            self._functionalizer.tracked.add(starts[node])
            self._functionalizer.overwrite(node, starts[node])
        if any(self._functionalizer.value_of(each) is not value for each, value in assigned.items()):
            return "a carried value"  # A buffer has become a view of a trained parameter.
        calls, results, changed = self.next_call()
        values, earlier = _ValueNumbers(self._traced.sources), {*graph.calls, *graph.sources}
        later = [each for each in calls if each not in earlier]
        theirs = values.of_run(2, later, values.of_run(1, graph.calls, {}))
        ours = values.of_run(2, graph.calls, {node: values.of(new, theirs) for node, new in starts.items()})
        state = [node for node, each in graph.sources.items() if each.is_registered]
        our_ends = [*graph.results, *(last_values.get(each, each) for each in state)]
        their_ends = [*results, *(changed.get(each, each) for each in state)]
        if [values.of(each, ours) for each in our_ends] == [values.of(each, theirs) for each in their_ends]:
            return "the same"
        if any(each in changed and each not in last_values for each in state):
            return "a carried value"  # Only later calls write it, as through a buffer that is now its view.
        # State that each call writes is carried by the plan too.
        in_state = {
            values.of(last, theirs) for node, last in last_values.items() if changed.get(node) is not last
        }
        varying = (
            each
            for each in _surely_read(later, their_ends) & earlier
            if values.of(each, ours) != values.of(each, theirs)
        )
        return (
            "another expression"
            if in_state.issuperset(values.of(each, theirs) for each in varying)
            else "a carried value"
        )


def _surely_read(calls: Sequence[Node], ends: Iterable[Node]) -> set[Node]:
    """What a write to part of a tensor leaves alone may never be looked at."""
    return needed_for(
        ends, calls, lambda call: call.values_read()[1 if _SCATTERS.fullmatch(call.op) else 0 :]
    )


def _canonical(node: Node) -> list[Any]:
    """Its arguments. A symbolic trace and a plain one spell a slice's ends differently."""
    if node.op != "aten.slice":
        return node.arguments
    x, axis, start, _, step = node.arguments
    return [x, axis, start or 0, step]  # The result's shape settles the other end.


class _ValueNumbers:
    """Two values get the same number if they are the same ops on the same sources."""

    def __init__(self, sources: Mapping[Node, Source]) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._sources = sources

    def of_run(self, run: int, calls: Iterable[Node], known: Mapping[Node, int]) -> dict[Node, int]:
        """`known` has the numbers of earlier values. Random numbers are new in each run."""
        numbers, draws = dict(known), Counter[Hashable]()
        for node in calls:
            operands, form = node.values_read(), type_of(node.example)
            if _COPIES.fullmatch(node.op) and form == type_of(operands[0].example):
                numbers[node] = self.of(operands[0], numbers)
                continue
            others = repr(swapped(_canonical(node), Node, lambda each: Node))
            key: Hashable = node.op, form, others, *(self.of(each, numbers) for each in operands)
            if node.has_tag(torch.Tag.nondeterministic_seeded):
                draws[key] += 1
                key = key, run, draws[key]
            numbers[node] = self._numbered(key)
        return numbers

    def of(self, node: Node, numbers: Mapping[Node, int]) -> int:
        if node in numbers:
            return numbers[node]
        kind, _, tensor = self._sources.get(node, Source("input", "", None))
        if kind not in ("literal", "attribute") or tensor.layout != torch.strided:
            return self._numbered(node)
        # Each call makes its own literals, so these go by their values.
        values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        return self._numbered(
            (tensor.shape, tensor.dtype, values.view(-1).view(torch.uint8).numpy().tobytes())
        )

    def _numbered(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))
