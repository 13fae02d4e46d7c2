"""Gives a module's graph for inputs of many shapes, from few traces."""

from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress
from typing import Any

import torch

from scheduler.frontends.graph import Graph, Node, Source, swapped
from scheduler.frontends.specializing import SymbolicGraph
from scheduler.frontends.tracing.arguments import Arguments
from scheduler.frontends.tracing.capture import capture, graph_of
from scheduler.frontends.tracing.exporting import Trace, trace
from scheduler.frontends.tracing.symbols import conditions_on

_MOST_TRACES = 8
# A symbolic trace takes about twice as long as a plain one. After this many in a row that served only the
# shape that they were made for, the module is taken to need a trace for each shape.
_MOST_UNUSED = 6


class Tracer:
    """For one state of a module, and one set of input names, types, ranks and fixed values.

    `optimized` names the optimizer's parameters, and is None without one.
    """

    def __init__(self, module: torch.nn.Module, optimized: Collection[str] | None) -> None:
        self._module, self._optimized = module, optimized
        self._traces: list[_SymbolicTrace] = []  # The one that was used last comes last.
        self._unused = 0

    def graph_for(self, arguments: Arguments) -> Graph:
        """What `capture` gives, and a new one each time."""
        if known := next((each for each in reversed(self._traces) if each.fits(arguments)), None):
            self._traces.remove(known)
            self._unused = 0
        elif self._unused < _MOST_UNUSED:
            self._unused += 1
            with suppress(ValueError):
                known = _SymbolicTrace(trace(self._module, arguments, self._optimized, is_symbolic=True))
        else:
            return capture(self._module, arguments, self._optimized)
        if known and known.fits(arguments) and not (graph := known.graph_for(arguments)).refusals:
            self._traces = [*self._traces, known][-_MOST_TRACES:]
            return graph
        # The symbols may be at fault. If they are not, this fails too, and in the user's own numbers.
        graph = capture(self._module, arguments, self._optimized)
        if not graph.refusals:
            self._unused = _MOST_UNUSED
        return graph


class _SymbolicTrace:
    """Its writes in place are still there, since which tensors share memory can depend on the sizes."""

    def __init__(self, traced: Trace) -> None:
        inputs = [node for node, each in traced.sources.items() if each.kind == "input"]
        operands = [*inputs, *traced.next_inputs]
        conditions = conditions_on([each.example for each in operands])
        self._repeats_itself = traced.findings.is_repeating and _repeats_itself(traced, inputs)
        calls, outputs = traced.calls, traced.outputs
        if self._repeats_itself:
            outputs = outputs[: len(outputs) // 2]
            calls = calls[: calls.index(outputs[-1]) + 1]
        sources = traced.sources | {each: Source("input", "", None) for each in traced.next_inputs}
        self._graph = SymbolicGraph(Graph(sources, calls, outputs), operands, conditions)
        self._findings, self._arrays = traced.findings.summary(), traced.arrays

    def fits(self, arguments: Arguments) -> bool:
        return self._graph.fits([*arguments.examples.values()] * 2)

    def graph_for(self, arguments: Arguments) -> Graph:
        flat = self._graph.specialized([*arguments.examples.values()] * 2)
        next_inputs = [*flat.sources][len(flat.sources) - len(arguments.examples) :]
        sources = {node: each for node, each in flat.sources.items() if node not in next_inputs}
        findings = self._findings.summary(arguments)
        traced = Trace(findings, sources, next_inputs, flat.calls, flat.results, self._arrays)
        return graph_of(traced, self._repeats_itself)


def _repeats_itself(traced: Trace, inputs: list[Node]) -> bool:
    """Whether the module's second call is its first, op for op, and so is the same for all sizes."""
    first, second = traced.findings.effects
    if first.assigned or second.assigned or first.results != second.results:
        return False
    *results, end = traced.outputs[: first.results + 1]
    *next_results, next_end = traced.outputs[first.results + 1 :]
    cut, wrapping = traced.calls.index(end), {*results, next_end}
    calls, next_calls = (
        [each for each in part if each not in wrapping and each.op != "aten._assert_scalar"]
        for part in (traced.calls[:cut], traced.calls[cut + 1 :])
    )
    # The wrapper returns an alias of each of the first call's results.
    results = [each.arguments[0] for each in results]
    ours, theirs = _spelled(inputs, calls, results), _spelled(traced.next_inputs, next_calls, next_results)
    return [*ours] == [*theirs]


def _spelled(inputs: list[Node], calls: list[Node], results: list[Node]) -> Iterator[Hashable]:
    """With a call's own values known by their places, and other tensors by who they are."""
    places = {node: place for place, node in enumerate((*inputs, *calls))}

    def text(arguments: Any) -> str:
        return repr(swapped(arguments, Node, lambda each: (places.get(each), each in places or id(each))))

    for call in calls:
        yield call.op, call.overload, call.origin.no_grad, call.origin.no_autocast, text(call.arguments)
    yield text(results)
