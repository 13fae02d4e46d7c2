"""Gives a module's graph for inputs of many shapes, from few traces."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import torch

from scheduler.frontends.graph import Graph, Source
from scheduler.frontends.refusals import listed
from scheduler.frontends.tracing.arguments import Arguments
from scheduler.frontends.tracing.calling import Findings
from scheduler.frontends.tracing.capture import graph_of
from scheduler.frontends.tracing.exporting import Trace, trace
from scheduler.frontends.tracing.replaying import Repeat
from scheduler.frontends.tracing.specializing import SymbolicGraph
from scheduler.frontends.tracing.symbols import conditions_on
from scheduler.inspection import collector_paused

_MOST_TRACES = 8
# A symbolic trace is two or three times as slow as a plain one. After this many in a row that served only
# their own shape, the module is taken to need a trace for each shape.
_MOST_UNUSED = 6


class _Left(NamedTuple):
    """What a call on inputs of these shapes leaves in the module."""

    shapes: list[torch.Size]
    paths: list[str]
    news: tuple[str, ...] | None


class Tracer:
    """For one state of a module, and one set of input names, types, ranks and fixed values.

    `optimized` names the optimizer's parameters, and is None without one.
    """

    def __init__(self, module: torch.nn.Module, optimized: Collection[str] | None) -> None:
        self._module, self._optimized = module, optimized
        self._traces: list[_SymbolicTrace] = []  # The one that was used last comes last.
        self._unused, self._takes_symbols = 0, True
        self._first: _Left | None = None

    @collector_paused()
    def graph_for(self, arguments: Arguments) -> Graph:
        """What `capture` gives, and a new one each time."""
        graph, findings = self._graph_for(arguments)
        shapes = [each.shape for each in arguments.examples.values()]
        self._first = first = self._first or _Left(shapes, _kept_by(findings), findings.news)
        is_alike = shapes == first.shapes or (findings.news is not None and findings.news == first.news)
        if not is_alike and (kept := [*first.paths, *_kept_by(findings)]):
            graph.warnings.append(
                f"what forward keeps in {listed(kept)} depends on its inputs' sizes, but each plan starts "
                "from what the module holds now. That is right for a cache, but not if an earlier size "
                "should change a later result; call the module once on your longest input first"
            )
        return graph

    def _graph_for(self, arguments: Arguments) -> tuple[Graph, Findings]:
        known = next((each for each in reversed(self._traces) if each.fits(arguments)), None)
        is_tried = bool(known) or (self._takes_symbols and self._unused < _MOST_UNUSED)
        if known:
            self._traces.remove(known)
            self._unused = 0
        elif is_tried:
            with suppress(ValueError):
                known = _SymbolicTrace(trace(self._module, arguments, self._optimized, is_symbolic=True))
                self._unused += 1
        if known and (graph := known.graph_for(arguments)):
            self._keep(known)
            return graph, known.findings
        # The symbols may be at fault. If they are not, this fails too, and in the user's own numbers.
        graph, repeat = graph_of(traced := trace(self._module, arguments, self._optimized))
        if is_tried and not graph.refusals:
            if known and known.learn(repeat) and known.graph_for(arguments):
                self._keep(known)
            else:
                self._takes_symbols = False
        return graph, traced.findings

    def _keep(self, latest: "_SymbolicTrace") -> None:
        self._traces = [*self._traces, latest][-_MOST_TRACES:]


def _kept_by(findings: Findings) -> list[str]:
    """What the first call sets and the second leaves alone. Any other change is noted already."""
    first, last = findings.effects[0], findings.effects[-1]
    return [each for each in first.changes if each not in last.changes]


class _SymbolicTrace:
    """Its writes in place are still there, since which tensors share memory can depend on the sizes."""

    def __init__(self, traced: Trace) -> None:
        inputs = [node for node, each in traced.sources.items() if each.kind == "input"]
        conditions = conditions_on([each.example for each in inputs])
        sources = traced.sources | dict.fromkeys(traced.next_inputs, Source("input", "", None))
        self._graph = SymbolicGraph(Graph(sources, traced.calls, traced.outputs), inputs, conditions)
        self.findings, self._arrays = traced.findings.summary(), traced.arrays
        self._repeat: Repeat | None = None  # What the second call does, once that is known for all sizes.

    def fits(self, arguments: Arguments) -> bool:
        return self._graph.fits([*arguments.examples.values()])

    def graph_for(self, arguments: Arguments) -> Graph | None:
        """None if it finds fault with the module, which only a plain trace can judge."""
        if not self.fits(arguments):
            return None
        flat = self._graph.specialized([*arguments.examples.values()])
        next_inputs = [*flat.sources][len(flat.sources) - len(arguments.examples) :]
        sources = {node: each for node, each in flat.sources.items() if node not in next_inputs}
        findings = self.findings.summary(arguments)
        traced = Trace(findings, sources, next_inputs, flat.calls, flat.results, self._arrays)
        graph, repeat = graph_of(traced, self._repeat)
        if graph.refusals or repeat != (self._repeat or "the same"):
            return None
        self.learn(repeat)
        return graph

    def learn(self, repeat: Repeat) -> bool:
        """If the first call leaves no tensor or size behind, one look at the second serves for all shapes."""
        self._repeat = None if self.findings.leaves_values else repeat
        return self._repeat is not None
